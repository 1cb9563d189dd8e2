"""The guesses of an MTP head and of Gemma 4's assistant, each against a reference's.

No reply can show a wrong guess, so these look at every draft.
"""

import copy
import random
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import torch_metalq as mq
from tests.doubles import fake_mps
from tests.support.gemma4 import assistant_for, float_gemma4
from tests.support.generating import prompts
from tests.support.models import CACHE
from tests.support.mtp import QwenReference, save_with_head
from tests.support.replaying import LOGITS, check_replays, errors_by_step, prompt_bound
from tests.support.simulated import simulate_steps
from tests.support.targets import DEVICES, SHADER_TARGETS, parametrize
from torch_metalq._hf.generation.drafting.assistant import AssistantDrafter
from torch_metalq._hf.generation.drafting.head import HeadDrafter
from torch_metalq._hf.generation.drafting.pace import Pace
from torch_metalq._hf.generation.handover import Handover
from torch_metalq._hf.mtp import head_of

pytestmark = pytest.mark.usefixtures("always_drafting")

SIMULATOR = [target for target in SHADER_TARGETS if target.name == "simulator"]
GPUS = [device for device in DEVICES if device != "cpu"]


class Drafts(list):
    """Each draft with the tokens before it. As a logits processor, it makes most guesses right."""

    def __init__(self):
        self._random = random.Random(0)

    def __call__(self, ids, scores):
        tokens, guesses = self[-1] if self else ([], [])
        place = ids.shape[1] - len(tokens)
        if 0 <= place < len(guesses) and self._random.random() < 0.7:
            scores = scores.clone()
            scores[0, guesses[place]] += 1000
        return scores

    def check(self, reference, least=3):
        assert len(self) >= least
        assert [found for _, found in self] == [reference(t, len(found)) for t, found in self]
        self.clear()


@pytest.fixture
def drafts(monkeypatch):
    seen = Drafts()
    for kind in (HeadDrafter, AssistantDrafter):

        def propose(self, tokens, count, usual=kind.propose):
            seen.append((list(tokens), usual(self, tokens, count)))
            assert len(seen[-1][1]) == count
            return seen[-1][1]

        monkeypatch.setattr(kind, "propose", propose)
    return seen


def alone(length, new, device="cpu"):
    return prompts(length, batch=1, padding=0, device=device) | {"max_new_tokens": new}


def drafted(model, inputs, drafts, bound=5e-4, **settings):
    """The model's own logits must be right too, though part of each draft was taken back."""
    output = check_replays(model, inputs, bound, logits_processor=[drafts], **settings)
    report = mq.explain(model)
    assert report.draft_reason is None
    assert 0 < report.accepted_tokens < report.drafted_tokens
    return output


def pause(monkeypatch, steps):
    """For that many steps, so that guesses are only tried now and then."""
    usual, asked = Pace.best_guesses, iter(range(1 << 30))
    monkeypatch.setattr(Pace, "best_guesses", lambda *a: usual(*a) * (next(asked) >= steps))


