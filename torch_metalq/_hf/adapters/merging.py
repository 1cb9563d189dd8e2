"""Adds an adapter to a packed model's weights, in a way that rounding does not undo.

The original weights lie anywhere between their format's levels, so a small change to them moves its
fair share to the next level. Decoded ones lie on the levels, and need a finer format instead.
"""

import os
import warnings
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._base.text import format_bytes, format_names
from ..._formats import FORMATS, Format, check_encodable, encode, row_chunks
from ..._nn.packed_module import PackedModule, frozen
from ..._quantize.patch import completely
from ..._quantize.survey import Use, parameter_bytes
from ..._quantize.survival import ENOUGH, Survival, decoded, rounded, sampled_rows
from ..._stream import refuse_if_streamed
from ..checkpoints import untie
from ..parallel import refuse_if_shared
from ..quantizer import attach_quantizer, recorded_original
from .originals import Original, UnusableOriginalError, visit_originals

if TYPE_CHECKING:
    from .changes import Change

# The formats for a matrix without an original, with the levels that each has on a side of zero.
_WIDER = {"q6_k": 32, "q8_0": 127}
# Dither costs one, and the other two add only a sixteenth to the weights' squared error.
_MORE_BITS = 3
# Calibration and other encoders leave a larger error than ours does, but not this many times ours.
_OTHER_ENCODERS = 3
# Nor this share of the weights' size. Unrelated weights are 1.4 apart.
_LARGEST_ERROR = 0.7


@dataclass(frozen=True, repr=False)
class MergeReport:
    """`survived` is the share of the adapter's change that the stored weights took."""

    survived: float
    # The checkpoint that any matrix was quantized from afresh.
    original: str | None
    # The new format of each matrix that was given more bits.
    widened: dict[str, str]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        source = f" into the weights of {self.original}" if self.original else ""
        wider = f", with more bits for {len(self.widened)} matrices" if self.widened else ""
        return (
            f"merged{source}{wider}: {self.survived:.0%} of the adapter's change survived, "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        )


# A pickle names a class by its module, and must not name a private one that may move.
MergeReport.__module__ = "torch_metalq"


class _Merged(NamedTuple):
    values: Tensor
    # None for a tensor in float.
    format: Format | None
    survival: Survival


def _held(use: Use) -> Tensor:
    """The packed bytes, if it is packed."""
    module = use.module
    return (module._parameters | module._buffers)[use.parameter_name]  # type: ignore[return-value]


def _parts(tensor: Tensor) -> list[slice]:
    return [slice(i, i + 1) for i in range(len(tensor))] if tensor.dim() == 3 else [slice(None)]


def _checked(change: Tensor, use: Use) -> Tensor:
    if not change.isfinite().all():
        raise ValueError(
            f"the adapter's change to {use.name} holds NaN or infinite values. "
            "The model is unchanged."
        )
    return change.cpu()


def _as_packed(use: Use, rows: Tensor) -> Tensor:
    """With its columns in the packed layer's order."""
    module: Any = use.module
    return module._tiling.tile(rows) if module._tiling else rows


def _importance_of(use: Use, original: Original | None, part: slice) -> Tensor | None:
    if original is None or (importance := original.importance) is None:
        return None
    return _as_packed(use, importance[part] if importance.dim() > 1 else importance)


def _merge_floats(change: "Change") -> _Merged:
    values, survival, of = _held(change.use).to("cpu", copy=True), Survival(), change.find()
    for part in _parts(values):
        before, delta = values[part].to(torch.float32, copy=True), _checked(of(part), change.use)
        values[part] = before + delta
        survival.add(delta, values[part].float() - before)
    return _Merged(values, None, survival)


def _dithered(rows: Tensor, levels: int, generator: torch.Generator) -> Tensor:
    """An encoder would find the levels that the rows were decoded from, and round back to them.

    With noise of half a level, any change moves its fair share of the values to the next one.
    """
    blocks = torch.unflatten(rows, -1, (-1, FORMATS["q8_0"].block_size))
    noise = torch.randn(blocks.shape, generator=generator, dtype=rows.dtype, device=rows.device)
    return (blocks + noise * blocks.abs().amax(-1, keepdim=True) / (2 * levels)).flatten(-2)


