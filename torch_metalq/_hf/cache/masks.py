"""Reduces a model's mask to what the kernels can express: causality, a window and padding."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..compat import causal_mask_function, sdpa_mask, sliding_window_causal_mask_function

# No other cache gives a negative offset, so this marks a mask as being for the packed one.
OWN_OFFSET = -1

_MOST_MASK_VALUES = 1 << 22


class NewTokens:
    """In place of the mask. Earlier tokens' padding is already in the cache."""

    # Passes for a finished mask, when `generate` makes it ahead of the model.
    ndim = 4

    def __init__(self, keep: Tensor | None, windows: tuple[int, ...]) -> None:
        # bool [batch, tokens], or None with no padding.
        self.keep = keep
        # Those that give this mask; 0 is none.
        self.windows = windows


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


def _windows(settings: dict[str, Any]) -> tuple[int, ...]:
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


def _keep(mask: Tensor, batch: int, start: int | Tensor, tokens: int) -> Tensor | None:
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


def new_tokens(settings: dict[str, Any]) -> NewTokens:
    """`settings` are the arguments of one of transformers' mask functions."""
    mask = settings.get("attention_mask")
    if isinstance(mask, NewTokens):
        return mask
    windows = _windows(settings)
    if mask is not None:
        mask = _keep(mask, settings["batch_size"], settings["q_offset"], settings["q_length"])
    return NewTokens(mask, windows)
