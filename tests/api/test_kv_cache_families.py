"""QuantKVCache in models with recurrent layers, shared keys and values, or large heads."""

import copy

import pytest
import torch
import transformers

import torch_metalq as mq
from tests.support.families import FAMILIES, tiny_config, with_telling_weights
from tests.support.kv_models import error, feed, generate, make, tokens
from tests.support.models import CACHE
from tests.support.targets import DEVICES, TEST_ALL

# Of logits, with 8-bit codes.
CLOSE = 0.03
# Falcon-H1 has both kinds of state in one layer, and Nemotron-H has layers with neither.
HYBRIDS = ["qwen3_5_text", "lfm2", "falcon_h1", "nemotron_h"]
SHARING = ["gemma3n_text", "gemma4_text"]
_MORE = ["qwen3_next", "bamba", "granitemoehybrid", "jamba", "zamba2", "gemma4_unified_text"]
SERVED = [name for name in (*HYBRIDS, *SHARING, *(_MORE if TEST_ALL else ())) if name in FAMILIES]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def built(config):
    """Every expert is chosen, because a near tie between two would outweigh the codes' error."""
    for name in {"num_experts_per_tok", "top_k_experts"} & vars(config).keys():
        setattr(config, name, 4)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.generation_config.update(pad_token_id=0, eos_token_id=None)
    for module in with_telling_weights(model).modules():
        # Gemma leaves the scale of its scores to the weights of a norm.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5
    return model


def family(name):
    return built(tiny_config(name))


def float_logits(model, sequences, new):
    return model(sequences[:, :-1], use_cache=False).logits[:, -new:]


@pytest.mark.parametrize("name", SERVED)
@pytest.mark.parametrize("exact_prompt", [True, False])
def test_turns_and_steps_follow_the_float_cache(name, exact_prompt):
    """The second turn is longer than a sliding layer's ring."""
    model, ids, sizes = family(name), tokens(2, 175), [80, 1, 1, 91, 1, 1]
    mask = torch.ones_like(ids)
    mask[1, :7] = 0
    expected = feed(model, transformers.DynamicCache(config=model.config), ids, sizes, mask)
    cache = mq.QuantKVCache(model, 8, 8, exact_prompt=exact_prompt)
    found = feed(model, cache, ids, sizes, mask)
    assert cache.get_seq_length() == 175
    for part in (slice(7, 80), slice(80, 82), slice(82, 173), slice(173, None)):
        distance = error(found[:, part], expected[:, part])
        assert distance < 1e-5 if exact_prompt and part.stop == 80 else 1e-5 < distance < CLOSE


@pytest.mark.parametrize("name", SERVED)
def test_a_packed_model_replays_its_steps_and_can_go_on_eagerly(name):
    model, ids = family(name), tokens(2, 9)
    mq.quantize_model(model, "bf16")
    cache = mq.QuantKVCache(model, 8, 8)
    sequences, logits = generate(model, ids, cache, 12)
    assert mq.explain(model).recorded, mq.explain(model).reason
    assert cache.get_seq_length() == 20
    eager, mask = mq.QuantKVCache(model, 8, 8), torch.ones_like(sequences)
    expected = feed(model, eager, sequences, [9, *[1] * 12], mask)[:, 8:]
    last = feed(model, cache, sequences, [1], mask, start=20)
    # A code may fall to the other side of a rounding, which is far less than what packing costs.
    cost = error(logits, float_logits(model, sequences, 12))
    assert error(torch.cat([logits, last], 1), expected) < cost / 3 < CLOSE / 3


@pytest.mark.parametrize("device", DEVICES)
def test_heads_of_512_beside_smaller_ones(device):
    settings = tiny_config("gemma4_text").to_dict()
    settings.pop("per_layer_config", None)
    model = built(transformers.Gemma4TextConfig(**settings | {"global_head_dim": 512}))
    assert {layer.self_attn.head_dim for layer in model.model.layers} == {16, 512}
    ids = tokens(1, 13)
    expected = model(ids, use_cache=False).logits
    model = model.to(device)
    found = feed(model, mq.QuantKVCache(model, 8, 8), ids.to(device), [3, 9, 1])
    assert 1e-5 < error(found[:, 3:], expected[:, 3:]) < CLOSE


