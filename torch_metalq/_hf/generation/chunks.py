"""How a prompt is cut into steps. That depends on no earlier call, so neither do its logits."""

from typing import NamedTuple

from ..._plan.launch import divide_up, power_of_two_from
from .state import MOST_TOKENS

# The kernels for fewer tokens are not a prompt's.
_NARROWEST = 16
# A padded step takes a power of two from the first of these to the second, or a multiple of that.
_LEAST_PADDED, _PADDING_STEP = 8, 64


class Chunk(NamedTuple):
    # How many of the prompt's tokens it takes.
    tokens: int
    # How many the step computes.
    size: int


def widest_chunk(batch: int) -> int:
    """All its sequences together have no more tokens than one has alone, within reason."""
    return max(_NARROWEST, MOST_TOKENS // power_of_two_from(batch))


def _padded(tokens: int) -> int:
    if tokens <= _PADDING_STEP:
        return max(_LEAST_PADDED, power_of_two_from(tokens))
    return divide_up(tokens, _PADDING_STEP) * _PADDING_STEP


def cut(tokens: int, widest: int, spare: int | None, ends_alone: bool = False) -> list[Chunk]:
    """The last token ends a chunk that is full, since only a step's last has logits.

    With `spare` slots after the prompt, chunks come in few sizes: the last but one token are then
    padded, and the last has a step of its own. With `ends_alone` it always has one.
    """
    whole, rest = divmod(tokens, widest)
    if ends_alone and whole and not rest:
        whole, rest = whole - 1, widest
    chunks = [Chunk(widest, widest)] * whole
    size = _padded(max(1, rest - 1))
    can_pad = spare is not None and size <= min(widest, rest + spare)
    if rest >= 2 and (ends_alone or (can_pad and rest != _padded(rest))):
        return [*chunks, Chunk(rest - 1, size if can_pad else rest - 1), Chunk(1, 1)]
    return chunks + [Chunk(rest, rest)] * (rest > 0)


def narrowing_cut(
    tokens: int, widest: int, spare: int | None, held: int, reach: int, ends_alone: bool = False
) -> list[Chunk]:
    """After `held` positions. Past `reach`, chunks halve whenever the positions double, so that
    their attention takes no longer."""
    chunks: list[Chunk] = []
    while held + tokens > reach and widest >= 2 * _NARROWEST:
        whole = max(0, reach - held) // widest
        chunks += [Chunk(widest, widest)] * whole
        held, tokens = held + whole * widest, tokens - whole * widest
        reach, widest = 2 * reach, widest // 2
    return chunks + cut(tokens, widest, spare, ends_alone)
