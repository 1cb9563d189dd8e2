"""Attention over a float cache, on every target and instruction set."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.cases import assert_same_bits, raw_bytes
from tests.support.float_attention_cases import (
    Shape,
    embedded,
    exact_attention,
    random_call,
    random_options,
)
from tests.support.simulated import replayed
from tests.support.targets import CPU_TARGETS, DEVICES, SHADER_TARGETS, Target, move, parametrize
from torch_metalq._device import device_for
from torch_metalq._ops.float_attention import float_attention, serves_heads
from torch_metalq._ops.operator import MAT_VEC_BOUNDS
from torch_metalq._plan.profiles import APPLE, NVIDIA

driver = on_every_target

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SMALL = Shape(6, 2, 16, 16)
_TILES = tuple(
    sorted(NVIDIA.tile_attention.tiles + APPLE.tile_attention.tiles, key=lambda t: t.rows)
)
# Apple's primitives with NVIDIA's larger geometry.
WIDEST = replace(
    APPLE,
    token_attention=NVIDIA.token_attention,
    tile_attention=replace(NVIDIA.tile_attention, tiles=_TILES, memory_bytes=32 << 10),
    native_bfloat=True,
)
GPUS = SHADER_TARGETS + [
    Target("simulator_widest", "cpu", lambda t=t: replace(t.make_backend(), profile=WIDEST), WIDEST)
    for t in SHADER_TARGETS
    if t.name == "simulator"
]
TARGETS = GPUS + CPU_TARGETS


def run_on(target, call):
    moved = call.map(lambda tensor: move(tensor, target.device))
    result = target.backend().run(moved).cpu()
    call.key_cache.copy_(moved.key_cache)
    call.value_cache.copy_(moved.value_cache)
    return result


def assert_close(found, exact):
    """Each head on its own, so that a wrong one cannot hide among the others."""
    assert found.shape == exact.shape
    errors = (found.double() - exact).norm(dim=-1)
    assert (errors <= MAT_VEC_BOUNDS[found.dtype] * exact.norm(dim=-1)).all()


def assert_is_right(run, call):
    """The result, the tokens' slots, and that no other slot has changed."""
    keys, values = call.key_cache.clone(), call.value_cache.clone()
    length = int(call.length)
    result = run(call)
    if call.keys is not None:
        slot = torch.arange(length, length + call.queries.shape[2]) % keys.shape[2]
        assert_close(call.key_cache[:, :, slot], embedded(call, call.keys, call.key_norm))
        keys[:, :, slot], values[:, :, slot] = call.key_cache[:, :, slot], call.values
        if call.value_norm is not None:
            normed = embedded(replace(call, cos=None), call.values, call.value_norm)
            assert_close(call.value_cache[:, :, slot], normed)
            values[:, :, slot] = call.value_cache[:, :, slot]
    assert raw_bytes(call.key_cache) == raw_bytes(keys)
    assert raw_bytes(call.value_cache) == raw_bytes(values)
    assert (result.dtype, int(call.length)) == (call.queries.dtype, length)
    assert_close(result, exact_attention(call))
    return result


def assert_serves(run, shape, dtype, tokens=1):
    """Plainly; with every option, on a ring that has wrapped; and reading another layer's cache."""
    assert_is_right(run, random_call(shape, dtype, 11, capacity=12 + tokens, tokens=tokens))
    keep = torch.rand(2, 229 + tokens) < 0.8
    keep[1, :140] = False
    options = random_options(shape, dtype, 2, turned=shape.size - 2, tokens=tokens)
    call = random_call(shape, dtype, 220, 149 + tokens, 2, 150, keep, tokens, **options)
    assert_is_right(run, call)
    assert_is_right(run, replace(call, keys=None, values=None))


SHAPES = [
    (SMALL, F32),
    (Shape(7, 1, 8, 24), BF16),
    (Shape(2, 2, 80, 80), F16),
    (Shape(5, 1, 192, 128), BF16),
    (Shape(2, 1, 512, 264), F32),
]


@parametrize("target", TARGETS)
@parametrize("shape, dtype", SHAPES)
def test_heads_of_each_size_and_group(target, shape, dtype):
    assert_serves(partial(run_on, target), shape, dtype)


