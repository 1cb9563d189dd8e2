"""Matching a file's tensors to a model's parameters, and reading them."""

import warnings
from collections.abc import Sequence
from itertools import dropwhile

import torch
from torch import Tensor

from ..._base.text import format_names
from ..._formats import FORMATS, Format, check_encodable, decode, encode, row_chunks
from ..._formats.conversion import format_for, from_ggml
from ..._gguf import GgufError, GgufFile, TensorInfo, quote
from .layout import Placement
from .rope import FACTOR_TENSORS

_CPU = torch.device("cpu")


def _without_leading_ones(shape: Sequence[int]) -> list[int]:
    # ggml does not tell [1, K] from [K].
    return list(dropwhile(lambda size: size == 1, shape))


def check_tensors(file: GgufFile, placements: Sequence[Placement]) -> None:
    wanted = {name: placement for placement in placements for name in placement.names}
    faults = []
    if missing := [f"{n} (for {p.key})" for n, p in wanted.items() if n not in file.tensors]:
        faults.append(f"it lacks {format_names(missing)}")
    if unused := [quote(n) for n in file.tensors if n not in wanted and n not in FACTOR_TENSORS]:
        faults.append(f"nothing in the model takes {format_names(unused)}")
    if faults:
        raise GgufError("; ".join(faults))
    for name, placement in wanted.items():
        shape = file.tensors[name].shape
        if _without_leading_ones(shape) != _without_leading_ones(placement.part_shape):
            raise GgufError(
                f"{name} has shape {list(shape)}, but {placement.key} needs "
                f"{list(placement.part_shape)}"
            )


def _format_of(info: TensorInfo) -> Format | None:
    """None for float32 and float64."""
    if info.format is not None or info.dtype.is_floating_point:
        return FORMATS[info.format] if info.format else None
    try:
        return format_for(info.ggml_type)
    except ValueError as error:
        raise GgufError(f"{info.name} is {info.type_name}, which holds no weights here") from error


def _common_format(formats: Sequence[Format | None]) -> Format:
    """One that loses next to nothing of any of them."""
    if all(format is not None and format.block_size > 1 for format in formats):
        return FORMATS["q8_0"]
    return FORMATS["bf16" if FORMATS["bf16"] in formats else "f16"]


def choose_formats(file: GgufFile, placements: Sequence[Placement]) -> dict[str, Format]:
    """By key, for the parameters that are to be packed. Reads no tensor."""
    stored = {p.key: [_format_of(file.tensors[name]) for name in p.names] for p in placements}
    packable = [placement for placement in placements if placement.is_packable]
    # The two matrices of an experts module are packed together or not at all.
    packed_modules = {p.key.rpartition(".")[0] for p in packable if any(stored[p.key])}
    chosen, notices = {}, []
    for placement in packable:
        if placement.key.rpartition(".")[0] not in packed_modules:
            continue
        formats = stored[placement.key]
        if formats[0] is not None and len(set(formats)) == 1:
            chosen[placement.key] = formats[0]
            continue
        chosen[placement.key] = common = _common_format(formats)
        parts = " and ".join(f"{n} ({file.tensors[n].type_name})" for n in placement.names)
        notices.append(f"{parts} to {common.name}")
    if notices:
        warnings.warn(
            "a layer's experts must all be packed, with gate and up in one format, so these are "
            f"converted: {format_names(notices)}",
            stacklevel=3,
        )
    return chosen


def _read_floats(file: GgufFile, info: TensorInfo) -> Tensor:
    stored = file.read(info.name)
    if stored.is_floating_point():
        return stored.float()
    blocks, format = from_ggml(stored, info.ggml_type)
    return decode(blocks.view(-1, blocks.shape[-1]), FORMATS[format])


def _read_packed(file: GgufFile, info: TensorInfo, format: Format) -> Tensor:
    """The slow way, for a tensor that the file does not hold in `format`."""
    rows, own = file.read(info.name).view(-1, info.stored_shape[-1]), None
    if not rows.is_floating_point():
        rows, name = from_ggml(rows, info.ggml_type)
        if (own := FORMATS[name]) is format:
            return rows
    width = info.shape[-1]
    packed = torch.empty(len(rows), format.row_bytes(width), dtype=torch.uint8, device=_CPU)
    for chunk in row_chunks(len(rows), width, _CPU):
        values = decode(rows[chunk], own) if own else rows[chunk].float()
        check_encodable(values, format, info.name)
        packed[chunk] = encode(values, format)
    return packed


def read_parameter(file: GgufFile, placement: Placement, format: Format | None) -> Tensor:
    """As the model holds it: packed in `format`, or else in float32."""
    *rows, width = placement.shape
    if format is None:
        whole = torch.empty(placement.shape, dtype=torch.float32, device=_CPU)
    else:
        whole = torch.empty(*rows, format.row_bytes(width), dtype=torch.uint8, device=_CPU)
    for name, part in zip(placement.names, placement.parts(whole), strict=True):
        info = file.tensors[name]
        if format is None:
            part.copy_(_read_floats(file, info).view(part.shape))
        elif info.format == format.name:
            file.read_into(name, part.view(info.dtype).view(info.stored_shape))
        else:
            part.copy_(_read_packed(file, info, format).view(part.shape))
    whole = placement.in_model_order(whole)
    if format is not None:
        return whole
    if placement.is_transposed:
        return whole.mT.contiguous()
    return whole.sub_(placement.offset) if placement.offset else whole
