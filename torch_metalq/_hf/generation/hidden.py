"""A model's last hidden states, for a drafter that guesses from them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

# Is given the cache's length after a step of one sequence, and the `[tokens, size]` states up to
# there. They last until the next step, which replaces any padding or wrong guesses at their end.
Listener = Callable[[int, Tensor], None]


@contextmanager
def catching_hidden(model: Any) -> Iterator[list[Tensor]]:
    """Collects what the decoder gives on this thread. Some give only the last token's state.

    `output_hidden_states` would keep every layer's, in older releases of transformers.
    """
    caught, thread = list[Tensor](), threading.get_ident()

    def catch(_: Any, __: Any, outputs: Any) -> None:
        if threading.get_ident() == thread:
            caught.append(outputs.last_hidden_state[0])

    with model.get_decoder().register_forward_hook(catch):
        yield caught
