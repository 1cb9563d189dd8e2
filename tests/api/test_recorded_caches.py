"""A cache that recorded steps have used is as transformers would leave it, however they end."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import torch_metalq as mq
from tests.support.generating import Recorder, generate, prompts
from tests.support.models import CACHE
from tests.support.references import relative_error
from tests.support.replaying import (
    LOGITS,
    check_replays,
    eagerly,
    errors_by_step,
    packed_model,
)
from tests.support.targets import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("storage", ["dynamic", "bare", "static", "small_static"])
def test_a_cache_comes_back_as_transformers_would_leave_it(storage, device):
    model = packed_model("gemma3_text").to(device)
    inputs = prompts(2 if storage == "small_static" else 7, padding=1, device=device)
    inputs["max_new_tokens"] = 3 if storage == "small_static" else 6
    make = {
        "dynamic": lambda: DynamicCache(config=model.config),
        "bare": DynamicCache,
        "static": lambda: StaticCache(model.config, 20),
        "small_static": lambda: StaticCache(model.config, 4),
    }[storage]
    ours, theirs = make(), make()
    # With an end token, a GPU has run one step too far by the time that the host knows.
    free = eagerly(model, inputs)
    end = {} if storage == "small_static" else {"eos_token_id": free[:, -2].tolist()}
    ids = generate(model, inputs, end, {CACHE: ours})
    assert mq.explain(model).recorded
    assert torch.equal(ids, eagerly(model, inputs, end, {CACHE: theirs}))
    assert int(ours.get_seq_length()) == int(theirs.get_seq_length()) == ids.shape[1] - 1
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        assert type(own) is type(other)
        # Padding's own keys are of no account, and a static cache's spare slots are never read.
        held = slice(1, ids.shape[1] - 1)
        for name in ("keys", "values"):
            found, expected = (getattr(layer, name)[:, :, held] for layer in (own, other))
            torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_a_returned_cache_carries_on_by_hand_and_in_another_call(kind):
    settings = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
    model, inputs = packed_model(kind, **settings), prompts(batch=1, padding=0)
    with torch.inference_mode(kind != "lfm2"):
        first = check_replays(model, inputs)
    cache = copy.deepcopy(first[CACHE])
    by_hand = model(first.sequences[:, -1:], **{CACHE: first[CACHE]}).logits
    torch.testing.assert_close(by_hand, model(first.sequences).logits[:, -1:], atol=1e-3, rtol=0)
    ids = torch.cat([first.sequences, inputs["input_ids"][:, :3]], dim=1)
    check_replays(
        model, inputs | {"input_ids": ids, "attention_mask": ids * 0 + 1}, **{CACHE: cache}
    )


def test_a_cache_that_fills_is_an_error_and_keeps_what_it_holds():
    model = packed_model()
    cache = StaticCache(model.config, 10)
    with pytest.raises(ValueError, match="holds 10 tokens, and is full"):
        generate(model, prompts(), {CACHE: cache})
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize("device", DEVICES)
def test_an_interrupt_leaves_the_cache_at_the_last_token_that_was_seen(device):
    class Interrupting(Recorder):
        def put(self, ids):
            super().put(ids)
            if len(self.calls) == 5:
                raise KeyboardInterrupt

    model = packed_model("mistral", num_hidden_layers=1).to(device)
    inputs = prompts(batch=1, padding=0, device=device) | {"max_new_tokens": 6}
    whole, cache = generate(model, inputs), DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        generate(model, inputs, {CACHE: cache}, streamer=Interrupting())
    assert cache.get_seq_length() == 7 + 3
    ids = whole[:, : 7 + 4]
    rest = generate(
        model, {CACHE: cache}, input_ids=ids, attention_mask=ids * 0 + 1, max_new_tokens=2
    )
    assert torch.equal(rest, whole)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("most", [None, 300])
def test_a_quantized_cache_is_replayed(most, device):
    model = packed_model("gemma3_text", head_dim=32).to(device)
    inputs = prompts(device=device) | {"max_new_tokens": 4 if device == "mps" else 200}
    ours, theirs = (mq.QuantKVCache(model, 8, 8, max_cache_len=most) for _ in range(2))
    found = generate(model, inputs, LOGITS, {CACHE: ours})
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    assert ours.get_seq_length() == found.sequences.shape[1] - 1

    def forced(ids, scores):
        return scores.scatter(1, found.sequences[:, ids.shape[1], None], 1e9)

    expected = eagerly(model, inputs, LOGITS, {CACHE: theirs}, logits_processor=[forced])
    # A code may fall to the other side of a rounding, which is far less than what packing costs.
    apart = relative_error(torch.stack(found.logits), torch.stack(expected.logits))
    assert apart <= errors_by_step(model, inputs, found).mean() / 3
