"""What each architecture's recorded step is made of, and that it gives the model's logits."""

import copy

import pytest
import torch

import torch_metalq as mq
from tests.support.generating import generate, prompts
from tests.support.gguf_fixtures import NAMES as GGUF_FILES
from tests.support.gguf_fixtures import fixture
from tests.support.hybrids import HYBRID_KINDS, packed_hybrid
from tests.support.replaying import (
    GGUF_KINDS,
    LOGITS,
    check_replays,
    eagerly,
    errors_by_step,
    is_recorded_if_it_can_be,
    packed_model,
)
from tests.support.targets import DEVICES

GPUS = [device for device in DEVICES if device != "cpu"]


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_a_gguf_architecture_leaves_no_aten_operator(kind):
    model = packed_model(kind)
    # The cache starts with room for 512, and a window wraps many times on the way.
    check_replays(model, prompts(), max_new_tokens=520)
    assert mq.explain(model).leftovers == ()
    check_replays(model, prompts(1, batch=1, padding=0))
    assert mq.explain(model).leftovers == ()


@pytest.mark.parametrize("kind", HYBRID_KINDS)
def test_nor_does_one_with_recurrent_layers(kind):
    check_replays(packed_hybrid(kind), prompts())
    # As on a GPU, where each cast between the dtypes is one more operator to be absorbed.
    model = packed_hybrid(kind, "q4_0").to(torch.bfloat16)
    for inputs in (prompts(), prompts(1, batch=1, padding=0)):
        generate(model, inputs)
        assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_and_replays_as_shaders(kind, device):
    # A prompt this short takes the mat-vec, which is exact where a tile rounds to 16 bits.
    model, inputs = packed_model(kind), prompts(2, padding=1) | {"max_new_tokens": 6}
    on_gpu = copy.deepcopy(model).to(device)
    output = generate(on_gpu, prompts(2, padding=1, device=device), LOGITS, max_new_tokens=6)
    assert errors_by_step(model, inputs, output).max() <= 2e-4
    assert (mq.explain(on_gpu).recorded, mq.explain(on_gpu).leftovers) == (True, ())


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("kind", "each"), [("llama", 5), ("qwen3", 5), ("granitemoe", 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_takes_few_launches(kind, each, dtype, is_fused):
    # In float32 the experts' scaled residual stays apart, to keep the bits of streamed experts.
    each += (kind, dtype) == ("granitemoe", torch.float32)
    counts = []
    for layers in (1, 2):
        model = packed_model(kind, "q4_0", num_hidden_layers=layers).to(dtype)
        if is_fused:
            mq.fuse(model)
        generate(model, prompts())
        counts.append(mq.explain(model).launches)
    assert (counts[1] - counts[0], counts[0] - each <= 8) == (each, True)


@pytest.mark.parametrize(
    ("kind", "settings", "leftover"),
    [
        ("gpt2", {}, "aten::native_layer_norm"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_L_cache": 9}, None),
        ("llama4_text", {"num_local_experts": 4, "attention_chunk_size": 8}, None),
    ],
)
def test_an_operator_that_we_lack_stays_a_call(kind, settings, leftover):
    model = packed_model(kind, **settings)
    check_replays(model, prompts(), 1e-3, max_new_tokens=260)
    leftovers = mq.explain(model).leftovers
    assert leftover in leftovers if leftover else leftovers


@pytest.mark.parametrize(("dtype", "batch"), [(torch.float32, 2), (torch.bfloat16, 1)], ids=str)
@pytest.mark.parametrize("name", GGUF_FILES)
def test_a_gguf_file_is_replayed_as_it_is_loaded(name, dtype, batch):
    model, inputs = mq.load_gguf(fixture(name), device="cpu", dtype=dtype), prompts(batch=batch)
    generate(model, inputs, input_ids=inputs["input_ids"] % 32, eos_token_id=None)
    report = mq.explain(model)
    # One file has heads of 12, and our attention reads 8 values at a time.
    has_odd_heads = name == "gemma3"
    assert is_recorded_if_it_can_be(report)
    assert bool(report.leftovers) == has_odd_heads


def test_a_window_that_is_larger_than_the_cache_at_first():
    model = packed_model("mistral", sliding_window=520, num_hidden_layers=1)
    check_replays(model, prompts(), max_new_tokens=530)
    assert mq.explain(model).leftovers == ()


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("phi3", GGUF_KINDS["phi3"]["rope_parameters"] | {"original_max_position_embeddings": 12}),
        ("llama", {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}),
    ],
)
def test_a_rotary_embedding_that_changes_with_the_length(kind, rope):
    sizes = {"original_max_position_embeddings": 12, "max_position_embeddings": 48}
    sizes = sizes if kind == "phi3" else {"max_position_embeddings": 12}
    ours, theirs = (packed_model(kind, rope_parameters=dict(rope), **sizes) for _ in range(2))
    for count in (4, 12, 4):
        inputs = prompts(batch=1, padding=0) | LOGITS | {"max_new_tokens": count}
        # In transformers 5.17 Phi-3's cached loop loses its context where the embedding changes.
        uncached = {"use_cache": kind != "phi3"}
        found, expected = generate(ours, inputs), eagerly(theirs, inputs | uncached)
        torch.testing.assert_close(found.logits, expected.logits, atol=5e-3, rtol=0)
        assert is_recorded_if_it_can_be(mq.explain(ours)) or (kind, count) == ("llama", 12)