def _merge_packed(change: "Change", format: Format, original: Original | None = None) -> _Merged:
    """Holds one matrix's change in float, or one expert's."""
    use, survival, of = change.use, Survival(), change.find()
    module: Any = use.module
    held, own = _held(use), FORMATS[str(use.format)]
    width = own.row_width(held.shape[-1])
    packed = torch.empty(*held.shape[:-1], format.row_bytes(width), dtype=torch.uint8, device="cpu")
    generator = torch.Generator().manual_seed(zlib.crc32(use.key.encode()))
    for part in _parts(held):
        delta = _checked(of(part), use)
        delta = _as_packed(use, delta.mT if module._is_transposed else delta)
        old, importance = held[part].cpu(), _importance_of(use, original, part)
        for chunk in row_chunks(held.shape[-2], width, packed.device):
            rows = (..., chunk, slice(None))
            before = decoded(old[rows], own)
            start = _as_packed(use, original.rows[part][rows]).float() if original else before
            check_encodable(target := start + delta[rows], format, use.name)
            if original is None and format.name in _WIDER:
                noisy = _dithered(target, _WIDER[format.name], generator)
                target = noisy.where(delta[rows] != 0, target)
            packed[part][rows] = new = encode(target, format, importance)
            survival.add(delta[rows], decoded(new, format) - before)
    return _Merged(packed, format, survival)


def _wider_format(use: Use) -> Format:
    own = FORMATS[str(use.format)]
    if own.block_size == 1:
        return own
    width, least = own.row_width(_held(use).shape[-1]), own.bits_per_weight + _MORE_BITS
    fitting = [FORMATS[name] for name in _WIDER if width % FORMATS[name].block_size == 0]
    return next((format for format in fitting if format.bits_per_weight >= least), fitting[-1])


def _has_shape_of(use: Use, original: Original) -> bool:
    packed = _held(use)
    width = FORMATS[str(use.format)].row_width(packed.shape[-1])
    return original.rows.shape == (*packed.shape[:-1], width)


def _rounds_to(use: Use, original: Original) -> bool:
    """If not, the weights were calibrated or changed, and the original would undo that.

    Every row counts, since an earlier merge may have changed just a few tokens or experts.
    """
    format, held = FORMATS[str(use.format)], _held(use)

    def agreements(dtype: torch.dtype) -> Iterator[bool]:
        for part in _parts(held):
            importance = _importance_of(use, original, part)
            for chunk in row_chunks(held.shape[-2], original.rows.shape[-1], torch.device("cpu")):
                theirs = _as_packed(use, original.rows[part][..., chunk, :]).to(dtype)
                yield encode(theirs, format, importance).equal(held[part][..., chunk, :].cpu())

    # The model may have been loaded in a narrower type than the checkpoint's.
    dtypes = dict.fromkeys((original.rows.dtype, torch.bfloat16, torch.float16))
    return any(all(agreements(dtype)) for dtype in dtypes)


def _is_close_to(use: Use, original: Original) -> bool:
    packed = _held(use)
    chosen = sampled_rows(torch.arange(packed.shape[-2])[:, None], 32)[:, 0]
    first = (0,) * (packed.dim() - 2)
    ours = decoded(packed[first][chosen.to(packed.device)].cpu(), FORMATS[str(use.format)])
    theirs = _as_packed(use, original.rows[first][chosen]).float()
    own_error = (rounded(theirs.bfloat16(), FORMATS[str(use.format)]) - theirs).norm()
    return bool(
        (ours - theirs).norm() <= min(_OTHER_ENCODERS * own_error, _LARGEST_ERROR * ours.norm())
    )


class _Merge:
    """New tensors wait in files until all are made, so a failure leaves the model as it was."""

    def __init__(self, changes: list["Change"], folder: Path) -> None:
        self.folder, self.survival = folder, Survival()
        self.left = {change.use.key: change for change in changes}
        self.staged: list[tuple[Use, Format | None, Path]] = []
        self.original: str | None = None

    def _stage(self, use: Use, merged: _Merged) -> None:
        del self.left[use.key]
        if merged.survival.intended:
            path = self.folder / str(len(self.staged))
            torch.save(merged.values, path)
            self.staged.append((use, merged.format, path))
            self.survival += merged.survival

    def _encodable(self) -> dict[str, "Change"]:
        return {
            key: change
            for key, change in self.left.items()
            if change.use.format and FORMATS[change.use.format]._largest is not None
        }

    def from_original(self, name: str, model: Any, importance: Any, is_given: bool) -> None:
        """One that the caller gave must be this model's. A recorded one is used where it fits."""
        wanted, fits = self._encodable(), _is_close_to if is_given else _rounds_to

        def visit(original: Original) -> None:
            for change in [wanted.pop(key) for key in original.keys if key in wanted]:
                use = change.use
                if _has_shape_of(use, original) and fits(use, original):
                    self._stage(use, _merge_packed(change, FORMATS[str(use.format)], original))
                    self.original = name
                elif is_given:
                    raise UnusableOriginalError(f"{name} has other weights for {use.name}")

        if wanted:
            visit_originals(name, model, importance, visit)
        if wanted and is_given:
            raise UnusableOriginalError(f"{name} lacks {format_names(wanted)}")

    def from_model(self) -> None:
        for change in list(self.left.values()):
            use = change.use
            self._stage(
                use,
                _merge_packed(change, _wider_format(use)) if use.format else _merge_floats(change),
            )

    @property
    def widened(self) -> dict[str, str]:
        return {u.name: f.name for u, f, _ in self.staged if f and f.name != u.format}

    def commit(self, sharing: Mapping[Use, int]) -> None:
        """`sharing` is equal for tensors that were tied. They stay so if they still agree.

        The old ones wait in files too, since the wider new ones may not all fit in memory.
        """
        latest: dict[int, Tensor] = {}
        replaced: list[tuple[Use, Format | None, Path, weakref.ref[Tensor]]] = []
        try:
            for use, format, path in self.staged:
                new = _read_for(use, path, latest.get(sharing[use]))
                torch.save(_held(use).detach().to("cpu", copy=True), path)
                own = FORMATS[use.format] if use.format else None
                replaced.append((use, own, path, weakref.ref(_held(use))))
                _install(use, format, new)
                latest[sharing[use]] = new
        except BaseException:
            latest.clear()
            for use, own, path, old in reversed(replaced):
                # A layer that was tied to it may hold it still.
                kept = old()
                kept = _read_for(use, path, latest.get(sharing[use])) if kept is None else kept
                _install(use, own, kept)
                latest[sharing[use]] = kept
            raise