# Between them they take the tiles of each height, and more than one tile.
STEPS = [(*case, tokens) for case, tokens in zip(SHAPES, (37, 2, 3, 7, 5), strict=True)]


@parametrize("target", TARGETS)
@parametrize("shape, dtype, tokens", STEPS)
def test_several_tokens_with_heads_of_each_size_and_group(target, shape, dtype, tokens):
    assert_serves(partial(run_on, target), shape, dtype, tokens)


@parametrize("target", TARGETS)
@parametrize("shape, dtype, tokens", [STEPS[0], STEPS[2], STEPS[4]])
def test_aligned_tokens_are_read_in_runs(target, shape, dtype, tokens):
    options = random_options(shape, dtype, 2, turned=16, one_plus=True, tokens=tokens)
    call = random_call(shape, dtype, 5, 11 + tokens, batch=2, tokens=tokens, **options).map(
        torch.clone
    )
    assert call.prepare()[0].wide
    assert_is_right(partial(run_on, target), call)


@parametrize("target", TARGETS)
@parametrize("scale", [0.0, -0.5])
def test_several_tokens_with_a_scale_that_is_not_positive(target, scale):
    assert_is_right(partial(run_on, target), random_call(SMALL, F32, 9, 30, tokens=11, scale=scale))


def test_each_instruction_set(driver):
    for shape, dtype, tokens in STEPS:
        assert_serves(driver.float_attention, shape, dtype)
        assert_serves(driver.float_attention, shape, dtype, tokens)


@parametrize("target", TARGETS)
@parametrize(
    "window, capacity, lengths",
    [(0, 700, (0, 53, 54, 689)), (1, 11, (0, 30)), (5, 15, (3, 40)), (70, 75, (64,))],
)
def test_several_tokens_are_causal_among_themselves(target, window, capacity, lengths):
    for length in lengths:
        call = random_call(SMALL, F32, length, capacity, window=window, tokens=11)
        assert_is_right(partial(run_on, target), call)


@parametrize("target", TARGETS)
def test_scores_that_keep_rising_fade_what_came_before(target):
    """So many tiles leave the positions unsplit. Only some queries' scores rise."""
    call = random_call(Shape(66, 66, 16, 16), F32, 140, capacity=160, tokens=2, batch=2)
    call.key_cache[..., 0] += torch.arange(160) / 8
    call.keys[..., 0] += 17
    assert_is_right(partial(run_on, target), call)


@parametrize("target", TARGETS)
def test_padding_among_the_tokens_is_not_seen(target):
    keep = torch.ones(2, 40, dtype=torch.bool)
    keep[0, :4], keep[1, 8:] = False, False
    call = random_call(SMALL, F32, 0, 40, batch=2, keep=keep, tokens=11)
    call.keys[1, :, 8:] = call.values[1, :, 8:] = torch.nan
    result = run_on(target, call)
    assert_close(result, exact_attention(call))
    assert not result[0, :4].any()


@parametrize("target", TARGETS)
@parametrize("capacity", [70, 600])
def test_lengths_from_an_empty_cache_to_a_full_one(target, capacity):
    for length in (0, 1, 15, 16, 17, 64, capacity - 1):
        assert_is_right(partial(run_on, target), random_call(SMALL, F32, length, capacity))


@parametrize("target", TARGETS)
def test_more_splits_than_a_simdgroup_has_lanes(target):
    call = random_call(Shape(3, 1, 16, 16), F32, 2300, capacity=2400)
    assert_is_right(partial(run_on, target), call)


