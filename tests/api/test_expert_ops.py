"""`moe` and `grouped_linear` as PyTorch sees them: registration, checks and gradients."""

import pytest
import torch

from tests.support.expert_cases import (
    ACTIVATIONS,
    float_grouped,
    float_moe,
    op_arguments,
    random_experts,
    random_routing,
)
from tests.support.references import assert_opcheck_passes, ggml_decode, relative_error
from tests.support.targets import DEVICES, parametrize

ops = torch.ops.metalq
each_device = parametrize("device", DEVICES)


def routed(tokens, device, dtype=torch.float32):
    ids, weights = random_routing(tokens, 2, 4)
    ids[0, 1] = 4
    x = torch.randn(tokens, 64)
    return x.to(device, dtype).requires_grad_(), ids.to(device), weights.to(device).requires_grad_()


@pytest.mark.slow
@each_device
@parametrize("tokens, dtype", [(1, torch.float16), (19, torch.float32)])
def test_opcheck(device, tokens, dtype):
    x, ids, weights = routed(tokens, device, dtype)
    experts = op_arguments(random_experts(4, 64, 32, ("q4_0", "q8_0")), device)
    bias = torch.randn(4, 64, dtype=dtype, device=device, requires_grad=True)
    for op, arguments in [
        (ops.moe, (x, ids, weights, *experts)),
        (ops.grouped_linear, (x, ids, *experts[:2], bias)),
    ]:
        assert_opcheck_passes(op, arguments)


def assert_same_gradients(run, exact_run, leaves):
    exact_leaves = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    y, exact = run(*leaves), exact_run(*exact_leaves)
    grad = torch.randn(y.shape)
    ours = torch.autograd.grad(y, leaves, grad.to(y.device))
    theirs = torch.autograd.grad(exact, exact_leaves, grad.double())
    assert max(map(relative_error, ours, theirs)) <= 2e-2


@each_device
@parametrize("activation", ACTIVATIONS)
def test_moe_gradients_equal_the_decoded_layers(device, activation):
    x, ids, weights = routed(9, device)
    experts = random_experts(4, 64, 32, activation=activation)
    assert_same_gradients(
        lambda x, weights: ops.moe(x, ids, weights, *op_arguments(experts, device)),
        lambda x, weights: float_moe(x, ids.cpu(), weights, experts),
        [x, weights],
    )


@each_device
@parametrize("shape", [(9, 64), (9, 2, 64)])
def test_grouped_gradients_equal_the_decoded_layers(device, shape):
    ids, packed = routed(9, device)[1], random_experts(4, 64, 32).gate_up
    assert_same_gradients(
        lambda x, bias: ops.grouped_linear(x, ids, packed.to(device), "q4_0", bias),
        lambda x, bias: float_grouped(x, ids.cpu(), ggml_decode(packed, "q4_0").double(), bias),
        [torch.randn(size, device=device, requires_grad=True) for size in (shape, (4, 64))],
    )


@each_device
def test_bad_input_names_its_cause(device):
    x, ids, weights = (tensor.detach() for tensor in routed(3, device))
    gate_up, _, down, _, _ = op_arguments(random_experts(4, 64, 32), device)
    elsewhere = "cpu" if device != "cpu" else "meta"
    shared = {"x": x, "expert_ids": ids}
    layer = {"expert_weights": weights, "gate_up": gate_up, "down": down}
    good = {
        ops.moe: shared | layer | {"gate_up_format": "q4_0", "down_format": "q4_0"},
        ops.grouped_linear: shared | {"packed": gate_up, "format": "q4_0"},
    }
    for_both = [
        ({"expert_ids": ids.float()}, TypeError, "expert_ids must be int32 or int64"),
        ({"expert_ids": ids[0]}, ValueError, r"expert_ids must have shape \[tokens, k\]"),
        ({"expert_ids": ids.to(elsewhere)}, ValueError, f"expert_ids is on {elsewhere}"),
        ({"x": x[:2]}, ValueError, r"x must have shape \[3, 64\].*got \[2, 64\]"),
        ({"x": x[:, :32]}, ValueError, r"x must have shape \[3, 64\].*got \[3, 32\]"),
        ({"x": x.long()}, TypeError, "x must be float32"),
    ]
    too_many = gate_up[:1].expand(1025, -1, -1)
    own = {
        ops.moe: [
            ({"expert_weights": weights[:, :1]}, ValueError, r"expert_ids' shape, \[3, 2\]"),
            ({"expert_weights": ids}, TypeError, "expert_weights must be float32"),
            ({"down": down[:3]}, ValueError, r"got \[4, 64, 64\] and \[3, 64, 32\]"),
            ({"gate_up": gate_up[:, :32]}, ValueError, r"gate_up must hold \[E, 2I, H\]"),
            ({"gate_up": gate_up[0]}, ValueError, r"\[experts, rows, row_bytes\]"),
            ({"gate_up": too_many}, ValueError, "from 1 to 1024 experts, got 1025"),
            ({"down_format": "q8_0"}, ValueError, "multiple of 34 bytes"),
            ({"activation": "relu"}, ValueError, "unknown activation 'relu'.*silu, gelu"),
        ],
        ops.grouped_linear: [
            ({"packed": too_many}, ValueError, "from 1 to 1024 experts, got 1025"),
            ({"packed": gate_up[:0]}, ValueError, "from 1 to 1024 experts, got 0"),
            ({"x": x[:, None]}, ValueError, r"or \[3, 2, 64\]"),
            ({"bias": x[0]}, ValueError, r"bias must have shape \[4, 64\]"),
        ],
    }
    for op, arguments in good.items():
        # Also loads the native kernels, which check for themselves.
        assert op(**arguments).isfinite().all()
        for change, error, message in for_both + own[op]:
            with pytest.raises(error, match=message):
                op(**arguments | change)
