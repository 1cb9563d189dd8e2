"""The format table, the checks on a weight, and the encoders in plain PyTorch, against ggml."""

import ctypes
import json
from pathlib import Path

import gguf
import pytest
import torch

import torch_metalq as mq
from tests.support.references import (
    bits,
    ggml_decode,
    ggml_encode,
    ggml_type,
    random_bytes,
    relative_error,
)
from tests.support.targets import DEVICES, DTYPES, ENCODED_FORMATS, parametrize
from torch_metalq._formats import BY_GGML_TYPE, check_encodable, decode
from torch_metalq._formats.encoding import ROUND_TO_NEAREST

CASTS = ["f16", "bf16"]


# The gguf package lacks Q2_0, and a scaled row is our own.
@parametrize("format", [name for name in mq.FORMATS if name not in ("q2_0", "nvfp4_scaled")])
def test_the_table_agrees_with_ggml(format):
    row = mq.FORMATS[format]
    assert row.ggml_type == ggml_type(format)
    assert (row.block_size, row.block_bytes) == gguf.GGML_QUANT_SIZES[ggml_type(format)]


def test_names_are_case_insensitive():
    assert mq.FORMATS["Q4_0"] is mq.FORMATS.get("Q4_0") is mq.FORMATS["q4_0"]
    assert "BF16" in mq.FORMATS
    assert mq.FORMATS["q4_0"].bits_per_weight == 4.5
    weight = torch.randn(2, 32)
    assert torch.equal(mq.quantize(weight, "Q8_0"), mq.quantize(weight, "q8_0"))


def test_q2_0_decodes_as_recorded_from_ggml():
    blocks = json.loads((Path(__file__).parents[1] / "fixtures" / "q2_0.json").read_text())[
        "blocks"
    ]
    packed, values = (
        torch.tensor([list(bytes.fromhex(block[key])) for block in blocks], dtype=torch.uint8)
        for key in ("packed", "values")
    )
    expected = values.view(torch.int32)
    assert torch.equal(bits(ggml_decode(packed, "q2_0")), expected)
    assert torch.equal(bits(decode(packed, mq.FORMATS["q2_0"])), expected)


@parametrize("format", ["iq1_s", "iq1_m", "q1_0", "nvfp4"])
def test_decoding_equals_that_of_llama_cpps_library(format):
    folder = Path(pytest.importorskip("llama_cpp").__file__).parent / "lib"
    library = ctypes.CDLL(str(min(folder.glob("libggml-base.*"))))
    packed = random_bytes(8, 256, format)
    expected = torch.empty(8, 256 * mq.FORMATS[format].block_size)
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (packed, expected))
    library[f"dequantize_row_{format}"](*pointers, ctypes.c_int64(expected.numel()))
    assert torch.equal(bits(ggml_decode(packed, format)), bits(expected))
    assert torch.equal(bits(decode(packed, mq.FORMATS[format])), bits(expected))


def test_a_scaled_row_is_its_blocks_times_its_scale():
    packed = random_bytes(8, 4, "nvfp4_scaled")
    found = decode(packed, mq.FORMATS["nvfp4_scaled"])
    assert torch.equal(bits(found), bits(ggml_decode(packed, "nvfp4_scaled")))
    scales = packed[:, -8:-4].contiguous().view(torch.float32).double()
    exact = ggml_decode(packed[:, :-8], "nvfp4") * scales
    torch.testing.assert_close(found.double(), exact, rtol=2**-23, atol=0)


def test_a_type_that_only_the_gguf_package_reads_converts_to_eight_bits(monkeypatch):
    monkeypatch.delitem(BY_GGML_TYPE, ggml_type("nvfp4"))
    blocks = random_bytes(400, 1, "nvfp4")
    with pytest.warns(UserWarning, match="converted to q8_0, which takes 8.5 bits"):
        packed, format = mq.from_ggml(blocks, ggml_type("nvfp4"))
    assert relative_error(ggml_decode(packed, format), ggml_decode(blocks, "nvfp4")) < 6e-3


