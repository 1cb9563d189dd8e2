"""Work that is cut up to save memory, with the limits lowered so that small cases reach them."""

import weakref

import torch
from torch import nn

import torch_metalq as mq
from tests.support.expert_cases import random_routing
from tests.support.references import (
    ggml_decode,
    random_weight,
    relative_error,
)
from tests.support.targets import DEVICES, parametrize
from torch_metalq._nn import moe as moe_module
from torch_metalq._ops import dense
from torch_metalq._quantize import patch

ops = torch.ops.metalq
each_device = parametrize("device", DEVICES)


@each_device
@parametrize("shape", [(64,), (2, 5, 64)])
def test_gradients_equal_the_decoded_layers(device, shape, monkeypatch):
    monkeypatch.setattr(dense, "_CHUNK_VALUES", 64 * 10)
    packed = random_weight(24, 64, "q4_0")
    leaves = [torch.randn(size, device=device, requires_grad=True) for size in (shape, 24)]
    grad = torch.randn(*shape[:-1], 24, device=device)
    y = ops.linear(leaves[0], packed.to(device), "q4_0", leaves[1])
    expected = torch.nn.functional.linear(
        leaves[0], ggml_decode(packed, "q4_0").to(device), leaves[1]
    )
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (y, expected)))


def test_experts_without_a_gate_and_with_a_norm_in_chunks(monkeypatch):
    # As any model of transformers' does, which registers our trial of its experts.
    import transformers.modeling_utils  # noqa: F401
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_gate=False, has_bias=True, is_transposed=True)
    class Plain(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            shapes = {"up_proj": (4, 64, 32), "down_proj": (4, 32, 64), "gains": (4, 64)}
            shapes |= {"up_proj_bias": (4, 32), "down_proj_bias": (4, 64)}
            for name, shape in shapes.items():
                setattr(self, name, torch.nn.Parameter(torch.randn(shape)))
            self.act_fn = torch.nn.ReLU()

        def _apply_post_expert_norm(self, results, expert_ids):
            return results * self.gains[expert_ids] + 1

    layer = Plain(None)
    layer.has_post_expert_norm = True
    mq.quantize_model(layer, "q8_0")
    up, down = (ggml_decode(layer.state_dict()[name], "q8_0") for name in ("up_proj", "down_proj"))
    x, (ids, weights) = torch.randn(9, 64), random_routing(9, 2, 5)
    expected = sum(
        ((x @ up[e].T + layer.up_proj_bias[e]).relu() @ down[e].T + layer.down_proj_bias[e])
        .mul(layer.gains[e])
        .add(1)
        .mul((weights * (ids == e)).sum(1, keepdim=True))
        for e in range(4)
    )
    whole = layer(x, ids, weights)
    assert relative_error(whole, expected) <= 2e-2
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 64)
    monkeypatch.setattr(moe_module, "_MOST_CHUNK_VALUES", 400)
    assert torch.equal(layer(x, ids, weights), whole)


def test_each_float_weight_is_freed_before_the_next_is_packed(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    floats = [weakref.ref(layer.weight) for layer in model]
    alive, encode = [], patch.encode

    def counting_encode(*arguments):
        alive.append(sum(weight() is not None for weight in floats))
        return encode(*arguments)

    monkeypatch.setattr(patch, "encode", counting_encode)
    mq.quantize_model(model, "q4_0")
    assert alive == [4, 3, 2, 1]
