"""A recurrent layer's parts are one launch each, and a look-alike still gets the right answer."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mamba2 import modeling_mamba2

import torch_metalq as mq
from tests.support.generating import prompts
from tests.support.hybrids import packed_hybrid
from tests.support.recording import check_replay

BATCH, CHANNELS, TAPS = 2, 10, 4
HEADS, HEAD_SIZE, STATE_SIZE = 6, 5, 7


def weight(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


TAP_WEIGHTS, BIAS = weight(CHANNELS, 1, TAPS), weight(CHANNELS)
LOG_RATE, STEP_BIAS, SKIP = weight(3, HEADS)
CONV_SHAPES = (BATCH, 1, CHANNELS), (BATCH, CHANNELS, TAPS)


@pytest.mark.parametrize(("activation", "more"), [(None, 0), ("silu", 0), ("gelu", 1)])
@pytest.mark.parametrize("bias", [None, BIAS], ids=["plain", "biased"])
def test_a_convolution_is_one_launch(activation, more, bias):
    def convolve(x, state):
        taps = TAP_WEIGHTS[:, 0]
        return modeling_mamba2.causal_conv1d_update(x.mT, state, taps, bias, activation)

    calls = check_replay(convolve, *CONV_SHAPES)
    assert (calls.pop("_short_conv"), calls.pop("_elementwise", 0), calls) == (1, more, {})


def convolved(x, state, kept=slice(1, None), taken=slice(1, 2), first=False, **settings):
    window = torch.cat([x.mT, state] if first else [state, x.mT], dim=-1)
    state.copy_(window[..., kept])
    settings = {"weight": TAP_WEIGHTS, "groups": CHANNELS} | settings
    return F.conv1d(window, **settings)[..., taken] * 2


@pytest.mark.parametrize(
    ("settings", "is_found"),
    [
        ({}, True),
        ({"kept": slice(0, -1)}, False),
        ({"taken": slice(0, 1)}, False),
        ({"taken": slice(0, 2)}, False),
        ({"first": True}, False),
        ({"padding": 1}, False),
        ({"weight": TAP_WEIGHTS[..., :3].clone()}, False),
        ({"weight": weight(CHANNELS, 2, TAPS), "groups": CHANNELS // 2}, False),
    ],
    ids=["usual", "unmoved", "older", "both", "reversed", "padded", "shorter", "pairs"],
)
def test_another_convolution_is_not_taken_for_ours(settings, is_found):
    calls = check_replay(lambda x, state: convolved(x, state, **settings), *CONV_SHAPES)
    assert ("_short_conv" in calls) == is_found


@pytest.mark.parametrize(
    ("padding", "first", "end", "is_found"),
    [(0, 1, 4, True), (3, 4, 7, True), (3, 5, 6, True), (3, 3, 6, False), (3, 5, 8, False)],
)
def test_a_convolution_of_several_tokens_is_ours_if_only_theirs_are_read(
    padding, first, end, is_found
):
    settings = {"kept": slice(3, None), "taken": slice(first, end), "padding": padding}
    shapes = (BATCH, 3, CHANNELS), CONV_SHAPES[1]
    calls = check_replay(lambda x, state: convolved(x, state, **settings), *shapes)
    assert ("_short_conv" in calls) == is_found


def state_space(state, x, time_step, inward, outward, **changes):
    def spread(values):
        return values[..., None].expand(*values.shape, HEAD_SIZE)

    rate = -LOG_RATE.exp()[:, None, None].expand(-1, HEAD_SIZE, STATE_SIZE)
    arguments = {"hidden_states": x, "dt": spread(time_step), "A": rate, "B": inward, "C": outward}
    arguments |= {"D": spread(SKIP), "dt_bias": spread(STEP_BIAS), "dt_softplus": True}
    return modeling_mamba2.mamba2_selective_state_update(state, **arguments | changes)


def state_space_shapes(groups):
    heads, shared = (BATCH, HEADS, HEAD_SIZE), (BATCH, groups, STATE_SIZE)
    return (*heads, STATE_SIZE), heads, heads[:2], shared, shared


@pytest.mark.parametrize("groups", [1, 2, HEADS])
def test_a_state_space_is_one_launch(groups):
    assert check_replay(state_space, *state_space_shapes(groups)) == {"_state_space_step": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {"dt_softplus": False},
        {"D": None},
        {"D": weight(HEADS, HEAD_SIZE)},
        {"dt_bias": None},
        {"A": weight(HEADS, HEAD_SIZE, STATE_SIZE)},
        {"dt_bias": weight(HEADS, HEAD_SIZE)},
    ],
    ids=["linear", "no_skip", "skip_by_channel", "no_bias", "mamba_1", "bias_by_channel"],
)
def test_another_state_space_is_not_taken_for_ours(changes):
    calls = check_replay(lambda *given: state_space(*given, **changes), *state_space_shapes(2))
    assert "_state_space_step" not in calls


def test_a_state_that_is_read_before_it_is_written_back_keeps_its_old_value():
    def function(state, *others):
        new = state.clone()
        y = state_space(new, *others)
        old = state.sum(-1)
        state.copy_(new)
        return y + old

    assert "_state_space_step" not in check_replay(function, *state_space_shapes(2))


def gated_norm(x, gate, groups, activation=F.silu):
    rows = (x.float() * activation(gate.float())).unflatten(-1, (groups, -1))
    unit = rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 0.3)
    return GAINS[x.dtype] * unit.flatten(-2).to(x.dtype)


GAINS = {dtype: weight(48).to(dtype) for dtype in (torch.float32, torch.bfloat16)}


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_gated_norm_is_one_launch(groups, dtype, bound):
    shapes, settings = [(BATCH, 1, 48)] * 2, {"dtype": dtype, "bound": bound}
    found = check_replay(lambda *pair: gated_norm(*pair, groups), *shapes, **settings)
    other = check_replay(lambda *pair: gated_norm(*pair, groups, F.gelu), *shapes, **settings)
    assert found == {"_gated_norm": 1}
    assert "_gated_norm" not in other


@pytest.mark.parametrize(
    ("kind", "launches"), [("qwen3_5_text", 7), ("qwen3_next", 15), ("lfm2", 7)]
)
def test_what_a_recurrent_layer_costs(kind, launches):
    counts = []
    for more in (0, 1):
        first = "conv" if kind == "lfm2" else "linear_attention"
        layers = [first] * (1 + more) + ["full_attention"]
        model = packed_hybrid(kind, layer_types=layers, num_hidden_layers=len(layers))
        model.generate(**prompts())
        counts.append(mq.explain(model).launches)
    assert counts[1] - counts[0] == launches
