"""Rows that another library quantized, as our blocks: with the same codes wherever those fit."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .decoding import decode
from .encoding import check_encodable, encode, row_chunks
from .table import FORMATS, Format, codebook

_BLOCK = 32
_CPU = torch.device("cpu")
# The bits of a code, by format. Codes count from the middle of their range, or else from an offset.
_CENTRED = {"q4_0": 4, "q5_0": 5, "q8_0": 8}
_WITH_OFFSET = {"q4_1": 4, "q5_1": 5}
# By the values that share a scale.
_FP4 = {32: "mxfp4", 16: "nvfp4_scaled"}


def _repeated(value: int, every: int) -> int:
    """In each field of an int64."""
    return sum(value << place for place in range(0, 64, every))


def unpack_bits(stream: Tensor, bits: int) -> Tensor:
    """Contiguous `[rows, n]` of any type, with codes from the low bits up, to uint8 codes."""
    data = stream.view(torch.uint8)
    if bits == 8:
        return data
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % bits))
    # Eight codes get an int64, and move apart in halves until each has a byte.
    if bits in (2, 4):
        words = data.view(torch.int16 if bits == 2 else torch.int32).long()
    else:
        words = torch.nn.functional.pad(data.view(len(data), -1, bits), (0, 8 - bits))
        words = words.view(torch.int64).squeeze(2)
    for count in (4, 2, 1):
        low = _repeated((1 << count * bits) - 1, 16 * count)
        words = words & low | (words >> count * bits & low) << 8 * count
    return words.view(torch.uint8)


def _nibbles(codes: Tensor, run: int) -> Tensor:
    """Of each run of codes, the first half goes to the low nibbles, and the second to the high."""
    halves = codes.view(torch.int64).view(len(codes), -1, 2, run // 16) & _repeated(15, 8)
    return (halves[:, :, 0] | halves[:, :, 1] << 4).view(torch.uint8)


def _fifth_bits(codes: Tensor) -> Tensor:
    bits = codes.view(torch.int64) >> 4 & _repeated(1, 8)
    for shift in (7, 14, 28):
        bits |= bits >> shift
    return bits.to(torch.uint8).view(len(codes), -1, 4)


def _spread(groups: Tensor, group: int, width: int, step: int = 1) -> Tensor:
    """From a column for each group to one for every `step` values."""
    return (
        groups[..., None].expand(-1, -1, min(group, width) // step).flatten(1)[:, : width // step]
    )


def power_of_two(exponents: Tensor) -> Tensor:
    """E8M0 bytes as float32."""
    return exponents.view(torch.float8_e8m0fnu).float()


def plain_format(width: int) -> Format:
    """One that loses next to nothing of any rows."""
    return FORMATS["f16" if width % _BLOCK else "q8_0"]


def integer_format(bits: int, width: int, group: int, has_offsets: bool = False) -> Format:
    """The smallest that takes these codes as they are. A zero point costs them one more bit."""
    sizes = _WITH_OFFSET if has_offsets else _CENTRED
    name = next((name for name, size in sizes.items() if bits <= size), None)
    fills_blocks = width % _BLOCK == 0 and (group % _BLOCK == 0 or group >= width)
    return FORMATS[name] if name and fills_blocks else plain_format(width)


def fp4_format(width: int, group: int) -> Format:
    format = FORMATS[_FP4[group]]
    return plain_format(width) if width % format.block_size else format


class Rows(Protocol):
    def values(self, rows: slice) -> Tensor:
        """float32 `[rows, K]`."""

    def blocks(self, rows: slice, format: Format) -> tuple[Tensor, bool] | None:
        """Those with the same codes, if `format` has any, and whether their values are the same."""


@dataclass(frozen=True)
class FloatRows:
    """Floats of any type, times the scale of their group if there are scales."""

    stored: Tensor
    scales: Tensor | None = None
    group: int = 1

    def values(self, rows: slice) -> Tensor:
        values = self.stored[rows].float()
        if self.scales is None:
            return values
        return values * _spread(self.scales[rows], self.group, values.shape[1])

    def blocks(self, rows: slice, format: Format) -> tuple[Tensor, bool] | None:
        if self.scales is None and self.stored.dtype == format._dtype:
            return self.stored[rows].contiguous().view(torch.uint8), True
        return None


@dataclass(frozen=True)
class IntegerRows:
    """A value is `(code - zero) * scale + offset`, with those three for each group."""

    stream: Tensor
    bits: int
    width: int
    group: int
    scales: Tensor
    zeros: Tensor | None = None
    offsets: Tensor | None = None

    def _codes(self, rows: slice) -> Tensor:
        return unpack_bits(self.stream[rows], self.bits)[:, : self.width]

    def _each(self, groups: Tensor, rows: slice, step: int) -> Tensor:
        return _spread(groups[rows], self.group, self.width, step)

    def values(self, rows: slice) -> Tensor:
        values = self._codes(rows).float()
        if self.zeros is not None:
            values -= self._each(self.zeros, rows, 1)
        values *= self._each(self.scales, rows, 1)
        return values if self.offsets is None else values + self._each(self.offsets, rows, 1)

    def blocks(self, rows: slice, format: Format) -> tuple[Tensor, bool] | None:
        bits = (_CENTRED if self.offsets is None else _WITH_OFFSET).get(format.name, 0)
        splits_blocks = self.group % _BLOCK and self.group < self.width
        if not bits or splits_blocks or (self.zeros is None and bits < self.bits):
            return None
        codes = self._codes(rows).contiguous()
        if self.zeros is not None:
            zeros = self._each(self.zeros, rows, _BLOCK).short()[..., None]
            centred = codes.view(len(codes), -1, _BLOCK) - zeros
            lowest, highest = centred.aminmax()
            if lowest < -(2 ** (bits - 1)) or highest >= 2 ** (bits - 1):
                return None
            codes = (centred if bits == 8 else centred + 2 ** (bits - 1)).to(torch.uint8).flatten(1)
        factors = [self.scales] if self.offsets is None else [self.scales, self.offsets]
        exact = torch.stack([self._each(each, rows, _BLOCK) for each in factors], dim=2).float()
        halves = exact.half()
        if not halves.isfinite().all():
            raise ValueError("it has a scale that is NaN, or too large for float16")
        parts = [halves.view(torch.uint8), *([_fifth_bits(codes)] if bits == 5 else [])]
        parts.append(codes.view(len(codes), -1, _BLOCK) if bits == 8 else _nibbles(codes, _BLOCK))
        return torch.cat(parts, dim=2).flatten(1), torch.equal(halves.float(), exact)


@dataclass(frozen=True)
class Fp4Rows:
    """E2M1 nibbles, and a byte for each group: E8M0 for 32, or E4M3 for 16 with a row's factor."""

    stream: Tensor
    scales: Tensor
    factors: Tensor | None = None

    @property
    def group(self) -> int:
        return 32 if self.factors is None else 16

    def _scales(self, rows: slice) -> Tensor:
        if self.factors is None:
            return power_of_two(self.scales[rows])
        return self.scales[rows].view(torch.float8_e4m3fn).float() * self.factors[rows]

    def values(self, rows: slice) -> Tensor:
        # ggml's levels are doubled.
        levels = codebook("mxfp4").flatten()[unpack_bits(self.stream[rows], 4).int()] / 2
        return levels * _spread(self._scales(rows), self.group, levels.shape[1])

    def blocks(self, rows: slice, format: Format) -> tuple[Tensor, bool] | None:
        if format.name != _FP4[self.group]:
            return None
        scales = self._scales(rows)
        if not (scales.isfinite() & (scales >= 0)).all():
            raise ValueError("it has a scale that is NaN, infinite or negative")
        nibbles = _nibbles(unpack_bits(self.stream[rows], 4), self.group)
        shape = (len(nibbles), nibbles.shape[1] * self.group // format.block_size, -1)
        body = torch.cat([self.scales[rows].view(shape), nibbles.view(shape)], dim=2).flatten(1)
        if self.factors is None:
            return body, True
        tails = torch.nn.functional.pad(self.factors[rows], (0, 1))
        return torch.cat([body, tails.view(torch.uint8)], dim=1), True


def repack(source: Rows, into: Tensor, format: Format) -> float:
    """Fill uint8 `[rows, row_bytes]`. Returns the norm of the error over that of the rows."""
    chunks = list(row_chunks(len(into), format.row_width(into.shape[1]), _CPU))
    error, squares = 0.0, {}
    for index, rows in enumerate(chunks):
        blocks, is_exact = source.blocks(rows, format) or (None, False)
        if blocks is None or not is_exact:
            values = source.values(rows)
            if blocks is None:
                check_encodable(values, format, "it")
                blocks = encode(values, format)
            error += float((decode(blocks, format) - values).square().sum())
            squares[index] = float(values.square().sum())
        into[rows] = blocks
    if not error:
        return 0.0
    others = (rows for index, rows in enumerate(chunks) if index not in squares)
    whole = sum(squares.values()) + sum(float(source.values(r).square().sum()) for r in others)
    return float((error / whole) ** 0.5)
