import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torch_metalq as mq
from tests.support.calibrating import TEXT, Letters, calibrate, windows_of
from tests.support.models import tiny_model
from tests.support.targets import DEVICES, parametrize


@parametrize("device", DEVICES)
def test_importance_is_each_columns_mean_squared_activation(device):
    model = tiny_model(attention_dropout=0.5).to(device).train()
    model.lm_head.eval()
    importance = calibrate(model)
    assert (model.training, model.lm_head.training) == (True, False)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert importance.keys() == {
        f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)
    }

    states = model.eval()(windows_of(model), output_hidden_states=True).hidden_states
    normed = model.model.layers[1].input_layernorm(states[1])
    for name, x in {"lm_head": states[-1], "model.layers.1.self_attn.k_proj": normed}.items():
        torch.testing.assert_close(importance[f"{name}.weight"], x.square().mean((0, 1)).cpu())


def test_importance_reaches_the_encoder_after_a_trip_through_a_file(tmp_path):
    model = tiny_model()
    original = copy.deepcopy(model)
    save_file(calibrate(model), tmp_path / "importance.safetensors")
    importance = load_file(tmp_path / "importance.safetensors")
    mq.quantize_model(model, "q4_0", importance=importance)

    name = "model.layers.0.mlp.down_proj"
    layer, values = original.get_submodule(name), importance[f"{name}.weight"]
    expected = mq.quantize(layer.weight, "q4_0", values)
    assert not torch.equal(expected, mq.quantize(layer.weight, "q4_0"))
    assert torch.equal(model.get_submodule(name).packed, expected)
    assert torch.equal(mq.QuantLinear.from_float(layer, "q4_0", values).packed, expected)


def test_a_tied_table_keeps_the_columns_that_its_head_ignores():
    def error(tied):
        model = tiny_model(tie_word_embeddings=tied)
        weight = model.lm_head.weight.detach()
        importance = {"lm_head.weight": (torch.arange(64) % 32 < 2).float()}
        mq.quantize_model(model, "q4_0", importance=importance)
        return (mq.dequantize(model.lm_head.packed, "q4_0") - weight).norm() / weight.norm()

    assert error(tied=True) < 0.9 * error(tied=False)


def test_embeddings_and_experts_take_importance_from_float():
    table, gate_up, down = nn.Embedding(8, 32), torch.randn(2, 128, 32), torch.randn(2, 32, 64)
    first, second = torch.rand(2, 32) ** 4, torch.rand(2, 64) ** 4
    packed = mq.QuantEmbedding.from_float(table, "q4_0", first[0]).packed
    assert torch.equal(packed, mq.quantize(table.weight, "q4_0", first[0]))
    moe = mq.QuantMoE.from_float(gate_up, down, "q4_0", first, down_importance=second)
    expected = mq.quantize(gate_up, "q4_0", first), mq.quantize(down, "q4_0", second)
    assert all(map(torch.equal, moe.state_dict().values(), expected))


@pytest.mark.parametrize(
    ("importance", "message"),
    [
        ({"lm_head.weight": torch.ones(96)}, r"lm_head.weight must have shape \[64\], got \[96\]"),
        ({"lm_head.weight": -torch.ones(64)}, "lm_head.weight holds negative"),
        ({"lm_head.weight": torch.full((64,), torch.nan)}, "lm_head.weight holds NaN"),
        ({"lm_head.weight": [1.0] * 64}, "must be a float tensor, got list"),
        ({"blk.0.attn_q": torch.ones(64)}, "blk.0.attn_q, and so nothing.*embed_tokens.weight"),
        ({}, "no entries"),
        (torch.ones(64), "must map parameter names to tensors"),
    ],
)
def test_bad_importance_is_named_and_the_model_stays_in_float(importance, message):
    model = tiny_model()
    with pytest.raises((ValueError, TypeError), match=message):
        mq.quantize_model(model, importance=importance)
    assert all(parameter.is_floating_point() for parameter in model.parameters())


def test_a_name_that_matches_nothing_warns():
    importance = {"lm_head.weight": torch.ones(64), "lm_haed.weight": torch.ones(64)}
    with pytest.warns(UserWarning, match="lm_haed.weight matches no matrix"):
        mq.quantize_model(tiny_model(), importance=importance)


def test_what_cannot_be_calibrated_is_refused_and_leaves_no_hook():
    model = tiny_model(max_position_embeddings=300)
    with pytest.raises(ValueError, match="too short: it has 272 tokens, and one window takes 300"):
        calibrate(model, window_tokens=None)
    with pytest.raises(ValueError, match="exceeds this model's context of 300"):
        calibrate(model, window_tokens=301)
    with pytest.raises(TypeError, match="one str, got list"):
        mq.calibrate(model, Letters(), [TEXT])
    model.model.layers[1].post_attention_layernorm.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match=r"activations that reach .* are not finite"):
        calibrate(model)
    mq.quantize_model(model, "q8_0", skip="lm_head")
    with pytest.raises(ValueError, match="already packed"):
        calibrate(model)
    assert not any(module._forward_pre_hooks for module in model.modules())
