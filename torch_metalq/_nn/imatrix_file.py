"""Parses the importance files that llama.cpp's llama-imatrix writes. Knows no model."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from .._gguf import open_gguf

_LONGEST_NAME = 512


@dataclass(frozen=True)
class Entry:
    # Sums of squared activations, flat, one expert after another.
    sums: Tensor
    # Tokens for each expert. None in the legacy form, whose sums are already means.
    counts: Tensor | None


def _from_gguf(path: Path) -> dict[str, Entry]:
    file = open_gguf(path)
    names = [name.removesuffix(".in_sum2") for name in file.tensors if name.endswith(".in_sum2")]
    if not names:
        raise ValueError(f"{path} is a GGUF file, but not an imatrix; is it a model?")
    entries = {}
    for name in names:
        if f"{name}.counts" not in file.tensors:
            raise ValueError(f"{path} is damaged: it has no counts for {name}")
        entries[name] = Entry(
            *(file.read(f"{name}.{part}").flatten().float() for part in ("in_sum2", "counts"))
        )
    return entries


def _from_legacy(file: BinaryIO, path: Path) -> dict[str, Entry]:
    size = path.stat().st_size
    entries: dict[str, Entry] = {}

    def problem() -> ValueError:
        if entries:
            return ValueError(f"{path} is an imatrix file that is damaged or cut short")
        return ValueError(f"{path} is not an imatrix file, in the GGUF form or the legacy one")

    def take(count: int) -> bytes:
        if not 0 < count <= size - file.tell():
            raise problem()
        return file.read(count)

    def integer(least: int, most: int) -> int:
        value: int = struct.unpack("<i", take(4))[0]
        if not least <= value <= most:
            raise problem()
        return value

    for _ in range(integer(1, size)):
        name = take(integer(1, _LONGEST_NAME)).decode(errors="replace")
        calls = integer(0, 2**31)
        values = torch.tensor(np.frombuffer(take(4 * integer(1, size)), "<f4"))
        entries[name] = Entry(values / max(calls, 1), None)
    return entries


def read_entries(path: str | os.PathLike[str]) -> dict[str, Entry]:
    """By ggml's tensor names. The form is told by the contents, not the suffix."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
        file.seek(0)
        entries = _from_gguf(path) if is_gguf else _from_legacy(file, path)
    for name, entry in entries.items():
        if not (entry.sums.isfinite() & (entry.sums >= 0)).all():
            raise ValueError(f"{path} holds negative, NaN or infinite values for {name}")
    return entries
