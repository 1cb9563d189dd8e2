"""Random packed weights, made without an encoder, for self-tests and benchmarks."""

from functools import cache

import torch
from torch import Tensor

from .decoding import decode
from .table import FORMATS, Format

_CPU = torch.device("cpu")
_POOL_BLOCKS = 128
# The root mean square of a block is within a factor of two of this.
_TYPICAL = 1 / 32


@cache
def _pool(format: Format) -> Tensor:
    """Arbitrary blocks whose values are of an ordinary size, and lie about zero as weights do."""
    generator = torch.Generator(_CPU).manual_seed(0)
    shape = (32 * _POOL_BLOCKS, format.block_bytes)
    kept: list[Tensor] = []
    while sum(map(len, kept)) < _POOL_BLOCKS:
        blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=_CPU)
        if format.name == "nvfp4":
            # Its four scales would hardly ever all be small by chance.
            blocks[:, :4] %= 24
        values = decode(blocks, format)
        size = values.square().mean(1).sqrt()
        is_ordinary = (size > _TYPICAL / 2) & (size < 2 * _TYPICAL)
        kept.append(blocks[is_ordinary & (values.mean(1).abs() < 0.6 * size)])
    return torch.cat(kept)


def random_packed(
    format: Format,
    shape: tuple[int, ...],
    device: torch.device = _CPU,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A weight of this float shape, packed."""
    *rows, width = shape
    row_bytes = format.row_bytes(width)
    if format._unscaled:
        tails = torch.rand(*rows, 2, generator=generator, dtype=torch.float32, device=device) + 0.5
        body = random_packed(FORMATS[format._unscaled], shape, device, generator)
        return torch.cat([body, tails.view(torch.uint8)], dim=-1)
    if format._dtype is not None:
        values = torch.randn(shape, generator=generator, dtype=format._dtype, device=device)
        return values.mul_(_TYPICAL).view(torch.uint8)
    blocks = (*rows, width // format.block_size)
    chosen = torch.randint(_POOL_BLOCKS, blocks, generator=generator, device=device)
    return _pool(format).to(device)[chosen].view(*rows, row_bytes)
