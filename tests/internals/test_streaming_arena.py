"""The arena under arbitrary routing: what its slots hold, and when they may be overwritten."""

import ctypes
import errno
import gc
import os
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.arenas import buffers_of_at_most, file_cache, streamed_twins, write_layers
from tests.support.streamed import EXPERTS, FORMATS, LEAST, TOP_K, WHOLE
from tests.support.targets import DEVICES, parametrize
from torch_metalq._device import present_device
from torch_metalq._stream import loaders, parse_budget
from torch_metalq._stream.arena import ExpertStore
from torch_metalq._stream.budget import least_bytes, plan_pools, whole_bytes
from torch_metalq._stream.files import PAGE, StoredLayer

HIDDEN, INNER = 64, 96
CAPS = st.sampled_from([PAGE, 4 * PAGE, 1 << 30])


def routings(layers, experts):
    """Calls in any order of layers, with repeated and dropped ids."""
    token = st.lists(st.integers(-1, experts), min_size=TOP_K, max_size=TOP_K)
    call = st.tuples(st.integers(0, layers - 1), st.lists(token, min_size=1, max_size=12))
    return st.lists(call, min_size=4, max_size=10)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Layers of 24 experts and unlike sizes: their bytes, and where those lie."""
    sizes = [(3, 50), (90, 130), (3, 50), (200, 110)]
    layers = [
        {name: torch.randint(256, (24, *size), dtype=torch.uint8) for name in ("first", "second")}
        for size in sizes
    ]
    return layers, write_layers(tmp_path_factory.mktemp("noise") / "experts", layers)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    layers = [
        mq.QuantMoE.from_float(
            torch.randn(EXPERTS, 2 * INNER, HIDDEN) / 8, torch.randn(EXPERTS, HIDDEN, INNER) / 8, f
        )
        for f in FORMATS
    ]
    path = tmp_path_factory.mktemp("experts") / "experts"
    return layers, write_layers(path, [layer.state_dict() for layer in layers])


@parametrize(
    ("amount", "expected"),
    [
        *((text, 4 * 10**9) for text in ("4GB", "4G", " 4 gb ", "4000MB", "4000000000", 4e9)),
        ("4GiB", 4 << 30),
        ("4.5gb", 4_500_000_000),
        (".5MiB", 1 << 19),
        ("1t", 10**12),
        ("50%", 500),
        ("12.5 %", 125),
        (123, 123),
    ],
)
def test_a_budget_is_read_as_people_write_it(amount, expected):
    assert parse_budget(amount).in_bytes(1000) == expected


@parametrize(
    "amount",
    ["", "GB", "4GBs", "-1GB", "4XB", "150%", "4.5", "4iB", -1, 0.5, True, [4], 1e999, torch.nan],
)
def test_anything_else_is_refused_with_examples(amount):
    with pytest.raises((TypeError, ValueError), match="such as 4GB"):
        parse_budget(amount)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(4, 64), st.integers(1, 9)), min_size=1, max_size=12),
    st.integers(1, 4),
    st.floats(0, 1.1),
    st.integers(1, 400),
)
def test_pools_keep_to_the_budget_and_use_it(sizes, top_k, share, cap):
    layers = [SimpleNamespace(experts=count, slot_bytes=pages * PAGE) for count, pages in sizes]
    least, whole = least_bytes(layers, top_k), whole_bytes(layers)
    budget = least + int(share * (whole - least))
    with buffers_of_at_most(cap * PAGE):
        pools = plan_pools(layers, top_k, budget)
        for pool in pools:
            assert top_k <= pool.slots <= pool.experts
            assert -(-pool.slots // pool.buffer_count) <= max(1, cap * PAGE // pool.slot_bytes)
    assert sorted(index for pool in pools for index in pool.layers) == list(range(len(layers)))
    used = sum(pool.nbytes for pool in pools)
    assert min(budget, whole) - least // top_k < used <= budget
    assert (used == whole) == (budget >= whole)
    has_room_for_each_size = budget >= top_k * sum({layer.slot_bytes for layer in layers})
    for pool in pools:
        for layer in (layers[index] for index in pool.layers):
            assert layer.slot_bytes <= pool.slot_bytes
            assert layer.slot_bytes == pool.slot_bytes or not has_room_for_each_size


def test_a_large_model_gets_modest_buffers_and_one_for_each_layer():
    layers = [SimpleNamespace(experts=128, slot_bytes=(162, 187)[i % 2] * PAGE) for i in range(48)]
    pools = plan_pools(layers, 8, 9 * 10**9)
    assert all(pool.buffer_count == 1 and pool.nbytes <= 1 << 30 for pool in pools)
    assert len(pools) <= 12


@parametrize("device", DEVICES)
@settings(max_examples=60)
@given(routings(4, 24), st.integers(6, 170), CAPS, st.booleans())
def test_each_chosen_expert_is_in_one_wave_with_its_own_bytes(
    noise, device, calls, pages, cap, is_cached
):
    with file_cache(is_cached):
        assert_serves(noise, device, calls, pages, cap)


def assert_serves(noise, device, calls, pages, cap=1 << 30):
    layers, stored = noise
    with buffers_of_at_most(cap):
        store = ExpertStore(stored, TOP_K, pages * PAGE)
        arena = store.arena_on(present_device(device))
    uses = 0
    for layer, ids in calls:
        served = []
        for wave in arena.waves(layer, torch.tensor(ids, device=device)):
            # As if the wave's work were slow, and the next batch arrived first.
            for read in arena._loader._reads:
                read.finish()
            slots = wave.slots.cpu()
            served += (present := (slots >= 0).nonzero()[:, 0]).tolist()
            for name, matrix in wave.weights.items():
                assert torch.equal(matrix.cpu()[slots[present]], layers[layer][name][present])
                assert matrix.stride(0) % PAGE == 0
            assert device != "cpu" or wave.weights["first"].data_ptr() % PAGE == 0
        assert sorted(served) == sorted({i for token in ids for i in token} - {-1, 24})
        uses += len(served)
    assert store.traffic.hits + store.traffic.misses == uses
    buffers = {id(b): b.nbytes for tenant in arena._tenants.values() for b in tenant.pool.buffers}
    assert sum(buffers.values()) == store.arena_bytes <= pages * PAGE


@parametrize("device", DEVICES)
@settings(max_examples=20)
@given(routings(len(FORMATS), EXPERTS), st.integers(LEAST, WHOLE), CAPS, st.booleans())
def test_any_routing_gives_the_resident_layers_bits(experts, device, calls, budget, cap, is_cached):
    layers, stored = experts
    with buffers_of_at_most(cap), file_cache(is_cached):
        twins = streamed_twins(layers, stored, budget)
        for layer, ids in calls:
            inputs = torch.randn(len(ids), HIDDEN), torch.tensor(ids), torch.rand(len(ids), TOP_K)
            inputs = [tensor.to(device) for tensor in inputs]
            expected = layers[layer].to(device)(*inputs)
            assert torch.equal(twins[layer](*inputs).cpu(), expected.cpu())


def misses(store, layer, ids):
    before = store.traffic.misses
    list(store.arena_on(torch.device("cpu")).waves(layer, torch.tensor(ids)))
    return store.traffic.misses - before


def test_a_cycle_through_more_experts_than_fit_keeps_the_popular_ones(noise):
    """The least recently used expert is always the next one needed, so that policy never hits."""
    store = ExpertStore([noise[1][0]] * 6, TOP_K, 9 * PAGE)
    steps = [sum(misses(store, layer, [[0, 1 + step]]) for layer in range(6)) for step in range(20)]
    assert steps[0] == 12
    assert set(steps[5:]) == {6}


def test_old_favourites_give_way_to_new_ones(noise):
    store = ExpertStore(noise[1][:1], TOP_K, 4 * PAGE)
    assert [misses(store, 0, [[0, 1]]) for _ in range(40)] == [2] + [0] * 39
    later = [misses(store, 0, [pair]) for _ in range(40) for pair in ([2, 3], [4, 5])]
    assert sum(later[:6]) > 4
    assert sum(later[-20:]) == 0


@parametrize("device", DEVICES)
@file_cache(is_used=False)
def test_workers_read_while_the_hits_are_computed(noise, device, monkeypatch):
    arena = ExpertStore(noise[1][:1], TOP_K, 8 * PAGE).arena_on(present_device(device))
    list(arena.waves(0, torch.tensor([[0, 1]], device=device)))
    readers, has_read, read = [], threading.Event(), StoredLayer.read

    def noting(*arguments):
        readers.append(threading.current_thread())
        read(*arguments)
        has_read.set()

    monkeypatch.setattr(StoredLayer, "read", noting)
    waves = arena.waves(0, torch.tensor([[2, 0]], device=device))
    assert (next(waves).slots.cpu() >= 0).nonzero().tolist() == [[0]]
    assert has_read.wait(30)
    assert readers != [threading.current_thread()]
    assert len(list(waves)) == 1


with_linux = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="needs Linux")


def answer_reads_that_cannot_wait(monkeypatch, answer):
    """So that a test depends on neither its file system nor what the cache happens to hold."""
    preadv = os.preadv

    def read(descriptor, buffers, offset, flags=0):
        if flags & os.RWF_NOWAIT:
            buffers = [answer(*buffers)]
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", read)


@with_linux
@parametrize(("most", "expected"), [(2, [[0, 2, 3]]), (1, [[0], [2, 3]])])
def test_a_few_cached_misses_join_the_hits_wave(noise, most, expected, monkeypatch):
    answer_reads_that_cannot_wait(monkeypatch, lambda buffer: buffer)
    monkeypatch.setattr(loaders, "_MOST_BYTES_AT_ONCE", most * noise[1][0].expert_bytes)
    arena = ExpertStore(noise[1][:1], TOP_K, 8 * PAGE).arena_on(torch.device("cpu"))
    list(arena.waves(0, torch.tensor([[0, 1]])))
    waves = arena.waves(0, torch.tensor([[3, 0, 2]]))
    assert [(wave.slots >= 0).nonzero()[:, 0].tolist() for wave in waves] == expected


@with_linux
@parametrize("outcome", ["short", "EAGAIN", "EOPNOTSUPP", "EINVAL", "ENOSYS"])
def test_what_the_file_cache_lacks_is_read_in_full(noise, outcome, monkeypatch):
    asked = []

    def answer(buffer):
        asked.append(len(buffer))
        if len(asked) % 3:
            return buffer
        if outcome == "short":
            return buffer[: len(buffer) // 2]
        raise OSError(getattr(errno, outcome), outcome)

    answer_reads_that_cannot_wait(monkeypatch, answer)
    assert_serves(noise, "cpu", [(1, [[0, 1]]), (1, [[2, 0]]), (1, [[3, 4]])], pages=170)
    assert len(asked) >= 6


@pytest.fixture(scope="module")
def eight_experts(tmp_path_factory):
    gate_up, down = torch.randn(8, 2 * INNER, HIDDEN) / 8, torch.randn(8, HIDDEN, INNER) / 8
    layer = mq.QuantMoE.from_float(gate_up, down, FORMATS[0])
    return [layer], write_layers(tmp_path_factory.mktemp("eight") / "experts", [layer.state_dict()])


def waits_and_results(twins, calls):
    """The results are read only at the end, so that each call meets the last one's queued work."""
    from tests.doubles.fake_mps import counters

    waits, results = [], []
    for layer, inputs in calls:
        before = counters()
        results.append(twins[layer](*inputs))
        waits.append((counters() - before).host_waits)
    return waits, results


