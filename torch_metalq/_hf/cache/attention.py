"""Leads a model's attention and its mask to the cache's own.

A model calls its cache just before it looks up either function, by a name in its config. So the
cache changes that name, and the function that is then found changes it back: a detour. The model
keeps no hook.
"""

import threading
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..._ops.attention import Scoring
from .. import compat
from ..compat import causal_mask_function, sdpa_mask, sliding_window_causal_mask_function
from .layer import PackedLayer

_PREFIX = "metalq_kv:"

_ATTENTIONS, _MASKS = compat.attention_functions(), compat.ALL_MASK_ATTENTION_FUNCTIONS

_lock = threading.Lock()
# By config: the threads that are between the two steps.
_travellers: dict[int, set[int]] = {}

# Older compilers read the config's name as it was before the trace. For them the tables of
# functions are changed too, and what those held waits here.
_TRACE_MISSES_NAME = torch.__version__ < "2.13"
_TABLES = (_ATTENTIONS, _MASKS)
_displaced: list[tuple[Any, Any]] = []

# No other cache gives a negative offset, so this marks a mask as being for the packed one.
OWN_OFFSET = -1

_MOST_MASK_VALUES = 1 << 22

_UNSERVED = {
    "output_attentions": "output_attentions, because no weights are ever held",
    "dropout": "attention dropout; call model.eval()",
    "cu_seq_lens_q": "packed sequences",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    **dict.fromkeys(("position_bias", "alibi"), "a bias on the attention scores"),
}


def _detour_name(usual: str) -> str:
    return _PREFIX + usual


def usual_name(config: Any) -> str:
    name = compat.attention_name(config)
    return name[len(_PREFIX) :] if name.startswith(_PREFIX) else name


def _divert_tables(usual: str) -> None:
    for table in _TABLES:
        entries = compat.own_entries(table)
        _displaced.append((table, entries))
        compat.set_own_entries(table, {**entries, usual: table[_detour_name(usual)]})


def _end_detour(config: Any) -> None:
    while _displaced:
        table, functions = _displaced.pop()
        compat.set_own_entries(table, functions)
    if torch.compiler.is_compiling():
        compat.set_attention_name(config, usual_name(config))
        return
    with _lock:
        threads = _travellers.get(id(config), set())
        threads.discard(threading.get_ident())
        if not threads:
            _travellers.pop(id(config), None)
            compat.set_attention_name(config, usual_name(config))


