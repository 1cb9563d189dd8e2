"""What guesses tokens. Each is still chosen from the model's logits, so a guess does no harm."""

from abc import ABC, abstractmethod


class Drafter(ABC):
    # The longest draft that the caller allows.
    most: int
    # Whether a draft costs next to nothing, so that guesses can be tried without checking them.
    is_free = False

    @abstractmethod
    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` that may follow. Raises UnrecordableError if it can never give any.

        `tokens` is the whole sequence, whose last the model has not yet run. It only ever grows,
        by any number between calls.
        """

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """The call has ended."""
