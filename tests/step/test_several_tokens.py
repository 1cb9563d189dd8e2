"""Steps of any number of tokens run on one state in any order, and the state can go back."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache

import torch_metalq as mq
from tests.support.gemma4 import packed_gemma4
from tests.support.generating import prompts
from tests.support.hybrids import packed_hybrid
from tests.support.latents import packed_latent_model
from tests.support.models import CACHE
from tests.support.recording import tape_of
from tests.support.references import relative_error
from tests.support.replaying import check_replays, packed_model
from torch_metalq._device import Device, device_for
from torch_metalq._hf.generation.chunks import cut, narrowing_cut
from torch_metalq._hf.generation.prompt import showing_progress
from torch_metalq._hf.generation.recordings import Recordings
from torch_metalq._hf.generation.state import Inputs, State
from torch_metalq._hf.generation.steps import Steps
from torch_metalq._step.elastic import ElasticStep
from torch_metalq._step.recorder import UnrecordableError

IDS = torch.randint(3, 160, (1, 200), generator=torch.Generator().manual_seed(0))
HELD = 8


def state_after_prompt(model, cache):
    model(IDS[:, :HELD], **{CACHE: cache})
    chosen, constants = torch.zeros(2, 1, dtype=torch.int64), (("logits_to_keep", 1),)
    inputs = Inputs(chosen, cache, HELD, 999, torch.tensor([[HELD]]), None, CACHE, constants)
    return State(inputs, True, lambda needed: needed + 7)


each_kind_of_state = pytest.mark.parametrize(
    ("make", "is_quantized"),
    [
        (lambda: packed_model("gemma3_text", head_dim=32), True),
        (lambda: packed_model("gpt_oss"), False),
        (lambda: packed_gemma4("e2b"), False),
        (lambda: packed_hybrid("qwen3_5_text"), False),
        (lambda: packed_latent_model("deepseek_v2"), False),
        (lambda: packed_latent_model("deepseek_v3"), False),
    ],
    ids=["quantized", "gpt_oss", "gemma4", "qwen3_5", "deepseek_v2", "deepseek_v3"],
)


@each_kind_of_state
@torch.no_grad()
def test_steps_in_any_order_give_the_logits_of_one_pass(make, is_quantized):
    model = make()
    cache = mq.QuantKVCache(model, 8, 8) if is_quantized else DynamicCache(config=model.config)
    state, recordings = state_after_prompt(model, cache), Recordings(model)
    expected, bound = model(IDS, use_cache=False).logits, 0.05 if is_quantized else 2e-4
    one, last = recordings.token_step(model, state), recordings.chunk_step(model, state)
    every = recordings.chunk_step(model, state, every_token=True)
    for step, tokens, wrong in [(every, 4, 2), (one, 1, 0), (last, 70, 0), (every, 9, 8)] * 2:
        wrong *= state.stepping.can_go_back
        first, ids = state.held, IDS[:, state.held : state.held + tokens].clone()
        ids[:, tokens - wrong :] = 1
        state.inputs.chosen[0] = ids[:, 0]
        state.load(ids)
        found = state.run(step, tokens)
        state.go_back(wrong)
        found = found[:, : tokens - wrong] if step is every else found[:, None]
        assert state.held == first + tokens - wrong
        assert relative_error(found, expected[:, state.held - found.shape[1] : state.held]) < bound
    state.finish(state.held)
    rest = model(IDS[:, state.held :], **{CACHE: cache}).logits
    assert relative_error(rest, expected[:, state.held :]) < bound


@each_kind_of_state
@torch.no_grad()
def test_a_step_without_logits_is_shorter_and_leaves_the_same_state(make, is_quantized):
    model, states = make(), []
    recordings = Recordings(model)
    for way in (State.run, State.advance):
        cache = mq.QuantKVCache(model, 8, 8) if is_quantized else DynamicCache(config=model.config)
        states.append(state := state_after_prompt(model, cache))
        step = recordings.chunk_step(model, state)
        state.reserve(40, 40)
        state.load(IDS[:, HELD : HELD + 40])
        way(state, step, 40)
    one = recordings.token_step(model, state)
    assert torch.equal(*(state.run(one).clone() for state in states))
    share = state.replay(step, 40, False).launches / state.replay(step, 40).launches
    shares_keys = model.config.model_type == "gemma4_text"
    assert share < (0.5 if shares_keys else 1)
    assert step.has_idle_layers == shares_keys


@pytest.mark.parametrize("length", [40, 512, 513, 600])
def test_layers_that_share_a_cache_see_only_a_prompts_last_token(length, monkeypatch):
    model, ids, sizes = packed_gemma4("e2b"), IDS.repeat(1, 3)[:, :length], []
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 2}
    check_replays(model, inputs, 5e-4)
    run = State.run
    monkeypatch.setattr(State, "run", lambda *given: sizes.append(given[2:]) or run(*given))
    model.generate(**inputs | {"max_new_tokens": 1})
    assert sizes == [(1,)]


@pytest.mark.parametrize("ends_alone", [False, True])
@pytest.mark.parametrize(
    ("widest", "spare"), [(512, None), (512, 99), (512, 3), (16, 99), (24, 99)]
)
def test_chunks_cover_a_prompt_and_fit_the_cache(widest, spare, ends_alone):
    sizes = set()
    for tokens in range(17, 1100):
        plan, done = cut(tokens, widest, spare, ends_alone), 0
        for chunk in plan:
            assert 0 < chunk.tokens <= chunk.size <= min(widest, tokens + (spare or 0) - done)
            done += chunk.tokens
        assert (done, plan[-1].tokens) == (tokens, plan[-1].size)
        assert plan[-1].size == 1 or not ends_alone
        sizes |= {chunk.size for chunk in plan}
    assert len(sizes) <= 12 or (widest, spare) in ((512, None), (512, 3))


@pytest.mark.parametrize("held", [0, 777, 40_000, 200_000])
@pytest.mark.parametrize("tokens", [17, 513, 32_768, 32_769, 100_001, 262_144])
def test_chunks_attend_to_no_more_as_the_cache_grows(held, tokens):
    reach, end = 1 << 15, held
    plan = narrowing_cut(tokens, 512, 99, held, reach)
    for chunk in plan:
        end += chunk.tokens
        assert 0 < chunk.tokens <= chunk.size <= 512 * reach // end
    assert (end, plan[-1].tokens) == (held + tokens, plan[-1].size)
    assert len(plan) <= 2 + 2 * tokens * max(end, reach) / (512 * reach)
    assert end > reach or plan == cut(tokens, 512, 99)


@pytest.mark.parametrize("build", [packed_model, partial(packed_hybrid, "qwen3_5_text")])
def test_a_prompt_narrows_past_the_devices_reach(build, monkeypatch):
    model, ids, ends = build(), IDS.repeat(1, 6), []
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 2}
    monkeypatch.setattr(device_for(model.device), "chunk_reach", 512)
    with showing_progress(lambda done, _: ends.append(done)):
        check_replays(model, inputs, 5e-4)
    assert ends[:5] == [512, 768, 1024, 1152, 1200]


def test_scratch_memory_does_not_grow_with_the_prompt():
    """A sliding model's cache does not grow either, so only the ids and masks do."""
    model, peaks = packed_model("mistral", num_hidden_layers=1, intermediate_size=512), []
    model.generate(IDS, max_new_tokens=1)
    for length in (1_600, 16_000):
        run = partial(model.generate, IDS.repeat(1, length // 200), max_new_tokens=1)
        peaks.append(device_for(model.device).peak_growth(run))
    assert peaks[0] > 512 * 512 * 4
    # Half of what one row of activations takes for each token.
    assert peaks[1] <= 16_000 * 128


def test_an_interrupted_prompt_leaves_the_chunks_that_were_done():
    model, ids = packed_hybrid("qwen3_5_text"), IDS.repeat(1, 3)
    cache = DynamicCache(config=model.config)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), showing_progress(interrupt):
        model.generate(ids, max_new_tokens=1, **{CACHE: cache})
    assert cache.get_seq_length() == 512
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 2}
    check_replays(model, inputs, **{CACHE: cache})