def _read_for(use: Use, path: Path, tied: Tensor | None) -> Tensor:
    new: Tensor = torch.load(path, weights_only=True).to(_held(use).device)
    if tied is not None and torch.equal(tied, new):
        return tied
    return frozen(new) if use.parameter_name in use.module._parameters else new


def _install(use: Use, format: Format | None, values: Tensor) -> None:
    module = use.module
    if format and isinstance(module, PackedModule) and isinstance(values, nn.Parameter):
        module._hold(use.parameter_name, values, format, module._dtype)
    else:
        setattr(module, use.parameter_name, values)


def _untie_changed_tables(model: Any) -> None:
    ties = getattr(model, "all_tied_weights_keys", {})
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for target, source in list(ties.items()):
        if parameters.get(target) is not parameters.get(source):
            untie(model, target)


def _merge_from_original(merge: _Merge, model: Any, given: str | None, importance: Any) -> str:
    """Gives the reason that holds if any packed matrix is left."""
    if (name := given or recorded_original(model)) is None:
        return "the model does not record its float checkpoint"
    try:
        merge.from_original(name, model, importance, is_given=given is not None)
    except UnusableOriginalError as error:
        if given is None:
            return f"its float checkpoint {error}"
        raise ValueError(
            f"the original must be the float checkpoint that this model was quantized from, but "
            f"{error}. The model is unchanged."
        ) from error
    if given:
        return "their formats have no encoder"
    return f"they are not what {name} quantizes to, as after calibration or an earlier merge"


def merge_adapter(
    model: Any,
    original: str | os.PathLike[str] | None = None,
    importance: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
) -> Any:
    """Add a PeftModel's active LoRA adapters to its weights, and return the model beneath it.

    Each changed matrix is quantized afresh from the float checkpoint, in its present format. That
    checkpoint is `original`, or else the one that the model records. For a calibrated model, pass
    its `importance` again. A matrix without an original gets more bits instead, with a warning.

    The model is changed in place and left in eval mode, and its `merge_report` says how much of the
    change survived. An error changes nothing.
    """
    from .changes import find_changes

    changes, base = find_changes(model), model.get_base_model()
    refuse_if_streamed(base, "merging an adapter")
    refuse_if_shared(base, "merging an adapter")
    given = None if original is None else os.path.expanduser(original)
    with TemporaryDirectory(prefix="torch-metalq-") as folder, torch.no_grad():
        merge = _Merge(changes, Path(folder))
        reason = _merge_from_original(merge, base, given, importance)
        merge.from_model()
        widened, sharing = merge.widened, {c.use: id(_held(c.use)) for c in changes}
        if widened:
            warnings.warn(
                f"{format_names(widened)} get more bits to keep the adapter's change, because "
                f"{reason}. To keep the model's size, give that checkpoint as the original.",
                stacklevel=2,
            )
        if merge.survival.share < ENOUGH:
            share = f"{merge.survival.share:.0%}"
            warnings.warn(f"only {share} of the adapter's change survives rounding", stacklevel=2)
        # The adapter's own weights are in both counts.
        growth = -parameter_bytes(base)
        merge.commit(sharing)
        growth += parameter_bytes(base)
        completely(model.unload)
    _untie_changed_tables(base)
    attach_quantizer(base.eval())
    # Checkpointing leaves a hook, with which no step would be recorded.
    base.disable_input_require_grads()
    size = parameter_bytes(base)
    base.merge_report = MergeReport(
        merge.survival.share, merge.original, widened, size - growth, size
    )
    return base
