"""What a QuantKVCache stores, and the private routes by which a model attends to it."""

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import torch_metalq as mq
from tests.support.cache_cases import decoded, exact_attention
from tests.support.kv_models import (
    error,
    feed,
    generate,
    make,
    on_real_devices,
    tokens,
)
from tests.support.models import CACHE
from torch_metalq._formats.kv_tables import gaussian_centroids
from torch_metalq._hf.cache import seen
from torch_metalq._ops.attention import Scoring


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("scoring", [Scoring(0.3), Scoring(0.3, 20), Scoring(0.3, 20, 1.5)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_prompt_in_pieces_matches_float64(monkeypatch, scoring, has_sinks):
    monkeypatch.setattr(seen, "_MOST_SCORES", 1)
    queries, (keys, values) = torch.randn(2, 4, 50, 16), torch.randn(2, 2, 2, 50, 16)
    keep, sinks = torch.rand(2, 50) > 0.3, torch.randn(4) if has_sinks else None
    found = seen.attend_to_prompt(queries, keys, values, keep, sinks, scoring)
    expected = exact_attention(
        queries, keys, values, ~keep[:, None].expand(2, 2, 50), sinks, scoring
    )
    assert error(found[keep], expected[keep]) < 1e-5
    last = seen.attend_to_prompt(queries[:, :, -21:], keys, values, keep, sinks, scoring)
    assert error(last[keep[:, -21:]], expected[:, -21:][keep[:, -21:]]) < 1e-5


@on_real_devices
@pytest.mark.parametrize(("key_bits", "saving"), [(8, 2.5), (4, 3.7)])
def test_the_cache_is_smaller_than_float16_with_its_spare_slots(device, key_bits, saving):
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = make(device=device, head_dim=128, max_position_embeddings=1 << 14, **sizes)
    float16 = 2 * 128 * 2
    cache = mq.QuantKVCache(model, key_bits)
    cache._expect(1002)
    generate(model, tokens(1, 1000, device), cache, 3)
    assert float16 * cache.get_seq_length() >= saving * cache.nbytes
    # With no end in sight, it has just taken its largest share of spare slots.
    cache = mq.QuantKVCache(model, key_bits)
    model.model(tokens(1, 8192, device), **{CACHE: cache})
    held = sum(t.untyped_storage().nbytes() for t in cache.layers[0].packed[:3])
    assert held <= cache.nbytes <= float16 * 8192 / saving


def test_a_length_that_would_not_fit_is_refused_before_any_work():
    cache = mq.QuantKVCache(make("mistral"), max_cache_len=12)
    cache._expect(12)
    with pytest.raises(ValueError, match="holds 12 tokens, but this call may need 13"):
        cache._expect(13)


def test_growth_is_rare_and_changes_nothing():
    model, ids = make(num_hidden_layers=1), tokens(1, 300)
    growing, capacities = mq.QuantKVCache(model), set()
    fixed = mq.QuantKVCache(model, max_cache_len=300)
    for start in range(0, 300, 10):
        found = feed(model, growing, ids, [10], start=start)
        assert error(found, feed(model, fixed, ids, [10], start=start)) < 1e-5
        capacities.add(growing.layers[0].packed.scales.shape[2])
    assert len(capacities) == 3


def test_centroids_and_the_seed_decide_the_codes():
    model, ids = make(), tokens(1, 40)
    exact = model(ids, use_cache=True)[CACHE].layers[0].values

    def stored(**settings):
        cache = mq.QuantKVCache(model, **settings)
        model(ids, **{CACHE: cache})
        return decoded(cache.layers[0].packed)[1]

    usual, levels = stored(), gaussian_centroids()
    assert error(usual, exact) < 0.1
    assert stored(centroids=levels.double()).equal(usual)
    assert error(stored(centroids=levels[torch.rand(16, 16).argsort(0)]), usual) < 1e-6
    assert error(stored(centroids=levels.sign()), exact) > 0.3
    assert error(stored(seed=1), exact) < 0.1 < error(stored(seed=1), usual)


@pytest.mark.slow
@on_real_devices
@pytest.mark.parametrize("loop", [{}, {"custom_generate": mq.lean_generate}], ids=["own", "lean"])
def test_generate_compiles_a_padded_step_once(device, loop):
    torch.compiler.reset()
    model, ids = make("mistral", device, num_hidden_layers=1), tokens(2, 9, device)
    mask = torch.ones_like(ids)
    mask[0, :6] = 0
    expected = generate(model, ids, mq.QuantKVCache(model, 8, 8), attention_mask=mask)
    counter = CompileCounterWithBackend("aot_eager")
    config = transformers.CompileConfig(fullgraph=True, backend=counter, mode=None)
    config._compile_all_devices = True
    # generate copies the config.
    counter.__deepcopy__ = lambda _: counter
    settings = {"attention_mask": mask, "compile_config": config, "disable_compile": False}
    cache = mq.QuantKVCache(model, 8, 8, max_cache_len=14)
    found = generate(model, ids, cache, **settings, **loop)
    assert error(found[1], expected[1]) < 1e-3
    assert counter.frame_count == 1