def calls_on_mps(layers, routes):
    """With the resident layers' results."""
    calls, expected = [], []
    for layer, ids in routes:
        inputs = torch.randn(len(ids), HIDDEN), torch.tensor(ids), torch.rand(len(ids), len(ids[0]))
        calls.append((layer, [tensor.to("mps") for tensor in inputs]))
        expected.append(layers[layer].to("mps")(*calls[-1][1]).cpu())
    return calls, expected


@pytest.mark.fake_mps
@parametrize("top_k", [2, 4])
@parametrize("spare_slots", [0, 2])
def test_a_token_waits_for_the_gpu_once_in_each_layer(eight_experts, top_k, spare_slots):
    layers, stored = eight_experts
    firsts = [0, 0, 1, top_k, 0, top_k, top_k]
    routes = [(0, [[first + i for i in range(top_k)]]) for first in firsts]
    calls, expected = calls_on_mps(layers, routes)
    budget = (top_k + spare_slots) * stored[0].slot_bytes
    # The kernels' self-tests wait too.
    waits_and_results(streamed_twins(layers[:1], stored[:1], budget, top_k), calls)
    gc.collect()

    twins = streamed_twins(layers[:1], stored[:1], budget, top_k)
    waits, results = waits_and_results(twins, calls)
    assert waits == [1] * len(calls)
    assert twins[0]._store.traffic.hits > top_k < twins[0]._store.traffic.misses
    assert all(map(torch.equal, (y.cpu() for y in results), expected))


