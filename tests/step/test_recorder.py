"""What the recorder refuses, what tells two tapes apart, and guards on the position."""

import contextlib
from itertools import count

import pytest
import torch

from tests.support.recording import check_replay, replay, tape_of
from torch_metalq._step.comparing import first_difference
from torch_metalq._step.recorder import UnrecordableError
from torch_metalq._step.step import Step

OWN = torch.zeros(4)


def swallowing(x):
    with contextlib.suppress(Exception):
        x.sum().item()
    return x + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.max().item(), "on the host"),
        (lambda x: x if x.sum() > 0 else -x, "on the host"),
        (lambda x: x * x.tolist()[0], "on the host"),
        (lambda x: x * x.numpy()[0], "on the host"),
        (lambda x: x * torch.equal(x, -x), "on the host"),
        (swallowing, "on the host"),
        (lambda x: x[x > 0], "depends on data"),
        (lambda x: torch.where(x > 0)[0], "depends on data"),
        (lambda x: x + torch.rand(4), "random numbers"),
        (lambda x: torch.dropout(x, 0.5, True), "random numbers"),
        (lambda x: x + OWN.add_(1), "a tensor of its own"),
        (lambda x: OWN.copy_(x + OWN), "a tensor of its own"),
        (lambda x: x + torch.empty(4), "does not see"),
        (lambda x: (x + 1).unsqueeze_(0), "shape in place"),
        (lambda x: x.to("meta"), "another device"),
    ],
)
def test_what_no_replay_could_repeat_is_refused_before_it_has_any_effect(function, reason):
    x = torch.randn(4)
    random_state = torch.get_rng_state()
    with pytest.raises(UnrecordableError, match=reason):
        tape_of(function, [x])
    assert not OWN.any()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_constants_that_a_step_makes_are_kept_and_start_afresh_in_each_replay():
    def function(x):
        total = torch.tensor([1.0, 2.0, 3.0, 4.0])
        total[1:] += x[1:] * torch.arange(3).sum().item()
        return total

    step, x = Step(tape_of(function, [torch.randn(4)])), torch.randn(4)
    for _ in range(2):
        torch.testing.assert_close(replay(step, [x])[0], function(x))


def test_an_edit_to_a_weight_reaches_the_replay():
    weight, x = torch.ones(4), torch.randn(4)
    step = Step(tape_of(lambda x: x * (weight.double().exp() + 1), [x.clone()]))
    weight.data.zero_()
    torch.testing.assert_close(replay(step, [x])[0], 2 * x.double())


def test_an_assertion_is_kept_and_dead_work_is_not():
    def function(x):
        x.cumsum(0)
        torch._assert_async(x.max() < 1000)
        return x + 1

    assert check_replay(function, (4,)).keys() == {"_elementwise", "_assert_async"}


def test_tapes_differ_by_whatever_python_changes():
    steps, weights = count(), (torch.ones(4), torch.ones(4))
    changing = [
        lambda x: x + next(steps),
        lambda x: x[next(steps) % 2 :][:3] * 2,
        lambda x: x * weights[next(steps) % 2],
        lambda x: x * torch.full((4,), next(steps)),
        lambda x: x.exp() if next(steps) % 2 else x.sin(),
    ]
    for function in changing:
        assert first_difference(*(tape_of(function, [torch.randn(4)]) for _ in range(2)))
    steady = (tape_of(lambda x: x * weights[0] + torch.ones(4), [torch.randn(4)]) for _ in range(2))
    assert first_difference(*steady) is None


def test_a_branch_on_the_position_becomes_a_guard():
    known = torch.tensor([3, 7])

    def function(x):
        y = x * 2 if known[1:].max() + 1 > 10 else x * 3
        known.add_(1)
        return y

    guards = Step(tape_of(function, [torch.randn(4)], known)).guards
    assert [guards.hold([0, position]) for position in (0, 9, 10, 50)] == [True, True, False, False]
