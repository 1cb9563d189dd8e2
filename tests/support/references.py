"""Right answers, from code that is not ours: the gguf package and float64 torch."""

import gguf
import numpy as np
import torch

import torch_metalq as mq
from tests.support.targets import ON_APPLE_GPU
from torch_metalq._formats.samples import random_packed
from torch_metalq._plan.profiles import Tiled

MAT_VEC_BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
TILED_BOUNDS = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
CPU_BOUND = 1e-2


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


def ggml_encode(weight, format):
    packed = gguf.quantize(weight.float().numpy(), ggml_type(format))
    return torch.from_numpy(packed.view(np.uint8)).clone()


def _decode_q2_0(packed):
    # The gguf package lacks it. test_formats.py holds this to bytes recorded from ggml.
    blocks = packed.numpy().reshape(-1, 18)
    codes = blocks[:, 2 + np.arange(64) // 4] >> 2 * (np.arange(64) % 4) & 3
    values = (codes - 1).astype(np.float32) * blocks[:, :2].copy().view(np.float16)
    return torch.from_numpy(values).reshape(*packed.shape[:-1], packed.shape[-1] // 18 * 64)


def _decode_q1_0(packed):
    # The gguf package lacks it too. test_formats.py holds this to llama.cpp's own library.
    blocks = packed.numpy().reshape(-1, 18)
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    values = np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)
    return torch.from_numpy(values).reshape(*packed.shape[:-1], packed.shape[-1] // 18 * 128)


def _decode_nvfp4_scaled(packed):
    """ggml's levels and its blocks' scales, each from blocks in which the other is one."""
    blocks = packed[..., :-8].unflatten(-1, (-1, 36))
    levels, scales = blocks.clone(), blocks.clone()
    levels[..., :4], scales[..., 4:] = 0x40, 0x11
    levels, scales = (ggml_decode(each.flatten(-2), "nvfp4") for each in (levels, scales))
    return levels * (scales * torch.from_numpy(packed[..., -8:-4].numpy().copy().view(np.float32)))


NOT_IN_GGUF = {"q2_0": _decode_q2_0, "q1_0": _decode_q1_0, "nvfp4_scaled": _decode_nvfp4_scaled}


def with_tails(blocks, format):
    """Rows from `[rows, blocks, block_bytes]`. A scaled one gets a scale of its own."""
    if not mq.FORMATS[format]._unscaled:
        return blocks.flatten(1)
    return torch.cat([blocks.flatten(1), (torch.randn(len(blocks), 2) / 99).view(torch.uint8)], 1)


def ggml_decode(packed, format):
    with np.errstate(all="ignore"):
        if format in NOT_IN_GGUF:
            return NOT_IN_GGUF[format](packed)
        return torch.from_numpy(gguf.dequantize(packed.numpy().copy(), ggml_type(format)).copy())


def width_of(groups, format):
    """At least this many groups of 32 values, in whole blocks."""
    block = mq.FORMATS[format].block_size
    return -(-32 * groups // block) * block


def long_width(geometry, format):
    """Long enough that every sharer of K has work, and the first has a ragged second round."""
    return width_of(32 * getattr(geometry, "sharers", 1) + 5, format)


def random_weight(rows, width, format):
    """Packed rows whose blocks differ in scale, so that a misplaced scale shows."""
    if format not in ("q4_0", "q8_0", "f16", "bf16"):
        return random_packed(mq.FORMATS[format], (rows, width))
    scales = 0.02 * (1 + 3 * torch.rand(rows, -(-width // 32))).repeat_interleave(32, dim=1)
    return ggml_encode(torch.randn(rows, width) * scales[:, :width], format)


def _is_ordinary(values):
    # Apple's GPUs flush subnormals to zero. MXFP4 makes values of up to 12 times such a scale.
    least = 8 * torch.finfo(torch.float32).tiny if ON_APPLE_GPU else 0
    return values.isfinite() & ((values == 0) | (values.abs() >= least))


def random_bytes(rows, blocks, format):
    """Arbitrary blocks, except that every value is finite."""
    size, plain = mq.FORMATS[format].block_bytes, mq.FORMATS[format]._unscaled or format
    packed = torch.randint(256, (rows * blocks, size), dtype=torch.uint8)
    while (bad := ~_is_ordinary(ggml_decode(packed, plain)).all(dim=1)).any():
        packed[bad] = torch.randint(256, (int(bad.sum()), size), dtype=torch.uint8)
    return with_tails(packed.view(rows, blocks, size), format)


def exact_linear(x, packed, format, bias=None):
    y = x.double() @ ggml_decode(packed, format).double().T
    return y if bias is None else y + bias.double()


def relative_error(y, exact):
    y, exact = y.cpu().double(), exact.cpu().double()
    return ((y - exact).norm() / exact.norm()).item()


def bound(target, dtype, tokens, geometry=None):
    """The numeric contract for this path."""
    if target.name == "cpu":
        return CPU_BOUND
    if geometry is None:
        tiled = target.profile is not None and tokens > target.profile.mat_vec_tokens
    else:
        tiled = isinstance(geometry, Tiled)
    return (TILED_BOUNDS if tiled else MAT_VEC_BOUNDS)[dtype]


def assert_linear_is_right(target, x, packed, format, bias=None, geometry=None):
    y = target.linear(x, packed, format, bias, geometry)
    exact = exact_linear(x, packed, format, bias)
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, x.dtype, True)
    assert relative_error(y, exact) <= bound(target, x.dtype, x[..., 0].numel(), geometry)
    return y


def assert_opcheck_passes(op, arguments):
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    # torch has not implemented this one for MPS.
    if not arguments[0].is_mps:
        checks.append("test_autograd_registration")
    results = torch.library.opcheck(op, arguments, test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def bits(tensor):
    """For comparisons in which -0.0 differs from 0.0, and NaN equals itself."""
    return tensor.contiguous().view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
