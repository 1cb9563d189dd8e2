"""The fused operators as PyTorch sees them: registration, checks, gradients and replays."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_metalq as mq
from tests.support.fused_cases import NORMS, OPS, call_of, random_case
from tests.support.references import assert_opcheck_passes, relative_error
from tests.support.targets import DEVICES, parametrize

ops = torch.ops.metalq
each_device = parametrize("device", DEVICES)


def on(device, arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)


def float_tensors(arguments):
    return [a for a in tree_leaves(arguments) if torch.is_tensor(a) and a.is_floating_point()]


@pytest.mark.slow
@each_device
@parametrize("op", [*OPS, "rms_norm", "rotary"])
def test_opcheck(device, op):
    arguments = on(device, call_of(op)[0])
    for tensor in float_tensors(arguments):
        tensor.requires_grad_()
    assert_opcheck_passes(getattr(ops, op), arguments)


@each_device
@parametrize("op", [*OPS, "rms_norm", "rotary"])
@parametrize("norm", NORMS)
def test_gradients_equal_the_unfused_float64_ones(device, op, norm):
    arguments, exact = call_of(op, norm)
    leaves = [tensor.requires_grad_() for tensor in float_tensors(arguments)]
    y = getattr(ops, op)(*on(device, arguments)).cpu()
    grad = torch.randn_like(y)
    # The gate is computed again, with the CPU's rounding of activations.
    allowed = 2e-2 if op == "gated_linear" and device == "cpu" else 1e-5
    found, expected = (torch.autograd.grad(out, leaves, grad.to(out)) for out in (y, exact()))
    assert max(map(relative_error, found, expected)) <= allowed


@each_device
def test_a_repeated_call_follows_each_of_its_settings(device):
    case = random_case("residual_linear", torch.randn(1, 64), "q4_0")
    gated = random_case("gated_linear", case.x, "q4_0", rows=[256], norm="plain")
    for changed in (
        *(case, case.but(scale=3.0), case, gated),
        gated.but(norm=gated.norm._replace(eps=9.0)),
        gated.but(norm=gated.norm._replace(one_plus=True)),
        gated,
    ):
        y = getattr(ops, changed.op)(*on(device, changed.op_arguments()))
        assert relative_error(y, changed.exact()) <= 2e-2


def bad_calls(device):
    x, heads = torch.ones(2, 64, device=device), torch.ones(2, 3, 4, 8, device=device)
    good = (torch.zeros(8, 36, dtype=torch.uint8, device=device), "q4_0")
    narrow, short, cos = (good[0][:, :18], "q4_0"), (good[0][:4], "q4_0"), heads[:, 0]
    qkv, no_biases = (x, *good, *good, *good), [None] * 3
    return [
        (ops.qkv_linear, (x, *good, *narrow, *good), ValueError, "k: x has shape.*K = 32"),
        (ops.qkv_linear, (x, *good, *good, good[0], "q9"), ValueError, "v: unknown format"),
        (ops.qkv_linear, (*qkv, None, x[0]), ValueError, r"k: bias must have shape \[8\]"),
        (ops.qkv_linear, (*qkv, *no_biases, x[0, 1:]), ValueError, r"weight must have shape \[64"),
        (ops.qkv_linear, (*qkv, *no_biases, x[0].half()), TypeError, "must have x's dtype"),
        (ops.gated_linear, (x, *good, *short), ValueError, "gate has 8 rows, but up has 4"),
        (ops.gated_linear, (x, *good, *good, "relu"), ValueError, "unknown activation 'relu'"),
        (ops.gated_linear, (x.long(), *good, *good), TypeError, "x must be float32"),
        (ops.residual_linear, (x, *good, x), ValueError, r"residual must have shape \[2, 8\]"),
        (ops.residual_linear, (x, *good, x[:, :8].half()), TypeError, "residual must have x's"),
        (ops.residual_linear, (x, *good, x[:, :8].to("meta")), ValueError, "residual is on meta"),
        (ops.rms_norm, (x, x), ValueError, r"weight must have shape \[64\]"),
        (ops.rms_norm, (x[0, 0], x[0]), ValueError, "got a scalar"),
        (ops.rms_norm, (x.int(), x[0].int()), TypeError, "x must be float32"),
        (ops.rotary, (x, cos, cos), ValueError, r"\[batch, heads, tokens, D\]"),
        (ops.rotary, (heads, cos[..., :3], cos[..., :3]), ValueError, "R even and from 2 to 8"),
        (ops.rotary, (heads, cos[:, :2], cos[:, :2]), ValueError, r"\[2 or 1, 4, R\]"),
        (ops.rotary, (heads, cos, cos[:1]), ValueError, "sin must have shape"),
        (ops.rotary, (heads, cos.half(), cos), TypeError, "cos must have x's dtype"),
    ]


@each_device
def test_bad_input_names_its_cause(device):
    mq.backend(device)
    for op, arguments, error, message in bad_calls(device):
        with pytest.raises(error, match=message):
            op(*arguments)
