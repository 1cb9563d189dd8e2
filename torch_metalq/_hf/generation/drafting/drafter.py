"""What guesses tokens. Each is still chosen from the model's logits, so a guess does no harm."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from ...._ops.choosing import choose
from ..hidden import Listener
from ..state import State


class Drafter(ABC):
    # The longest draft that the caller allows.
    most: int
    # Whether a draft costs next to nothing, so that guesses can be tried without checking them.
    is_free = False

    @abstractmethod
    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` that may follow. Raises UnrecordableError if it can never give any.

        `tokens` is the whole sequence, whose last the model has not yet run. It is the same list
        throughout a call of `generate`, and grows by any number between drafts.
        """

    def listen(self, tokens: list[int], offset: int) -> Listener | None:
        """Before the prompt, for one that guesses from the model's last hidden states.

        `tokens` is the list that `propose` will get, and its first is at the position `offset`.
        """
        return None

    def follow(self, state: State | None) -> None:  # noqa: B027 (few read it)
        """Is shown the model's state before each draft."""

    def close(self) -> None:  # noqa: B027 (one may hold nothing)
        """The call has ended."""


def greedy_guesses(
    logits: Tensor, chosen: Tensor, count: int, step_on: Callable[[], Tensor]
) -> list[int]:
    """`step_on` gives the logits after the token in `chosen`. Only the end waits for the device."""
    guesses = chosen.new_empty(count)
    for place in range(count):
        choose(step_on() if place else logits, chosen)
        guesses[place] = chosen[0, 0]
    return guesses.tolist()
