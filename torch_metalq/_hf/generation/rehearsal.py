"""Finds a first prompt's kernels before it runs, so that they are compiled side by side."""

from contextlib import ExitStack, suppress
from typing import Any

import torch

from ..._step.recorder import record
from ..._step.step import compile_as_recorded
from ..._step.tape import Tape
from ..._step.watch import Watch
from ..._stream import find_store
from .trial import config_of

# Longer prompts have nearly the same kernels, and a recording does run PyTorch's own operators.
_MOST_TOKENS = 512


def _record_prompt(model: Any, shape: tuple[int, int], settings: dict[str, Any]) -> Tape:
    ids = torch.zeros(shape, dtype=torch.int64, device=model.device)
    # No part of the model sees it, but a recording takes its device from its state.
    state = ids.new_zeros(1)
    with ExitStack() as stack:
        stack.callback(Watch(model, config_of).restore)
        return record(
            lambda: model(input_ids=ids, use_cache=False, **settings).logits, [state], known=state
        )


def rehearse_prompt(model: Any, rows: int, length: int, arguments: dict[str, Any]) -> None:
    """It uses neither the caller's tokens nor the cache. `arguments` are those for the prompt."""
    if find_store(model) is not None:
        # It would read experts that no token has chosen.
        return
    shape = (rows, min(length, max(1, _MOST_TOKENS // rows)))
    settings = {name: arguments[name] for name in arguments.keys() & {"logits_to_keep"}}
    # A model may need more than tokens, or read them on the host. The prompt itself then compiles
    # the same kernels as it meets them, and raises whatever is really wrong.
    with suppress(Exception):
        compile_as_recorded(_record_prompt(model, shape, settings))
