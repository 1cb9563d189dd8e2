"""The attention and mask functions that let a cache of ours attend in a model's place.

transformers finds both by a name in the model's config, and passes neither the cache. So a config
is given our name over its usual one, and a cache says on its thread that a call is for it. Every
other call goes on to the usual function.
"""

import copyreg
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface

from .._ops.attention import Scoring
from . import compat

Settings = dict[str, Any]
# From a layer's index, a token's queries and their settings: attention over what that layer holds.
HeldAttention = Callable[[int, Tensor, Settings], Tensor]

_PREFIX = "metalq:"
_ATTENTIONS, _MASKS = compat.attention_functions(), compat.ALL_MASK_ATTENTION_FUNCTIONS
# Any other may load its kernel by the name in the config, as flash attention does.
_IGNORE_THE_NAME = ("sdpa", "flex_attention")

_OUTPUT_ATTENTIONS = "output_attentions, because no weights are ever held"
_UNSERVED = {
    "output_attentions": _OUTPUT_ATTENTIONS,
    "dropout": "attention dropout; call model.eval()",
    "cu_seq_lens_q": "packed sequences",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    **dict.fromkeys(("position_bias", "alibi"), "a bias on the attention scores"),
}

# A mask function is tried at positions up to this, and its window is found in three rounds.
_BRANCHES = 1 << 10
_FAR = _BRANCHES**3
_NEAR = 40


class Attending(Protocol):
    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Settings
    ) -> Tensor | None:
        """`[batch, tokens, heads, D]`, or None to leave the call to the usual function."""


class FloatCache(Attending, Protocol):
    def note_mask(self, mask: Any, settings: Settings) -> None:
        """Is shown each of the usual masks, and the arguments that it was made from."""


class KeylessCache(Attending, Protocol):
    """One that has no float keys to give the model, and so asks for masks over no keys."""

    def make_mask(self, settings: Settings) -> Tensor: ...


class _Callers:
    def __init__(self) -> None:
        self.served: FloatCache | None = None
        self.announced: KeylessCache | None = None


class _CallersByThread(_Callers, threading.local):
    pass


# Dynamo follows writes to a plain object in every release, and traces on one thread at a time.
_by_thread, _traced = _CallersByThread(), _Callers()

_lock = threading.Lock()
# By the id of a config that is to get its usual name back: how many `own_attention` are open.
_borrowers: dict[int, int] = {}


def _callers() -> _Callers:
    return _traced if torch.compiler.is_dynamo_compiling() else _by_thread


@contextmanager
def serving(cache: FloatCache) -> Iterator[None]:
    """Offers this thread's attention calls to `cache`, and shows it their masks."""
    before, _by_thread.served = _by_thread.served, cache
    try:
        yield
    finally:
        _by_thread.served = before


def announce(cache: KeylessCache) -> None:
    """Offers this thread's next attention or mask call to `cache`, which the model just used."""
    _callers().announced = cache


def take_announced() -> KeylessCache | None:
    callers = _callers()
    cache, callers.announced = callers.announced, None
    return cache


def _attend(
    usual: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **settings: Any
) -> Any:
    mask = args[0] if args else settings.get("attention_mask")
    for cache in (take_announced(), _callers().served):
        if cache is not None:
            output = cache.attend(module, query, key, value, mask, settings)
            if output is not None:
                return output, None
    if usual == "eager":
        return compat.eager_attention(module)(module, query, key, value, *args, **settings)
    if usual not in _IGNORE_THE_NAME:
        module = compat.under_attention_name(module, usual)
    return _ATTENTIONS[usual](module, query, key, value, *args, **settings)


def _mask(usual: str, **settings: Any) -> Any:
    announced, served = take_announced(), _callers().served
    # Any other call has keys. There, an interrupt has left the announcement behind.
    if announced is not None and settings["kv_length"] == 0:
        return announced.make_mask(settings)
    if served is not None:
        # To see whether it can be skipped, transformers would read the length on the host.
        settings["allow_is_causal_skip"] = False
    mask = _MASKS[usual](**settings) if compat.has_mask_function(usual) else None
    if served is not None:
        served.note_mask(mask, settings)
    return mask


def usual_name(config: Any) -> str:
    return compat.attention_name(config).removeprefix(_PREFIX)


def is_adopted(config: Any) -> bool:
    return compat.attention_name(config).startswith(_PREFIX)


def _reduce_as_usual(config: Any) -> Any:
    """A copy or a pickle gets the usual name, since another process may not know ours."""
    reduced = config.__reduce_ex__(2)
    if not is_adopted(config):
        return reduced
    make, arguments, state, *rest = reduced
    return make, arguments, compat.state_with_attention_name(state, usual_name(config)), *rest


