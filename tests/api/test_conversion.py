"""ggml types that no kernel reads."""

import pytest
import torch
from gguf import GGMLQuantizationType

import torch_metalq as mq
from tests.support.references import ggml_decode, ggml_encode, random_weight
from tests.support.targets import DEVICES, parametrize


@parametrize("kind", ["q4_k", "iq1_s", "iq1_m", "q1_0", "nvfp4"])
def test_a_format_with_kernels_is_left_alone(kind):
    packed = random_weight(3, 256, kind)
    same, format = mq.from_ggml(packed, GGMLQuantizationType[kind.upper()])
    assert same is packed
    assert format == kind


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
