"""A model's parameters as a file's tensors: matching the two, reading them and writing them."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile

import gguf
import torch
from torch import Tensor

from ..._base.text import format_names
from ..._formats import (
    FORMATS,
    SCALED,
    Format,
    check_encodable,
    decode,
    encode,
    format_for,
    from_ggml,
    narrow,
    narrowed_format,
    row_chunks,
)
from ..._formats.repacking import plain_format
from ..._gguf import GgufError, GgufFile, TensorInfo, TensorSource, quote
from ..._nn.tiling import Tiling
from .rope import FACTOR_TENSORS
from .scales import is_scaled, read_tails, scale_sources, scale_tensors

FLOAT32 = int(gguf.GGMLQuantizationType.F32)
_HALF_FORMATS = {torch.float16: FORMATS["f16"], torch.bfloat16: FORMATS["bf16"]}
# These turn the last hidden states into embeddings or ranks, beside the logits.
_OTHER_HEADS = (
    "cls.output.weight",
    "cls.output.bias",
    "dense_2.weight",
    "dense_2.bias",
    "dense_3.weight",
)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Transform:
    """How a file's values differ from the model's. Each function gives a tensor of the same shape.

    A packable parameter may come as packed bytes, so only whole rows of it may move. Any other
    comes as float32.
    """

    to_model: Callable[[Tensor], Tensor]
    to_file: Callable[[Tensor], Tensor]


# For a norm that multiplies by one more than its weight. A file holds that sum.
PLUS_ONE = Transform(to_model=lambda norm: norm - 1, to_file=lambda norm: norm + 1)


@dataclass(frozen=True)
class Placement:
    """One parameter, and the tensors that hold it. With none, it is filled with `default`."""

    key: str
    names: tuple[str, ...]
    # In values, with K last.
    shape: tuple[int, ...]
    # Norms, biases and routers are not, and stay in float.
    is_packable: bool
    # In float, the model keeps it with K before the rows.
    is_transposed: bool = False
    # Whether the rows of its two parts alternate, or follow one another.
    is_interleaved: bool = False
    transform: Transform | None = None
    # A bias or a scale that llama.cpp can do without.
    is_optional: bool = False
    default: float = 0.0
    # The experts' gate and up rows are otherwise written as two tensors.
    is_written_whole: bool = False
    # The rows of each part of a matrix. Without them, two parts are halves of each expert.
    heights: tuple[int, ...] = ()
    # In a tensor that holds other parameters too: its first row, and the rows of them all.
    within: tuple[int, int] | None = None
    # For the matrix that expands a latent, each head's rows of keys and of values. They are in two
    # tensors, the keys' transposed.
    latent: tuple[int, int] | None = None
    # That of a float parameter which the model holds in another shape than `shape`.
    model_shape: tuple[int, ...] | None = None
    # For a matrix whose columns the file holds tiled.
    tiling: Tiling | None = None
    # How it lies in a file that lacks the first of `names`.
    otherwise: "Placement | None" = None

    def fixed_tiling(self, format: Format | None) -> Tiling | None:
        """Its tiling, if a block of `format` would span heads, so that columns cannot move."""
        if self.tiling is None or format is None:
            return None
        return self.tiling if self.shape[-1] // self.tiling.heads % format.block_size else None

    @property
    def part_shapes(self) -> list[tuple[int, ...]]:
        """That of each named tensor."""
        if self.latent:
            (keys, values), (rows, width) = self.latent, self.shape
            heads = rows // (keys + values)
            return [(heads, width, keys), (heads, values, width)]
        if self.within:
            return [(self.within[1], *self.shape[1:])]
        if self.heights:
            return [(height, *self.shape[1:]) for height in self.heights]
        if len(self.names) == 2:
            return [(self.shape[0], self.shape[1] // 2, *self.shape[2:])] * 2
        return [self.shape] * len(self.names)

    def parts(self, whole: Tensor) -> tuple[Tensor, ...]:
        """A view for each name."""
        if self.latent:
            keys, values = whole.view(-1, sum(self.latent), whole.shape[-1]).split(self.latent, 1)
            return keys.mT, values
        if self.heights:
            return torch.split(whole, list(self.heights))
        if len(self.names) == 1:
            return (whole,)
        return (whole[:, 0::2], whole[:, 1::2]) if self.is_interleaved else whole.chunk(2, dim=1)


def _without_leading_ones(shape: Sequence[int]) -> list[int]:
    # ggml does not tell [1, K] from [K].
    return list(dropwhile(lambda size: size == 1, shape))


def layer_of(name: str) -> int | None:
    """That of a file's tensor."""
    return int(found[1]) if (found := re.match(r"blk\.([0-9]{1,9})\.", name)) else None


