"""The weight formats, one row each, and the codebooks that some of them index.

The native libraries are compiled from this table, so setup.py reads it too, with only torch there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

# What follows the blocks of a scaled row: two float32. The first multiplies the row. The second is
# its GGUF tensor's input scale, or zero, and is kept only to be saved again.
TAIL_BYTES = 8


@dataclass(frozen=True, eq=False)
class Format:
    """A GGML weight format: a row is a run of blocks, each of `block_size` values."""

    name: str
    ggml_type: int
    block_size: int
    block_bytes: int
    # The largest magnitude that encodes to a finite value. None if there is no encoder.
    _largest: float | None = field(repr=False)
    # The struct that decodes it, and the file in shaders/formats/ that holds the struct.
    _decoder: str = field(repr=False)
    _header: str = field(repr=False)
    # The format to use where a row does not fill this one's blocks.
    _narrow: str | None = field(default=None, repr=False)
    # Whether float16 holds its values about as precisely as the format does.
    _fits_half: bool = field(default=True, repr=False)
    # The format whose codebook its codes index: its own name, unless it shares another's.
    _codebook: str | None = field(default=None, repr=False)
    # Whether it is too coarse to give a useful model without importance.
    _wants_importance: bool = field(default=False, repr=False)
    # The type of an unquantized format's values.
    _dtype: torch.dtype | None = field(default=None, repr=False)
    # uint8 [blocks, block_bytes] to float32 [blocks, block_size], if the gguf package cannot.
    _decode: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    # If each row ends with a tail of scales, the format of the blocks before it.
    _unscaled: str | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Callable[[str], "Format"], tuple[str]]:
        # By name, so that a pickle depends on none of the private fields.
        return find_format, (self.name,)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def _tail_bytes(self) -> int:
        return TAIL_BYTES if self._unscaled else 0

    def row_bytes(self, width: int) -> int:
        """The bytes that a row of `width` values packs into."""
        if width <= 0 or width % self.block_size:
            raise ValueError(
                f"{self.name} needs rows whose width is a positive multiple of "
                f"{self.block_size}, got {width}"
            )
        return width // self.block_size * self.block_bytes + self._tail_bytes

    def row_width(self, row_bytes: int) -> int:
        """The values in a packed row of `row_bytes` bytes."""
        # Not divmod, which a symbolic size lacks.
        blocks = (row_bytes - self._tail_bytes) // self.block_bytes
        if blocks <= 0 or (row_bytes - self._tail_bytes) % self.block_bytes:
            tail = f" plus {TAIL_BYTES}" if self._unscaled else ""
            raise ValueError(
                f"a packed {self.name} row is a positive multiple of {self.block_bytes} bytes "
                f"long{tail}, got {row_bytes}; was it packed in another format?"
            )
        return blocks * self.block_size


def _row(
    name: str, ggml_type: int, size: int, size_in_bytes: int, largest: float | None, **facts: Any
) -> Format:
    shader: dict[str, Any] = {"_decoder": name.upper(), "_header": f"{name}.h"}
    return Format(name, ggml_type, size, size_in_bytes, largest, **shader | facts)


def _unquantized(name: str, ggml_type: int, dtype: torch.dtype, metal: str, **facts: Any) -> Format:
    shader = (f"Unquantised<{metal}>", "unquantised.h")
    return Format(name, ggml_type, 1, 2, torch.finfo(dtype).max, *shader, _dtype=dtype, **facts)


def _decode_in_order(blocks: Tensor, bits: int, step: int) -> Tensor:
    """A float16 scale, then codes for levels that are `step` apart from -1 up."""
    scale = blocks[:, :2].clone(memory_format=torch.contiguous_format).view(torch.float16)
    codes = torch.stack([blocks[:, 2:] >> i & 2**bits - 1 for i in range(0, 8, bits)], dim=2)
    return codes.flatten(1).float().mul_(step).sub_(1).mul_(scale.float())


_decode_q2_0 = partial(_decode_in_order, bits=2, step=1)
_decode_q1_0 = partial(_decode_in_order, bits=1, step=2)


_HALF = torch.finfo(torch.float16).max
_IQ2: dict[str, Any] = {
    "largest": 43 * 31 / 8 * _HALF,
    "_narrow": "iq4_nl",
    "_wants_importance": True,
}

_ROWS = (
    _row("q4_0", 2, 32, 18, 8 * _HALF),
    _row("q4_1", 3, 32, 20, _HALF),
    _row("q5_0", 6, 32, 22, 16 * _HALF),
    _row("q5_1", 7, 32, 24, _HALF),
    _row("q8_0", 8, 32, 34, 127 * _HALF),
    _row("q2_k", 10, 256, 84, 15 * _HALF, _narrow="iq4_nl"),
    _row("q3_k", 11, 256, 110, 4 * 32 * _HALF, _narrow="iq4_nl"),
    _row("q4_k", 12, 256, 144, 63 * _HALF, _narrow="q5_0"),
    _row("q5_k", 13, 256, 176, 63 * _HALF, _narrow="q5_1"),
    _row("q6_k", 14, 256, 210, 32 * 128 * _HALF, _narrow="q8_0"),
    _row("iq4_nl", 20, 32, 18, 127 * _HALF, _codebook="iq4_nl"),
    _row("iq4_xs", 23, 256, 136, 127 * 32 * _HALF, _narrow="iq4_nl", _codebook="iq4_nl"),
    _row("iq3_xxs", 18, 256, 98, 62 * 31 / 4 * _HALF, _narrow="iq4_nl", _codebook="iq3_xxs"),
    _row("iq3_s", 21, 256, 110, 15 * 31 * _HALF, _narrow="iq4_nl", _codebook="iq3_s"),
    _row("iq2_xxs", 16, 256, 66, **_IQ2, _codebook="iq2_xxs"),
    _row("iq2_xs", 17, 256, 74, **_IQ2, _codebook="iq2_xs"),
    _row("iq2_s", 22, 256, 82, **_IQ2, _codebook="iq2_s"),
    _row("q2_0", 42, 64, 18, _HALF, _narrow="q4_0", _decode=_decode_q2_0),
    _row("mxfp4", 39, 32, 17, 6 * 2.0**125, _codebook="mxfp4"),
    _row("iq1_s", 19, 256, 50, None, _codebook="iq1_s"),
    _row("iq1_m", 29, 256, 56, None, _codebook="iq1_m"),
    _row("q1_0", 41, 128, 18, None, _decode=_decode_q1_0),
    _row("nvfp4", 40, 64, 36, None, _codebook="mxfp4"),
    _row("nvfp4_scaled", 40, 64, 36, None, _codebook="mxfp4", _unscaled="nvfp4", _header="nvfp4.h"),
    _unquantized("f16", 1, torch.float16, "half"),
    _unquantized("bf16", 30, torch.bfloat16, "bfloat", _fits_half=False),
)


class _FormatsByName(dict[str, Format]):
    def __getitem__(self, name: str) -> Format:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(name.lower())

    def get(self, name: str, default: object = None) -> object:  # type: ignore[override]
        return self[name] if name in self else default  # noqa: SIM401


_BY_NAME = {row.name: row for row in _ROWS}

FORMATS: Mapping[str, Format] = MappingProxyType(_FormatsByName(_BY_NAME))


def find_format(name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"a format is given by its name, such as 'q4_0', got {name!r}")
    if name.lower() not in _BY_NAME:
        raise ValueError(f"unknown format {name!r}; the known formats are {', '.join(_BY_NAME)}")
    return _BY_NAME[name.lower()]


# The format of a GGUF tensor's own bytes.
BY_GGML_TYPE = {row.ggml_type: row for row in _ROWS if not row._unscaled}
# The format that a tensor takes when it comes with a scale.
SCALED = {_BY_NAME[row._unscaled]: row for row in _ROWS if row._unscaled}
# The formats that have a codebook of their own. Others may share it.
CODEBOOK_NAMES = tuple(row.name for row in _ROWS if row._codebook == row.name)


@cache
def codebook(name: str) -> Tensor:
    """int8 [entries, values]: 16 single levels, or a grid of 4 or 8 values an entry."""
    from gguf import quants  # absent when setup.py reads the table

    source = getattr(quants, name.upper())
    if source.grid_hex is None:
        entries = [[level] for level in source.kvalues]
    else:
        source.init_grid()
        entries = source.grid.reshape(source.grid_shape).astype("int8").tolist()
    return torch.tensor(entries, dtype=torch.int8, device="cpu")
