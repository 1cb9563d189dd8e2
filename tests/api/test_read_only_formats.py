"""GGUF files in the formats that have no encoder, and the scale tensors that come with NVFP4."""

import copy
import pickle
import shutil
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.gemma4 import packed_gemma4
from tests.support.gguf_fixtures import (
    IDS,
    contents,
    error,
    fixture,
    logits_of,
    tensor_source,
    write_gguf,
)
from tests.support.llama_cpp_runs import llama_cpp_logits
from tests.support.models import tiny_model
from tests.support.references import ggml_decode, random_weight
from tests.support.targets import DEVICES, parametrize

# The CPU rounds activations for block formats.
ROUNDED = 2e-2
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
EXPERTS |= {"norm_topk_prob": True}
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HEADS |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
SIZES = {"intermediate_size": 128, "tie_word_embeddings": False}
# No rounding can change a choice of all the experts.
MODELS = {
    "llama": lambda: tiny_model(**SIZES),
    "qwen3moe": lambda: tiny_model("qwen3_moe", **SIZES | EXPERTS),
    "qwen35": lambda: tiny_model(
        "qwen3_5_text", layer_types=["linear_attention", "full_attention"], **SIZES | HEADS
    ),
    "gemma4-moe": lambda: packed_gemma4(
        "26b-a4b", 2, top_k_experts=4, moe_intermediate_size=64
    ).dequantize(),
}
UP, DOWN = "blk.0.ffn_up_exps", "blk.0.ffn_down_exps"


def load(path, device="cpu", **settings):
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DeprecationWarning)
        return mq.load_gguf(path, device=device, **{"dtype": torch.float32} | settings)


def saved(model, path):
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen35")), path)
    return contents(path)


def write(path, keys, tensors):
    write_gguf(path, keys, list(tensors.values()))
    return path


def blocks_like(name, shape, format):
    packed = random_weight(torch.Size(shape[:-1]).numel(), shape[-1], format)
    kind = mq.FORMATS[format].ggml_type
    return tensor_source(name, packed.view(*shape[:-1], -1), kind, shape)