@pytest.mark.parametrize("kept", [1, 3])
def test_layers_that_share_keys_may_get_only_the_last_queries(kept):
    model, ids = family("gemma4_text"), tokens(1, 100)
    cache, expected = mq.QuantKVCache(model, 8, 8), model(ids, use_cache=False).logits
    first = model(ids[:, :20], logits_to_keep=kept, **{CACHE: cache}).logits
    assert error(first, expected[:, 20 - kept : 20]) < 1e-5
    second = model(ids[:, 20:], logits_to_keep=kept, **{CACHE: cache}).logits
    assert error(second, expected[:, -kept:]) < CLOSE


def test_shared_keys_are_stored_once_and_recurrent_state_is_counted():
    def size(model):
        cache = mq.QuantKVCache(model, 8, 8, max_cache_len=40)
        model(tokens(1, 4), **{CACHE: cache})
        return cache.nbytes

    def packed(heads, width):
        return heads * (40 * (2 * width + 8) + 2 * 4 * width)

    assert size(family("gemma4_text")) == packed(2, 16) + packed(2, 32)
    model = family("lfm2")
    convolution = 4 * model.config.hidden_size * model.config.conv_L_cache
    # Newer releases of transformers keep a count too.
    assert size(model) - packed(2, 16) - convolution in (0, 8)


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1"])
def test_recurrent_state_follows_copies_rows_and_a_reset(name):
    model, ids = family(name), tokens(2, 8)
    cache = mq.QuantKVCache(model, 8, 8)
    feed(model, cache, ids, [7])
    twin = copy.deepcopy(cache)
    expected = feed(model, cache, ids, [1], start=7)
    twin.batch_repeat_interleave(2)
    twin.batch_select_indices(torch.tensor([3, 0, 2]))
    twin.reorder_cache(torch.tensor([1, 0, 2]))
    rows = [0, 1, 1]
    assert error(feed(model, twin, ids[rows], [1], start=7), expected[rows]) < 1e-4
    twin.reset()
    assert error(feed(model, twin, ids[:1], [7, 1])[:, 7:], expected[:1]) < 1e-4


def test_a_hybrids_cache_refuses_to_go_back_or_to_go_on_from_half_a_call():
    model, ids = family("qwen3_5_text"), tokens(1, 12)
    cache = mq.QuantKVCache(model, 8, 8, max_cache_len=9)
    feed(model, cache, ids, [7])
    expected = feed(model, copy.deepcopy(cache), ids, [1], start=7)
    with pytest.raises(ValueError, match="have not kept their earlier states"):
        cache.crop(-2)
    with pytest.raises(ValueError, match="holds 9 tokens"):
        feed(model, cache, ids, [5], start=7)
    assert feed(model, cache, ids, [1], start=7).equal(expected)

    with pytest.raises(ValueError, match="output_attentions"):
        model(ids[:, 8:9], output_attentions=True, **{CACHE: cache})
    with pytest.raises(ValueError, match=r"cannot go back; reset\(\) it"):
        feed(model, cache, ids, [1], start=8)
    cache.reset()
    assert error(feed(model, cache, ids, [7, 1])[:, 7:], expected) < 1e-5


def test_a_hybrid_takes_drafted_tokens_back():
    model, ids = family("lfm2"), tokens(1, 5).repeat(1, 3)
    cache = mq.QuantKVCache(model, 8, 8)
    sequences, logits = generate(model, ids, cache, 8, assistant_model=make())
    assert error(logits, float_logits(model, sequences, 8)) < CLOSE
    assert cache.get_seq_length() == sequences.shape[1] - 1


@pytest.mark.parametrize("name", ["lfm2", "falcon_h1", "gemma4_text"])
def test_a_step_on_a_fixed_cache_compiles_as_one_graph(name):
    model, ids = family(name), tokens(1, 9)
    cache = mq.QuantKVCache(model, 8, 8, max_cache_len=16)
    feed(model, cache, ids, [6])
    expected = feed(model, copy.deepcopy(cache), ids, [1] * 3, start=6)
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert error(feed(compiled, cache, ids, [1] * 3, start=6), expected) < 1e-5
