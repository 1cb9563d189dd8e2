"""The rules that the reader and the writer share, and the error for what breaks them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import gguf
import torch

from .._formats import BY_GGML_TYPE

MAGIC = b"GGUF"
ALIGNMENT_KEY = gguf.Keys.General.ALIGNMENT
_MOST_DIMENSIONS = 4

_PLAIN_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_WITHDRAWN = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


class GgufError(ValueError):
    """A file that cannot be read as GGUF, or contents that cannot be written as it."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put `subject` before the cause, so that inner code need not know the file or the key."""
    try:
        yield
    except GgufError as error:
        raise GgufError(f"{subject}: {error}") from error.__cause__


def quote(value: object, longest: int = 100) -> str:
    """What a file holds may be of any length, and may have control characters."""
    text = repr(value[:longest] if isinstance(value, str | list) else value)
    return text if len(text) <= longest else f"{text[:longest]}..."


def check_rank(dimensions: int) -> None:
    if dimensions > _MOST_DIMENSIONS:
        raise GgufError(f"{dimensions} dimensions, where GGUF allows {_MOST_DIMENSIONS}")


@dataclass(frozen=True)
class TensorType:
    name: str
    block_size: int
    block_bytes: int
    format: str | None = None

    @property
    def dtype(self) -> torch.dtype:
        return _PLAIN_DTYPES.get(self.name, torch.uint8)

    def packed_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the uint8 tensor that holds `shape` values."""
        *rows, width = shape or (1,)
        return (*rows, width // self.block_size * self.block_bytes)

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the tensor of `dtype` that holds `shape` values."""
        return shape if self.name in _PLAIN_DTYPES else self.packed_shape(shape)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        check_rank(len(shape))
        # An empty tensor takes no room in the file, but torch still works out its strides.
        extent = math.prod(size or 1 for size in shape) * self.block_bytes
        if min(shape, default=0) < 0 or extent >= 2**63:
            raise GgufError(f"the shape {list(shape)} is impossible")
        width = shape[-1] if shape else 1
        if width % self.block_size:
            raise GgufError(
                f"a width of {width} does not fill {self.name}'s blocks of {self.block_size}"
            )
        return math.prod(shape) // self.block_size * self.block_bytes


_TYPES = {
    # Newer than gguf 0.19. Nothing here decodes it, but a file that has it can be inspected.
    43: TensorType("F8_E4M3", 1, 1),
    **{int(kind): TensorType(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()},
    **{
        row.ggml_type: TensorType(row.name.upper(), row.block_size, row.block_bytes, row.name)
        for row in BY_GGML_TYPE.values()
    },
}


def tensor_type(ggml_type: int) -> TensorType:
    if ggml_type in _WITHDRAWN:
        raise GgufError(
            f"ggml has withdrawn type {ggml_type}, {_WITHDRAWN[ggml_type]}; "
            "use a file in another format"
        )
    if ggml_type not in _TYPES:
        raise GgufError(f"unknown ggml type {ggml_type}; a newer gguf package may know it")
    return _TYPES[ggml_type]


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
