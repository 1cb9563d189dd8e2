"""A layer that runs in waves gives the resident layer's bits, on every target."""

import copy
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.expert_cases import random_routing, random_stack
from tests.support.models import experts_of, moe_model
from tests.support.targets import (
    DEVICES,
    DTYPES,
    SHADER_TARGETS,
    TARGETS,
    UNLIKE_FORMATS,
    every_expert_geometry,
    move,
    parametrize,
)
from tests.support.wave_cases import experts_served_by, hollow, in_turn, packed_of, wave_of
from torch_metalq._device import device_for, present_device
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._nn import moe as moe_module
from torch_metalq._ops import routing, waves
from torch_metalq._ops.waves import grouped_wave, moe_combine, moe_wave
from torch_metalq._plan import problem
from torch_metalq._stream.arena import Wave
from torch_metalq._stream.layer import run_in_waves

each_target, each_device = parametrize("target", TARGETS), parametrize("device", DEVICES)
EXPERTS, HIDDEN = 4, 64


def fused_layer(formats=("q4_0", "q4_0"), hidden=HIDDEN, inner=32, experts=EXPERTS, gate="silu"):
    layer = mq.QuantMoE(
        experts, hidden, inner, format=formats[0], down_format=formats[1], activation=gate
    )
    layer.gate_up_proj = random_stack(experts, 2 * inner, hidden, formats[0])
    layer.down_proj = random_stack(experts, hidden, inner, formats[1])
    return layer


@cache
def _converted_layer(kind):
    model = moe_model(kind, num_hidden_layers=1)
    mq.quantize_model(model, "q4_0")
    return experts_of(model)[0].requires_grad_(False)


def layer_of(kind):
    return fused_layer() if kind == "fused" else copy.deepcopy(_converted_layer(kind))


def routed(tokens, hidden=HIDDEN, dtype=torch.float32, device="cpu"):
    """Some entries are dropped, at either end of the range."""
    ids, weights = random_routing(tokens, 2, EXPERTS)
    ids[1::3, 0], ids[2::5, 1] = -1, EXPERTS
    return [t.to(device) for t in (torch.randn(tokens, hidden).to(dtype), ids, weights)]


def assert_same_bits(target, layer, inputs, waves=None, geometry=None):
    waves = waves or in_turn(packed_of(layer), 2, target.device)
    layer, inputs = layer.to(target.device), [move(t, target.device) for t in inputs]
    with experts_served_by(target, geometry):
        resident = layer._route(*inputs).cpu()
        streamed = run_in_waves(hollow(layer), *inputs, waves).cpu()
    assert (streamed.dtype, streamed.shape) == (resident.dtype, resident.shape)
    assert resident.isfinite().all()
    assert torch.equal(streamed.view(torch.uint8), resident.view(torch.uint8))
    return resident


@each_target
@parametrize("kind", ["fused", "gpt_oss"])
@settings(max_examples=20)
@given(data=st.data())
def test_any_routing_in_any_waves_and_slots(target, kind, data):
    layer = layer_of(kind)
    tokens, top_k = data.draw(st.sampled_from([1, 2, 19])), data.draw(st.integers(1, 3))
    entries = tokens * top_k
    ids = data.draw(st.lists(st.integers(-1, EXPERTS), min_size=entries, max_size=entries))
    turns = data.draw(st.lists(st.integers(0, 2), min_size=EXPERTS, max_size=EXPERTS))
    slots = data.draw(st.permutations(range(EXPERTS + 2)))
    packed = packed_of(layer)

    def waves(_):
        for turn in range(3):
            places = {expert: slots[expert] for expert in range(EXPERTS) if turns[expert] == turn}
            yield wave_of(packed, places, len(slots), target.device)

    ids = torch.tensor(ids).view(tokens, top_k)
    assert_same_bits(
        target, layer, (torch.randn(tokens, HIDDEN), ids, torch.rand(ids.shape)), waves
    )


