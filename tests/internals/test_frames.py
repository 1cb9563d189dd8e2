"""Calls inside the lean loop map no memory, however deep the caller's stack is."""

import resource
import sys

import pytest

from torch_metalq._hf.generation.frames import with_room_for_frames

CALLS = 200


def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def descend(depth):
    if depth:
        descend(depth - 1)


def faults_of_calls(depth):
    if depth:
        return faults_of_calls(depth - 1)
    before = faults()
    for _ in range(CALLS):
        descend(4)
    return faults() - before


def worst_faults():
    return max(map(faults_of_calls, range(400)))


@pytest.mark.skipif(sys.platform != "linux", reason="counts one thread's page faults")
def test_no_depth_of_stack_faults_at_every_call():
    if worst_faults() < CALLS:
        pytest.skip("this Python keeps its chunks of frames")
    found = []
    with_room_for_frames(lambda: found.append(worst_faults()))
    assert found[0] < CALLS // 10