def run_ahead(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(Handover, "is_asynchronous", True)


# MTP heads


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    kinds = ("qwen3_5_text", "qwen3_5_moe_text")
    return {kind: save_with_head(kind, tmp_path_factory.mktemp(kind)) for kind in kinds}


def packed_with_head(folder):
    config = mq.MetalQConfig("bf16")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    model.generation_config.update(use_mtp=True, pad_token_id=0)
    return model


@torch.no_grad()
def chained_guesses(model, states, tokens, count, since=0):
    """With no cache. The head, as `states`, knows the model's from the position `since` on."""
    ids = torch.tensor([tokens])
    hidden, ids = model.model(ids[:, :-1]).last_hidden_state[:, since:], ids[:, since + 1 :]
    for _ in range(count):
        last = states(ids, hidden)[:, -1:]
        ids = torch.cat([ids, model.lm_head(last).argmax(-1)], dim=1)
        hidden = torch.cat([hidden, last], dim=1)
    return ids[0, -count:].tolist()


@pytest.fixture
def qwen(folders, request):
    folder = folders[getattr(request, "param", "qwen3_5_text")]
    exact = QwenReference(folder)
    return packed_with_head(folder), partial(chained_guesses, exact.model, exact.states)


@pytest.mark.parametrize("qwen", ["qwen3_5_text", "qwen3_5_moe_text"], indirect=True)
def test_the_heads_guesses_are_those_of_float64(qwen, drafts):
    model, reference = qwen
    # An eager prompt, a replayed one, and then an eager one on a cache that has served another.
    for length in (6, 40, 1):
        drafted(model, alone(length, 20), drafts)
        drafts.check(reference)


@pytest.mark.parametrize("kind", ["glm4_moe", "deepseek_v3"])
def test_other_families_replay_what_their_heads_compute(kind, drafts, tmp_path):
    model = packed_with_head(save_with_head(kind, tmp_path))

    def states(ids, hidden):
        return head_of(model)(model.model.embed_tokens(ids), hidden, use_cache=False)

    drafted(model, alone(20, 16), drafts)
    drafts.check(partial(chained_guesses, model, states))


def test_the_head_keeps_up_with_a_long_prompt_and_a_long_pause(qwen, drafts, monkeypatch):
    (model, reference), inputs = qwen, alone(600, 540)
    pause(monkeypatch, 525)
    monkeypatch.setattr(Pace, "guesses_to_try", lambda _: 0)
    drafted(model, inputs, drafts)
    drafts[2:-1] = []
    drafts.check(reference)


def test_the_head_goes_on_from_an_earlier_turn(qwen, drafts):
    (model, reference), earlier = qwen, alone(100, 12)
    prefixes = mq.PrefixCache(model)
    reply = prefixes.generate(**earlier, logits_processor=[drafts])
    drafts.check(reference)
    for kept in (112, 90):
        ids = torch.cat([reply[:, :kept], alone(20, 0)["input_ids"]], dim=1)
        prefixes.generate(ids, max_new_tokens=12, logits_processor=[drafts])
        assert mq.explain(model).cached_tokens
        drafts.check(reference)


@pytest.mark.parametrize("gives_all", [True, False])
def test_the_head_starts_after_a_cache_that_it_never_saw(gives_all, qwen, drafts):
    (model, reference), inputs = qwen, alone(16, 12)
    ids, cache = inputs["input_ids"], DynamicCache(config=model.config)
    model.generate(**alone(30, 5))
    drafts.clear()
    with torch.no_grad():
        model(ids[:, :10], **{CACHE: cache})
    model.generate(**inputs | {"input_ids": ids if gives_all else ids[:, 10:], CACHE: cache})
    start = [] if gives_all else ids[0, :10].tolist()
    drafts.check(lambda tokens, count: reference(start + tokens, count, since=10))


def test_the_head_guesses_beside_a_step_that_has_run_ahead(qwen, drafts, monkeypatch):
    model, reference = qwen
    run_ahead(monkeypatch)
    pause(monkeypatch, 20)
    monkeypatch.setattr(Pace, "guesses_to_try", lambda _: 2)
    model.generate(**alone(6, 30))
    drafts.check(reference, least=20)


@parametrize("target", SIMULATOR)
def test_the_head_in_the_simulator(target, qwen, drafts, monkeypatch):
    simulate_steps(monkeypatch, target)
    monkeypatch.setattr(Pace, "best_guesses", lambda self, times, most: min(most, 3))
    drafted(qwen[0], alone(4, 10), drafts)
    drafts.check(qwen[1])


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("length", [3, 20])
def test_the_head_on_a_gpu(length, device, qwen, drafts):
    """Against the CPU's logits. Only the longer prompt goes through tiles that round."""
    on_gpu = copy.deepcopy(qwen[0]).to(device)
    output = on_gpu.generate(**alone(length, 12, device) | LOGITS, logits_processor=[drafts])
    report, errors = mq.explain(on_gpu), errors_by_step(qwen[0], alone(length, 12), output)
    assert 0 < report.accepted_tokens < report.drafted_tokens
    assert errors.max() <= (prompt_bound(device) if length == 20 else 5e-4)
    drafts.check(qwen[1])


# Gemma 4's assistant


def gemma4(variant="e2b", is_multimodal=False, is_packed=False, **settings):
    """The model, its assistant, and transformers' guesses from what its cache holds."""
    floats = float_gemma4(variant, is_multimodal=is_multimodal)
    theirs = assistant_for(floats, **settings)
    for parameter in (*floats.parameters(), *theirs.parameters()):
        parameter.data.copy_(parameter.bfloat16())

    @torch.no_grad()
    def reference(tokens, count):
        ids, decoder = torch.tensor([tokens]), floats.get_decoder()
        outputs = decoder(ids[:, :-1], use_cache=True)
        layers = (layer for layer in outputs[CACHE].layers if layer.keys is not None)
        *_, sliding, full = ((layer.keys, layer.values) for layer in layers)
        given = {"position_ids": torch.tensor([[len(tokens) - 1]])}
        given["shared_kv_states"] = {"sliding_attention": sliding, "full_attention": full}
        for _ in range(count):
            hidden = outputs.last_hidden_state[:, -1:]
            joined = torch.cat([decoder.embed_tokens(ids[:, -1:]), hidden], dim=-1)
            outputs = theirs(inputs_embeds=joined, **given)
            ids = torch.cat([ids, outputs.logits.argmax(-1)], dim=1)
        return ids[0, -count:].tolist()

    model, assistant = copy.deepcopy(floats), copy.deepcopy(theirs)
    for each in (model, assistant) if is_packed else (model,):
        mq.quantize_model(each, "bf16")
    model.generation_config.update(eos_token_id=None)
    return model, assistant, reference


@pytest.mark.parametrize(
    "settings",
    [
        {"variant": "e2b", "use_ordered_embeddings": True, "is_multimodal": True},
        {"variant": "e2b", "use_ordered_embeddings": True, "is_packed": True},
        {"variant": "31b"},
    ],
    ids=["clustered", "packed", "plain"],
)
def test_the_assistants_guesses_are_transformers(settings, drafts):
    model, assistant, reference = gemma4(**settings)
    for length in (3, 30):
        drafted(model, alone(length, 20), drafts, assistant_model=assistant)
        drafts.check(reference)


def test_the_assistant_follows_a_cache_that_grows_and_a_change_to_itself(drafts):
    model, assistant, reference = gemma4()
    drafted(model, alone(5, 530), drafts, assistant_model=assistant)
    drafts[:] = drafts[::20] + drafts[-2:]
    drafts.check(reference)
    assistant.model.norm.weight = torch.nn.Parameter(-assistant.model.norm.weight)
    model.generate(**alone(5, 4), assistant_model=assistant)
    assert drafts[0][1] != reference(drafts[0][0], len(drafts[0][1]))


def test_the_assistant_guesses_beside_a_step_that_has_run_ahead(drafts, monkeypatch):
    model, assistant, reference = gemma4()
    run_ahead(monkeypatch)
    pause(monkeypatch, 20)
    monkeypatch.setattr(Pace, "guesses_to_try", lambda _: 2)
    check_replays(model, alone(6, 30), 5e-4, assistant_model=assistant)
    drafts.check(reference, least=20)


def test_the_assistant_reads_a_quantized_cache(drafts):
    model, assistant, reference = gemma4()
    cache = {CACHE: mq.QuantKVCache(model, 8, 8)}
    drafted(model, alone(12, 60), drafts, 0.3, assistant_model=assistant, **cache)
    # Its rounding may change a guess.
    right = [found[:1] == reference(tokens, 1) for tokens, found in drafts]
    assert sum(right) >= 0.8 * len(right) > 10


@parametrize("target", SIMULATOR)
def test_the_assistant_in_the_simulator(target, drafts, monkeypatch):
    simulate_steps(monkeypatch, target)
    monkeypatch.setattr(Pace, "best_guesses", lambda self, times, most: min(most, 3))
    model, assistant, reference = gemma4(is_packed=True)
    drafted(model, alone(4, 10), drafts, assistant_model=assistant)
    drafts.check(reference)


@pytest.mark.parametrize("device", GPUS)
def test_the_assistant_on_a_gpu(device, drafts):
    model, assistant, reference = gemma4(use_ordered_embeddings=True)
    drafted(
        model.to(device), alone(7, 12, device), drafts, 2e-3, assistant_model=assistant.to(device)
    )
    drafts.check(reference)


@pytest.mark.fake_mps
@pytest.mark.parametrize("is_head", [True, False], ids=["head", "assistant"])
def test_a_draft_of_any_length_costs_one_wait(is_head, qwen, monkeypatch):
    model, settings, kind = qwen[0].to("mps"), {}, HeadDrafter if is_head else AssistantDrafter
    if not is_head:
        model, assistant, _ = gemma4(is_packed=True)
        model, settings = model.to("mps"), {"assistant_model": assistant.to("mps")}
    spent = []

    def propose(self, tokens, count, usual=kind.propose):
        before = fake_mps.counters()
        guesses = usual(self, tokens, count)
        spent.append(fake_mps.counters() - before)
        return guesses

    monkeypatch.setattr(kind, "propose", propose)
    monkeypatch.setattr(Pace, "best_guesses", lambda self, times, most: min(most, 3))
    model.generate(**alone(4, 8, "mps"), **settings)
    assert [(each.host_waits, each.compiles) for each in spent[2:4]] == [(1, 0)] * 2
