"""Latent attention gets a recorded step of our launches, which never expands its cache."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, StaticCache

import torch_metalq as mq
from tests.support.generating import LEAN, generate, prompts
from tests.support.latents import LATENT_KINDS, float_latent_model, packed_latent_model
from tests.support.models import CACHE, decoded_twin
from tests.support.replaying import LOGITS, check_replays, errors_by_step
from tests.support.targets import DEVICES, parametrize

THEIR_ATTENTION = "aten::scaled_dot_product_attention"


@parametrize("kind", LATENT_KINDS)
def test_it_leaves_no_aten_operator_as_the_cache_grows(kind):
    model = packed_latent_model(kind)
    for inputs in (prompts() | {"max_new_tokens": 520}, prompts(1, batch=1, padding=0)):
        output = check_replays(model, inputs)
        assert mq.explain(model).leftovers == ()
        assert errors_by_step(float_latent_model(kind), inputs, output).max() <= 2e-4


@parametrize("device", [device for device in DEVICES if device != "cpu"])
@parametrize("kind", LATENT_KINDS)
def test_it_replays_as_shaders(kind, device):
    model = packed_latent_model(kind).to(device)
    output = generate(model, prompts(2, padding=1, device=device), LOGITS, max_new_tokens=6)
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    assert errors_by_step(float_latent_model(kind), prompts(2, padding=1), output).max() <= 2e-4


def test_heads_of_the_real_sizes_in_a_block_format():
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"qk_rope_head_dim": 64, "head_dim": 64, "num_hidden_layers": 1}
    original = float_latent_model("deepseek_v3", **sizes)
    model = copy.deepcopy(original)
    mq.quantize_model(model, "bf16", overrides={"*.kv_b_proj": "q4_k"})
    assert model.model.layers[0].self_attn.kv_b_proj.format == "q4_k"
    output = generate(model, prompts(), LOGITS)
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    # A prompt rounds that product's input, but one layer's latents do not depend on it.
    assert errors_by_step(decoded_twin(original, model), prompts(), output)[:, 1:].max() <= 2e-4


@parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "each"), [("deepseek_v2", 5), ("deepseek_v3", 6)])
def test_a_dense_layer_takes_few_calls(kind, each, dtype):
    counts = []
    for layers in (1, 2):
        model = packed_latent_model(kind, num_hidden_layers=layers, first_k_dense_replace=2)
        generate(model.to(dtype), prompts())
        counts.append(mq.explain(model).launches)
    assert counts[1] - counts[0] == each


def test_a_rotation_by_halves_is_ours_too():
    model = packed_latent_model("deepseek_v3", rope_interleave=False)
    check_replays(model, prompts())
    assert mq.explain(model).leftovers == ()


def test_a_matrix_that_stays_in_16_bit_floats_is_absorbed_too():
    model = float_latent_model("deepseek_v3", first_k_dense_replace=2).half()
    check_replays(model, prompts(), 2e-2, **LEAN)
    assert mq.explain(model).leftovers == ()


@parametrize("device", DEVICES)
@parametrize("storage", ["dynamic", "static"])
def test_the_cache_comes_back_with_transformers_own_latents(storage, device):
    model, original = packed_latent_model("deepseek_v3"), float_latent_model("deepseek_v3")
    inputs = prompts(3, batch=1, padding=0) | {"max_new_tokens": 4}
    config = model.config
    # A prompt expands every slot, and more than eight would take a GPU's less exact tile.
    cache = DynamicCache(config=config) if storage == "dynamic" else StaticCache(config, 8)
    on_device = prompts(3, batch=1, padding=0, device=device)
    ids = generate(model.to(device), on_device, {CACHE: cache}, max_new_tokens=4).cpu()
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    assert torch.equal(ids, generate(original, inputs))
    with torch.no_grad():
        theirs = original(ids[:, :-1], use_cache=True)[CACHE]
        assert int(cache.get_seq_length()) == theirs.get_seq_length() == 6
        for own, other in zip(cache.layers, theirs.layers, strict=True):
            found = [x[:, :, :6].cpu() for x in (own.keys, own.values)]
            torch.testing.assert_close(found, [other.keys, other.values], atol=1e-3, rtol=0)
        # A GPU's tile rounds the expansion to 16 bits.
        by_hand = model(ids[:, -1:].to(device), **{CACHE: cache}).logits.cpu()
        torch.testing.assert_close(by_hand, original(ids).logits[:, -1:], atol=0.02, rtol=0)


def with_an_adapter(model, _):
    config = LoraConfig(r=8, target_modules=["kv_b_proj"], init_lora_weights=False)
    return get_peft_model(model, config).eval()


def with_a_bias(model, _):
    product = model.model.layers[1].self_attn.kv_b_proj
    product.bias = torch.nn.Parameter(0.1 * torch.randn(product.out_features))
    return model


def expanding(change):
    def changed(model, monkeypatch):
        attention = type(model.model.layers[0].self_attn)
        usual = attention.expand_kv
        monkeypatch.setattr(attention, "expand_kv", lambda *given: change(usual, *given))
        return model

    return changed


def then_scaling_keys(usual, *given):
    keys, values = usual(*given)
    return keys.mul_(1.05), values


def with_values_from_keys(usual, *given):
    keys, values = usual(*given)
    return keys, values.as_strided(values.shape, values.stride(), values.storage_offset() - 1)


@pytest.mark.parametrize(
    "change",
    [
        with_an_adapter,
        with_a_bias,
        expanding(then_scaling_keys),
        expanding(with_values_from_keys),
        expanding(lambda usual, module, latents, rotary: usual(module, latents * 1.05, rotary)),
        expanding(lambda usual, module, latents, rotary: usual(module, latents, rotary * 1.05)),
    ],
    ids=["adapter", "bias", "keys", "values", "latents", "rotary"],
)
def test_another_expansion_keeps_the_models_own_attention(change, monkeypatch):
    model = change(packed_latent_model("deepseek_v3"), monkeypatch)
    check_replays(model, prompts())
    assert THEIR_ATTENTION in mq.explain(model).leftovers


def test_so_does_a_latent_of_a_size_that_we_lack():
    model = packed_latent_model("deepseek_v3", kv_lora_rank=40)
    check_replays(model, prompts(), max_new_tokens=260)
    assert THEIR_ATTENTION in mq.explain(model).leftovers
