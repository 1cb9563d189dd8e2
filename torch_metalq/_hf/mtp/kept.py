"""What a model keeps of its head: where that lies, and the head itself once it has been read.

It is no submodule, so the model's state dict, parameters and recordings do not include it.
"""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from .. import compat
from ..contents import weight_files_in
from .checkpoint import SAVED_PREFIX, find_head
from .head import Head, Weights, build_head, can_run, head_config, packed_like, refuse_family

_ATTRIBUTE = "_metalq_mtp"
_lock = threading.RLock()


@dataclass
class _Kept:
    read: Callable[[], Weights]
    # Whether the model was packed after its source was written, so that the head must follow.
    is_to_pack: bool = False
    has_further_layers: bool = False
    # Whether its source is a float checkpoint, in which transformers could find it too.
    is_from_floats: bool = False
    head: Head | None = None

    def __deepcopy__(self, _: Any) -> "_Kept":
        return replace(self, head=None)

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain tensors, since a pickle may outlive both the source and this class."""
        try:
            return dict, ({"weights": self.read(), "is_to_pack": self.is_to_pack},)
        except ValueError as error:
            _warn_of_loss(error)
            return type(None), ()


def _warn_of_loss(error: ValueError) -> None:
    warnings.warn(f"the model is saved without its MTP head: {error}", stacklevel=2)


def _kept(model: Any) -> _Kept | None:
    kept: _Kept | dict[str, Any] | None = vars(model).get(_ATTRIBUTE)
    if isinstance(kept, dict):
        kept = vars(model)[_ATTRIBUTE] = _Kept(kept["weights"].copy, kept["is_to_pack"])
    return kept


def _predicts_tokens(model: Any) -> bool:
    return hasattr(model, "generate") and model.get_output_embeddings() is not None


def note_head(
    model: Any, read: Callable[[], Weights], is_from_floats: bool, has_further_layers: bool
) -> None:
    """`read` is called when the head is first needed, and raises ValueError if that fails."""
    if not can_run(model.config):
        read = partial(refuse_family, model.config.get_text_config().model_type)
    vars(model)[_ATTRIBUTE] = _Kept(read, is_from_floats, has_further_layers, is_from_floats)


def note_checkpoint(model: Any, paths: Sequence[Path], formats: Mapping[str, str] | None) -> None:
    """Any head in the files that the model came from. `formats` is None if they are in float."""
    if (found := find_head(paths, formats or {})) and _predicts_tokens(model):
        note_head(model, found, formats is None, found.has_further_layers)
        if formats is not None:
            compat.expect_keys(model, [f"^{re.escape(SAVED_PREFIX)}"])


def _source_folder(name: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _look_for_head(model: Any) -> None:
    """For a model that transformers loaded in float, and that knows only its source's name."""
    name = getattr(model.config, "name_or_path", "")
    if name and _predicts_tokens(model) and not _kept(model):
        # The name need not be that of any checkpoint.
        with suppress(ValueError, OSError):
            if folder := _source_folder(name):
                note_checkpoint(model, weight_files_in(folder), None)


def pack_head_too(model: Any) -> None:
    """The model has just been quantized."""
    _look_for_head(model)
    if kept := _kept(model):
        vars(model)[_ATTRIBUTE] = replace(kept, is_to_pack=True, head=None)


def is_known_to_transformers(model: Any) -> bool:
    """Whether its own loop may be able to read the model's head."""
    is_counted = bool(getattr(model.config.get_text_config(), "num_mtp_layers", None))
    kept = _kept(model)
    return is_counted and (kept.is_from_floats if kept else not can_run(model.config))


def apply_to_head(model: Any, *args: Any, **kwargs: Any) -> None:
    """A head that has been read moves with its model. The arguments are those of `_apply`."""
    if (kept := _kept(model)) and kept.head is not None:
        kept.head._apply(*args, **kwargs)  # type: ignore[no-untyped-call]


def _read_once(model: Any, kept: _Kept) -> Head:
    with _lock, torch.inference_mode(False):
        if kept.head is None:
            weights = packed_like(model, kept.read()) if kept.is_to_pack else kept.read()
            kept.head = build_head(head_config(model.config), model.dtype, weights)
            # The source may now go, or be saved over.
            kept.read, kept.is_to_pack = kept.head.weights, False
        return kept.head


def head_of(model: Any) -> Head:
    """On the model's device, and in its dtype. Raises ValueError if it has none that can be run."""
    if (kept := _kept(model)) is None:
        name = model.config.name_or_path
        raise ValueError(
            f"use_mtp needs a multi-token prediction (MTP) head, and {name or 'this model'} has "
            "none. A folder or a GGUF file may have been made without its source's head. "
            "prompt_lookup_num_tokens or assistant_model can draft for any model."
        )
    head = _read_once(model, kept)
    norm = head.hnorm.weight
    with _lock, torch.inference_mode(False):
        if norm.device != model.device:
            head.to(model.device)
        if norm.dtype != model.dtype:
            head.to(model.dtype)
    return head


@contextmanager
def forgetting_head(model: Any) -> Iterator[None]:
    """A head that is first read within this takes no memory afterwards."""
    before = (kept := _kept(model)) and replace(kept)
    try:
        yield
    finally:
        if before:
            vars(model)[_ATTRIBUTE] = before


def head_to_save(model: Any) -> Weights:
    """Empty if the model has none; and also, with a warning, if that cannot be read."""
    if (kept := _kept(model)) is None:
        return {}
    try:
        weights = _read_once(model, kept).weights()
    except ValueError as error:
        _warn_of_loss(error)
        return {}
    if kept.has_further_layers:
        warnings.warn("only the first layer of the model's MTP head is saved", stacklevel=2)
    return weights
