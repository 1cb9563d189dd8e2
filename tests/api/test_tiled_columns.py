"""A Qwen3.5 file reorders `out_proj`'s columns by heads, which a long block cannot follow."""

import copy
import json
import pickle
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.adapters import slightly_tuned
from tests.support.gguf_fixtures import (
    IDS,
    contents,
    error,
    fixture,
    logits_of,
    tensor_source,
    write_gguf,
)
from tests.support.llama_cpp_runs import llama_cpp_logits, perplexity
from tests.support.models import fill_repeatably, tiny_model
from tests.support.references import ggml_decode
from tests.support.targets import DEVICES, parametrize

LAYER, TENSOR = "model.layers.0.linear_attn.out_proj", "blk.0.ssm_out.weight"
# The CPU rounds activations for block formats.
ROUNDED = 2e-2


def build(head=32):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 256 // head}
    sizes = {"linear_key_head_dim": head, "linear_value_head_dim": head, "vocab_size": 64}
    kinds = ["linear_attention", "full_attention"]
    model = fill_repeatably(tiny_model("qwen3_5_text", layer_types=kinds, **heads, **sizes))
    # Large norms make attention so sharp that it magnifies any rounding.
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "linear_attn.norm" not in name:
            parameter.data.log_().mul_(0.2)
    return model


def save(model, path):
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen35")), path)
    return path


def load(path, device="cpu"):
    return mq.load_gguf(path, device=device, dtype=torch.float32)


def packed_file(folder, format):
    """As llama-quantize would write it, and the float model of the values that it then holds."""
    keys, tensors = contents(save(build(), folder / "float.gguf"))
    weight = tensors[TENSOR].load()
    blocks = mq.quantize(weight, format)
    for name, source in {
        "packed": tensor_source(TENSOR, blocks, mq.FORMATS[format].ggml_type, weight.shape),
        "twin": tensor_source(TENSOR, ggml_decode(blocks, format)),
    }.items():
        write_gguf(folder / f"{name}.gguf", keys, list((tensors | {TENSOR: source}).values()))
    return folder / "packed.gguf", load(folder / "twin.gguf")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return packed_file(tmp_path_factory.mktemp("tiled"), "q4_k")


@pytest.fixture
def model(source):
    return load(source[0])


@pytest.fixture
def twin(source):
    return copy.deepcopy(source[1])


@parametrize("device", DEVICES)
def test_long_blocks_stay_as_the_file_has_them(device, source, twin):
    model = load(source[0], device)
    stored = contents(source[0])[1][TENSOR].load()
    assert torch.equal(model.get_submodule(LAYER).packed.cpu(), stored)
    assert error(logits_of(model), logits_of(twin)) < ROUNDED


def test_short_blocks_move_and_leave_a_plain_layer(tmp_path):
    path, twin = packed_file(tmp_path, "q5_0")
    model = load(path)
    found = ggml_decode(model.get_submodule(LAYER).packed, "q5_0")
    assert torch.equal(found, twin.get_submodule(LAYER).weight)
    model.save_pretrained(tmp_path / "folder")
    stated = json.loads((tmp_path / "folder/config.json").read_text())["quantization_config"]
    assert (stated["format_version"], "tilings" in stated) == (1, False)


@pytest.mark.filterwarnings("ignore:a packed layer's .weight")
def test_the_weight_has_the_models_order(model, twin):
    layer, expected = model.get_submodule(LAYER), twin.get_submodule(LAYER).weight
    torch.testing.assert_close(layer.weight.detach().clone(), expected.detach())
    torch.testing.assert_close(layer.weight[5].clone(), expected[5].detach())
    x = torch.randn(3, 256)
    assert torch.equal(F.linear(x, layer.weight), layer(x))
    assert error(layer(x), x @ expected.T) < ROUNDED
    with pytest.raises(ValueError, match="cannot take"):
        mq.QuantLinear(256, 64, format="q4_k").weight = layer.weight


def test_replayed_steps_give_the_float_models_logits(model, twin):
    settings = {"max_new_tokens": 8, "eos_token_id": None, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    found = model.generate(IDS[:, :4], **settings)
    assert mq.explain(model).recorded
    expected = twin(found.sequences).logits[0, 3:-1]
    assert error(torch.cat(found.logits), expected) < ROUNDED


def test_it_survives_copies_a_folder_and_fusion(model, tmp_path):
    expected = logits_of(model)
    model.save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (stated["format_version"], stated["tilings"]) == (2, {f"{LAYER}.weight": [2, 4]})
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(loaded))):
        assert torch.equal(logits_of(other), expected)
    mq.fuse(model)
    assert error(logits_of(model), expected) < ROUNDED