@parametrize("target", TARGETS)
@parametrize("window, capacity", [(1, 1), (5, 5), (5, 9), (280, 280), (280, 333)])
def test_a_window_before_and_after_its_ring_wraps(target, window, capacity):
    for length in {window - 1, window, capacity, 3 * capacity - 1, 7 * capacity + window // 2}:
        call = random_call(SMALL, F32, length, capacity, window=window)
        assert_is_right(partial(run_on, target), call)


@parametrize("target", TARGETS)
@parametrize(
    "names", ["sinks", "softcap", "cos sin", "query_norm", "key_norm norm_one_plus", "value_norm"]
)
def test_each_option_on_its_own(target, names):
    # The sequences share their angles.
    options = random_options(SMALL, F32, 1, turned=SMALL.size, one_plus=True)
    options = {name: options[name] for name in names.split()}
    assert_is_right(partial(run_on, target), random_call(SMALL, F32, 20, 30, batch=2, **options))


@parametrize("target", TARGETS)
@parametrize("capacity", [40, 600])
def test_padding_is_written_but_not_seen_and_nothing_seen_gives_zeros(target, capacity):
    keep = torch.ones(2, capacity, dtype=torch.bool)
    keep[0, 30], keep[1, :31] = False, False
    for sinks in (None, torch.randn(6)):
        call = random_call(SMALL, F32, 30, capacity, batch=2, keep=keep, sinks=sinks)
        assert not assert_is_right(partial(run_on, target), call)[1].any()


@parametrize("target", TARGETS)
def test_the_tokens_key_counts_as_the_cache_rounds_it(target):
    """With its rounded twin before it, the two tie. Unrounded, this scale would pick one."""
    shape = Shape(7, 1, 8, 24)
    options = random_options(shape, BF16, 1, turned=8) | {"sinks": None, "softcap": 0.0}
    call = random_call(shape, BF16, 1, capacity=2, scale=1000.0, **options)
    run_on(target, call)
    call.key_cache[:, :, 0] = call.key_cache[:, :, 1]
    mean = call.value_cache.double().mean(2, keepdim=True)
    assert_close(run_on(target, call), mean.expand(1, 1, 7, 24))


def calls_that_do_not_fit(capacity):
    call = random_call(SMALL, F32, 3, capacity, keep=torch.ones(1, 700, dtype=torch.bool))
    for length, window in [
        (capacity, 0),
        (capacity, capacity + 1),
        (700, capacity),
        (-1, 0),
        (-1, 4),
        (2**32 + 3, 4),
    ]:
        yield replace(call, length=torch.tensor([length]), window=window)
    call = random_call(SMALL, F32, 3, capacity, keep=call.keep, tokens=3)
    # A ring that holds the window, but not all the tokens' windows, must not wrap.
    for length, window in [(capacity - 2, 0), (capacity - 2, capacity - 1), (698, 4), (-1, 4)]:
        yield replace(call, length=torch.tensor([length]), window=window)


@parametrize("target", TARGETS)
@parametrize("capacity", [8, 600])
def test_a_length_that_does_not_fit_writes_nothing_and_raises_or_gives_nan(target, capacity):
    for call in calls_that_do_not_fit(capacity):
        before = raw_bytes(call.key_cache), raw_bytes(call.value_cache)
        if target in GPUS:
            assert run_on(target, call).isnan().all()
        else:
            with pytest.raises(
                IndexError, match=rf"position {int(call.length)} .* {capacity} slots"
            ):
                run_on(target, call)
        assert (raw_bytes(call.key_cache), raw_bytes(call.value_cache)) == before


@parametrize("target", TARGETS)
def test_an_empty_batch(target):
    assert run_on(target, random_call(SMALL, F32, 3, 8, batch=0)).shape == (0, 1, 6, 16)


@parametrize("tokens", [1, 40])
def test_the_cpus_bits_do_not_depend_on_its_threads(driver, tokens):
    call = random_call(Shape(9, 3, 64, 64), F32, 700, capacity=800, tokens=tokens)
    results = [driver.float_attention(call, threads) for threads in (1, 2, 7)]
    assert_close(results[0], exact_attention(call))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@parametrize("target", [target for target in TARGETS if target.name != "reference"])
def test_a_tokens_bits_need_not_depend_on_padding_capacity_or_the_batch(target):
    padding = [0, 37, 445, 610, 700] * 2
    keep = torch.arange(800) >= torch.tensor(padding)[:, None]
    call = random_call(Shape(9, 3, 64, 64), F32, 700, 800, batch=len(padding), keep=keep)
    together = replayed(target.make_backend(), call, target.device, apart=len(padding))
    assert_close(together, call.reference().double())
    for row, first in enumerate(padding[:5]):
        own = {name: getattr(call, name)[row, None] for name in ("queries", "keys", "values")}
        for name in ("key_cache", "value_cache"):
            own[name] = getattr(call, name)[row, None, :, first:].contiguous()
        alone = replace(call, **own, length=call.length - first, keep=keep[row, None, first:])
        assert_same_bits(replayed(target.make_backend(), alone, target.device), together[row, None])


def test_a_plan_uses_the_given_tensors_in_the_schemas_order():
    """A replay binds them so, and repeats no copy."""
    call = random_call(SMALL, F32, 3, 8, batch=2, **random_options(SMALL, F32, 2, turned=8))
    given = [a for a in call.arguments if isinstance(a, torch.Tensor)]
    assert list(map(id, call.prepare()[1])) == list(map(id, given))


@parametrize("device", DEVICES)
@parametrize("tokens", [1, 3])
def test_the_operator_decodes_as_torchs_attention_does(device, tokens):
    """Step by step through the dispatcher, which replays all but the first call."""
    queries, keys, values = (torch.randn(1, heads, 12, 16) for heads in (6, 2, 2))
    behind = torch.arange(12)[:, None] - torch.arange(12)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double() for x in (queries, keys, values)),
        (behind >= 0) & (behind < 5),
        enable_gqa=True,
    )
    caches = torch.empty(2, 1, 2, 4 + tokens, 16, device=device)
    keep = torch.ones(1, 12, dtype=torch.bool, device=device)
    for i in range(0, 12, tokens):
        query, key, value = (x[:, :, i : i + tokens].to(device) for x in (queries, keys, values))
        length = torch.tensor([i], device=device)
        result = float_attention(query, *caches, length, keep, 0.25, 5, keys=key, values=value)
        assert_close(result.cpu(), exact[:, :, i : i + tokens].transpose(1, 2))


