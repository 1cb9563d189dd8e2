"""Fills a model from another library's checkpoint, while `from_pretrained` itself loads nothing."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._formats import FORMATS, Format
from ..._formats.repacking import plain_format, repack
from ..._quantize.patch import reserve_packed
from ..._quantize.survey import find_matrices, find_obstacle
from .. import compat, mtp
from ..contents import read_headers, read_json
from .layout import Stored
from .matching import Parts, match, transposed_keys
from .methods import find_layout, forget_method, weight_files
from .mlx import Mlx
from .tensors import FLOATS, Tensors

LOADS_WHOLE = (
    "a checkpoint that another library quantised loads whole, onto one named device. To stream its "
    "experts or spread it over devices, first convert it with `torch-metalq quantize MODEL FOLDER`."
)
_SCALES = re.compile(r"[._](scales|scale_inv|weight_scale|absmax|SCB)$")
# An error that float32 itself could make.
_ROUNDING = 1e-6
# Each format takes the codes of those before it.
_WIDENING = (("q4_0", "q5_0", "q8_0"), ("q4_1", "q5_1"))


def hold_foreign_codes(files: Sequence[Path]) -> bool:
    """Read as floats, these would give a wrong model."""
    headers = read_headers(files)
    has_codes = any(len(each.shape) > 1 and each.type not in FLOATS for each in headers)
    return has_codes and any(_SCALES.search(each.name) for each in headers)


def _common_format(parts: Parts, width: int) -> Format | None:
    formats = {stored.format for _, stored in parts}
    if len(formats) == 1:
        return formats.pop()
    names = {format and format.name for format in formats}
    for chain in _WIDENING:
        if names <= set(chain):
            return FORMATS[next(name for name in reversed(chain) if name in names)]
    return plain_format(width)


def _choose_formats(model: Any, parts: Mapping[str, Parts]) -> dict[str, str]:
    """Matrices of 16-bit floats are packed too, so that they keep their size and their values."""
    chosen = {}
    for matrix in find_matrices(model):
        key = next(use.key for use in matrix.uses if use.key in parts)
        is_packable = find_obstacle(model, matrix, values_to_come=True) is None
        if is_packable and (format := _common_format(parts[key], matrix.width)):
            chosen[key] = format.name
            # The two matrices of an experts module are packed together or not at all.
            for name in experts.names if (experts := matrix.experts) else ():
                chosen.setdefault(f"{key.rpartition('.')[0]}.{name}", "f16")
    return chosen


@contextmanager
def _naming(stored: Stored) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{stored.name} cannot be loaded: {error}") from error


def _hide_all(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    state.clear()


class ForeignWeights:
    """Making this checks every name and shape, and gives the model its packed shapes."""

    def __init__(self, model: Any, files: Sequence[Path]) -> None:
        folder = files[0].parent
        stored = read_json(path) if (path := folder / "config.json").exists() else {}
        if (found := find_layout(stored, model.config, folder)) is None:
            raise ValueError(
                f"{folder} holds quantised weights, but its config.json has no quantization_config "
                "to say how to read them"
            )
        kind, settings = found
        files = weight_files(folder) if kind is Mlx else files
        self._model, self._layout = model, kind(settings, Tensors(files), model.config)
        with torch.device("cpu"), self._layout.tensors.opened():
            self._parts = match(model, self._layout)
        self._transposed = transposed_keys(model)
        self.formats = reserve_packed(model, _choose_formats(model, self._parts))
        self._errors: dict[str, tuple[float, Format]] = {}
        forget_method(model.config)
        if kind is not Mlx:
            mtp.note_checkpoint(model, files, {})

    def _read_packed(self, key: str, empty: Tensor) -> Tensor:
        whole, format = torch.empty(empty.shape, dtype=torch.uint8), self.formats[key]
        for place, stored in self._parts[key]:
            part = place.within(whole)
            rows = part if part.is_contiguous() else torch.empty(part.shape, dtype=torch.uint8)
            with _naming(stored):
                error = repack(stored.read(), rows.flatten(0, -2), format)
            part.copy_(rows)
            if error > _ROUNDING:
                self._errors[stored.name] = error, format
        return whole

    def _read_floats(self, key: str, empty: Tensor, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(empty.shape, dtype=dtype)
        rows = whole.mT if key in self._transposed else whole
        for place, stored in self._parts[key]:
            with _naming(stored):
                place.within(rows).copy_(stored.values(dtype))
        return whole

    def _read(self, key: str, empty: Tensor, dtype: torch.dtype) -> Tensor:
        is_packed = key in self.formats
        value = self._read_packed(key, empty) if is_packed else self._read_floats(key, empty, dtype)
        return nn.Parameter(value, not is_packed) if isinstance(empty, nn.Parameter) else value

    def load(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """`dtypes` are those of the float parameters."""
        model, title = self._model, f"Repacking from {self._layout.title}"
        empties = model.state_dict(keep_vars=True)
        with torch.device("cpu"), self._layout.tensors.opened():
            filled = {
                id(empties[key]): self._read(key, empties[key], dtypes.get(key, empties[key].dtype))
                for key in tqdm(self._parts, title, disable=None)
            }
        values = {key: filled[id(empty)] for key, empty in empties.items()}
        model.load_state_dict(values, assign=True)
        compat.leave_unloaded(model, values)
        # With no key to fill, transformers reads nothing.
        compat.expect_keys(model, ["."])
        self._hiding = model.register_state_dict_post_hook(_hide_all)

    def finish(self) -> None:
        """Once transformers is done."""
        self._hiding.remove()
        if not self._errors:
            return
        worst = max(self._errors, key=lambda name: self._errors[name][0])
        formats = " and ".join(sorted({format.name for _, format in self._errors.values()}))
        warnings.warn(
            f"no format holds {len(self._errors)} of this {self._layout.title} checkpoint's "
            f"matrices exactly, so they are rounded to {formats}. The largest error is "
            f"{100 * self._errors[worst][0]:.2g}% of the root mean square, in {worst}.",
            stacklevel=2,
        )
