"""The weight formats, one row each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import torch

from . import codecs


@dataclass(frozen=True, eq=False)
class Format:
    """A GGML weight format: a row is a run of blocks, each of `block_size` values."""

    name: str
    ggml_type: int
    block_size: int
    block_bytes: int
    # float32 [blocks, block_size] <-> uint8 [blocks, block_bytes]
    _encode: Callable[[torch.Tensor], torch.Tensor] = field(repr=False)
    _decode: Callable[[torch.Tensor], torch.Tensor] = field(repr=False)
    # The largest magnitude that encodes to a finite value.
    _largest: float = field(repr=False)
    # The struct that decodes it, and the file in shaders/ that holds the struct.
    _decoder: str = field(repr=False)
    _header: str = field(repr=False)
    # Whether that struct has the `prepare` and `dot` pair for one token.
    _has_dot: bool = field(default=False, repr=False)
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


_HALF_MAX = torch.finfo(torch.float16).max

_ROWS = (
    Format(
        "q4_0",
        ggml_type=2,
        block_size=32,
        block_bytes=18,
        _encode=codecs.encode_q4_0,
        _decode=codecs.decode_q4_0,
        _largest=8 * _HALF_MAX,
        _decoder="Q4_0",
        _header="formats/q4_0.h",
        _has_dot=True,
    ),
    Format(
        "q8_0",
        ggml_type=8,
        block_size=32,
        block_bytes=34,
        _encode=codecs.encode_q8_0,
        _decode=codecs.decode_q8_0,
        _largest=127 * _HALF_MAX,
        _decoder="Q8_0",
        _header="formats/q8_0.h",
        _has_dot=True,
    ),
    Format(
        "f16",
        ggml_type=1,
        block_size=1,
        block_bytes=2,
        _encode=lambda values: values.to(torch.float16).view(torch.uint8),
        _decode=lambda blocks: blocks.view(torch.float16).float(),
        _largest=_HALF_MAX,
        _decoder="Unquantised<half>",
        _header="formats/unquantised.h",
    ),
    Format(
        "bf16",
        ggml_type=30,
        block_size=1,
        block_bytes=2,
        _encode=lambda values: values.to(torch.bfloat16).view(torch.uint8),
        _decode=lambda blocks: blocks.view(torch.bfloat16).float(),
        _largest=torch.finfo(torch.bfloat16).max,
        _decoder="Unquantised<bfloat>",
        _header="formats/unquantised.h",
        _fits_half=False,
    ),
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
