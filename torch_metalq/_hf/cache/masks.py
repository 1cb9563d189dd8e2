"""Reduces a mask to what the kernels can express: causality, a window and padding.

`settings` are the arguments of one of transformers' mask functions.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..compat import causal_mask_function, sdpa_mask, sliding_window_causal_mask_function

_MOST_MASK_VALUES = 1 << 22


def refuse_mask(kind: str) -> NoReturn:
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


def windows_of(settings: dict[str, Any]) -> tuple[int, ...]:
    if not _may_have_overlays(settings):
        return (settings.get("local_size") or 0,)
    if torch.compiler.is_compiling():
        refuse_mask("a mask with overlays that is made inside a compiled function")
    # Some models add their window as an overlay.
    possible = {0, getattr(settings["config"], "sliding_window", None) or 0}
    windows = tuple(window for window in sorted(possible) if _is_plain(settings, window))
    if not windows:
        refuse_mask("a mask with bidirectional blocks or other overlays")
    return windows


def kept_tokens(settings: dict[str, Any]) -> Tensor | None:
    """bool `[batch, tokens]`, or None with no padding. Earlier tokens' is already in the cache."""
    mask: Tensor | None = settings.get("attention_mask")
    if mask is None:
        return None
    batch, start, tokens = settings["batch_size"], settings["q_offset"], settings["q_length"]
    if mask.dim() != 2 or len(mask) != batch:
        refuse_mask(f"an attention mask of shape {list(mask.shape)} for a batch of {batch}")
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


def hiding_nothing(batch: int, tokens: int, device: Any) -> Tensor:
    """For the model, which has no float keys to hide. Its one column broadcasts to any number."""
    return torch.ones(batch, 1, tokens, 1, dtype=torch.bool, device=device)


def hides_nothing(mask: Any) -> bool:
    """Whether it has the form of `hiding_nothing`."""
    return isinstance(mask, Tensor) and mask.shape[-1] == 1 and mask.dtype == torch.bool


class CallMask:
    """The mask that was made for the layers of one window in the present call, and its padding."""

    def __init__(self) -> None:
        self.mask: Tensor | None = None
        self.keep: Tensor | None = None

    def keep_on(self, device: torch.device) -> Tensor | None:
        return None if self.keep is None else self.keep.to(device)

    def is_for(self, keys: Tensor) -> bool:
        mask = self.mask
        return mask is not None and (len(mask), mask.shape[2]) == (len(keys), keys.shape[2])

    def check(self, given: Any) -> None:
        """`given` is what the model passed to such a layer."""
        if not hides_nothing(given):
            refuse_mask("a custom or 4D attention mask")
        mask = self.mask
        # A model that is spread over devices gives each a copy. Layers that share keys may get only
        # the last queries, and a view of their rows.
        if mask is None or not (
            given is mask
            or given.device != mask.device
            or given.untyped_storage() is mask.untyped_storage()
        ):
            refuse_mask("a mask whose sliding window is not the one in the model's config")