def check_tensors(file: GgufFile, placements: Sequence[Placement], spare: Iterable[str]) -> None:
    wanted = {name: placement for placement in placements for name in placement.names}
    faults = []
    if missing := [f"{n} (for {p.key})" for n, p in wanted.items() if n not in file.tensors]:
        faults.append(f"it lacks {format_names(missing)}")
    known = {*wanted, *FACTOR_TENSORS, *_OTHER_HEADS, *spare, *scale_tensors(file)}
    if unused := [quote(name) for name in file.tensors if name not in known]:
        faults.append(f"nothing in the model takes {format_names(unused)}")
    if faults:
        raise GgufError("; ".join(faults))
    for placement in placements:
        for name, needed in zip(placement.names, placement.part_shapes, strict=True):
            shape = file.tensors[name].shape
            if _without_leading_ones(shape) != _without_leading_ones(needed):
                raise GgufError(
                    f"{name} has shape {list(shape)}, but {placement.key} needs {list(needed)}"
                )
    if heads := [name for name in _OTHER_HEADS if name in file.tensors]:
        warnings.warn(
            f"{file.path}: the language model is loaded without {format_names(heads)}, the "
            "file's head for embeddings or ranking",
            stacklevel=4,
        )


def _format_of(info: TensorInfo) -> Format | None:
    """None for float32 and float64."""
    if info.format is not None or info.dtype.is_floating_point:
        return FORMATS[info.format] if info.format else None
    try:
        return format_for(info.ggml_type)
    except ValueError as error:
        raise GgufError(f"{info.name} is {info.type_name}, which holds no weights here") from error


def _formats_of(file: GgufFile, placement: Placement) -> list[Format | None]:
    """That of each part. If one comes with a scale, so do all that can."""
    formats = [_format_of(file.tensors[name]) for name in placement.names]
    if is_scaled(file, placement.names):
        return [format and SCALED.get(format, format) for format in formats]
    return formats


def _common_format(formats: Sequence[Format | None]) -> Format:
    """One that loses next to nothing of any of them."""
    if all(format is not None and format.block_size > 1 for format in formats):
        return FORMATS["q8_0"]
    return FORMATS["bf16" if FORMATS["bf16"] in formats else "f16"]


def choose_formats(file: GgufFile, placements: Sequence[Placement]) -> dict[str, Format]:
    """By key, for the parameters that are to be packed. Reads no tensor."""
    stored = {placement.key: _formats_of(file, placement) for placement in placements}
    packable = [placement for placement in placements if placement.is_packable]
    # The two matrices of an experts module are packed together or not at all.
    packed_modules = {p.key.rpartition(".")[0] for p in packable if any(stored[p.key])}
    chosen, notices = {}, []
    for placement in packable:
        if placement.key.rpartition(".")[0] not in packed_modules:
            continue
        formats = stored[placement.key]
        # Blocks cannot be transposed.
        is_crosswise = placement.latent and formats[0] and formats[0].block_size > 1
        if formats[0] is not None and len(set(formats)) == 1 and not is_crosswise:
            chosen[placement.key] = formats[0]
            continue
        chosen[placement.key] = common = _common_format(formats)
        parts = " and ".join(f"{n} ({file.tensors[n].type_name})" for n in placement.names)
        notices.append(f"{parts} to {common.name}")
    if notices:
        warnings.warn(
            "the parts of a matrix need one format and one direction, and a layer's experts must "
            f"all be packed, so these are converted: {format_names(notices)}",
            stacklevel=3,
        )
    return chosen