def _rename(config: Any) -> None:
    usual = usual_name(config)
    name = _PREFIX + usual
    if not compat.has_mask_function(name):
        AttentionInterface.register(name, partial(_attend, usual))
        AttentionMaskInterface.register(name, partial(_mask, usual))
    copyreg.pickle(type(config), _reduce_as_usual)
    compat.set_attention_name(config, name)


def adopt_attention(config: Any) -> None:
    """Leads the attention of the models with this config through ours, from now on."""
    with _lock:
        _borrowers.pop(id(config), None)
        if not is_adopted(config):
            _rename(config)


@contextmanager
def own_attention(config: Any) -> Iterator[None]:
    """As `adopt_attention`, until the last thread leaves, unless it is adopted for good by then."""
    key = id(config)
    try:
        with _lock:
            if key in _borrowers or not is_adopted(config):
                _borrowers[key] = _borrowers.get(key, 0) + 1
                _rename(config)
        yield
    finally:
        with _lock:
            if _borrowers.get(key, 0) > 1:
                _borrowers[key] -= 1
            elif _borrowers.pop(key, 0):
                compat.set_attention_name(config, usual_name(config))


def unserved_feature(module: Any, settings: Settings) -> str | None:
    """What an attention call asks for that our kernels cannot give."""
    for name, feature in _UNSERVED.items():
        value = settings.get(name)
        if isinstance(value, Tensor) or value:
            return feature
    config = getattr(module, "config", None)
    if "output_attentions" not in settings and getattr(config, "output_attentions", False):
        return _OUTPUT_ATTENTIONS
    if settings.get("is_causal") is False or not getattr(module, "is_causal", True):
        return "bidirectional attention"
    return None


def scoring_of(query: Tensor, settings: Settings, window: int) -> Scoring:
    scale = settings.get("scaling")
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return Scoring(scale, window, float(settings.get("softcap") or 0))


def held_window(window: int) -> int:
    """How many earlier positions the next token's window has, which are all that a cache keeps."""
    return window and max(1, window - 1)


class _OnlyPositions(TorchDispatchMode):
    """Stops a function before it reads a tensor of its own, which a far position would overrun."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: dict[int, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and id(leaf) not in self._made:
                raise LookupError("the mask depends on more than positions")
        result = func(*args, **(kwargs or {}))
        self._made |= {id(leaf): leaf for leaf in tree_leaves(result)}
        return result


def _positions(*spans: tuple[int, int]) -> Tensor:
    return torch.cat([torch.arange(*span, device="cpu") for span in spans])


def _probed_window(function: Any, batch: int) -> int | None:
    rows, head = _positions((0, batch))[:, None, None], _positions((0, 1))

    def visible(queries: Tensor, keys: Tensor) -> Tensor:
        seen: Tensor = function(rows, head, queries, keys)
        return seen.expand(batch, len(queries), keys.shape[1])

    far, oldest = _positions((_FAR, _FAR + 1))[:, None], 0
    for stride in (_BRANCHES**2, _BRANCHES, 1):
        ages = oldest + stride * _positions((1, _BRANCHES))
        oldest += stride * int(visible(far, far - ages)[0].sum())
    window = (oldest + 1) % _FAR

    # Chunks and blocks show at their edges, and anything periodic between neighbours.
    edges = [((1 << bit) - 1, (1 << bit) + 2) for bit in range(5, _FAR.bit_length())]
    telling = _positions((0, _NEAR), (max(0, window - 2), window + 3), *edges)
    queries = telling[:, None]
    keys = torch.cat([queries - telling, queries + telling, telling.expand(len(telling), -1)], 1)
    keys = keys.clamp_min(0)
    expected = (keys <= queries) & (keys > queries - (window or 2 * _FAR))
    return window if bool((visible(queries, keys) == expected).all()) else None


def plain_window(settings: Settings) -> int | None:
    """The window, or 0, if a mask is causal with that window at every position, and otherwise None.

    `settings` are the arguments of a mask function. A mode that is recording sees none of this.
    """
    function = settings.get("mask_function", compat.causal_mask_function)
    if function is compat.causal_mask_function:
        return 0
    with _disable_current_modes(), torch._C.DisableTorchFunction(), _OnlyPositions():
        try:
            return _probed_window(function, settings.get("batch_size", 1))
        except (LookupError, RuntimeError):
            # It has data of its own, or cannot take many positions at once.
            return None
