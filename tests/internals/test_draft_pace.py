"""The length of a draft follows its chances and its cost."""

import random

import pytest

from torch_metalq._hf.generation.drafting.pace import MOST_GUESSES, Pace, Times, step_size


def simulate(chance_at, token_share, draft_share=0.0, tokens=1000):
    """Tokens for each second, where a plain step takes one; and the drafts' lengths."""
    pace, times, draw = Pace(draft_share == 0), Times(), random.Random(0)
    made, seconds, lengths = 0, 0.0, []
    while made < tokens:
        wanted = pace.best_guesses(times, MOST_GUESSES)
        size = step_size(wanted) if wanted else 1
        guesses = wanted or min(1, pace.guesses_to_try())
        if guesses:
            pace.note_draft(guesses, guesses * draft_share)
        times.note(size, 1 + token_share * (size - 1))
        seconds += 1 + token_share * (size - 1) + guesses * draft_share
        made += 1
        for _ in range(guesses):
            pace.note_guess(is_right := draw.random() < chance_at(made))
            if not is_right:
                break
            made += wanted > 0
        lengths.append(wanted)
    return made / seconds, lengths


@pytest.mark.parametrize("draft_share", [0.0, 0.2])
@pytest.mark.parametrize("token_share", [0.05, 0.3, 0.9])
@pytest.mark.parametrize("chance", [0.0, 0.1, 0.3])
def test_poor_guesses_cost_almost_nothing(chance, token_share, draft_share):
    assert simulate(lambda _: chance, token_share, draft_share)[0] > 0.95


def test_good_guesses_get_long_drafts_and_fair_ones_short():
    speed, lengths = simulate(lambda _: 0.97, 0.1)
    assert speed > 3.5
    assert lengths.count(MOST_GUESSES) > 0.8 * len(lengths)
    speed, lengths = simulate(lambda _: 0.6, 0.25)
    assert speed > 1.15
    assert lengths.count(MOST_GUESSES) < 0.1 * len(lengths)


def test_a_drafter_that_is_right_but_slow_is_given_up():
    speed, lengths = simulate(lambda _: 1.0, 0.3, draft_share=1.5)
    assert speed > 0.93
    assert not any(lengths[10:])


@pytest.mark.parametrize("draft_share", [0.0, 0.2])
def test_drafting_comes_back_when_guesses_do(draft_share):
    _, lengths = simulate(lambda made: float(made > 100), 0.2, draft_share, tokens=3000)
    assert not any(lengths[60:90])
    assert lengths[-10:] == [MOST_GUESSES] * 10


def test_a_size_that_seemed_slow_is_in_time_forgotten():
    times = Times()
    for seconds in (9.0, 8.0):
        times.note(4, seconds)
    assert times.known() == {4: 8.0}
    times.age()
    assert times.known() == {}
