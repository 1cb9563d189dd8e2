"""The scale tensors that come with an NVFP4 matrix: one number for it, or one for each expert.

A model keeps them at the end of each packed row. So they follow the rows through every reordering,
joining and way of saving, and kernels need no further operand.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import gguf
import torch
from torch import Tensor

from ..._formats import FORMATS, SCALED, split_tails
from ..._gguf import GgufError, GgufFile, TensorInfo, TensorSource

# In the order of a row's tail, each with the value that stands for a missing tensor.
_KINDS = {".scale": 1.0, ".input_scale": 0.0}
# llama.cpp reads these only for a cache of eight-bit floats.
_OF_THE_CACHE = re.compile(r"blk\.\d+\.attn_(k\.k|v\.v)_scale")


def _names(weight_name: str) -> list[str]:
    return [weight_name.removesuffix(".weight") + kind for kind in _KINDS]


def _scales_of(file: GgufFile, info: TensorInfo) -> list[str]:
    """The names of those that the file has. Only NVFP4 takes any."""
    takes_any = info.name.endswith(".weight") and FORMATS.get(info.format or "") in SCALED
    return [name for name in _names(info.name) if takes_any and name in file.tensors]


def is_scaled(file: GgufFile, names: Iterable[str]) -> bool:
    return any(_scales_of(file, file.tensors[name]) for name in names)


def scale_tensors(file: GgufFile) -> set[str]:
    """All that belong to no parameter of their own."""
    of_weights = {name for info in file.tensors.values() for name in _scales_of(file, info)}
    return of_weights | set(filter(_OF_THE_CACHE.fullmatch, file.tensors))


def read_tails(file: GgufFile, info: TensorInfo) -> Tensor:
    """The bytes that end the rows of each of this tensor's matrices: `[..., 1, bytes]`."""
    stack = info.shape[:-2]
    count = math.prod(stack)
    tails = torch.tensor([*_KINDS.values()], dtype=torch.float32, device="cpu").repeat(count, 1)
    for name in _scales_of(file, info):
        own = file.tensors[name]
        if not own.dtype.is_floating_point or math.prod(own.shape) != count:
            raise GgufError(
                f"{name} should hold a float for each of the {count} matrices in {info.name}, but "
                f"is {own.type_name} {list(own.shape)}"
            )
        tails[:, _names(info.name).index(name)] = file.read(name).flatten()
        if not tails.isfinite().all():
            raise GgufError(f"{name} holds NaN or infinite values")
    return tails.view(torch.uint8).view(*stack, 1, -1)


def scale_sources(name: str, tails: Tensor) -> list[TensorSource]:
    """For the tensor of this name, whose rows end with these bytes."""
    values = split_tails(tails)[1].view(-1, tails.shape[-2], len(_KINDS))
    if (values != values[:, :1]).any():
        raise ValueError(f"a GGUF has one scale for all the rows of {name}, but theirs differ")
    float32 = int(gguf.GGMLQuantizationType.F32)
    return [
        TensorSource(own, column.shape, float32, column.contiguous)
        for own, column in zip(_names(name), values[:, 0].T, strict=True)
        if own.endswith(".scale") or column.any()
    ]


def _product(first: TensorSource, second: TensorSource) -> Tensor:
    return first.load().cpu() * second.load().cpu()


def with_scales_merged(sources: Iterable[TensorSource]) -> list[TensorSource]:
    """Gemma 4 learns a factor for each expert, which a file holds as its down matrix's scale."""
    merged: list[TensorSource] = []
    places: dict[str, int] = {}
    for source in sources:
        if (place := places.get(source.name)) is not None and source.name.endswith(".scale"):
            merged[place] = replace(source, load=partial(_product, merged[place], source))
        else:
            places[source.name] = len(merged)
            merged.append(source)
    return merged