class Detour:
    def __init__(self, config: Any) -> None:
        self.config = config

    def begin(self) -> None:
        config = self.config
        if torch.compiler.is_compiling():
            if _TRACE_MISSES_NAME:
                _divert_tables(usual_name(config))
            compat.set_attention_name(config, _detour_name(usual_name(config)))
            return
        with _lock:
            _travellers.setdefault(id(config), set()).add(threading.get_ident())
            compat.set_attention_name(config, _detour_name(usual_name(config)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Detour":
        # A copy of a cache serves the same model, unless that has just been copied too.
        return Detour(memo.get(id(self.config), self.config))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a QuantKVCache belongs to a live model, so it cannot be pickled")


class NewTokens:
    """In place of the mask. Earlier tokens' padding is already in the cache."""

    # Passes for a finished mask, when `generate` makes it ahead of the model.
    ndim = 4

    def __init__(self, keep: Tensor | None, windows: tuple[int, ...]) -> None:
        # bool [batch, tokens], or None with no padding.
        self.keep = keep
        # Those that give this mask; 0 is none.
        self.windows = windows


def _refuse_mask(kind: str) -> NoReturn:
    raise ValueError(
        f"QuantKVCache cannot serve {kind}; it takes causal or sliding-window attention, "
        "with a 2D padding mask"
    )


def _may_have_overlays(settings: dict[str, Any]) -> bool:
    if settings["mask_function"] is causal_mask_function:
        return False
    if settings.get("use_vmap") or "allow_is_bidirectional_skip" in settings:
        return True
    # An overlay forbids the skip. So does a step on a fixed cache, where it has no block to join.
    return not settings.get("allow_is_causal_skip") and settings["q_length"] > 1


def _is_plain(settings: dict[str, Any], window: int) -> bool:
    """By comparing both masks, a few rows at a time."""
    start = int(settings["q_offset"])
    end = start + settings["q_length"]
    plain = sliding_window_causal_mask_function(window) if window else causal_mask_function
    rows = max(1, _MOST_MASK_VALUES // (settings["batch_size"] * end))
    for first in range(start, end, rows):
        part: Any = settings | {"q_offset": first, "q_length": min(rows, end - first)}
        part |= {"kv_offset": 0, "kv_length": end}
        part |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        theirs: Any = sdpa_mask(**part)
        if not theirs.equal(sdpa_mask(**part | {"mask_function": plain, "use_vmap": False})):
            return False
    return True


def _mask_windows(settings: dict[str, Any]) -> tuple[int, ...]:
    if not _may_have_overlays(settings):
        return (settings.get("local_size") or 0,)
    if torch.compiler.is_compiling():
        _refuse_mask("a mask with overlays that is made inside a compiled function")
    # Some models add their window as an overlay.
    possible = {0, getattr(settings["config"], "sliding_window", None) or 0}
    windows = tuple(window for window in sorted(possible) if _is_plain(settings, window))
    if not windows:
        _refuse_mask("a mask with bidirectional blocks or other overlays")
    return windows


def _keep(mask: Tensor, batch: int, start: int | Tensor, tokens: int) -> Tensor | None:
    if mask.dim() != 2 or len(mask) != batch:
        _refuse_mask(f"an attention mask of shape {list(mask.shape)} for a batch of {batch}")
    if isinstance(start, Tensor):
        return mask.index_select(1, start + torch.arange(tokens, device=mask.device))
    if mask.shape[1] < start + tokens:
        raise ValueError(
            f"the attention mask covers {mask.shape[1]} tokens, but the cache holds {start} and "
            f"{tokens} are new; pass a mask for them all, or reset() the cache"
        )
    keep = mask[:, start : start + tokens]
    # Worth a wait for a prompt, which is faster with no mask; never for a step.
    if start == 0 and not torch.compiler.is_compiling() and keep.all():
        return None
    return keep.contiguous()


def _new_tokens(settings: dict[str, Any]) -> NewTokens:
    """Reduces a mask to what the kernels can express: causality, a window and padding.

    `settings` are the arguments of one of transformers' mask functions.
    """
    mask = settings.get("attention_mask")
    if isinstance(mask, NewTokens):
        return mask
    windows = _mask_windows(settings)
    if mask is not None:
        mask = _keep(mask, settings["batch_size"], settings["q_offset"], settings["q_length"])
    return NewTokens(mask, windows)


class Pending:
    """In place of the cached keys or values: new ones, which attention has yet to append."""

    def __init__(self, vectors: Tensor, layer: PackedLayer, detour: Detour) -> None:
        self.vectors, self.layer, self.detour = vectors, layer, detour

    def _refuse(self, *_: Any) -> NoReturn:
        _end_detour(self.detour.config)
        raise ValueError(
            "a QuantKVCache holds no float keys or values to compute on: either this model "
            "does that outside its attention function, or the cache was made for another model"
        )

    __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            if isinstance(argument, cls):
                argument._refuse()
        return NotImplemented


def _check(module: Any, layer: PackedLayer, mask: Any, settings: dict[str, Any]) -> None:
    for name, feature in _UNSERVED.items():
        value = settings.get(name)
        if isinstance(value, Tensor) or value:
            raise ValueError(f"QuantKVCache does not support {feature}")
    if "output_attentions" not in settings and module.config.output_attentions:
        raise ValueError(f"QuantKVCache does not support {_UNSERVED['output_attentions']}")
    if settings.get("is_causal") is False or not getattr(module, "is_causal", True):
        _refuse_mask("bidirectional attention")
    if not isinstance(mask, NewTokens):
        _refuse_mask("a custom or 4D attention mask")
    if layer.window not in mask.windows:
        _refuse_mask("a mask whose sliding window is not the one in the model's config")


def _attend(
    usual: str, module: Any, query: Tensor, key: Any, value: Any, *args: Any, **settings: Any
) -> Any:
    if not isinstance(key, Pending):
        # Another thread's detour, or one that an interrupt cut short.
        _end_detour(module.config)
        attend = _ATTENTIONS.get_interface(usual, compat.eager_attention(module))
        return attend(module, query, key, value, *args, **settings)
    _end_detour(key.detour.config)
    mask: Any = args[0] if args else settings.get("attention_mask")
    _check(module, key.layer, mask, settings)
    scale, sinks = settings.get("scaling"), settings.get("s_aux")
    scoring = Scoring(
        query.shape[-1] ** -0.5 if scale is None else float(scale),
        key.layer.window,
        float(settings.get("softcap") or 0),
    )
    keys, values, dtype = key.vectors, value.vectors, value.vectors.dtype
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    if query.dtype != dtype or keys.dtype != dtype:
        query, keys = query.to(dtype), keys.to(dtype)
    keep = None if mask.keep is None else mask.keep.to(query.device)
    sinks = None if sinks is None else sinks.to(dtype)
    return key.layer.attend(query, keys, values, keep, sinks, scoring), None


def _mask(usual: str, **settings: Any) -> Any:
    _end_detour(settings["config"])
    if settings.get("kv_offset") == OWN_OFFSET:
        return _new_tokens(settings)
    if usual not in _MASKS:
        return None
    return _MASKS[usual](**settings)


def register_detour(usual: str) -> None:
    """For models whose attention implementation is `usual`."""
    name = _detour_name(usual)
    if name not in _ATTENTIONS:
        AttentionMaskInterface.register(name, partial(_mask, usual))
        AttentionInterface.register(name, partial(_attend, usual))
