"""Models that are not decoder LLMs, and GPT-2's Conv1D."""

import copy
import pickle

import pytest
import torch
import transformers

import torch_metalq as mq
from tests.support.models import decoded_twin, tiny_model
from tests.support.references import relative_error
from tests.support.targets import DEVICES, parametrize

IDS = torch.arange(3, 27).view(2, -1)
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
BOTH_STACKS = {
    "vocab_size": 99,
    "d_model": 64,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 96 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
}
T5 = {"vocab_size": 99, "d_model": 64, "d_ff": 96, "d_kv": 32, "num_layers": 2, "num_heads": 2}
IMAGES = {**ENCODER, "image_size": 32, "patch_size": 8}
SOUND = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}

# The class, its config, and its inputs' shapes or values.
CASES = {
    "bert": ("BertForMaskedLM", {**ENCODER, "vocab_size": 99}, {"input_ids": IDS}),
    "deberta": (
        "DebertaV2Model",
        {**ENCODER, "vocab_size": 99, "relative_attention": True},
        {"input_ids": IDS},
    ),
    "t5": ("T5ForConditionalGeneration", T5, {"input_ids": IDS, "decoder_input_ids": IDS}),
    "bart": ("BartForConditionalGeneration", BOTH_STACKS, {"input_ids": IDS}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**BOTH_STACKS, "max_source_positions": 10},
        {"input_features": (2, 80, 20), "decoder_input_ids": IDS},
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", {**ENCODER, **SOUND}, {"input_values": (2, 400)}),
    "vit": ("ViTForImageClassification", IMAGES, {"pixel_values": (2, 3, 32, 32)}),
    "siglip": ("SiglipVisionModel", IMAGES, {"pixel_values": (2, 3, 32, 32)}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 99, "n_embd": 64, "n_layer": 2, "n_head": 2},
        {"input_ids": IDS},
    ),
}


def build(kind):
    name, settings, inputs = CASES[kind]
    model_class = getattr(transformers, name)
    inputs = {k: torch.randn(v) if isinstance(v, tuple) else v for k, v in inputs.items()}
    return model_class(model_class.config_class(**settings)).eval(), inputs


def output(model, inputs):
    with torch.no_grad():
        return model(**{k: v.to(model.device) for k, v in inputs.items()})[0].cpu()


@parametrize("kind", CASES)
@pytest.mark.filterwarnings("ignore:.*used as a tensor")
def test_patched_loaded_and_reloaded_models_match_the_decoded_twin(kind, tmp_path):
    original, inputs = build(kind)
    original.save_pretrained(tmp_path / "float")
    model = copy.deepcopy(original)
    report = mq.quantize_model(model, "q8_0")
    assert sum(layer.format is not None for layer in report.layers) >= 0.7 * len(report.layers)
    expected = output(model, inputs)
    assert relative_error(expected, output(decoded_twin(original, model), inputs)) < 2e-2

    model.save_pretrained(tmp_path / "packed")
    for folder, config in (("float", mq.MetalQConfig("q8_0")), ("packed", None)):
        again = type(model).from_pretrained(tmp_path / folder, quantization_config=config)
        assert torch.equal(output(again, inputs), expected)


def test_layers_that_transformers_keeps_in_float32_still_compute_in_it(tmp_path):
    original, _ = build("t5")
    original.save_pretrained(tmp_path / "float")
    settings = {"dtype": torch.float16, "quantization_config": mq.MetalQConfig("q8_0")}
    model = type(original).from_pretrained(tmp_path / "float", **settings)
    model.save_pretrained(tmp_path / "packed")
    for each in (model, type(original).from_pretrained(tmp_path / "packed", dtype=torch.float16)):
        mlp = each.encoder.block[0].layer[1].DenseReluDense
        assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)
        assert each(IDS, decoder_input_ids=IDS).logits.isfinite().all()


@parametrize("device", DEVICES)
def test_conv1d_keeps_its_class_and_shape_and_takes_importance(device):
    original = tiny_model("gpt2")
    model, key = copy.deepcopy(original), "transformer.h.0.mlp.c_fc.weight"
    importance = torch.rand(64) ** 4
    mq.quantize_model(model, "q4_0", importance={key: importance})
    layer = pickle.loads(pickle.dumps(model.transformer.h[0].mlp.c_fc)).to(device)
    assert isinstance(layer, transformers.Conv1D)
    assert layer.weight.shape == (64, 256)
    rows = original.get_parameter(key).T
    assert torch.equal(layer.packed.cpu(), mq.quantize(rows, "q4_0", importance))
    x, twin = torch.randn(2, 3, 64), decoded_twin(original, model).transformer.h[0].mlp.c_fc
    assert relative_error(layer(x.to(device)), twin(x)) < 1e-2
