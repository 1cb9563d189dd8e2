"""Ends a reply just before a stop string, as OpenAI does. `generate` would end it just after."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

# Enough earlier tokens for a decoder to know whether a token begins with a space.
_CONTEXT = 4


class Stops:
    """Holds back each token that may be part of a stop string. `tokenizer` is the Rust one."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._stream = DecodeStream(skip_special_tokens=True)
        self._held: deque[tuple[int, str]] = deque()
        self._released: deque[int] = deque(maxlen=_CONTEXT)
        self.is_met = False

    def _release(self, characters: int) -> tuple[list[int], int]:
        """The tokens that lie wholly within so many, and how many characters that leaves."""
        count = 0
        for index, (_, text) in enumerate(self._held):
            if len(text) > characters:
                break
            characters -= len(text)
            # One with no text may be the start of a character that a later one completes.
            count = index + 1 if text else count
        tokens = [self._held.popleft()[0] for _ in range(count)]
        self._released += tokens
        return tokens, characters

    def _start_of_next(self, characters: int) -> list[int]:
        """Other tokens for the first characters of those that are held, such as "." of ".\\n"."""
        tokenizer, before = self._tokenizer, list(self._released)
        text = "".join(text for _, text in self._held)
        wanted = tokenizer.decode(before) + text[:characters]
        spelling = "".join(tokenizer.id_to_token(token) or "" for token, _ in self._held)
        for length in range(len(spelling) if characters else 0, 0, -1):
            tokens = [token.id for token in tokenizer.model.tokenize(spelling[:length])]
            if wanted.startswith(tokenizer.decode(before + tokens)):
                return tokens
        return []

    def take(self, token: int) -> list[int]:
        """Gives the tokens that are now known to belong to the reply."""
        if not self._strings:
            return [token]
        self._held.append((token, self._stream.step(self._tokenizer, token) or ""))
        text = "".join(text for _, text in self._held)
        if starts := [start for stop in self._strings if (start := text.find(stop)) >= 0]:
            tokens, characters = self._release(min(starts))
            tokens += self._start_of_next(characters)
            self.is_met = True
            self._held.clear()
            return tokens
        open_starts = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._strings)
        )
        return self._release(next(open_starts, len(text)))[0]

    def rest(self) -> list[int]:
        """At the end of the reply."""
        return [token for token, _ in self._held]