@parametrize(
    "target, geometry, format, dtype",
    [
        (target, geometry, UNLIKE_FORMATS[i % 3], DTYPES[(i + i // 3 + 1) % 3])
        for target in TARGETS
        for i, geometry in enumerate(
            every_expert_geometry(target.profile) if target.profile else [None] * 3
        )
    ],
)
def test_each_plan_format_and_dtype(target, geometry, format, dtype):
    # Unquantised rows that are ragged take narrow loads.
    hidden, inner = {"iq3_s": (256, 256), "bf16": (70, 37)}.get(format, (96, 32))
    layer = fused_layer((format, format), hidden, inner, gate="gelu_tanh")
    x, ids, weights = routed(5, hidden, dtype)
    inputs = (x / 4, ids.int(), weights.to(dtype))
    assert assert_same_bits(target, layer, inputs, geometry=geometry).any()


@each_target
@parametrize("dtype", DTYPES[1:])
def test_a_layers_own_gate_and_biases_in_half_precision(target, dtype):
    assert assert_same_bits(target, layer_of("gpt_oss").to(dtype), routed(2, dtype=dtype)).any()


@each_target
def test_llama_4_with_a_copy_of_each_token_for_each_expert(target):
    layer = layer_of("llama4_text").to(target.device)
    rows = torch.randn(EXPERTS, 5, HIDDEN) * (torch.rand(EXPERTS, 5, 1) < 0.5)
    streamed, waves = hollow(layer), in_turn(packed_of(layer), 1, target.device)
    streamed._route = lambda *inputs: run_in_waves(streamed, *inputs, waves)
    rows = rows.flatten(0, 1).to(target.device)
    with experts_served_by(target):
        assert torch.equal(streamed(rows).cpu(), layer(rows).cpu())


def forget_plans(device):
    problem._remembered_plan.cache_clear()
    if choose := getattr(device_for(present_device(device)).backend, "choose", None):
        choose.cache_clear()


@each_target
@parametrize("kind", ["fused", "gpt_oss"])
def test_a_long_prompts_short_last_chunk_keeps_the_resident_geometry(target, kind, monkeypatch):
    # The first chunks are just long enough to be sorted into tiles, and the last is not.
    step = math.ceil((target.profile.sorted_entries if target.profile else 3) * EXPERTS / 2)
    monkeypatch.setattr(routing, "_MOST_CHUNK_ENTRIES", 2 * step)
    # The unfused layer's own chunks are longer, so that its plans cut them again.
    monkeypatch.setattr(moe_module, "_MOST_CHUNK_VALUES", (2 * step - 1) * 2 * (192 + HIDDEN))
    layer, chunks = layer_of(kind), []
    each_chunk = in_turn(packed_of(layer), 3, target.device)

    def waves(ids):
        chunks.append(len(ids))
        return each_chunk(ids)

    forget_plans(target.device)
    try:
        assert_same_bits(target, layer, routed(3 * step - 1), waves)
    finally:
        forget_plans(target.device)
    assert chunks == ([step, step, step - 1] if kind == "fused" else [2 * step - 1, step])


@each_target
def test_batches_strided_inputs_and_no_tokens(target):
    layer, (x, ids, weights) = fused_layer(), routed(4)
    assert_same_bits(target, layer, [t.view(2, 2, -1) for t in (x, ids, weights)])
    assert_same_bits(target, layer, [t.T.contiguous().T[::2] for t in (x, ids, weights)])
    assert_same_bits(target, layer, [t[:0] for t in (x, ids, weights)])


@each_target
@parametrize("kind", ["fused", "gpt_oss"])
def test_a_slot_may_be_refilled_as_soon_as_the_next_wave_is_asked_for(target, kind):
    layer = layer_of(kind)
    packed = packed_of(layer)
    only = wave_of(packed, {}, 1, target.device)

    def waves(_):
        for expert in range(EXPERTS):
            filled = wave_of(packed, {expert: 0}, 1, target.device)
            only.slots.copy_(filled.slots)
            for name, view in only.weights.items():
                view.copy_(filled.weights[name])
            yield only

    assert_same_bits(target, layer, routed(19), waves)


@each_target
@parametrize("kind", ["fused", "gpt_oss"])
@parametrize("tokens", [2, 19])
@parametrize("slot", [-1, -2, EXPERTS, 2**31 - 1])
def test_an_expert_with_no_slot_or_a_bad_one_spoils_only_its_tokens(target, kind, tokens, slot):
    layer = layer_of(kind)
    wave = wave_of(packed_of(layer), {e: e for e in range(EXPERTS)}, EXPERTS, target.device)
    wave = wave._replace(slots=torch.tensor([0, slot, 2, 3], dtype=torch.int32).to(target.device))
    x, ids, weights = routed(tokens)
    ids[:2] = torch.tensor([[0, 1], [2, 3]])
    inputs, layer = [t.to(target.device) for t in (x, ids, weights)], layer.to(target.device)
    with experts_served_by(target):
        if slot != -1 and not target.profile:
            with pytest.raises(IndexError, match=f"slot {slot} of expert 1 is out of range"):
                run_in_waves(layer, *inputs, lambda _: iter([wave]))
            return
        y = run_in_waves(layer, *inputs, lambda _: iter([wave])).cpu()
        resident = layer(*inputs).cpu()
    spoiled = (ids == 1).any(1)
    assert y[spoiled].isnan().all()
    assert torch.equal(y[~spoiled], resident[~spoiled])


@parametrize("target", SHADER_TARGETS)
@parametrize("tokens", [2, 19])
def test_a_shader_marks_a_bad_slots_entries_and_leaves_other_waves_alone(target, tokens):
    wave = wave_of(packed_of(fused_layer()), {0: 0}, 1, target.device)
    x, ids, _ = routed(tokens)
    ids[:2] = torch.tensor([[0, 1], [2, -1]])
    slots = torch.tensor([0, 1, -1, -1], dtype=torch.int32)
    out = torch.full((tokens, 2, 64), 7.0).to(target.device)
    with experts_served_by(target):
        on_device = [t.to(target.device) for t in (x, ids, slots)]
        grouped_wave(out, *on_device, wave.weights["gate_up_proj"], "q4_0", None)
    out = out.cpu()
    assert out[ids == 0].isfinite().all()
    assert out[ids == 1].isnan().all()
    assert (out[(ids != 0) & (ids != 1)] == 7).all()


# The simulator and the fake device would touch every page of such a buffer.
@parametrize("target", [t for t in TARGETS if t.device == "cuda" or not t.profile])
@parametrize("tokens", [1, 19])
def test_slots_beyond_four_gigabytes_and_beyond_the_most_experts(target, tokens):
    layer, count, stride = fused_layer(), 1100, 4 << 20
    buffer = torch.empty(count * stride, dtype=torch.uint8, device=target.device)
    views = {}
    for start, (name, stack) in zip((0, 8192), packed_of(layer).items(), strict=True):
        shape = (count, *stack.shape[1:])
        views[name] = buffer.as_strided(shape, (stride, shape[2], 1), start)
        views[name][-EXPERTS:] = stack
    slots = torch.arange(count - EXPERTS, count, dtype=torch.int32, device=target.device)
    assert_same_bits(target, layer, routed(tokens), lambda _: iter([Wave(slots, views)]))


@parametrize("target", SHADER_TARGETS)
@parametrize("tokens", [1, 19])
def test_a_wave_is_one_launch_call_on_the_arena_itself(target, tokens):
    calls = []

    class Recorder:
        def launch(self, plan, operands):
            calls.append(operands)

    layer = fused_layer()
    wave = wave_of(packed_of(layer), {0: 1}, 3, target.device)
    recording = replace(
        target, name="recorder", make_backend=lambda: ShaderBackend("", Recorder(), target.profile)
    )
    with experts_served_by(recording):
        run_in_waves(layer, *routed(tokens, device=target.device), lambda _: iter([wave]))
    products, _ = calls
    assert all(any(view is operand for operand in products) for view in wave.weights.values())


@each_device
@parametrize("kind", ["fused", "gpt_oss"])
def test_a_repeated_call_skips_the_python_kernels(device, kind, monkeypatch):
    layer = layer_of(kind).to(device)
    wave = wave_of(packed_of(layer), {e: 3 - e for e in range(EXPERTS)}, EXPERTS, device)
    for turn in range(4):
        inputs = routed(1, device=device)
        y = run_in_waves(layer, *inputs, lambda _: iter([wave]))
        assert torch.equal(y.cpu(), layer(*inputs).cpu())
        # The very first call of a process is the one that loads the native code.
        if turn == 1:
            monkeypatch.setattr(waves, "check_routed", None)


@parametrize("kind", ["fused", "gpt_oss"])
def test_the_forward_pass_needs_no_no_grad_and_the_backward_pass_is_refused(kind):
    layer, (x, ids, weights) = layer_of(kind), routed(3)
    y = run_in_waves(hollow(layer), x.requires_grad_(), ids, weights, in_turn(packed_of(layer), 2))
    assert torch.equal(y, layer(x, ids, weights))
    with pytest.raises(NotImplementedError, match="streamed have no gradient"):
        y.sum().backward()


def test_a_compiled_caller_breaks_its_graph():
    layer, inputs = fused_layer(), routed(3)
    waves = in_turn(packed_of(layer), 2)
    doubled = torch.compile(lambda *t: 2 * run_in_waves(layer, *t, waves), backend="aot_eager")
    assert torch.equal(doubled(*inputs), 2 * layer(*inputs))


def with_down(change):
    return lambda wave: wave._replace(
        weights={**wave.weights, "down_proj": change(wave.weights["down_proj"])}
    )


@each_device
@parametrize("kind", ["fused", "gpt_oss"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda w: w._replace(slots=w.slots.long()), TypeError, "slot table must be torch.int32"),
        (lambda w: w._replace(slots=w.slots[:3]), ValueError, r"table must have shape \[4\]"),
        (with_down(lambda down: down[:, :32]), ValueError, "must (hold|have shape)"),
        (with_down(lambda down: down[:0]), ValueError, "at least one slot"),
        (with_down(lambda down: down.mT.contiguous().mT), ValueError, "must be adjacent"),
    ],
)
def test_a_malformed_wave_is_refused_and_its_generator_closed(device, kind, spoil, error, message):
    layer, closed = layer_of(kind).to(device), []

    def waves(_):
        try:
            yield spoil(wave_of(packed_of(layer), {0: 0}, 2, device))
        finally:
            closed.append(True)

    with pytest.raises(error, match=message) as caught:
        run_in_waves(layer, *routed(3, device=device), waves)
    assert caught.traceback
    assert closed


@parametrize("target", SHADER_TARGETS)
def test_a_misaligned_arena_is_refused_rather_than_copied(target):
    layer = fused_layer()
    shift = with_down(lambda down: down.as_strided(down.shape, down.stride(), 1))
    wave = shift(wave_of(packed_of(layer), {0: 0}, 2, target.device))
    with experts_served_by(target), pytest.raises(ValueError, match="multiples of 2 bytes"):
        run_in_waves(layer, *routed(3, device=target.device), lambda _: iter([wave]))


def test_inputs_that_do_not_fit_are_refused_before_any_wave():
    layer, (x, ids, weights) = fused_layer(), routed(3)
    with pytest.raises(ValueError, match=r"x must have shape \[tokens, 64\]"):
        run_in_waves(layer, x[:2], ids, weights, None)
    with pytest.raises(ValueError, match="expert_weights must have expert_ids' shape"):
        run_in_waves(layer, x, ids, weights[:, :1], None)


def test_the_operators_keep_to_their_schemas():
    wave, (x, ids, weights) = wave_of(packed_of(fused_layer()), {0: 1, 2: 0}, 2), routed(3)
    gate_up, down = wave.weights.values()
    head = (torch.zeros(3, 2, 64), x, ids, wave.slots, gate_up, "q4_0")
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(grouped_wave, (*head, None), **checks)
    torch.library.opcheck(moe_wave, (*head, down, "q4_0", "silu", 3), **checks)
    torch.library.opcheck(moe_combine, (head[0], ids, weights, 4, torch.half), **checks)
