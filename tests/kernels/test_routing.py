"""The routing plan that the shaders make equals a stable sort, exactly."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.targets import SHADER_TARGETS, parametrize
from torch_metalq._ops.routing import Routing
from torch_metalq._plan.launch import Plan


def assert_plan_is_a_stable_sort(target, ids, experts, height):
    routing = Routing(len(ids), experts, ids.dtype, height)
    plan = Plan(routing.allocations(), tuple(routing.launches(ids=0, counts=1, first_entry=3)))
    made = [torch.empty(a.shape, dtype=a.dtype, device=target.device) for a in plan.allocations]
    with_lead = torch.cat([ids.new_zeros(3), ids])
    target.backend().runtime.launch(plan, [with_lead.to(target.device), *made])
    counts, tiles, slots = (tensor.cpu().tolist() for tensor in made)

    sorted_ids, order = ids.sort(stable=True)
    runs = [order[sorted_ids == expert].tolist() for expert in range(experts)]
    assert counts == [len(run) for run in runs]
    expected = [
        (expert, run[start : start + height])
        for expert, run in enumerate(runs)
        for start in range(0, len(run), height)
    ]
    unused = [[-1, 0]] * (len(tiles) - len(expected))
    assert tiles == [[expert, len(entries)] for expert, entries in expected] + unused
    padded = [entries + [-1] * (height - len(entries)) for _, entries in expected]
    assert slots[: len(expected)] == padded


@parametrize("target", SHADER_TARGETS)
@parametrize("dtype", [torch.int32, torch.int64])
@settings(max_examples=25)
@given(
    entries=st.integers(1, 70) | st.integers(1, 3000),
    experts=st.integers(1, 9) | st.integers(1, 140),
    height=st.sampled_from([16, 32, 64, 128]),
    skew=st.sampled_from([0.0, 1.0, 8.0]),
    dropped=st.sampled_from([0.0, 0.3, 1.0]),
    seed=st.integers(0, 2**31),
)
@example(entries=2000, experts=1024, height=16, skew=1.0, dropped=0.3, seed=0)
def test_random_routings(target, dtype, entries, experts, height, skew, dropped, seed):
    torch.manual_seed(seed)
    ids = (skew * torch.randn(experts)).softmax(0).multinomial(entries, replacement=True).to(dtype)
    limits = torch.iinfo(dtype)
    bad = torch.tensor([-1, experts, limits.min, limits.max, limits.min + 1], dtype=dtype)
    ids = torch.where(torch.rand(entries) < dropped, bad[torch.randint(5, (entries,))], ids)
    assert_plan_is_a_stable_sort(target, ids, experts, height)


ROUTINGS = {
    "top_1_on_one_expert": [5] * 32768,
    "top_2_on_the_same_two": [7, 0] * 700,
    "only_the_ends_are_busy": [0] * 16 + [7] * 17,
    "one_entry": [3],
    "the_most_padding": list(range(8)) * 17,
}


@parametrize("target", SHADER_TARGETS)
@parametrize("dtype", [torch.int32, torch.int64])
@parametrize("name", ROUTINGS)
def test_routings_that_overflow_small_counters_or_leave_experts_idle(target, dtype, name):
    assert_plan_is_a_stable_sort(target, torch.tensor(ROUTINGS[name], dtype=dtype), 8, 16)
