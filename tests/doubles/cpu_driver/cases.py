"""Operands for the driver, and what its results are held to."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

import torch_metalq as mq
from tests.support.references import ggml_decode, with_tails

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of FloatType

FORMATS = list(mq.FORMATS)
QUANTISED = [format for format in FORMATS if mq.FORMATS[format].block_size > 1]

# Where a block has its float16 factors, if not one at its start, and their relative sizes. A second
# factor centres the codes on zero, as an encoder would.
FACTORS = {
    "q4_1": {0: 1, 2: -7.5},
    "q5_1": {0: 1, 2: -15.5},
    "q2_k": {80: 1, 82: 1.5},
    "q3_k": {108: 1},
    "q4_k": {0: 1, 2: 7.5},
    "q5_k": {0: 1, 2: 15.5},
    "q6_k": {208: 1},
}


def raw_bytes(tensor):
    if tensor is None or tensor.numel() == 0:
        return b""
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@dataclass
class Weight:
    format: str
    packed: torch.Tensor
    values: torch.Tensor  # as the gguf package decodes them

    @classmethod
    def of(cls, format, packed):
        return cls(format, packed, ggml_decode(packed, format))

    def product(self, x, bias=None):
        return x.double() @ self.values.double().T + (0 if bias is None else bias.double())


class Norm(NamedTuple):
    weight: torch.Tensor | None = None
    eps: float = 1e-6
    one_plus: int = 0

    def exact(self, x):
        if self.weight is None:
            return x.double()
        weight = self.weight.double() + self.one_plus
        return torch.nn.functional.rms_norm(x.double(), weight.shape, weight, self.eps)


NO_NORM = Norm()


def random_blocks(format, rows, width):
    layout = mq.FORMATS[format]
    shape = (rows, -(-width // layout.block_size), layout.block_bytes)
    return torch.randint(256, shape, dtype=torch.uint8)


def with_moderate_scales(format, blocks):
    if format == "mxfp4":
        blocks[..., 0] = torch.randint(119, 122, blocks.shape[:2])
    elif format.startswith("nvfp4"):
        blocks[..., :4] = torch.randint(4, 24, (*blocks.shape[:2], 4))
    elif format == "iq1_m":
        # This byte has the top nibble of the factor: its sign, and most of its exponent.
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x10
    else:
        signs = torch.randint(2, (*blocks.shape[:2], 1)) * 2 - 1
        scales = signs * (1 + torch.rand(signs.shape)) / 512
        for offset, size in FACTORS.get(format, {0: 1}).items():
            blocks[..., offset : offset + 2] = (size * scales).half().view(torch.uint8)
    return Weight.of(format, with_tails(blocks, format))


def random_weight(format, rows, width):
    """Random bytes with moderate scales, in rows of at least `width` values."""
    if format in QUANTISED:
        return with_moderate_scales(format, random_blocks(format, rows, width))
    dtype = torch.float16 if format == "f16" else torch.bfloat16
    return Weight.of(format, torch.randn(rows, width).to(dtype).view(torch.uint8))


def random_tokens(count, weight):
    return torch.randn(count, weight.values.shape[1])


def relative_error(result, reference, dim=None):
    return (result.double() - reference).norm(dim=dim) / reference.norm(dim=dim)


def error_bound(format, dtype=torch.float32):
    if format in QUANTISED:
        return 1e-2
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps


def assert_same_bits(result, expected):
    """Tells the two zeros apart, but not one NaN from another."""
    assert torch.equal(result.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert raw_bytes(result[numbers]) == raw_bytes(expected[numbers])
