"""Replies that share a batch are those that `generate` gives each prompt alone."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.families import tiny_family
from tests.support.gemma4 import packed_gemma4
from tests.support.hybrids import packed_hybrid
from tests.support.latents import packed_latent_model
from tests.support.mtp import make_predictable, save_with_head
from tests.support.replaying import noisy_copy, packed_model, switching_model
from tests.support.simulated import simulate_steps
from tests.support.streamed import load_folder, mixed_model
from tests.support.targets import DEVICES, ON_APPLE_GPU, SHADER_TARGETS, TEST_ALL, parametrize
from torch_metalq._hf.serving.penalties import Penalties
from torch_metalq._hf.serving.scheduler import STOPPING, Job, Scheduler

MODELS = {
    "llama": partial(packed_model, head_dim=32),
    "gemma4": partial(packed_gemma4, "e2b"),
    "qwen3_5": partial(packed_hybrid, "qwen3_5_text"),
}
if TEST_ALL:
    MODELS |= {kind: partial(packed_hybrid, kind) for kind in ("lfm2", "granitemoehybrid")}
    MODELS |= {kind: partial(packed_model, kind) for kind in ("gpt_oss", "mistral")}
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 20}


@pytest.fixture(scope="module")
def llama():
    return MODELS["llama"]()


class Requests:
    """Keeps each reply, and the order in which all the tokens came."""

    def __init__(self, model, parallel=8, make_cache=None, drafting=None):
        self.model, self.make_cache = model, make_cache
        self.scheduler = Scheduler(model, parallel, "1MB", make_cache, drafting)
        self.scheduler.warm_up(context=4)
        self.jobs, self.replies, self.outcomes, self.order = [], [], {}, []
        # By a request's number and a count of its tokens.
        self.events = {}

    def add(self, length, count, **settings):
        number, reply = len(self.jobs), []
        ids = torch.randint(3, 160, (length,), generator=torch.Generator().manual_seed(number))

        def write(token):
            reply.append(token)
            self.order.append(number)
            self.events.get((number, len(reply)), lambda: None)()

        def finish(failure):
            assert number not in self.outcomes
            self.outcomes[number] = failure

        job = Job(ids.tolist(), {"max_new_tokens": count, **settings}, number, write, finish)
        self.jobs.append(job)
        self.replies.append(reply)
        self.scheduler.submit(job)
        return job

    def alone(self, job):
        ids = torch.tensor([job.ids], device=self.model.device)
        # It cuts some prompts at a checkpoint, as the scheduler's does.
        source = mq.PrefixCache(self.model, make_cache=self.make_cache)
        torch.manual_seed(job.seed)
        output = source.generate(ids, attention_mask=ids >= 0, **job.settings)
        return output[0, len(job.ids) :].tolist()

    def check(self, but=()):
        self.scheduler.run_until_idle()
        assert len(self.outcomes) == len(self.jobs)
        for number, job in enumerate(self.jobs):
            if number not in but:
                assert self.outcomes[number] is None
                assert self.replies[number] == self.alone(job), number


class Noting(Penalties):
    """It is one of ours, so that the loop runs as it does in a server."""

    __module__ = Penalties.__module__

    def __init__(self):
        self.scores = []

    def __call__(self, input_ids, scores):
        self.scores.append(scores.to("cpu", copy=True))
        return scores


def come_and_go(requests):
    """The first reply is padded twice, the second time beyond any window, and ends alone."""
    requests.add(3, 20, logits_processor=[noting := Noting()])
    requests.events[0, 3] = partial(requests.add, 12, 5, **SAMPLED)
    requests.events[0, 10] = partial(requests.add, 75, 4, repetition_penalty=1.5)
    requests.check()
    assert requests.order == [0] * 3 + [1] + [0, 1] * 4 + [0] * 3 + [2] + [0, 2] * 3 + [0] * 7
    assert torch.equal(*torch.cat(noting.scores).split(20))


def check_bits(model, bits=None, lengths=(3, 254, 420), count=5):
    """Attention splits only the longest of these throughout, and the second from its middle."""
    requests = Requests(model, 8, bits and partial(mq.QuantKVCache, model, *bits))
    notes = [Noting() for _ in lengths]
    for length, noting in zip(lengths, notes, strict=True):
        requests.add(length, count, logits_processor=[noting])
    requests.check()
    assert requests.order == [*range(len(lengths))] * count
    for noting in notes:
        assert torch.equal(*torch.cat(noting.scores).split(count))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_replies_join_and_leave_with_each_kind_of_cache(kind, is_quantized):
    model = MODELS[kind]()
    come_and_go(Requests(model, 8, partial(mq.QuantKVCache, model, 8, 8) if is_quantized else None))


# Each has an operator, or a way through one, that the others lack.
UNLIKE = {
    "llama": (partial(packed_model, format="q4_0", head_dim=32), None),
    "ring": (partial(packed_model, "mistral", "q4_0", sliding_window=200), None),
    "quantized ring": (partial(packed_model, "mistral", "q4_0", sliding_window=200), (8, 4)),
    "experts": (partial(packed_model, "gpt_oss"), None),
    "latents": (partial(packed_latent_model, "deepseek_v3"), None),
    "delta net": (MODELS["qwen3_5"], None),
}


@pytest.mark.parametrize("device", [d for d in DEVICES if d != "mps" or TEST_ALL or ON_APPLE_GPU])
@pytest.mark.parametrize("kind", UNLIKE)
def test_a_batch_changes_no_bit_of_the_logits(kind, device):
    make, bits = UNLIKE[kind]
    check_bits(make().to(device, torch.float32 if device == "cpu" else torch.bfloat16), bits)


@parametrize("target", [target for target in SHADER_TARGETS if target.name == "simulator"])
@pytest.mark.parametrize(
    ("kind", "dtype", "lengths"),
    [
        ("llama", torch.bfloat16, (3, 20)),
        # Float32 shows any other order of a sum.
        ("ring", torch.float32, (3, 70, 230)),
        ("quantized ring", torch.float32, (3, 62, 130)),
        ("latents", torch.float32, (3, 14, 40)),
        *((kind, torch.float32, (3, 254, 420)) for kind in UNLIKE if TEST_ALL),
    ],
)
def test_nor_does_it_as_metal(kind, dtype, lengths, target, monkeypatch):
    simulate_steps(monkeypatch, target)
    make, bits = UNLIKE[kind]
    check_bits(make().to(dtype), bits, lengths)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_on_a_gpu(device):
    come_and_go(Requests(MODELS["llama"]().to(device)))


def test_eight_at_once_keep_their_own_settings_and_seeds(llama):
    requests = Requests(llama)
    for number in range(8):
        settings = {"do_sample": True, "temperature": 1 + number / 4, "top_p": 1 - number / 20}
        requests.add(1 + 3 * number, 12, **settings if number % 2 else {})
    requests.scheduler.run_until_idle()
    assert mq.explain(llama).recorded
    assert requests.order == [*range(8)] * 12
    requests.check()


def test_each_ends_at_its_own_token_and_the_next_takes_its_place(llama):
    probe = Requests(llama)
    end = probe.alone(probe.add(5, 4))[3]
    requests = Requests(llama, parallel=2)
    requests.add(5, 30, eos_token_id=end)
    requests.add(9, 10)
    requests.add(7, 1)
    requests.add(7, 3, min_new_tokens=3, eos_token_id=[*range(150)])
    requests.check()
    assert requests.order[:10] == [0, 1] * 4 + [2, 3]


def test_a_request_waits_while_padding_would_pass_the_budget(llama):
    requests = Requests(llama)
    requests.scheduler._most_positions = 100
    # The first is too long by itself. Two rows of 50 fit, but not three.
    for length, count in ((110, 3), (46, 4), (2, 2), (2, 2)):
        requests.add(length, count)
    requests.check()
    assert requests.order == [0] * 3 + [1, 2, 1, 2] + [3, 1, 3] + [1]


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_a_reply_that_drafts_can_join_a_batch(llama, drafter):
    lookup = {"prompt_lookup_num_tokens": 7}
    drafting = lookup if drafter == "lookup" else {"assistant_model": noisy_copy(llama, 0.05)}
    requests = Requests(llama, drafting=drafting)
    requests.add(20, 60)
    requests.events[0, 41] = partial(requests.add, 4, 6)
    requests.check()
    assert requests.order[41:45] == [1, 0, 1, 0]


def test_a_leftover_that_only_moves_values_is_batched():
    model = tiny_family("gemma3")
    mq.quantize_model(model, "bf16")
    model.generation_config.eos_token_id = None
    check_bits(model, lengths=(3, 20))


@pytest.mark.parametrize("family", ["llama4_text", "recurrent_gemma"])
def test_models_that_padding_would_change_take_turns(family):
    model = tiny_family(family)
    mq.quantize_model(model, "bf16")
    requests = Requests(model)
    for length in (3, 20):
        requests.add(length, 4, eos_token_id=None)
    requests.check()
    assert requests.order == [0] * 4 + [1] * 4


@pytest.mark.parametrize(("kind", "order"), [("head", [1, 0, 1, 0]), ("experts", [0] * 4)])
def test_an_mtp_head_joins_a_batch_and_streamed_experts_take_turns(kind, order, tmp_path):
    if kind == "head":
        folder = make_predictable(save_with_head("qwen3_5_text", tmp_path))
        model = AutoModelForCausalLM.from_pretrained(folder)
        mq.quantize_model(model, "bf16")
        requests = Requests(model, drafting={"use_mtp": True})
    else:
        mixed_model().save_pretrained(tmp_path)
        requests = Requests(load_folder(tmp_path, "50%"))
    requests.add(20, 40, eos_token_id=None)
    requests.events[0, 30] = partial(requests.add, 4, 6, eos_token_id=None)
    requests.check()
    assert requests.order[30:34] == order


def test_replies_that_would_change_the_rotary_embedding_run_alone():
    requests = Requests(switching_model("longrope"))
    if not mq.explain(requests.model).recorded:
        pytest.skip("transformers 5.17 cannot record a long rotary embedding")
    requests.add(4, 8)
    requests.add(15, 10)
    requests.check()
    assert requests.order == [0] + [1] * 10 + [0] * 7


@pytest.mark.parametrize("record", ["1", "0"])
@pytest.mark.parametrize("others", [0, 1])
def test_a_cancelled_reply_stops_and_the_others_go_on(llama, monkeypatch, others, record):
    monkeypatch.setenv("TORCH_METALQ_RECORD", record)
    requests = Requests(llama, parallel=2)
    requests.events[0, 3] = partial(requests.scheduler.cancel, requests.add(5, 1000))
    for _ in range(others):
        requests.add(6, 8)
    requests.scheduler.cancel(requests.add(7, 1000))
    requests.check(but=(0, others + 1))
    assert (len(requests.replies[0]), requests.replies[-1]) == (3, [])


class Spoiling(Penalties):
    def __call__(self, input_ids, scores):
        return scores * torch.nan if input_ids.shape[1] > 6 else scores


def test_a_failure_ends_only_its_own_reply(llama):
    requests = Requests(llama)
    requests.add(4, 8)
    requests.add(4, 8, do_sample=True, logits_processor=[Spoiling(4, 0, 0, {})])
    requests.add(4, 8, no_such_setting=1)
    requests.check(but=(1, 2))
    assert "NaN" in requests.outcomes[1]
    assert "no_such_setting" in requests.outcomes[2]


def test_stopping_fails_what_runs_and_what_waits(llama):
    requests = Requests(llama, parallel=2)
    for _ in range(3):
        requests.add(4, 1000)
    requests.events[1, 3] = requests.scheduler.stop
    requests.scheduler.run()
    requests.add(4, 1)
    assert requests.outcomes == dict.fromkeys(range(4), STOPPING)


def test_a_shared_start_is_reused_and_few_are_kept(llama):
    requests = Requests(llama)
    first = requests.add(70, 2)
    requests.scheduler.run_until_idle()
    requests.add(1, 2).ids[:0] = first.ids
    requests.scheduler.run_until_idle()
    assert mq.explain(llama).cached_tokens == 70
    for _ in range(20):
        requests.add(2, 1)
    requests.check()
    assert len(requests.scheduler._prefixes._entries) == 16


def test_penalties_follow_their_definition_even_when_a_draft_is_taken_back():
    processor, scores = Penalties(2, 0.5, 0.25, {1: 3.0}), torch.zeros(1, 4)
    for ids in ([3, 3], [3, 3, 0], [3, 3, 0, 2], [3, 3, 0, 0], [3, 3, 0, 0, 1]):
        counts = torch.bincount(torch.tensor(ids[2:], dtype=torch.int64), minlength=4)
        expected = torch.tensor([0, 3.0, 0, 0]) - 0.5 * counts - 0.25 * (counts > 0)
        assert processor(torch.tensor([ids]), scores)[0].tolist() == expected.tolist()