def test_which_heads_are_served():
    assert [size for size in (0, 4, 8, 20, 80, 512, 520) if serves_heads(size)] == [8, 80, 512]


def test_arguments_that_do_not_fit_are_named():
    assert device_for(torch.device("cpu")).backend.name == "cpu"
    call = random_call(SMALL, F32, 3, 8, batch=2, **random_options(SMALL, F32, 2, turned=8))
    wide = torch.zeros(2, 2, 8, 520)
    for message, changes in [
        ("queries must be float32", {"queries": call.queries.double()}),
        ("queries must have shape", {"queries": call.queries[:, :, :0]}),
        ("keys must have shape", {"queries": call.queries.expand(2, 6, 2, 16)}),
        ("5 query heads", {"queries": call.queries[:, :5]}),
        ("caches must have shape", {"key_cache": call.key_cache[0]}),
        ("key_cache must have shape", {"key_cache": call.key_cache[:1]}),
        ("key_cache must be torch.float32", {"key_cache": call.key_cache.half()}),
        ("value_cache must have shape", {"value_cache": call.value_cache[:, :, :7].clone()}),
        ("contiguous", {"value_cache": wide[..., :16]}),
        ("got 16 and 520", {"value_cache": wide}),
        ("length must be torch.int64", {"length": call.length.int()}),
        ("length must have shape", {"length": call.length[:0]}),
        ("keep must have shape", {"keep": call.keep[:1]}),
        ("keep must be torch.bool", {"keep": call.keep.long()}),
        ("window must be", {"window": -1}),
        ("softcap must not", {"softcap": -1.0}),
        ("sinks must have shape", {"sinks": call.sinks[:2]}),
        ("keys and values", {"values": None}),
        ("keys must have shape", {"keys": call.queries}),
        ("values must have shape", {"values": call.values[..., :8]}),
        ("cos and sin", {"cos": None}),
        ("R even", {"cos": call.cos[..., :7], "sin": call.sin[..., :7]}),
        ("sin must have shape", {"sin": call.sin[:1]}),
        ("query_norm must have shape", {"query_norm": call.query_norm[:8]}),
        ("key_norm must be torch.float32", {"key_norm": call.key_norm.half()}),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            float_attention(*replace(call, **changes).arguments)


def test_a_shader_refuses_a_cache_that_wide_loads_cannot_read():
    call = random_call(SMALL, F32, 3, 8)
    shifted = torch.zeros(1 + call.key_cache.numel())[1:].view_as(call.key_cache)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        replace(call, key_cache=shifted).prepare()
