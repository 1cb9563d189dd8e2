"""Drafts change how many steps a reply takes, and never the reply."""

import copy
from collections import Counter

import pytest
import torch
from transformers import DynamicCache, StaticCache

import torch_metalq as mq
from tests.support.gemma4 import packed_gemma4
from tests.support.generating import Recorder, generate, prompts
from tests.support.hybrids import packed_hybrid
from tests.support.models import CACHE
from tests.support.replaying import (
    LOGITS,
    check_replays,
    errors_by_step,
    noisy_copy,
    packed_model,
    switching_model,
)
from tests.support.targets import DEVICES

pytestmark = pytest.mark.usefixtures("always_drafting")

MODELS = {
    "llama": packed_model,
    "gpt_oss": lambda: packed_model("gpt_oss"),
    "gemma4": lambda: packed_gemma4("e2b"),
    "qwen3_5": lambda: packed_hybrid("qwen3_5_text"),
    "lfm2": lambda: packed_hybrid("lfm2"),
}


def alone(length=7, new=40, device="cpu"):
    return prompts(length, batch=1, padding=0, device=device) | {"max_new_tokens": new}


def check_partly_accepted(model):
    report = mq.explain(model)
    assert 0 < report.accepted_tokens < report.drafted_tokens, report
    assert report.draft_reason is None
    assert f"({report.acceptance_rate:.0%})" in repr(report)


@pytest.mark.parametrize("kind", MODELS)
def test_rejected_tokens_leave_no_trace(kind):
    model = MODELS[kind]()
    inputs, plain = alone(20), generate(model, alone(20))
    output = check_replays(model, inputs, 5e-4, assistant_model=noisy_copy(model))
    check_partly_accepted(model)
    assert torch.equal(output.sequences, plain)
    # The cache that comes back goes on as one that never saw a draft.
    with torch.no_grad():
        found = model(plain[:, -1:], **{CACHE: output[CACHE]}).logits[:, -1]
        torch.testing.assert_close(found, model(plain).logits[:, -1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "cpu"])
@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5"])
def test_a_gpu_takes_rejected_tokens_back(kind, device):
    exact = MODELS[kind]()
    model = copy.deepcopy(exact).to(device)
    inputs = alone(new=20, device=device)
    output = generate(model, inputs, LOGITS, assistant_model=noisy_copy(exact))
    check_partly_accepted(model)
    # On the GPU, the pass that it is compared with would be tiled, and so less exact.
    assert errors_by_step(exact, alone(), output).max() <= 5e-4


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(kind):
    model = MODELS[kind]()
    check_replays(model, alone(new=300), 5e-4, assistant_model=model)
    report = mq.explain(model)
    assert report.accepted_tokens == report.drafted_tokens > 240


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5"])
def test_a_quantized_cache_takes_rejected_tokens_back(kind):
    model = packed_model(kind, head_dim=32) if kind == "gemma3_text" else MODELS[kind]()
    inputs, caches = alone(new=90), [mq.QuantKVCache(model, 8, 8) for _ in range(2)]
    plain = generate(model, inputs, LOGITS, {CACHE: caches[0]})
    drafted = generate(model, inputs, LOGITS, {CACHE: caches[1]}, assistant_model=noisy_copy(model))
    check_partly_accepted(model)
    assert torch.equal(drafted.sequences, plain.sequences)
    errors = [errors_by_step(model, inputs, output).max() for output in (plain, drafted)]
    assert errors[1] <= 1.05 * errors[0]
    assert caches[1].get_seq_length() == caches[0].get_seq_length()


def test_look_up_follows_a_text_that_is_being_copied():
    model, inputs = packed_model(), alone(30, new=29)
    text = inputs["input_ids"][0].tolist()

    def copying(ids, scores):
        return scores + 99 * torch.eye(scores.shape[1])[text[ids.shape[1] - len(text)]]

    output = generate(model, inputs, logits_processor=[copying], prompt_lookup_num_tokens=5)
    assert output[0, 30:].tolist() == text[:29]
    assert mq.explain(model).accepted_tokens >= 18


def test_a_seed_gives_the_same_samples_with_and_without_drafts():
    model, settings = packed_model(), {"do_sample": True, "temperature": 0.3, "top_k": 5}
    settings |= {"repetition_penalty": 1.1, "no_repeat_ngram_size": 3}
    plain = generate(model, alone(), settings)
    assert torch.equal(generate(model, alone(), settings, assistant_model=noisy_copy(model)), plain)
    check_partly_accepted(model)