def test_a_cache_that_was_interrupted_while_it_was_set_up_is_still_empty(monkeypatch):
    model = packed_hybrid("qwen3_5_text")
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS), "max_new_tokens": 2}
    cache = DynamicCache(config=model.config)
    model.generate(**inputs)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(DynamicCache, "update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, **{CACHE: cache})
    assert cache.get_seq_length() == 0
    check_replays(model, inputs, **{CACHE: cache})


def elastic(function):
    buffer = torch.zeros(99)
    return ElasticStep({n: tape_of(lambda x, n=n: function(x[:n]), [buffer]) for n in (5, 11)})


def test_padding_up_to_a_block_limits_the_tokens():
    step, x = elastic(lambda x: torch.nn.functional.pad(x, (0, -len(x) % 16)) * 2), torch.randn(99)
    replay = step.bind([torch.zeros(1, dtype=torch.int64), x], 16)
    replay.run()
    assert (step.most_tokens, replay.output.tolist()) == (16, (2 * x[:16]).tolist())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.arange(len(x)),
        lambda x: x * len(x) ** 0.5,
        lambda x: x.sin() if len(x) > 8 else x.cos(),
        lambda x: x[len(x) // 4 :] + 1,
    ],
    ids=["constant", "number", "branch", "quotient"],
)
def test_a_step_that_does_not_simply_grow_is_refused(function):
    with pytest.raises(UnrecordableError, match="differ in more than their sizes"):
        elastic(function)


def test_a_device_may_leave_a_latent_models_long_prompts_to_pytorch(monkeypatch):
    monkeypatch.setattr(Device, "longest_latent_prompt", 20)
    model = packed_latent_model("deepseek_v3")
    for length, replayed in ((20, 20), (21, 0)):
        check_replays(model, prompts(length, batch=1, padding=0), max_new_tokens=2)
        assert mq.explain(model).replayed_tokens == replayed
    assert "latent attention is faster" in mq.explain(model).prompt_reason


def test_ctrl_c_between_a_replayed_prompt_and_its_steps_leaves_the_cache_whole(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Steps, "go_on", interrupt)
    model = packed_model()
    cache = DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS[:, :30], max_new_tokens=3, **{CACHE: cache})
    assert cache.get_seq_length() == 30
    with torch.no_grad():
        found = model(IDS[:, 30:31], **{CACHE: cache}).logits
        assert relative_error(found, model(IDS[:, :31]).logits[:, -1:]) < 2e-4
