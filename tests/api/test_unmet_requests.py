"""A call that cannot do what it was asked says so."""

import copy
import warnings

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import torch_metalq as mq
from tests.support.models import moe_model, tiny_model

DOWN = "model.layers.0.mlp.down_proj"


def said(model, format="q8_0", **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mq.quantize_model(model, format, **settings)
    return "\n".join(str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore:the override")
@pytest.mark.parametrize("first", ["q8_0", "bf16"])
def test_a_packed_model_is_not_reported_as_packed_anew(first):
    model = moe_model("mixtral")
    mq.quantize_model(model, first)
    with pytest.raises(
        ValueError, match=rf"nothing is left to pack.*{first}, not q4_0.*dequantize"
    ):
        mq.quantize_model(model, "q4_0")
    with pytest.raises(ValueError, match=r"q_proj \(.*not q4_0"):
        mq.quantize_model(model, first, overrides={"q_proj": "q4_0"})


def test_the_same_call_again_is_no_error():
    model, settings = tiny_model(), {"format": "q4_k_m", "overrides": {"up_proj": "q8_0"}}
    assert not said(model, **settings)
    assert not said(model, **settings)
    assert "15 of 15 matrices packed (15 before this call)" in str(
        mq.quantize_model(model, **settings)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overrides": {"down_proj": "q4_0"}}, f"'down_proj' has no effect on {DOWN}.*width, 100"),
        ({"overrides": {"mlp": "q4_0"}}, f"'mlp' has no effect on {DOWN}"),
        ({"overrides": {"q_proj": "q4_0"}, "skip": "self_attn"}, "'q_proj' has no effect.*`skip`"),
        ({"overrides": {"self_attn": "f16", "q_proj": "q4_0"}}, "'q_proj'.*earlier ones match"),
        ({"overrides": {"norm": "f16"}}, "'norm' matches no layer"),
        (
            {"importance": {f"{DOWN}.weight": torch.ones(100)}},
            f"importance has no effect on {DOWN}",
        ),
        ({"skip": "*"}, "nothing will be packed"),
    ],
)
def test_a_request_without_effect_warns_in_place_and_while_loading(settings, message, tmp_path):
    model = tiny_model(intermediate_size=100)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=message):
        mq.quantize_model(model, "q8_0", **settings)
    config = mq.MetalQConfig("q8_0", **settings)
    with pytest.warns(UserWarning, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)


def test_a_router_is_mentioned_only_when_it_is_singled_out():
    model = moe_model("mixtral")
    importance = {k: torch.ones(p.shape[-1]) for k, p in model.named_parameters() if p.dim() > 1}
    broad = {"overrides": {"mlp": "q4_0"}, "skip": "layers.0", "importance": importance}
    assert not said(copy.deepcopy(model), **broad)
    assert "a router" in said(model, overrides={"mlp.gate": "f16"})


def test_requests_about_layers_that_are_packed_already():
    model = tiny_model()
    mq.quantize_model(model, "q8_0")
    assert "`skip` cannot leave in float what is already packed" in said(model, skip="q_proj")
    importance = {f"{DOWN}.weight": torch.ones(96)}
    assert f"no effect on {DOWN} (already packed)" in said(model, importance=importance)


def test_a_model_with_nothing_to_pack():
    assert "float64" in said(nn.Linear(32, 8).double())
    assert "it has no matrix" in said(nn.LayerNorm(32))


@pytest.mark.parametrize("way", ["in place", "loaded", "classifier", "again"])
def test_trainer_wants_an_adapter(way, tmp_path):
    model = tiny_model()
    if way == "loaded":
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path, quantization_config=mq.MetalQConfig("q8_0"))
    if way == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_config(model.config)
    mq.quantize_model(model, "q8_0")
    if way == "again":
        mq.quantize_model(model.dequantize(), "q8_0")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    with pytest.raises(ValueError, match="attach trainable adapters"):
        transformers.Trainer(model, arguments)
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj"]))
    assert transformers.Trainer(adapted, arguments).model is adapted
    assert transformers.Trainer(model.dequantize(), arguments).model is model
