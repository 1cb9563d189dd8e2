"""The format table and the encoders, against the gguf package."""

import gguf
import pytest
import torch

import torch_metalq as mq
from tests.references import ggml_decode, ggml_encode, ggml_type
from tests.targets import DEVICES, DTYPES, parametrize

each_format = parametrize("format", list(mq.FORMATS))


@each_format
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


@each_format
@parametrize("device", DEVICES)
@parametrize("dtype", DTYPES)
def test_encoding_equals_ggmls(format, device, dtype):
    # Several chunks, and in 16 bits many ties.
    weight = (torch.randn(2100, 256) * torch.logspace(-3, 2, 2100).unsqueeze(1)).to(dtype)
    packed = mq.quantize(weight.to(device), format)
    assert packed.device.type == device
    assert torch.equal(packed.cpu(), ggml_encode(weight, format))


@each_format
def test_extreme_blocks_encode_to_finite_values(format):
    largest = mq.FORMATS[format]._largest
    constants = torch.tensor([0.0, 1e-42, 1e-30, 1.0, -1.0, largest, -largest])
    decoded = ggml_decode(mq.quantize(constants.unsqueeze(1).expand(-1, 256), format), format)
    torch.testing.assert_close(decoded[:, 0], constants, rtol=1e-2, atol=1e-29)


def test_leading_dimensions_and_views():
    weight = torch.randn(3, 64, 5, requires_grad=True).transpose(1, 2)
    packed = mq.quantize(weight, "q4_0")
    assert torch.equal(packed, ggml_encode(weight.detach().contiguous(), "q4_0"))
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