def _read_scaled(file: GgufFile, info: TensorInfo, into: Tensor) -> Tensor:
    blocks = file.read(info.name)
    rows = into.view(*blocks.shape[:-1], -1)
    rows[..., : blocks.shape[-1]], rows[..., blocks.shape[-1] :] = blocks, read_tails(file, info)
    return into


def _read_rows(file: GgufFile, info: TensorInfo) -> tuple[Tensor, Format | None]:
    """In two dimensions, with their format unless they are floats."""
    if is_scaled(file, [info.name]):
        format = SCALED[FORMATS[info.format or ""]]
        shape = math.prod(info.shape[:-1]), format.row_bytes(info.shape[-1])
        return _read_scaled(file, info, torch.empty(shape, dtype=torch.uint8, device=_CPU)), format
    rows = file.read(info.name).view(-1, info.stored_shape[-1])
    if rows.is_floating_point():
        return rows, None
    rows, name = from_ggml(rows, info.ggml_type)
    return rows, FORMATS[name]


def _read_floats(file: GgufFile, info: TensorInfo) -> Tensor:
    rows, format = _read_rows(file, info)
    return decode(rows, format) if format else rows.float()


def _read_packed(file: GgufFile, info: TensorInfo, format: Format) -> Tensor:
    """The slow way, for a tensor that the file does not hold in `format`."""
    rows, own = _read_rows(file, info)
    if own is format:
        return rows
    width = info.shape[-1]
    packed = torch.empty(len(rows), format.row_bytes(width), dtype=torch.uint8, device=_CPU)
    for chunk in row_chunks(len(rows), width, _CPU):
        values = decode(rows[chunk], own) if own else rows[chunk].float()
        check_encodable(values, format, info.name)
        packed[chunk] = encode(values, format)
    return packed


def _read_parts(file: GgufFile, placement: Placement, format: Format | None) -> Tensor:
    if not placement.names:
        return torch.full(placement.shape, placement.default, dtype=torch.float32, device=_CPU)
    if placement.latent and format:
        values = _read_parts(file, placement, None)
        check_encodable(values, format, placement.key)
        return encode(values, format)
    if placement.within:
        joined = replace(placement, shape=placement.part_shapes[0], within=None)
        own = _read_parts(file, joined, format).narrow(0, placement.within[0], placement.shape[0])
        return own.clone()
    *rows, width = placement.shape
    if format is None:
        whole = torch.empty(placement.shape, dtype=torch.float32, device=_CPU)
    else:
        whole = torch.empty(*rows, format.row_bytes(width), dtype=torch.uint8, device=_CPU)
    for name, part in zip(placement.names, placement.parts(whole), strict=True):
        info = file.tensors[name]
        if format is None:
            part.copy_(_read_floats(file, info).view(part.shape))
        elif format._unscaled:
            _read_scaled(file, info, part)
        elif info.format == format.name:
            file.read_into(name, part.view(info.dtype).view(info.stored_shape))
        else:
            part.copy_(_read_packed(file, info, format).view(part.shape))
    return whole


def _move_columns(move: Callable[[Tensor], Tensor], rows: Tensor, format: Format | None) -> Tensor:
    if format is None or not format._unscaled:
        return move(rows)
    tail = format._tail_bytes
    return torch.cat([move(rows[..., :-tail]), rows[..., -tail:]], dim=-1)


def read_parameter(file: GgufFile, placement: Placement, format: Format | None) -> Tensor:
    """As the model holds it: packed in `format`, or else in float32."""
    whole = _read_parts(file, placement, format)
    if placement.transform:
        whole = placement.transform.to_model(whole)
    if placement.tiling and not placement.fixed_tiling(format):
        whole = _move_columns(placement.tiling.untile, whole, format)
    if placement.model_shape is not None:
        whole = whole.view(placement.model_shape)
    return whole.mT.contiguous() if placement.is_transposed and format is None else whole