def test_samples_keep_the_models_distribution():
    """Of the second and third new tokens, for which there is a draft, against float64."""
    model, inputs, top, calls = packed_model(), alone(new=4), 2, 400
    draft = noisy_copy(model)
    chances = {(): 1.0}
    for _ in range(3):
        before, chances = chances, {}
        for tokens, chance in before.items():
            ids = torch.tensor([[*inputs["input_ids"][0], *tokens]])
            with torch.no_grad():
                best = model(ids).logits[0, -1].double().topk(top)
            for token, share in zip(best.indices.tolist(), best.values.softmax(0), strict=True):
                chances[*tokens, token] = chance * float(share)
    counts, accepted, drafted = Counter(), 0, 0
    for _ in range(calls):
        ids = model.generate(**inputs, do_sample=True, top_k=top, assistant_model=draft)
        counts[tuple(ids[0, -4:-1].tolist())] += 1
        report = mq.explain(model)
        accepted, drafted = accepted + report.accepted_tokens, drafted + report.drafted_tokens
    assert calls / 10 < accepted < drafted - calls / 10
    assert counts.keys() <= chances.keys()
    squares = sum((counts[key] - calls * p) ** 2 / (calls * p) for key, p in chances.items())
    # Pearson's test, with 7 degrees of freedom, at the 1% level.
    assert len(chances) == 8
    assert squares < 18.48


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_an_end_inside_a_draft_ends_the_reply_and_the_cache_there(kind):
    model = MODELS[kind]()
    free = generate(model, alone())[0, 7:].tolist()
    end = next(token for place, token in enumerate(free) if place > 4 and token not in free[:place])
    streams, caches = [Recorder(), Recorder()], [DynamicCache(config=model.config) for _ in "ab"]
    plain = generate(model, alone(), {CACHE: caches[0]}, eos_token_id=end, streamer=streams[0])
    asked = {CACHE: caches[1], "assistant_model": copy.deepcopy(model), "streamer": streams[1]}
    assert torch.equal(generate(model, alone(), asked, eos_token_id=end), plain)
    assert mq.explain(model).drafted_tokens > mq.explain(model).accepted_tokens > 0
    # With drafts, transformers gives a streamer its tokens as a row.
    prompt, *tokens, last = streams[0].calls
    assert streams[1].calls == [prompt, *([token] for token in tokens), last]
    with torch.no_grad():
        torch.testing.assert_close(
            *(model(plain[:, -1:], **{CACHE: cache}).logits for cache in caches), atol=2e-3, rtol=0
        )


def test_a_draft_never_overfills_a_cache_that_is_just_large_enough():
    model = packed_model()
    cache = StaticCache(config=model.config, max_cache_len=7 + 21 - 1)
    check_replays(model, alone(new=21), **{CACHE: cache}, assistant_model=noisy_copy(model))
    check_partly_accepted(model)


def check_like_plain(model, inputs, **drafting):
    plain, drafted = (generate(model, inputs, LOGITS, more) for more in ({}, drafting))
    assert torch.equal(drafted.sequences, plain.sequences)
    torch.testing.assert_close(drafted.logits, plain.logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["phi3", "longrope"])
def test_no_draft_crosses_a_change_of_the_rotary_embedding(kind):
    model = switching_model(kind)
    for length, padding in ((16, 0), (17, 0), (19, 3)):
        inputs = prompts(length, batch=1, padding=padding)
        check_like_plain(model, inputs, assistant_model=packed_model())
        # Only transformers 5.17 has a long rotary embedding that cannot be replayed.
        assert mq.explain(model).drafted_tokens or not mq.explain(model).recorded


def test_no_draft_outruns_a_table_of_positions_in_which_the_reply_would_end():
    model = packed_model("gpt2", n_positions=40, max_position_embeddings=40)
    ends = {"stopping_criteria": [lambda ids, _, **__: torch.tensor([ids.shape[1] == 41])]}
    check_like_plain(model, alone(30, new=99) | ends, assistant_model=packed_model())
    assert mq.explain(model).drafted_tokens > 0


def test_a_draft_model_serves_a_prompt_of_embeddings_whatever_its_generation_config():
    model = packed_model()
    draft, embeddings = noisy_copy(model), model.get_input_embeddings()(alone()["input_ids"])
    draft.generation_config.update(stop_strings=["a"], use_cache=False, token_healing=True)
    inputs = {"inputs_embeds": embeddings, "max_new_tokens": 20}
    check_like_plain(model, inputs, assistant_model=draft)
    check_partly_accepted(model)


def test_transformers_loop_is_not_left_to_draft_from_a_filled_cache():
    model, inputs = packed_model(), alone(new=4)
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(inputs["input_ids"][:, :4], **{CACHE: cache})
    check_replays(model, inputs, **{CACHE: cache}, assistant_early_exit=1)
    assert "only from an empty cache" in mq.explain(model).draft_reason


def test_a_change_to_the_model_in_the_middle_of_a_draft_is_felt_at_once():
    def run(**settings):
        model = packed_model()

        def change(ids, scores):
            if ids.shape[1] == 14:
                model.model.layers[0].register_forward_hook(lambda _, __, y: -y)
            return scores

        return generate(model, alone(), logits_processor=[change], **settings)

    changed = run()
    assert not torch.equal(changed, generate(packed_model(), alone()))
    assert torch.equal(run(assistant_model=packed_model()), changed)


def test_what_cannot_be_drafted_for_is_decoded_plainly_and_says_why():
    model, hooked = packed_hybrid("nemotron_h"), packed_model()
    check_replays(model, alone(), prompt_lookup_num_tokens=3)
    assert "drafts            stopped, because" in repr(mq.explain(model))
    hooked.lm_head.register_forward_hook(lambda *_: None)
    model = packed_model()
    check_replays(model, alone(), assistant_model=hooked)
    assert "the draft model cannot be replayed: lm_head has a hook" in repr(mq.explain(model))


def test_bad_requests_are_refused():
    model = packed_model()
    with pytest.raises(ValueError, match="different tokenizers"):
        generate(model, alone(), assistant_model=packed_model(vocab_size=192))
    with pytest.raises(ValueError, match="batch_size = 1"):
        generate(model, prompts(), prompt_lookup_num_tokens=3)
    with pytest.raises(ValueError, match="num_return_sequences has to be 1"):
        generate(model, alone(), prompt_lookup_num_tokens=3, do_sample=True, num_return_sequences=2)
    with pytest.raises(ValueError, match="num_output_tokens"):
        generate(model, alone(), prompt_lookup_num_tokens=0)
