"""Random functions of views, writes and reductions replay to what they give eagerly."""

import random

import pytest
import torch

from tests.support.recording import check_replay
from torch_metalq._step.arena import ALIGNMENT, lay_out
from torch_metalq._step.tape import Buffer, Node, Ref

SIZE = 4
VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.T,
    lambda x: x[1:2].expand(SIZE, SIZE),
    lambda x: x[:, 2:3].expand(SIZE, SIZE),
    lambda x: x.reshape(2, 2, SIZE).transpose(0, 1).reshape(SIZE, SIZE),
]
MAKERS = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: (a * b).tanh(),
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: 1 - a.clamp(min=-0.5),
    lambda a, b: a.masked_fill(b > 0.123, 2),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], dim=1),
    lambda a, b: torch.cat([a[::2], a[::2]]),
    lambda a, b: torch.stack([a[:, :2], b[:, 2:]], dim=-1).flatten(1),
    lambda a, b: a.sum(0) + b.amax(1, keepdim=True),
    lambda a, b: b * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 0.5),
    lambda a, b: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 0.5) * b[0],
    lambda a, b: a.cumsum(1),
    lambda a, b: a[:, :1] @ b[:1],
    lambda a, b: (a @ b.T).sigmoid(),
    lambda a, b: torch.zeros_like(a),
    lambda a, b: torch.arange(SIZE) * a,
]
WRITERS = [
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.copy_(b * 1),
    lambda a, b: a[1:].copy_(a[:-1].clone()),
    lambda a, b: a[:, 0].fill_(3),
    lambda a, b: a.cumsum_(0),
]


def random_function(seed):
    def function(*inputs):
        choices, values = random.Random(seed), list(inputs)
        for _ in range(14):
            a, b = (choices.choice(VIEWS)(choices.choice(values[-5:])) for _ in range(2))
            if choices.random() < 0.3:
                choices.choice(WRITERS)(choices.choice(values), b)
            else:
                values.append(choices.choice(MAKERS)(a, b))
        return torch.stack(values[-3:])

    return function


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_replay_equals_the_function(first):
    for seed in range(first, first + 100):
        try:
            check_replay(random_function(seed), (SIZE, SIZE), (SIZE, SIZE), bound=1e-4)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error


def test_the_arena_reuses_what_is_dead_and_nothing_else():
    sizes = [1000, 300, 1000, 300, 10]
    refs = [Ref(number, torch.uint8, (size,), (1,), 0) for number, size in enumerate(sizes)]
    chain = [Node(None, {"x": refs[max(0, i - 1) : i]}, (refs[i],)) for i in range(len(refs))]
    layout = lay_out(chain, [Buffer(size) for size in sizes], output=refs[-1])
    assert [layout.offsets[n] // ALIGNMENT for n in range(5)] == [0, 4, 0, 4, 0]
    assert layout.nbytes == 6 * ALIGNMENT
    early = lay_out(chain, [Buffer(size) for size in sizes], output=refs[0])
    assert 0 not in [early.offsets[n] for n in range(1, 5)]
