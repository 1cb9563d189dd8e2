"""Merging an adapter into packed weights, and opening one that was saved."""

import copy
import json
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from peft import (
    IA3Config,
    PeftModel,
    PromptTuningConfig,
    get_peft_model,
    prepare_model_for_kbit_training,
)
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.adapters import EXPERTS, IDS, gradients, slightly_tuned, with_lora
from tests.support.command import run
from tests.support.gguf_fixtures import fixture
from tests.support.hub import put_in_hub_cache
from tests.support.models import decoded_twin, moe_model, save_tiny_model, tiny_model
from tests.support.references import relative_error
from tests.support.targets import DEVICES, parametrize

pytestmark = pytest.mark.filterwarnings(
    "ignore:(fan_in_fan_out|Model has `tie_word|Model with `tie_word|Input and output emb)",
    "ignore:(Could not find a config|Setting `save_embedding_layers`)",
    "error:.*(get more bits|survives rounding|were decoded and then changed)",
)
WIDENS = "get more bits"


def quantized(folder, format="q4_0", **settings):
    config = mq.MetalQConfig(format, **settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def flat(model):
    weights = sorted(model.named_parameters(remove_duplicate=False))
    return torch.cat([weight.detach().flatten() for _, weight in weights])


def decoded(model):
    return copy.deepcopy(model).cpu().dequantize()


def intended(model):
    """PEFT's own merge into the decoded weights, and those weights alone."""
    twin = copy.deepcopy(model).cpu()
    twin.dequantize()
    return flat(copy.deepcopy(twin).merge_and_unload()), flat(twin.unload())


def survived(merged, after, before):
    change = after - before
    return ((flat(decoded(merged)) - before) @ change / change.square().sum()).item()


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    torch.manual_seed(0)
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def small(tmp_path):
    tiny_model().save_pretrained(tmp_path / "small")
    return tmp_path / "small"


MODELS = {
    "llama": (tiny_model, {}),
    "gpt2": (lambda: tiny_model("gpt2"), {}),
    # Its checkpoint has each expert apart, and PEFT adapts its router too.
    "qwen3_moe": (lambda: moe_model("qwen3_moe"), {"step": 1e-2}),
    "gpt_oss": (lambda: moe_model("gpt_oss"), {"target_parameters": EXPERTS, "step": 1e-2}),
}


@parametrize("device", DEVICES)
@parametrize("kind", MODELS)
def test_a_merge_is_the_original_merged_by_peft_and_then_quantized(device, kind, tmp_path):
    make, settings = MODELS[kind]
    make().save_pretrained(tmp_path / "float")
    quantized(tmp_path / "float").save_pretrained(tmp_path / "packed")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    model = slightly_tuned(base, **settings).to(device)
    model.save_pretrained(tmp_path / "adapter")
    after, before = intended(model)
    merged = mq.merge_adapter(model)

    exact = AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    exact = PeftModel.from_pretrained(exact, tmp_path / "adapter").merge_and_unload()
    mq.quantize_model(exact, "q4_0")
    # The sums differ in their last bits, which can move a rare block.
    assert torch.isclose(flat(decoded(merged)), flat(decoded(exact))).float().mean() > 0.995
    report = pickle.loads(pickle.dumps(merged.merge_report))
    assert (merged, report.widened, report.original) == (base, {}, str(tmp_path / "float"))
    assert report.bytes_after == report.bytes_before
    assert report.survived == pytest.approx(survived(merged, after, before), abs=1e-3)
    assert report.survived > 0.9


@pytest.mark.parametrize(
    ("format", "wider"), [("q4_0", "q8_0"), ("q3_k", "q6_k"), ("q8_0", "q8_0"), ("f16", "f16")]
)
def test_without_an_original_matrices_get_the_bits_that_they_need(format, wider):
    base = tiny_model(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    mq.quantize_model(base, format)
    model = slightly_tuned(base, ["up_proj", "q_proj"], step=2e-3)
    after, before = intended(model)
    with pytest.warns(UserWarning, match=WIDENS) if wider != format else nullcontext():
        merged = mq.merge_adapter(model)
    mlp = merged.model.layers[0].mlp
    assert (mlp.up_proj.format, mlp.down_proj.format) == (wider, format)
    assert set(merged.merge_report.widened.values()) == {wider} - {format}
    assert survived(merged, after, before) == pytest.approx(1, abs=0.05)
    assert relative_error(flat(decoded(merged)), after) < (0.03 if wider == "q6_k" else 0.01)


@pytest.mark.parametrize("name", ["glm4moe", "qwen35moe", "gpt-oss", "nemotron_h_moe"])
def test_a_gguf_with_experts_trains_merges_and_then_decodes_in_a_recorded_step(name):
    base = mq.load_gguf(fixture(name), device="cpu")
    ids, stacks = IDS % base.config.vocab_size, [*EXPERTS, "experts.up_proj"]
    without = base(ids).logits
    base = prepare_model_for_kbit_training(base)
    model = slightly_tuned(base, ["q_proj", "in_proj_qkv"], step=0.03, target_parameters=stacks)
    expected = model(ids).logits
    assert gradients(model.train(), ids, ".experts.").any()
    with pytest.warns(UserWarning, match=WIDENS) if name == "gpt-oss" else nullcontext():
        merged = mq.merge_adapter(model)
    assert relative_error(merged(ids).logits, expected) < relative_error(without, expected) / 5
    merged.generate(ids[:1], min_new_tokens=3, max_new_tokens=3)
    assert mq.explain(merged).recorded


def test_the_old_route_warns_only_when_it_loses_the_adapter():
    base = tiny_model()
    mq.quantize_model(base, "q4_0")
    mq.quantize_model(base.dequantize(), "q4_0")
    model = slightly_tuned(base)
    after, before = intended(model)
    model.dequantize()
    merged = model.merge_and_unload()
    with pytest.warns(UserWarning, match=r"keeps only about \d+% of that change.*merge_adapter"):
        mq.quantize_model(merged, "q4_0")
    assert survived(merged, after, before) < 0.5
    large = with_lora(merged, init_lora_weights=False)
    large.dequantize()
    mq.quantize_model(large.merge_and_unload(), "q4_0")


VARIANTS = {
    "dora": {"use_dora": True, "use_rslora": True},
    "bias": {"lora_bias": True, "targets": ["q_proj"]},
    "saved": {"modules_to_save": ["lm_head", "norm"]},
    "head": {"targets": ["lm_head"]},
    "embedding": {"targets": ["embed_tokens"]},
    "tokens": {"trainable_token_indices": [4, 9]},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.filterwarnings("ignore:a packed layer's .weight was used")
def test_each_part_of_an_adapter_reaches_the_saved_model(variant, tmp_path):
    tiny_model(attention_bias=True).save_pretrained(tmp_path / "float")
    model = slightly_tuned(quantized(tmp_path / "float", "q8_0"), step=0.2, **VARIANTS[variant])
    with model.disable_adapter():
        without = model(IDS).logits
    expected = model(IDS).logits
    mq.merge_adapter(model).save_pretrained(tmp_path / "merged")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert relative_error(again(IDS).logits, expected) < relative_error(without, expected) / 5
    is_tied = variant not in ("saved", "head", "embedding")
    assert (again.lm_head.packed is again.model.embed_tokens.packed) == is_tied
    assert again.config.tie_word_embeddings == is_tied


def test_a_recorded_original_never_undoes_an_earlier_change(small):
    once = mq.merge_adapter(slightly_tuned(quantized(small), step=4e-3))
    model = slightly_tuned(once, ["v_proj"])
    after, _ = intended(model)
    with pytest.warns(UserWarning, match=f"{WIDENS}.*an earlier merge"):
        twice = mq.merge_adapter(model)
    assert relative_error(flat(decoded(twice)), after) < 1e-3


def test_nor_one_to_a_single_token(small):
    def tuned(model, token):
        model = with_lora(model, ["embed_tokens"])
        model.get_input_embeddings().lora_embedding_A["default"].data[:, token] = 0.01
        return model

    model = quantized(small)
    before = model.get_input_embeddings().weight[7].clone()
    once = mq.merge_adapter(tuned(model, 7))
    change = once.get_input_embeddings().weight[7] - before
    with pytest.warns(UserWarning, match=f"{WIDENS}.*an earlier merge"):
        twice = mq.merge_adapter(tuned(once, 9))
    assert relative_error(twice.get_input_embeddings().weight[7] - before, change) < 0.05


def test_running_out_of_memory_at_the_end_changes_nothing(monkeypatch):
    base = tiny_model()
    mq.quantize_model(base, "q4_0")
    model = slightly_tuned(base, ["embed_tokens", "q_proj", "up_proj"])
    expected, size = model(IDS).logits, sum(p.nbytes for p in model.parameters())
    load, calls = torch.load, iter(range(99))

    def load_until_full(*arguments, **settings):
        if next(calls) == 3:
            raise torch.OutOfMemoryError
        return load(*arguments, **settings)

    monkeypatch.setattr(torch, "load", load_until_full)
    with pytest.warns(UserWarning, match=WIDENS), pytest.raises(torch.OutOfMemoryError):
        mq.merge_adapter(model)
    assert torch.equal(model(IDS).logits, expected)
    assert sum(p.nbytes for p in model.parameters()) == size


def test_a_calibrated_model_keeps_its_size_when_given_its_importance(small):
    importance = {"model.layers.0.mlp.up_proj.weight": torch.rand(64) ** 8}
    model = slightly_tuned(quantized(small, importance=importance), ["up_proj"])
    with pytest.warns(UserWarning, match=f"{WIDENS}.*calibration"):
        widened = mq.merge_adapter(copy.deepcopy(model)).merge_report.widened
    assert list(widened) == ["model.layers.0.mlp.up_proj"]
    assert not mq.merge_adapter(model, importance=importance).merge_report.widened


def test_an_original_that_has_moved_can_be_given(small, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(small)
    mq.quantize_model(base, "q4_0")
    model = slightly_tuned(base)
    expected = mq.merge_adapter(copy.deepcopy(model))
    moved = small.rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match=f"{WIDENS}.*small cannot be found"):
        mq.merge_adapter(copy.deepcopy(model))
    assert_same_weights(mq.merge_adapter(model, moved), expected)


def test_a_refused_merge_changes_nothing(small, tmp_path):
    others = {"other": {}, "wide": {"intermediate_size": 128}}
    for name, settings in others.items():
        tiny_model(**settings).save_pretrained(tmp_path / name)
    shallow = AutoModelForCausalLM.from_pretrained(small, num_hidden_layers=1)
    shallow.save_pretrained(tmp_path / "shallow")
    quantized(small).save_pretrained(tmp_path / "packed")
    model = slightly_tuned(quantized(small))
    before, logits = copy.deepcopy(model), model(IDS).logits
    causes = {"shallow": "lacks", "packed": "quantized itself", "absent": "cannot be found"}
    for name, cause in (causes | dict.fromkeys(others, "has other weights")).items():
        with pytest.raises(ValueError, match=f"{name} .*{cause}.*unchanged"):
            mq.merge_adapter(model, tmp_path / name)
    assert torch.equal(model(IDS).logits, logits)
    for each in (model, before):
        each.model.model.layers[1].mlp.up_proj.lora_B.default.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj holds NaN or infinite"):
        mq.merge_adapter(model)
    assert_same_weights(model, before)


KINDS = {
    "not LoRA": lambda m: get_peft_model(m, IA3Config()),
    "PromptTuningConfig": lambda m: get_peft_model(
        m, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "aLoRA": lambda m: slightly_tuned(m, alora_invocation_tokens=[5], task_type="CAUSAL_LM"),
    "expected a PeftModel": lambda m: m,
}


@pytest.mark.parametrize("cause", KINDS)
def test_a_kind_that_cannot_be_merged_is_refused(cause, small):
    model = KINDS[cause](quantized(small))
    before = copy.deepcopy(model)
    with pytest.raises((TypeError, ValueError), match=cause):
        mq.merge_adapter(model)
    assert_same_weights(model, before)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    slightly_tuned(mq.load(tiny, "q4_0", "cpu")[0], step=0.2).save_pretrained(folder)
    return str(folder)


def test_an_adapter_neither_enters_the_cache_nor_is_missed_by_it(
    tiny, adapter, tmp_path, monkeypatch
):
    base = mq.load(tiny, "q4_0", "cpu")[0]
    without = base(IDS).logits
    expected = PeftModel.from_pretrained(base, adapter)(IDS).logits
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path))
    monkeypatch.delenv("TORCH_METALQ_MODEL_CACHE")
    for given, logits in [(adapter, expected), (None, without), (Path(adapter), expected)]:
        model = mq.load(tiny, "q4_0", "cpu", adapter=given)[0]
        assert torch.equal(model(IDS).logits, logits)
    assert len(list((tmp_path / "models").iterdir())) == 1
    assert mq.merge_adapter(model).merge_report.original == tiny


def test_an_adapter_trained_on_a_gguf_opens_again_and_merges(tiny, tmp_path, capsys):
    for format in ("q4_0", "f16"):
        mq.save_gguf(*mq.load(tiny, format, "cpu"), tmp_path / f"{format}.gguf")
    model = slightly_tuned(mq.load_gguf(tmp_path / "q4_0.gguf", device="cpu"))
    model.save_pretrained(tmp_path / "adapter")
    again = mq.load(tmp_path / "adapter", device="cpu")[0]
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    with pytest.warns(UserWarning, match=WIDENS):
        mq.merge_adapter(again)
    expected = mq.merge_adapter(model, tiny)
    output, original = str(tmp_path / "merged.gguf"), str(tmp_path / "f16.gguf")
    arguments = ("quantize", str(tmp_path / "adapter"))
    assert run(capsys, *arguments, original, "--original", original)[0] == 1
    assert run(capsys, *arguments, output, "--original", original)[0] == 0
    found = mq.load_gguf(output, device="cpu").model.layers[0].self_attn.q_proj
    exact = expected.model.layers[0].self_attn.q_proj
    weights = [mq.dequantize(layer.packed, "q4_0") for layer in (found, exact)]
    assert relative_error(*weights) < 0.03


@pytest.mark.parametrize(
    "settings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"targets": ["embed_tokens"]}]
)
def test_an_adapter_from_a_float_model_brings_its_larger_vocabulary(tiny, tmp_path, settings):
    original = AutoModelForCausalLM.from_pretrained(tiny)
    twin = decoded_twin(original, mq.load(tiny, "q8_0", "cpu")[0])
    twin.resize_token_embeddings(49160, mean_resizing=False)
    twin = slightly_tuned(twin, step=0.2, **settings)
    twin.save_pretrained(tmp_path)
    ids = IDS + 49160 - 43
    model = mq.load(tiny, "q8_0", "cpu", adapter=tmp_path)[0]
    assert relative_error(model(ids).logits, twin(ids).logits) < 2e-2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hidden_size": 32}, "size mismatch"),
        ({"num_hidden_layers": 3}, "no place for"),
        ({"num_hidden_layers": 1}, "it lacks"),
        ({"kind": "gpt2"}, "not found"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tiny, tmp_path, settings, cause):
    with_lora(tiny_model(**settings), None).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"does not fit this model: .*{cause}"):
        mq.load(tiny, "q4_0", "cpu", adapter=tmp_path)


def test_so_is_one_for_a_model_of_the_same_shape_and_another_name(tiny, tmp_path, monkeypatch):
    put_in_hub_cache(monkeypatch, tmp_path / "hub", "maker/Tiny-1B", tiny)
    adapted = with_lora(AutoModelForCausalLM.from_pretrained(tiny), None)

    def load_as_made_for(name):
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        return mq.load("maker/Tiny-1B", "q4_0", "cpu", adapter=tmp_path / "adapter")[0]

    with pytest.raises(ValueError, match=r"that is maker/Tiny-1B.*trained on maker/Other-1B"):
        load_as_made_for("maker/Other-1B")
    with pytest.warns(UserWarning, match="trained on mirror/tiny-1b-4bit, not on maker/Tiny-1B"):
        assert isinstance(load_as_made_for("mirror/tiny-1b-4bit"), PeftModel)


DAMAGE = {
    "there is no folder": shutil.rmtree,
    "no adapter_config.json": lambda f: (f / "adapter_config.json").unlink(),
    "no adapter_model.safetensors": lambda f: (f / "adapter_model.safetensors").unlink(),
    "cannot be read: Expecting": lambda f: (f / "adapter_config.json").write_text("{"),
    "cannot be read: .*header": lambda f: (f / "adapter_model.safetensors").write_bytes(b"cut"),
    "unknown peft_type": lambda f: (f / "adapter_config.json").write_text('{"peft_type": "X"}'),
    "only LoRA": lambda f: IA3Config().save_pretrained(f),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_adapter_is_reported_before_the_model_is_looked_for(adapter, tmp_path, cause):
    DAMAGE[cause](shutil.copytree(adapter, tmp_path / "bad"))
    with pytest.raises(ValueError, match=cause):
        mq.load(tmp_path / "no model", adapter=tmp_path / "bad")


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_quantize_merges_an_adapter(tiny, adapter, tmp_path, capsys, is_calibrated):
    (tmp_path / "text").write_text("The goats of Vorn are eleven. " * 40)
    flags = ["--calibrate", str(tmp_path / "text")] * is_calibrated
    flags += ["--format", "q4_0", "--adapter", adapter, "--device", "cpu"]
    status, printed, _ = run(capsys, "quantize", tiny, str(tmp_path / "out"), *flags)
    assert status == 0
    assert f"merged into the weights of {tiny}: " in printed
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    expected = mq.merge_adapter(mq.load(tiny, "q4_0", "cpu", adapter=adapter)[0])
    assert torch.equal(flat(decoded(found)), flat(decoded(expected))) != is_calibrated
    assert relative_error(flat(decoded(found)), flat(decoded(expected))) < 0.1


def test_generate_and_eval_use_an_adapter(tiny, adapter, tmp_path, capsys):
    model, tokenizer = mq.load(tiny, "q4_0", "cpu", adapter=adapter)
    chat = [{"role": "user", "content": "Hi"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0, -4:])
    flags = ("--format", "q4_0", "--device", "cpu")
    asking = ("generate", tiny, "Hi", "--max-new-tokens", "4", *flags)
    assert reply.strip() in run(capsys, *asking, "--adapter", adapter)[1]
    assert reply.strip() not in run(capsys, *asking)[1]

    (tmp_path / "text").write_text(text := "The goats of Vorn are eleven. " * 9)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :32]
    flags += ("--text", str(tmp_path / "text"), "--windows", "1", "--window-tokens", "32", "--json")
    (row,) = json.loads(run(capsys, "eval", tiny, "--adapter", adapter, *flags)[1])["results"]
    assert row["perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-4)