def wide_ranging(dtype):
    # Several chunks, and in 16 bits many ties.
    return (torch.randn(2100, 256) * torch.logspace(-3, 2, 2100).unsqueeze(1)).to(dtype)


@parametrize("format", CASTS)
@parametrize("device", DEVICES)
@parametrize("dtype", DTYPES)
def test_casts_equal_ggmls(format, device, dtype):
    weight = wide_ranging(dtype)
    packed = mq.quantize(weight.to(device), format)
    assert packed.device.type == device
    assert torch.equal(packed.cpu(), ggml_encode(weight, format))


@parametrize("format", list(ROUND_TO_NEAREST))
@parametrize("device", DEVICES)
@parametrize("dtype", DTYPES)
def test_plain_rounding_equals_ggmls(format, device, dtype):
    blocks = wide_ranging(dtype).float().view(-1, 32)
    packed = ROUND_TO_NEAREST[format](blocks.to(device))
    assert torch.equal(packed.cpu(), ggml_encode(blocks, format))


@parametrize("format", [*CASTS, *ROUND_TO_NEAREST])
def test_extreme_blocks_encode_to_finite_values_in_pytorch(format):
    row = mq.FORMATS[format]
    constants = torch.tensor([0.0, 1e-42, 1e-30, 1.0, -1.0, row._largest, -row._largest])
    blocks = constants.unsqueeze(1).repeat(1, row.block_size)
    packed = mq.quantize(blocks, format) if format in CASTS else ROUND_TO_NEAREST[format](blocks)
    torch.testing.assert_close(ggml_decode(packed, format)[:, 0], constants, rtol=1e-2, atol=1e-29)


@parametrize("format", ENCODED_FORMATS)
def test_a_value_beyond_the_format_is_refused_by_name(format):
    row = mq.FORMATS[format]
    weight = torch.full((1, 256), -1.001 * row._largest, dtype=torch.float64)
    with pytest.raises(ValueError, match=f"up_proj holds .* but {format} reaches only"):
        check_encodable(weight, row, "up_proj")


def test_a_format_with_no_encoder_is_refused_by_name():
    with pytest.raises(ValueError, match=r"iq1_s can be read but has no encoder.* up_proj"):
        check_encodable(torch.ones(1, 256), mq.FORMATS["iq1_s"], "up_proj")


def test_leading_dimensions_and_views():
    weight = torch.randn(3, 64, 5, requires_grad=True).transpose(1, 2)
    packed = mq.quantize(weight, "q4_0")
    assert torch.equal(packed, mq.quantize(weight.detach().reshape(15, 64), "q4_0").view(3, 5, 36))
    assert mq.quantize(weight[:0], "q4_0").shape == (0, 5, 36)
    assert mq.quantize(weight.to("meta"), "q4_0").shape == (3, 5, 36)


def with_value(value):
    weight = torch.ones(4, 64)
    weight[2, 40] = value
    return weight


@pytest.mark.parametrize(
    ("weight", "format", "error", "message"),
    [
        (with_value(torch.nan), "q4_0", ValueError, "NaN or infinite"),
        (with_value(torch.inf), "q8_0", ValueError, "NaN or infinite"),
        (with_value(-torch.inf), "bf16", ValueError, "NaN or infinite"),
        (with_value(-1e6), "q4_0", ValueError, r"magnitude 1e\+06, but q4_0 reaches only"),
        (with_value(7e4), "f16", ValueError, "f16 reaches only"),
        (torch.ones(4, 100), "q4_0", ValueError, "multiple of 32, got 100"),
        (torch.ones(4, 0), "f16", ValueError, "positive multiple"),
        (torch.tensor(1.0), "f16", ValueError, "got a scalar"),
        (torch.ones(4, 64, dtype=torch.uint8), "q4_0", TypeError, "must be a float tensor"),
        (torch.ones(4, 64), "q3", ValueError, "unknown format 'q3'.*q4_0, .*q8_0"),
        (torch.ones(4, 64), None, TypeError, "given by its name"),
    ],
)
def test_bad_input(weight, format, error, message):
    with pytest.raises(error, match=message):
        mq.quantize(weight, format)
