"""How many tokens to draft, from how often guesses have been right and what the steps cost."""

from collections import defaultdict, deque
from itertools import accumulate
from operator import mul

# The tokens of a checking step: the last one chosen, and the draft after it.
STEP_SIZES = (2, 4, 8)
MOST_GUESSES = STEP_SIZES[-1] - 1
# Guesses come right in runs, as when a text is being copied. These are the chances to start from,
# after no right guess, after one, after two, and after more.
_FREE_CHANCES, _COSTLY_CHANCES = (0.2, 0.5, 0.7, 0.85), (0.6, 0.7, 0.8, 0.85)
# A chance starts as if from this many guesses, and follows about that many of the latest.
_FIRST_GUESSES, _LATEST_GUESSES = 2, 10
# Until steps are timed, a further token is hoped to cost this share of a step.
_HOPED_SHARE = 0.1
_LEAST_GAIN = 1.05
_LEAST_TIMES, _MOST_TIMES = 2, 8
_FIRST_PAUSE, _LONGEST_PAUSE, _TRIED_GUESSES = 16, 256, 2


class Times:
    """Seconds, by a count of tokens. The least of the latest, since noise only ever adds."""

    def __init__(self) -> None:
        self._latest: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_MOST_TIMES)
        )

    def note(self, tokens: int, seconds: float) -> None:
        self._latest[tokens].append(seconds)

    def known(self) -> dict[int, float]:
        # Another thread may be adding to them.
        latest = {tokens: list(times) for tokens, times in list(self._latest.items())}
        return {tokens: min(found) for tokens, found in latest.items() if found[_LEAST_TIMES - 1 :]}

    def age(self) -> None:
        """So that a size that once seemed slow is in time tried again."""
        for tokens, times in list(self._latest.items()):
            self._latest[tokens] = deque(list(times)[1:], _MOST_TIMES)


class Pace:
    def __init__(self, drafts_freely: bool) -> None:
        self._chances = list(_FREE_CHANCES if drafts_freely else _COSTLY_CHANCES)
        self._guesses = [_FIRST_GUESSES] * len(self._chances)
        self._drafts_freely, self._draft_times = drafts_freely, Times()
        # Of right guesses, up to the last of the chances.
        self._run = 0
        # The tokens between a costly drafter's tries, and those since its last draft.
        self._pause, self._paused = _FIRST_PAUSE, 0

    def note_guess(self, was_right: bool) -> None:
        guesses = self._guesses[self._run] = min(self._guesses[self._run] + 1, _LATEST_GUESSES)
        self._chances[self._run] += (was_right - self._chances[self._run]) / guesses
        self._run = min(self._run + 1, len(self._chances) - 1) if was_right else 0

    def note_draft(self, guesses: int, seconds: float) -> None:
        self._paused = 0
        if guesses == 0:
            self._run = 0
        elif not self._drafts_freely:
            self._draft_times.note(1, seconds / guesses)

    def guesses_to_try(self) -> int:
        """For a token without a draft: how many to make, to see if they now come right."""
        if self._drafts_freely:
            return MOST_GUESSES
        self._paused += 1
        if self._paused < self._pause:
            return 0
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return _TRIED_GUESSES

    def _expected_tokens(self, guesses: int) -> float:
        last = len(self._chances) - 1
        chances = (self._chances[min(self._run + place, last)] for place in range(guesses))
        return 1 + sum(accumulate(chances, mul))

    def best_guesses(self, step_times: Times, most: int) -> int:
        """The length of draft that promises the most tokens a second, which may be 0."""
        known = step_times.known()
        if (plain := known.pop(1, None)) is None:
            return 0
        shares = [(seconds / plain - 1) / (tokens - 1) for tokens, seconds in known.items()]
        share, drafting = min(shares, default=_HOPED_SHARE), self._draft_times.known().get(1, 0.0)

        def gain(guesses: int) -> float:
            if guesses == 0:
                return _LEAST_GAIN
            size = step_size(guesses)
            checking = max(plain, known.get(size, plain * (1 + share * (size - 1))))
            return self._expected_tokens(guesses) * plain / (checking + guesses * drafting)

        return max(range(min(max(most, 0), MOST_GUESSES) + 1), key=gain)


def step_size(guesses: int) -> int:
    return next(size for size in STEP_SIZES if size > guesses)