@pytest.mark.parametrize(
    ("tilings", "message"),
    [
        ({f"{LAYER}.weight": [2, 0]}, "two positive counts"),
        ([2, 4], "two positive counts"),
        ({f"{LAYER}.weight": [2, 3]}, "2 groups of 3 heads"),
        ({"model.norm.weight": [2, 4]}, "model.norm.weight is said to be tiled"),
    ],
)
def test_a_folders_damaged_tilings_are_named(tilings, message, model, tmp_path):
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["tilings"] = tilings
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_state_dict_fits_only_a_layer_of_the_same_order(model, source):
    load(source[0]).load_state_dict(model.state_dict())
    tiled, plain = model.get_submodule(LAYER), mq.QuantLinear(256, 64, False, format="q4_k")
    for giver, taker in ((tiled, plain), (plain, tiled)):
        with pytest.raises(RuntimeError, match="columns in another order"):
            taker.load_state_dict(giver.state_dict())


def test_dequantizing_puts_the_columns_back(model, twin):
    torch.testing.assert_close(model.dequantize().state_dict(), twin.state_dict())
    for each in (model, twin):
        mq.quantize_model(each, "q8_0")
    assert error(logits_of(model), logits_of(twin)) < ROUNDED


def test_an_adapter_sees_the_models_order(model, twin):
    plain = logits_of(twin)
    for each in (model, twin):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["out_proj"], init_lora_weights=False)
        peft.get_peft_model(each, settings)
        each.get_submodule(LAYER).lora_B["default"].weight.data.mul_(20)
    assert error(logits_of(model), logits_of(twin)) < ROUNDED < 0.2 < error(plain, logits_of(twin))


@pytest.mark.parametrize("has_original", [True, False])
@pytest.mark.filterwarnings("ignore:.*get more bits")
def test_a_merge_puts_the_change_in_the_files_order(model, source, has_original):
    before = model.get_submodule(LAYER).weight.clone()
    adapted = slightly_tuned(model, ["out_proj"], step=0.1)
    change = model.get_submodule(LAYER).get_delta_weight("default")
    merged = mq.merge_adapter(adapted, source[0].with_name("float.gguf") if has_original else None)
    layer = merged.get_submodule(LAYER)
    assert layer.format == ("q4_k" if has_original else "q8_0")
    assert ((layer.weight - before) * change).sum() / change.square().sum() > 0.9


def test_exporting_it_again_keeps_the_bytes(model, source, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = contents(save(model, tmp_path / "a.gguf"))[1][TENSOR]
    assert torch.equal(found.load(), contents(source[0])[1][TENSOR].load())


@pytest.mark.parametrize(
    ("format", "head", "stored", "loss"),
    [
        ("q4_0", 32, "q4_0", 0),
        ("q4_k", 32, "q4_1", 1e-3),
        ("q5_k", 32, "q5_1", 1e-3),
        ("q6_k", 32, "q8_0", 6e-3),
        ("q4_k", 16, "f16", 3e-4),
    ],
)
def test_our_own_packing_is_exported_with_little_loss(format, head, stored, loss, tmp_path):
    model = build(head)
    mq.quantize_model(model, "q8_0", overrides={"out_proj": format})
    with warnings.catch_warnings(record=True, action="always") as caught:
        path = save(model, tmp_path / "a.gguf")
    notices = [each for each in caught if f"({format} to {stored})" in str(each.message)]
    assert len(notices) == (stored != format)

    layer = load(path).get_submodule(LAYER)
    before = ggml_decode(model.get_submodule(LAYER).packed, format)
    assert layer.format == stored
    assert error(ggml_decode(layer.packed, stored), before) <= loss
    ids = torch.randint(64, (1, 200), generator=torch.Generator().manual_seed(0))
    ours, theirs = model(ids).logits[0].detach(), llama_cpp_logits(path, ids[0], widen=False)
    assert error(ours, theirs) < 0.1
    assert perplexity(ours, ids[0]) == pytest.approx(perplexity(theirs, ids[0]), rel=1e-2)


@parametrize("device", DEVICES)
def test_reordering_costs_a_recorded_step_no_launch(device, source, tmp_path):
    reports, ids = [], IDS.to(device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 4}
    # The second's blocks lie within a head, so they are put back as it loads.
    for path in (source[0], packed_file(tmp_path, "q8_0")[0]):
        model = load(path, device)
        output = model.generate(**inputs, output_logits=True, return_dict_in_generate=True)
        reports.append((mq.explain(model), "tiling" in repr(model.get_submodule(LAYER))))
        # With gradients, transformers' own code calls the layer.
        exact = model(output.sequences[:, :-1]).logits[:, -1].detach()
        assert error(output.logits[-1].cpu(), exact.cpu()) < ROUNDED
    assert [is_tiled for _, is_tiled in reports] == [True, False]
    assert reports[0][0] == reports[1][0]
    assert (reports[0][0].recorded, reports[0][0].leftovers) == (True, ())
