"""The weight formats, one row each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import torch


@dataclass(frozen=True, eq=False)
class Format:
    """A GGML weight format: a row is a run of blocks, each of `block_size` values."""

    name: str
    ggml_type: int
    block_size: int
    block_bytes: int
    # The largest magnitude that encodes to a finite value.
    _largest: float = field(repr=False)
    # The struct that decodes it, and the file in shaders/formats/ that holds the struct.
    _decoder: str = field(repr=False)
    _header: str = field(repr=False)
    # The format to use where a row does not fill this one's blocks.
    _narrow: str | None = field(default=None, repr=False)
    # Whether float16 holds its values about as precisely as the format does.
    _fits_half: bool = field(default=True, repr=False)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, width: int) -> int:
        """The bytes that a row of `width` values packs into."""
        if width <= 0 or width % self.block_size:
            raise ValueError(
                f"{self.name} needs rows whose width is a positive multiple of "
                f"{self.block_size}, got {width}"
            )
        return width // self.block_size * self.block_bytes

    def row_width(self, row_bytes: int) -> int:
        """The values in a packed row of `row_bytes` bytes."""
        if row_bytes <= 0 or row_bytes % self.block_bytes:
            raise ValueError(
                f"a packed {self.name} row is a positive multiple of {self.block_bytes} bytes "
                f"long, got {row_bytes}; was it packed in another format?"
            )
        return row_bytes // self.block_bytes * self.block_size


_HALF = torch.finfo(torch.float16).max
_BFLOAT = torch.finfo(torch.bfloat16).max

_ROWS = (
    Format("q4_0", 2, 32, 18, 8 * _HALF, "Q4_0", "q4_0.h"),
    Format("q4_1", 3, 32, 20, _HALF, "Q4_1", "q4_1.h"),
    Format("q5_0", 6, 32, 22, 16 * _HALF, "Q5_0", "q5_0.h"),
    Format("q5_1", 7, 32, 24, _HALF, "Q5_1", "q5_1.h"),
    Format("q8_0", 8, 32, 34, 127 * _HALF, "Q8_0", "q8_0.h"),
    Format("q2_k", 10, 256, 84, 15 * _HALF, "Q2_K", "q2_k.h", "iq4_nl"),
    Format("q3_k", 11, 256, 110, 4 * 32 * _HALF, "Q3_K", "q3_k.h", "iq4_nl"),
    Format("q4_k", 12, 256, 144, 63 * _HALF, "Q4_K", "q4_k.h", "q5_0"),
    Format("q5_k", 13, 256, 176, 63 * _HALF, "Q5_K", "q5_k.h", "q5_1"),
    Format("q6_k", 14, 256, 210, 32 * 128 * _HALF, "Q6_K", "q6_k.h", "q8_0"),
    Format("iq4_nl", 20, 32, 18, 127 * _HALF, "IQ4_NL", "iq4_nl.h"),
    Format("iq4_xs", 23, 256, 136, 127 * 32 * _HALF, "IQ4_XS", "iq4_xs.h", "iq4_nl"),
    Format("iq3_xxs", 18, 256, 98, 62 * 31 / 4 * _HALF, "IQ3_XXS", "iq3_xxs.h", "iq4_nl"),
    Format("iq3_s", 21, 256, 110, 15 * 31 * _HALF, "IQ3_S", "iq3_s.h", "iq4_nl"),
    Format("iq2_xxs", 16, 256, 66, 43 * 31 / 8 * _HALF, "IQ2_XXS", "iq2_xxs.h", "iq4_nl"),
    Format("iq2_xs", 17, 256, 74, 43 * 31 / 8 * _HALF, "IQ2_XS", "iq2_xs.h", "iq4_nl"),
    Format("iq2_s", 22, 256, 82, 43 * 31 / 8 * _HALF, "IQ2_S", "iq2_s.h", "iq4_nl"),
    Format("q2_0", 42, 64, 18, _HALF, "Q2_0", "q2_0.h", "q4_0"),
    Format("mxfp4", 39, 32, 17, 6 * 2.0**125, "MXFP4", "mxfp4.h"),
    Format("f16", 1, 1, 2, _HALF, "Unquantised<half>", "unquantised.h"),
    Format("bf16", 30, 1, 2, _BFLOAT, "Unquantised<bfloat>", "unquantised.h", _fits_half=False),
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