@pytest.mark.fake_mps
def test_a_prompt_waits_again_only_to_refill_the_staging(eight_experts):
    layers, stored = eight_experts
    calls, expected = calls_on_mps(layers, [(0, [[0, 1], [2, 3], [4, 5]])] * 2)
    waits_and_results(streamed_twins(layers[:1], stored[:1], WHOLE), calls)
    gc.collect()

    twins = streamed_twins(layers[:1], stored[:1], WHOLE)
    waits, results = waits_and_results(twins, calls)
    assert (twins[0]._store._arena._loader.batch, waits) == (2, [3, 1])
    assert all(map(torch.equal, (y.cpu() for y in results), expected))


@pytest.mark.fake_mps
def test_a_layer_that_is_dropped_first_lets_its_copies_finish(experts):
    from tests.doubles.fake_mps import peek

    layers, stored = experts
    calls, (expected,) = calls_on_mps(layers, [(0, [[0, 1]])])
    for _ in range(2):
        twins = streamed_twins(layers[:1], stored[:1], WHOLE)
        _, (y,) = waits_and_results(twins, calls)
    assert not torch.equal(peek(y), expected)
    del twins
    gc.collect()
    assert torch.equal(peek(y), expected)


@pytest.mark.fake_mps
@parametrize("copy", [0, 1])
def test_an_expert_whose_copy_was_aborted_is_read_again(experts, copy):
    from tests.doubles.fake_mps import aborting

    layers, stored = experts
    (first, second), expected = calls_on_mps(layers, [(0, [[0, 1]]), (0, [[2, 3]])])
    (twin,) = streamed_twins(layers[:1], stored[:1], TOP_K * PAGE)
    assert torch.equal(twin(*first[1]).cpu(), expected[0])
    with aborting(after=copy), pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
        twin(*second[1]), twin(*second[1])
    assert torch.equal(twin(*second[1]).cpu(), expected[1])


