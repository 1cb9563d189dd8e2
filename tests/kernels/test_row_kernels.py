"""Dequantising and gathering equal ggml's decoder, bit for bit, on every target."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.references import bits, ggml_decode, random_bytes
from tests.support.targets import (
    CPU_TARGETS,
    DTYPES,
    SHADER_TARGETS,
    TARGETS,
    UNLIKE_FORMATS,
    parametrize,
    plans,
)

FORMATS = list(mq.FORMATS)
ID_DTYPES = [torch.int32, torch.int64]


def dtypes_for(format):
    return DTYPES if format in UNLIKE_FORMATS else DTYPES[:1]


@parametrize("target", TARGETS)
@parametrize("format, dtype", [(f, t) for f in FORMATS for t in dtypes_for(f)])
@settings(max_examples=5)
@given(rows=st.integers(1, 9), values=st.integers(1, 2200), seed=st.integers(0, 2**31))
def test_dequantize_random_bytes(target, format, dtype, rows, values, seed):
    torch.manual_seed(seed)
    for width in (values, 1056):
        packed = random_bytes(rows, -(-width // mq.FORMATS[format].block_size), format)
        expected = ggml_decode(packed, format).to(dtype)
        assert torch.equal(bits(target.dequantize(packed, format, dtype)), bits(expected))


@parametrize("target", TARGETS)
def test_dequantize_keeps_leading_dimensions_and_reads_views(target):
    stack = random_bytes(24, 3, "q4_0").view(2, 3, 4, -1)
    for packed in (stack, stack[0, 0, 0], stack[:, 1], stack[..., 1:3, 18:], stack.transpose(0, 2)):
        assert torch.equal(target.dequantize(packed, "q4_0"), ggml_decode(packed, "q4_0"))
    assert target.dequantize(stack[:0], "q4_0").shape == (0, 3, 4, 96)


@parametrize(
    "target, format, dtype, id_dtype",
    [
        (target, format, *types)
        for target in TARGETS
        for _, format, *types in plans([None], [None], DTYPES, ID_DTYPES)
        # On the fake device it is the shader that the simulator has run in every format.
        if format in UNLIKE_FORMATS or target.device != "mps" or not target.is_rationed
    ],
)
def test_embedding_gathers_rows(target, format, dtype, id_dtype):
    packed = random_bytes(61, 35, format)
    table = ggml_decode(packed, format).to(dtype)
    grid = torch.tensor([[60, 0, 7], [7, 33, 1]], dtype=id_dtype)
    for ids in (grid, grid.T, grid[1, 1], grid[:, :0]):
        rows = target.embedding(ids, packed, format, dtype)
        assert torch.equal(bits(rows), bits(table[ids.long()]))


BAD_IDS = [-1, 61, 2**32, 2**32 + 5, -(2**63)]


@parametrize("target", SHADER_TARGETS)
def test_a_gpu_gives_nan_for_an_id_out_of_range(target):
    packed = random_bytes(61, 3, "q4_0")
    rows = target.embedding(torch.tensor([3, *BAD_IDS, 60]), packed, "q4_0")
    assert rows[1:-1].isnan().all()
    assert torch.equal(rows[[0, -1]], ggml_decode(packed[[3, 60]], "q4_0"))
    assert target.embedding(torch.tensor([0]), packed[:0], "q4_0").isnan().all()


@parametrize("target", CPU_TARGETS)
@parametrize("bad", BAD_IDS)
def test_the_cpu_raises_for_an_id_out_of_range(target, bad):
    with pytest.raises(IndexError, match=rf"{bad}\b.*\b61\b"):
        target.embedding(torch.tensor([3, bad]), random_bytes(61, 3, "q4_0"), "q4_0")