def _check_weight(placement: Placement, weight: Tensor, format: Format | None) -> None:
    if weight.is_meta:
        raise ValueError(f"{placement.key} is on the meta device, so its values are not here")
    *rows, width = placement.shape
    expected = [*rows, format.row_bytes(width) if format else width]
    if list(weight.shape) != expected or not (format or weight.is_floating_point()):
        raise ValueError(
            f"by the model's config {placement.key} should be {format.name if format else 'float'} "
            f"{expected}, but is {weight.dtype} {list(weight.shape)}"
        )


def stored_format(placement: Placement, format: Format | None) -> Format | None:
    """The model's own, unless its blocks must be cut shorter so that columns can move."""
    if format and (tiling := placement.fixed_tiling(format)):
        return narrowed_format(format, placement.shape[-1] // tiling.heads)
    return format


def _stored_part(placement: Placement, weight: Tensor, format: Format | None, index: int) -> Tensor:
    stored = stored_format(placement, format)
    if format and stored and stored is not format:
        weight = narrow(weight.cpu(), format, stored, placement.key)
    if placement.tiling:
        weight = _move_columns(placement.tiling.tile, weight.cpu(), stored)
    if not placement.is_packable:
        # ggml computes with these in float32 only. The sum writes every zero without a sign.
        weight = (decode(weight.cpu(), format) if format else weight.cpu().float()) + 0.0
    if placement.transform:
        weight = placement.transform.to_file(weight.cpu())
    part = placement.parts(weight)[index].cpu()
    if placement.is_packable and stored and stored._unscaled:
        return part[..., : -stored._tail_bytes]
    return part if part.dtype in (torch.uint8, *_HALF_FORMATS) else part.float()


def _format_of_keys(placement: Placement, format: Format) -> Format:
    return format if format.block_size == 1 else plain_format(placement.part_shapes[0][-1])


def stored_bytes(placement: Placement, format: Format) -> int:
    """What a file takes for a matrix that the model holds in `format`."""
    if not placement.is_packable:
        return torch.float32.itemsize * math.prod(placement.shape)
    parts = [(placement.shape, stored_format(placement, format) or format)]
    if placement.latent:
        keys, values = placement.part_shapes
        parts = [(keys, _format_of_keys(placement, format)), (values, format)]
    return sum(math.prod(shape[:-1]) * each.row_bytes(shape[-1]) for shape, each in parts)


def _transposed_keys(placement: Placement, weight: Tensor, format: Format) -> TensorSource:
    """Of a packed matrix that expands a latent. Its blocks must run the other way."""
    shape, stored = placement.part_shapes[0], _format_of_keys(placement, format)

    def load() -> Tensor:
        return encode(placement.parts(decode(weight.cpu(), format))[0].contiguous(), stored)

    return TensorSource(placement.names[0], shape, stored.ggml_type, load)


def tensor_sources(
    placement: Placement, weight: Tensor, format: Format | None
) -> list[TensorSource]:
    """For a parameter that the model holds packed in `format`, or else in float."""
    if placement.is_transposed and format is None:
        weight = weight.mT
    if weight.shape == placement.model_shape:
        weight = weight.reshape(placement.shape)
    _check_weight(placement, weight, format)
    stored = stored_format(placement, format) or _HALF_FORMATS.get(weight.dtype)
    ggml_type = stored.ggml_type if stored and placement.is_packable else FLOAT32
    load = partial(_stored_part, placement, weight, format)
    sources = [
        TensorSource(name, placement.part_shapes[index], ggml_type, partial(load, index))
        for index, name in enumerate(placement.names)
    ]
    if placement.latent and format:
        sources[0] = _transposed_keys(placement, weight, format)
    if placement.is_packable and stored and stored._unscaled:
        tails = weight[..., -stored._tail_bytes :].cpu().contiguous()
        parts = placement.parts(
            placement.transform.to_file(tails) if placement.transform else tails
        )
        for source, part in zip(list(sources), parts, strict=True):
            if source.ggml_type == stored.ggml_type:
                sources += scale_sources(source.name, part)
    return sources
