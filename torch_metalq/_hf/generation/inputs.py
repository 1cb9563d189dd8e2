"""From what `generate` prepares for the model to what a state is made of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._plan.launch import divide_up, power_of_two_from
from ..._step.recorder import UnrecordableError
from .caches import cache_name, find_cache
from .hidden import Listener
from .state import Inputs

_PER_TOKEN = ("input_ids", "position_ids", "attention_mask")
# `generate` leaves these among the model's arguments, where they mean nothing.
STRAYS = ("tokenizer", "assistant_tokenizer")
# For a call of `generate` that only fills a cache, whatever the model's generation config asks for.
PLAINLY: dict[str, Any] = {
    **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1},
    **{"use_cache": True, "token_healing": False},
    **dict.fromkeys(("max_length", "min_length", "min_new_tokens", "stop_strings")),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit")),
}
# Growing copies the cache and binds the step again, so it is rare; but spare slots cost memory.
_GROWTH_STEP, _GROWTH_DIVISOR = 256, 8


class Needs(NamedTuple):
    """What a call asks of its steps."""

    # The most positions that the cache will come to hold.
    final_length: int
    # Whether the caller will see the cache afterwards.
    returns_cache: bool
    # Whether code of the caller's runs between steps, which might change the model or the cache.
    calls_back: bool
    # Who is told of each step's last hidden states.
    listener: Listener | None = None
    # As `Inputs` has it.
    apart: int = 1

    def hidden_kind(self, model: Any) -> tuple[int, torch.dtype] | None:
        """As `Inputs` has it."""
        return (model.config.get_text_config().hidden_size, model.dtype) if self.listener else None


def _rounded(positions: int) -> int:
    return divide_up(positions, _GROWTH_STEP) * _GROWTH_STEP


def next_capacity(final_length: int, needed: int) -> int:
    spare = max(_GROWTH_STEP, needed // _GROWTH_DIVISOR)
    return max(needed, min(final_length, _rounded(needed + spare)))


def prompt_capacity(final_length: int, needed: int) -> int:
    """Always round, so that padding finds room, and one state can serve calls of many lengths."""
    return _rounded(next_capacity(final_length, needed))


def next_power(needed: int) -> int:
    """For the model's own attention, whose step is recorded anew for each capacity."""
    return max(_GROWTH_STEP, power_of_two_from(needed))


def meaningful(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With no picture, an image-text model's features are an empty dict."""
    return {
        name: value
        for name, value in arguments.items()
        if name not in STRAYS and not (isinstance(value, dict) and not value)
    }


def is_plain(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | None)


def step_inputs(
    prepared: Mapping[str, Any],
    arguments: Mapping[str, Any],
    chosen: Tensor,
    held: int,
    masked: int,
    final_length: int,
) -> Inputs:
    """`prepared` is what the model made of `arguments` for one token, the last of `masked`."""
    given = meaningful(prepared)
    name, cache = cache_name(arguments), find_cache(arguments)
    if given.pop(name, None) is not cache:
        raise UnrecordableError("it does not take the cache that generate() made")
    ids, positions, mask = (given.pop(name, None) for name in _PER_TOKEN)
    unread = tuple(key for key, value in given.items() if isinstance(value, Tensor))
    given = {key: value for key, value in given.items() if key not in unread}
    for key, value in given.items():
        if not is_plain(value):
            raise UnrecordableError(f"each step is given {key}")
    if ids is None or ids.shape != (chosen.shape[1], 1):
        raise UnrecordableError("a step takes more than one token of each sequence")
    if positions is not None and positions.is_floating_point():
        raise UnrecordableError("its position ids are not whole numbers")
    # With a static cache, the prepared mask is already the one that attention reads.
    mask = None if mask is None else arguments.get("attention_mask")
    if mask is not None and mask.shape != (len(ids), masked):
        raise UnrecordableError("its attention mask does not have one entry for each token")
    mask = None if mask is None else mask.to(ids.device)
    others = (tuple(given.items()), unread)
    return Inputs(chosen.to(ids.device), cache, held, final_length, positions, mask, name, *others)
