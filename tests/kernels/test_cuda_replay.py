"""Repeated calls skip the kernel only where that is safe. The logic needs no GPU."""

import torch

from torch_metalq._device import replaying
from torch_metalq._device.cuda_runtime import note_launch
from torch_metalq._plan.launch import Allocation, Plan


def scaler(before=lambda x: x, after=lambda y: y, launches=1):
    """A replaying op that multiplies by a number, and the calls that reached its kernel."""
    planned = []

    def kernel(x, factor):
        def launch(plan, operands):
            note_launch(launch, plan, operands)
            torch.mul(operands[0], factor, out=operands[1])

        planned.append(factor)
        y = torch.empty_like(x)
        for _ in range(launches):
            launch(Plan((Allocation(x.shape, x.dtype),), ()), [before(x), y])
        return after(y)

    return replaying(kernel), planned


def test_only_a_call_alike_in_every_way_is_replayed():
    op, planned = scaler()
    x = torch.randn(4, 8)
    calls = [(x, 2), (x, 3), (x.half(), 2), (x[:2], 2), (x[:, :4], 2), (x[:, 1:5], 2)]
    for _ in range(2):
        x.normal_()
        for tensor, factor in calls:
            assert torch.equal(op(tensor, factor), tensor * factor)
    assert len(planned) == len(calls)


def test_a_kernel_that_does_more_than_launch_once_is_never_replayed():
    for extra in ({"before": torch.neg}, {"after": torch.neg}, {"launches": 2}):
        op, planned = scaler(**extra)
        x = torch.randn(4)
        assert torch.equal(op(x, 2), op(x, 2))
        assert len(planned) == 2
