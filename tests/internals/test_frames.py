"""Calls inside the lean loop map no memory, however deep the caller's stack is."""

import resource
import sys

import pytest

from tests.support.generating import LEAN, generate, prompts, shared_model
from torch_metalq._hf.generation.frames import with_room_for_frames

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts one thread's page faults")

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


def test_no_depth_of_stack_faults_at_every_call():
    # The fault must show without the remedy. From a late release of 3.13, CPython has its own.
    if sys.version_info < (3, 13):
        assert worst_faults() >= CALLS
    found = []
    with_room_for_frames(lambda: found.append(worst_faults()))
    assert found[0] < CALLS // 10


def test_the_lean_loop_runs_its_steps_with_that_room():
    found = []

    def processor(ids, scores):
        found.append(worst_faults())
        return scores

    generate(shared_model("llama"), prompts(), LEAN, max_new_tokens=2, logits_processor=[processor])
    assert found[-1] < CALLS // 10
