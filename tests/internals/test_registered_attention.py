"""The attention that our caches register: what it offers them, and that it changes nothing else."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils as masks

from tests.support.kv_models import WINDOW, feed, make, tokens
from torch_metalq._hf import attention

each_usual = pytest.mark.parametrize(("kind", "usual"), [("mistral", "sdpa"), ("gpt_oss", "eager")])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Listener:
    def __init__(self, answers=False):
        self.answers, self.windows, self.masks, self.seen = answers, [], [], []

    def note_mask(self, mask, settings):
        self.masks.append(mask)
        self.windows.append(attention.plain_window(settings))

    def attend(self, module, query, key, value, mask, settings):
        assert attention.unserved_feature(module, settings) is None
        self.seen.append((mask, attention.scoring_of(query, settings, 3)))
        return torch.zeros_like(query).transpose(1, 2) if self.answers else None


@each_usual
def test_an_adopted_model_computes_as_before(kind, usual):
    model, ids = make(kind), tokens(2, 12)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0

    def run():
        cache = transformers.DynamicCache(config=model.config)
        return torch.cat([model(ids).logits, feed(model, cache, ids, [10, 1, 1], mask)])

    expected = run()
    for _ in range(2):
        attention.adopt_attention(model.config)
    assert model.config._attn_implementation == f"metalq:{usual}"
    assert attention.usual_name(model.config) == usual
    assert run().equal(expected)


def test_an_adopted_model_gives_its_weights_and_changes_its_implementation():
    model, ids = make(attn_implementation="eager"), tokens(1, 5)
    expected = model(ids, output_attentions=True).attentions
    attention.adopt_attention(model.config)
    found = model(ids, output_attentions=True).attentions
    assert len(found) == 2
    assert torch.stack(found).equal(torch.stack(expected))
    model.set_attn_implementation("sdpa")
    assert model.config._attn_implementation == "sdpa"


def test_another_function_finds_its_own_name_in_the_config():
    names = []

    def named(module, *args, **settings):
        names.append(module.config._attn_implementation)
        return transformers.AttentionInterface()["sdpa"](module, *args, **settings)

    transformers.AttentionInterface.register("named", named)
    model, ids = make(attn_implementation="named"), tokens(1, 5)
    expected = model(ids).logits
    attention.adopt_attention(model.config)
    assert model(ids).logits.equal(expected)
    assert names == ["named"] * 4


def test_what_is_copied_or_saved_has_the_usual_name(tmp_path):
    model, ids = make(), tokens(1, 5)
    attention.adopt_attention(model.config)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.config._attn_implementation == "sdpa"
        assert twin.model.layers[0].self_attn.config is twin.config
        assert twin(ids).logits.equal(model(ids).logits)
    model.save_pretrained(tmp_path)
    assert "metalq" not in (tmp_path / "config.json").read_text()
    assert attention.is_adopted(model.config)


@pytest.mark.slow
def test_a_pickle_runs_in_a_process_without_this_package(tmp_path):
    model, ids = make(), tokens(1, 5)
    attention.adopt_attention(model.config)
    torch.save((model, ids, model(ids).logits), tmp_path / "model.pt")
    code = (
        "import sys, torch; model, ids, logits = torch.load(sys.argv[1], weights_only=False);"
        "torch.testing.assert_close(model(ids).logits, logits);"
        "assert 'torch_metalq' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("usual", ["sdpa", "eager"])
def test_an_adopted_model_compiles_whole(usual):
    torch.compiler.reset()
    model, ids = make(attn_implementation=usual, num_hidden_layers=1), tokens(1, 5)
    expected = model(ids).logits
    attention.adopt_attention(model.config)
    found = torch.compile(model, backend="eager", fullgraph=True)(ids).logits
    torch.testing.assert_close(found, expected)


def test_a_borrowed_name_is_given_back_by_the_last_to_leave_unless_adopted():
    config = make().config
    with pytest.raises(KeyboardInterrupt), attention.own_attention(config):
        raise KeyboardInterrupt
    assert config._attn_implementation == "sdpa"
    first, second = attention.own_attention(config), attention.own_attention(config)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert attention.is_adopted(config)
    assert config._attn_implementation == "sdpa"
    with attention.own_attention(config):
        attention.adopt_attention(config)
    with attention.own_attention(config):
        pass
    assert attention.is_adopted(config)


def test_a_served_cache_is_offered_the_calls_of_its_own_thread():
    model, ids = make("gemma2"), tokens(1, 9)
    expected, listener = model(ids).logits, Listener()
    with attention.own_attention(model.config):
        with attention.serving(listener):
            assert model(ids).logits.equal(expected)
        with attention.serving(Listener(answers=True)), ThreadPoolExecutor(1) as pool:
            assert not model(ids).logits.allclose(expected, atol=0.1)
            assert pool.submit(model, ids).result().logits.allclose(expected, atol=1e-5)
        assert model(ids).logits.equal(expected)
    by_window = dict(zip(listener.windows, listener.masks, strict=True))
    for window, (mask, scoring) in zip((WINDOW, 0), listener.seen, strict=True):
        assert mask is by_window[window]
        assert scoring == (8**-0.5, 3, 1.0)


def causal_and(overlay):
    return masks.and_masks(masks.causal_mask_function, overlay)


def causal_or(overlay):
    return masks.or_masks(masks.causal_mask_function, overlay)


SLIDING = masks.sliding_window_causal_mask_function


@pytest.mark.parametrize(
    ("function", "window"),
    [
        (masks.causal_mask_function, 0),
        (causal_and(masks.bidirectional_mask_function), 0),
        *((SLIDING(size), size) for size in (1, 6, 1024, 1025, 4096, 3_000_001)),
        (causal_and(masks.sliding_window_overlay(513)), 513),
        (masks.bidirectional_mask_function, None),
        (masks.sliding_window_bidirectional_mask_function(8), None),
        (masks.chunked_causal_mask_function(8192, torch.zeros(2, dtype=torch.long)), None),
        (causal_and(lambda b, h, q, k: q // 8192 == k // 8192), None),
        (causal_and(lambda b, h, q, k: q // 100_000 == k // 100_000), None),
        (causal_and(lambda b, h, q, k: (q - k < 5000) | (k < 4)), None),
        (causal_and(lambda b, h, q, k: (q - k) % 2 == 0), None),
        (causal_and(lambda b, h, q, k: k >= b), None),
        (causal_or(lambda b, h, q, k: k < 3), None),
        (causal_or(masks.blockwise_overlay(torch.full((2, 9), -1))), None),
    ],
)
def test_a_plain_window_is_told_from_anything_else_unseen_by_a_mode(function, window):
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, *_, **__):
            pytest.fail(f"{func} was seen")

    with Refusing():
        assert attention.plain_window({"mask_function": function, "batch_size": 2}) == window
