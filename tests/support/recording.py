"""Records a plain function of some tensors, and replays it on others."""

from collections import Counter

import torch

from torch_metalq._step.recorder import record
from torch_metalq._step.step import Step


def tape_of(function, inputs, known=None):
    known = torch.zeros(1, dtype=torch.int64) if known is None else known
    return record(lambda: function(*inputs), [known, *inputs], known)


def replay(step, inputs):
    """Its result, in an arena that starts full of NaN; and how often it calls each operator."""
    bound = step.bind([torch.zeros(1, dtype=torch.int64), *inputs])
    with torch.inference_mode():
        bound.workspace.arena.fill_(255)
    bound.run()
    names = (node.op.name().partition("::")[2].partition(".")[0] for node in step._lowered.nodes)
    return bound.output.clone(), Counter(names)


def check_replay(function, *shapes, dtype=torch.float32, bound=1e-5):
    """A replay on fresh inputs must give, and leave in them, what the function itself does."""
    recorded, given = ([torch.randn(shape).to(dtype) for shape in shapes] for _ in range(2))
    step, eager = Step(tape_of(function, recorded)), [tensor.clone() for tensor in given]
    with torch.no_grad():
        expected = function(*eager)
    found, calls = replay(step, given)
    for ours, theirs in zip((found, *given), (expected, *eager), strict=True):
        largest = float(theirs.double().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(ours, theirs, atol=bound * largest, rtol=0, equal_nan=True)
    return dict(calls)
