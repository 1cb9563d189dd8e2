"""The GGUF architectures' recorded steps as Metal: in the strict simulator, and on the fake GPU."""

import pytest
import torch

import torch_metalq as mq
from tests.doubles import fake_mps
from tests.support import gguf_fixtures
from tests.support.gemma4 import GEMMA4_VARIANTS, packed_gemma4
from tests.support.generating import generate, prompts
from tests.support.hybrids import HYBRID_KINDS, float_hybrid, packed_hybrid
from tests.support.latents import LATENT_KINDS, packed_latent_model
from tests.support.replaying import (
    GGUF_KINDS,
    LOGITS,
    check_replays,
    errors_by_step,
    noisy_copy,
    packed_model,
)
from tests.support.simulated import simulate_steps
from tests.support.targets import SHADER_TARGETS, TEST_ALL, parametrize
from torch_metalq._hf.generation import chunks

MAKERS = {
    **dict.fromkeys(GGUF_KINDS, packed_model),
    **dict.fromkeys(HYBRID_KINDS, packed_hybrid),
    **dict.fromkeys(GEMMA4_VARIANTS, packed_gemma4),
    **dict.fromkeys(LATENT_KINDS, packed_latent_model),
}
# Those whose steps have something that none of the models above has.
FILES = ["glm4moe", "mistral3", "nemotron_h_moe"]
if TEST_ALL:
    # Gemma 3's has heads of 12, and Phi-3's is not recorded with every release of transformers.
    FILES = [name for name in gguf_fixtures.NAMES if name not in ("gemma3", "phi3")]
in_the_simulator = parametrize("target", [t for t in SHADER_TARGETS if t.name == "simulator"])


@pytest.fixture
def simulated(target, monkeypatch):
    simulate_steps(monkeypatch, target)


@in_the_simulator
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("kind", MAKERS)
def test_a_step_is_nothing_but_launches_and_gives_the_logits(kind):
    model, inputs = MAKERS[kind](kind), prompts(4, padding=2)
    output = check_replays(model, inputs, max_new_tokens=4)
    assert mq.explain(model).leftovers == ()
    if kind in HYBRID_KINDS:
        assert errors_by_step(float_hybrid(kind), inputs, output).max() <= 2e-4


def check_file(name, device):
    """The prompt is long enough for Ministral 3's queries to start growing on the way."""
    model = mq.load_gguf(gguf_fixtures.fixture(name), device=device, dtype=torch.float32)
    inputs = {"input_ids": gguf_fixtures.IDS[:, :6], "attention_mask": torch.ones(1, 6).long()}
    on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
    output = generate(model, on_device, LOGITS, max_new_tokens=5, eos_token_id=None)
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    # On the CPU, a prompt rounds the input of a matrix in blocks.
    bound = 2e-2 if name in ("mistral", "gpt-oss") else 2e-4
    # Granite's file is all float32.
    in_float = model.cpu() if name == "granite" else model.cpu().dequantize()
    assert errors_by_step(in_float, inputs, output).max() <= bound


@in_the_simulator
@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("name", FILES)
def test_so_is_that_of_a_gguf_file(name):
    check_file(name, "cpu")


@pytest.mark.fake_mps
@pytest.mark.parametrize("name", FILES)
def test_and_on_the_fake_device(name):
    check_file(name, "mps")


@in_the_simulator
@pytest.mark.parametrize("kind", ["qwen3_5_text", "e2b"])
def test_a_prompt_of_two_chunks_gives_the_logits(kind, target, monkeypatch):
    simulate_steps(monkeypatch, target)
    monkeypatch.setattr(chunks, "MOST_TOKENS", 16)
    model = MAKERS[kind](kind)
    check_replays(model, prompts(19, batch=1, padding=0), 2e-4, max_new_tokens=2)
    assert mq.explain(model).replayed_tokens == 19


@pytest.mark.fake_mps
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_prompt_of_a_new_length_compiles_nothing_and_waits_no_more(kind):
    model, spent = MAKERS[kind](kind).to("mps"), []
    for length in (20, 30, 25):
        inputs, before = prompts(length, batch=1, padding=0, device="mps"), fake_mps.counters()
        generate(model, inputs, max_new_tokens=1)
        spent.append(fake_mps.counters() - before)
        assert mq.explain(model).replayed_tokens == length
    assert [(each.compiles, each.host_waits) for each in spent[1:]] == [
        (0, spent[1].host_waits)
    ] * 2
    assert spent[1].dispatches == spent[2].dispatches
    assert {size for _, size, _ in model._metalq_recordings._idle[0]._replays} == {1, 32}


@in_the_simulator
@pytest.mark.parametrize("kind", ["qwen3_5_text", "e2b"])
def test_a_draft_is_checked_and_taken_back(kind, target, monkeypatch, always_drafting):
    simulate_steps(monkeypatch, target)
    model = MAKERS[kind](kind)
    inputs = prompts(7, batch=1, padding=0)
    check_replays(model, inputs, max_new_tokens=20, assistant_model=noisy_copy(model))
    assert 0 < mq.explain(model).accepted_tokens < mq.explain(model).drafted_tokens


@pytest.mark.fake_mps
@pytest.mark.parametrize(
    "kind",
    [
        *("qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "lfm2_moe", "gemma3_text", "gpt_oss"),
        *(*GEMMA4_VARIANTS, "deepseek_v2", "deepseek_v3"),
    ],
)
def test_a_token_costs_one_wait_and_no_aten_operator(kind):
    model, inputs = MAKERS[kind](kind).to("mps"), prompts(2, padding=1, device="mps")
    generate(model, inputs, max_new_tokens=3)
    spent = []
    for count in (10, 110):
        before = fake_mps.counters()
        with fake_mps.kernels_off():
            generate(model, inputs, max_new_tokens=count)
        spent.append(fake_mps.counters() - before)
    more = spent[1] - spent[0]
    # Choosing takes two launches, and scratch that is freed at once.
    assert more.dispatches == 100 * (mq.explain(model).launches + 2)
    assert (more.allocations, more.fallbacks, more.compiles) == (100, 0, 0)
    assert more.host_waits <= 100
