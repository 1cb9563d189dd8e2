import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.overrides import TorchFunctionMode

import torch_metalq as mq
from tests.support.models import moe_model, real_tokenizer, tiny_model
from tests.support.targets import DEVICES, parametrize
from torch_metalq._nn.importance import expert_means
from torch_metalq._nn.windows import token_windows

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away! " * 4


class Letters:
    """A token for each character."""

    bos_token_id = None

    def encode(self, text, **_):
        return list(text.encode())


def calibrate(model, **settings):
    return mq.calibrate(model, Letters(), TEXT, **{"windows": 2, "window_tokens": 64} | settings)


def windows_of(model):
    return torch.tensor(list(TEXT.encode()[:128]), device=model.device).view(2, 64)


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


class ExpertInputs(TorchFunctionMode):
    """What the model's own eager code multiplies by each expert of one parameter."""

    def __init__(self, parameter):
        super().__init__()
        self.parameter, self.rows = parameter, [[] for _ in parameter]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("linear", "matmul", "bmm"):
            x, weight = args[:2]
            if weight is self.parameter:
                for rows, part in zip(self.rows, x, strict=True):
                    rows.append(part[part.any(-1)])
            else:
                for rows, expert in zip(self.rows, self.parameter, strict=True):
                    rows += [x] if expert.data_ptr() == weight.data_ptr() else []
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_each_expert_gets_the_importance_of_its_own_tokens(kind):
    model = moe_model(kind, num_hidden_layers=1)
    importance = calibrate(model)
    model.config._experts_implementation = "eager"
    names = [name for name in importance if ".experts." in name]
    assert len(names) == 2
    for name in names:
        with ExpertInputs(model.get_parameter(name)) as seen:
            model(windows_of(model))
        inputs = [torch.cat(rows) for rows in seen.rows]
        sums = torch.stack([x.square().sum(0) for x in inputs])
        counts = torch.tensor([len(x) for x in inputs])
        torch.testing.assert_close(importance[name], expert_means(sums, counts, "gate_up" in name))

    plain = copy.deepcopy(model)
    mq.quantize_model(plain, "q4_0")
    mq.quantize_model(model, "q4_0", importance=importance)
    assert not any(torch.equal(model.state_dict()[n], plain.state_dict()[n]) for n in names)


def test_an_expert_leans_on_the_others_until_it_has_tokens_of_its_own():
    own = torch.tensor([[9.0, 1.0], [0.0, 5.0], [0.0, 0.0]])
    counts = torch.tensor([10_000.0, 1.0, 0.0])
    often, once, never = expert_means(own * counts[:, None], counts, shares_input=True)
    torch.testing.assert_close(often, own[0], rtol=1e-3, atol=0)
    torch.testing.assert_close(never, own[0], rtol=1e-3, atol=0)
    assert 7 < once[0] < 9
    never = expert_means(own * counts[:, None], counts, shares_input=False)[2]
    torch.testing.assert_close(never, torch.tensor([5.0, 5.0]), rtol=1e-3, atol=0)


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


def test_windows_hold_the_whole_texts_tokens_and_the_models_first_token():
    text, model = ("-" * 200 + " internationalisation ") * 500, nn.Identity()
    ids = real_tokenizer().encode(text)
    assert token_windows(model, real_tokenizer(), text, 3, 50).flatten().tolist() == ids[:150]
    assert len(token_windows(model, real_tokenizer(), text, 10**6, 50)) == len(ids) // 50
    opening = real_tokenizer(add_bos_token=True)
    second = token_windows(model, opening, text, 2, 50)[1]
    assert second.tolist() == [opening.bos_token_id, *ids[49:98]]