def as_converted(name, folder):
    """As from NVIDIA's checkpoints: large values in the blocks, and small scales beside them."""
    keys, tensors = saved(MODELS[name](), folder / "float.gguf")
    for tensor, source in list(tensors.items()):
        stem, shape = tensor.removesuffix(".weight"), tuple(source.shape)
        is_matrix = len(shape) > 1 and not stem.endswith(("embd", "gate_inp", "conv1d"))
        if not is_matrix or shape[-1] % 64:
            continue
        stems = [stem]
        if "gate_up" in tensors.pop(tensor).name:
            stems = [stem.replace("gate_up", part) for part in ("gate", "up")]
            shape = (shape[0], shape[1] // 2, shape[2])
        for stem in stems:
            tensors[f"{stem}.weight"] = blocks = blocks_like(f"{stem}.weight", shape, "nvfp4")
            blocks.load().view(-1, 36)[:, :4].random_(0x68, 0x7F)
            for kind in (f"{stem}.scale", f"{stem}.input_scale"):
                tensors[kind] = tensor_source(kind, 3e-5 * (1 + 2 * torch.rand(shape[:-2] or 1)))
    return keys, tensors


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, source in expected.items():
        assert (found[name].ggml_type, *found[name].shape) == (source.ggml_type, *source.shape)
        assert torch.equal(found[name].load(), source.load()), name


def assert_survives_storing(model, folder):
    expected, emptied = logits_of(model), copy.deepcopy(model)
    for parameter in emptied.parameters():
        parameter.data.zero_()
    emptied.load_state_dict(model.state_dict())
    model.save_pretrained(folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    for other in (emptied, loaded, pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits_of(other), expected)
    return loaded


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def sparse(tmp_path):
    return as_converted("qwen3moe", tmp_path)


@parametrize("format", ["iq1_s", "iq1_m", "q1_0", "nvfp4"])
def test_a_file_stays_packed_and_is_stored_as_it_came(format, path, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    model = tiny_model("qwen3_moe", **EXPERTS | sizes, num_hidden_layers=1)
    keys, floats = saved(model, path)
    tensors = dict(floats)
    for name, source in tensors.items():
        if len(source.shape) > 1 and "gate_inp" not in name:
            tensors[name] = blocks_like(name, source.shape, format)
            floats[name] = tensor_source(name, ggml_decode(tensors[name].load(), format))
    model = load(write(path, keys, tensors))
    assert (
        set(model.model.layers[0].mlp.experts.formats.values())
        == {model.lm_head.format}
        == {format}
    )
    twin = load(write(tmp_path / "twin.gguf", keys, floats))
    assert error(logits_of(model), logits_of(twin)) < ROUNDED
    loaded = assert_survives_storing(model, tmp_path / "folder")
    assert_same_tensors(saved(loaded, tmp_path / "again.gguf")[1], tensors)


@parametrize("name", list(MODELS))
def test_scales_act_as_in_llama_cpp_and_are_kept(name, path, tmp_path):
    keys, tensors = as_converted(name, tmp_path)
    model = load(write(path, keys, tensors))
    loaded = assert_survives_storing(model, tmp_path / "folder")
    assert_same_tensors(saved(loaded, tmp_path / "again.gguf")[1], tensors)
    # The weights are widened for it, and it applies the scale tensors itself.
    expected = llama_cpp_logits(shutil.copy(path, tmp_path / "wide.gguf"), IDS[0])
    # Its GELU is a table of float16.
    assert error(model.dequantize()(IDS).logits[0], expected) < (5e-3 if "gemma" in name else 1e-4)


@parametrize("device", DEVICES)
def test_fused_and_recorded_steps_apply_scales_before_float16_overflows(device, sparse, path):
    model = load(write(path, *sparse), device, dtype=torch.float16)
    mq.fuse(model)
    settings = {"max_new_tokens": 3, "eos_token_id": None, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    found = model.generate(IDS[:, :4].to(device), **settings)
    assert mq.explain(model).recorded
    expected = load(path).dequantize()(found.sequences.cpu()).logits[0, 3:-1]
    assert error(torch.cat(found.logits).cpu(), expected) < ROUNDED


@parametrize("missing", [(), (f"{UP}.scale", f"{UP}.input_scale")])
def test_streamed_experts_get_their_scales(missing, sparse, path):
    keys, tensors = sparse
    write(path, keys, {name: each for name, each in tensors.items() if name not in missing})
    assert torch.equal(logits_of(load(path, expert_budget="50%")), logits_of(load(path)))


def test_a_part_that_is_converted_takes_its_scale_along(sparse, path):
    keys, tensors = sparse
    expected = logits_of(load(write(path, keys, tensors)))
    blocks, scales = (tensors.pop(f"{UP}.{kind}").load() for kind in ("weight", "scale"))
    del tensors[f"{UP}.input_scale"]
    values = ggml_decode(blocks, "nvfp4") * scales[:, None, None]
    tensors[UP] = tensor_source(f"{UP}.weight", values)
    with pytest.warns(UserWarning, match="these are converted"):
        model = mq.load_gguf(write(path, keys, tensors), device="cpu")
    assert error(logits_of(model), expected) < ROUNDED


def test_gemmas_own_factors_join_the_scales_in_a_file(path, tmp_path):
    keys, tensors = as_converted("gemma4-moe", tmp_path)
    model, factors = load(write(path, keys, tensors)), torch.tensor([0.5, 1, 2, 3])
    model.model.layers[0].router.per_expert_scale.data.mul_(factors)
    found = saved(model, path)[1][f"{DOWN}.scale"].load()
    assert torch.equal(found, tensors[f"{DOWN}.scale"].load() * factors)


def test_scales_for_an_eight_bit_cache_change_nothing(sparse, path):
    keys, tensors = sparse
    expected = logits_of(load(write(path, keys, tensors)))
    for name in ("blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"):
        tensors[name] = tensor_source(name, torch.tensor([0.1]))
    assert torch.equal(logits_of(load(write(path, keys, tensors))), expected)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (f"{UP}.scale", [1.0], f"{UP}.scale should hold a float for each of the 4 matrices"),
        (f"{UP}.scale", [1, 1, torch.nan, 1], f"{UP}.scale holds NaN"),
        ("token_embd.scale", [1.0], "nothing in the model takes .*token_embd.scale"),
    ],
)
def test_a_scale_that_cannot_be_honoured_is_named(name, values, message, sparse, path):
    keys, tensors = sparse
    with pytest.raises(ValueError, match=message):
        load(write(path, keys, tensors | {name: tensor_source(name, torch.tensor(values))}))


def test_rows_with_scales_that_no_file_can_hold_are_refused(sparse, path):
    model = load(write(path, *sparse))
    model.lm_head.packed[3, -8] ^= 1
    with pytest.raises(ValueError, match=r"one scale for all the rows of output\.weight"):
        saved(model, path)


@parametrize("format", ["iq1_s", "iq1_m", "q1_0", "nvfp4", "nvfp4_scaled"])
@pytest.mark.filterwarnings("ignore:the override")
def test_nothing_is_quantized_to_one(format, tmp_path):
    # Its widths fit only some of them.
    model, message = tiny_model(), f"{format} can be read but has no encoder"
    model.save_pretrained(tmp_path)
    for attempt in (
        lambda: mq.quantize(torch.ones(2, 256), format),
        lambda: mq.quantize_model(model, format),
        lambda: mq.quantize_model(model, "q4_0", overrides={"up_proj": format}),
        lambda: AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=mq.MetalQConfig(format)
        ),
    ):
        with pytest.raises(ValueError, match=message):
            attempt()
    assert all(parameter.is_floating_point() for parameter in model.parameters())