@pytest.mark.fake_mps
@parametrize("is_protected", [True, False])
def test_no_slot_is_overwritten_under_queued_mps_work(experts, is_protected, monkeypatch):
    """With a torch that copies into shared storage at once, without waiting for its queue."""
    from tests.doubles.fake_mps.native import native

    def copy_at_once(slot, staged, non_blocking):
        contents = native().fake_mps_contents(slot.untyped_storage().data_ptr())
        ctypes.memmove(contents + slot.storage_offset(), staged.data_ptr(), staged.nbytes)

    layers, stored = experts
    (twin,) = streamed_twins(layers[:1], stored[:1], TOP_K * PAGE)
    inputs = torch.randn(2, HIDDEN), torch.tensor([[0, 1], [2, 3]]), torch.rand(2, TOP_K)
    inputs = [tensor.to("mps") for tensor in inputs]
    expected = layers[0].to("mps")(*inputs).cpu()
    # One slot, so that each expert takes the place of the one whose wave was just queued.
    twin._store = ExpertStore(stored[:1], 1, PAGE)
    assert torch.equal(twin(*inputs).cpu(), expected)

    monkeypatch.setattr(torch.Tensor, "copy_", copy_at_once)
    table = torch.empty(8, EXPERTS, dtype=torch.int32, device="mps")
    rows = iter(table.unbind())

    def send_at_once(tensor, device, non_blocking):
        row = next(rows)
        copy_at_once(row.view(torch.uint8), tensor, non_blocking=False)
        return row

    monkeypatch.setattr(torch.Tensor, "to", send_at_once)
    if not is_protected:
        monkeypatch.setattr(loaders.StagedLoader, "_wait_for_device", lambda self: None)
    found = twin(*inputs)
    monkeypatch.undo()
    assert torch.equal(found.cpu(), expected) == is_protected
