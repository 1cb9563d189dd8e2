"""ggml types that no kernel reads."""

import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

import torch_metalq as mq
from tests.support.references import ggml_decode, ggml_encode, random_weight, relative_error
from tests.support.targets import DEVICES, parametrize


def test_a_format_with_kernels_is_left_alone():
    packed = random_weight(3, 256, "q4_k")
    same, format = mq.from_ggml(packed, GGMLQuantizationType.Q4_K)
    assert same is packed
    assert format == "q4_k"


@parametrize("device", DEVICES)
@parametrize("kind", ["tq1_0", "tq2_0"])
def test_ternary_types_convert_without_loss(device, kind):
    weight = torch.randn(2, 600, 512) * torch.rand(2, 600, 1)
    weight[0, 0, :128] = weight[0, 0, :128].abs()
    blocks = ggml_encode(weight, kind)
    with pytest.warns(UserWarning, match=f"{kind.upper()}.*converted to q2_0"):
        packed, format = mq.from_ggml(blocks.to(device), GGMLQuantizationType[kind.upper()])
    assert (format, packed.device.type) == ("q2_0", device)
    assert torch.equal(ggml_decode(packed.cpu(), format), ggml_decode(blocks, kind))


@parametrize("kind", ["iq1_s", "iq1_m", "nvfp4"])
def test_other_types_convert_to_eight_bits(kind):
    ggml_type = GGMLQuantizationType[kind.upper()]
    blocks = torch.randint(256, (400, GGML_QUANT_SIZES[ggml_type][1]), dtype=torch.uint8)
    blocks = blocks[ggml_decode(blocks, kind).abs().amax(1) < 1e4]
    with pytest.warns(UserWarning, match="converted to q8_0, which takes 8.5 bits"):
        packed, format = mq.from_ggml(blocks, ggml_type)
    assert relative_error(ggml_decode(packed, format), ggml_decode(blocks, kind)) < 6e-3


@pytest.mark.parametrize(
    ("row_bytes", "ggml_type", "message"),
    [
        (66, 999, "999 is unknown"),
        (64, GGMLQuantizationType.F32, "F32 is not packed"),
        (292, GGMLQuantizationType.Q8_K, "can decode Q8_K"),
        (65, GGMLQuantizationType.TQ2_0, "multiple of 66 bytes long, got 65"),
        (65, GGMLQuantizationType.Q4_0, "multiple of 18 bytes long, got 65"),
        (66, GGMLQuantizationType.TQ2_0, "TQ2_0 tensor holds NaN"),
    ],
)
def test_bad_input(row_bytes, ggml_type, message):
    with pytest.raises(ValueError, match=message):
        mq.from_ggml(torch.full((2, row_bytes), 255, dtype=torch.uint8), ggml_type)
