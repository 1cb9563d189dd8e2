"""The GGUF architectures' recorded steps as Metal: in the strict simulator, and on the fake GPU."""

import pytest
import torch

import torch_metalq as mq
from tests.doubles import fake_mps
from tests.support.gemma4 import GEMMA4_VARIANTS, packed_gemma4
from tests.support.generating import generate, prompts
from tests.support.hybrids import HYBRID_KINDS, float_hybrid, packed_hybrid
from tests.support.replaying import GGUF_KINDS, check_replays, errors_by_step, packed_model
from tests.support.targets import SHADER_TARGETS, parametrize
from torch_metalq._step import step


class Simulated:
    """A device whose programs are the Mac's launches, on the CPU's memory."""

    torch = torch.device("cpu")

    def __init__(self, backend):
        self.instruction, self.program = backend.instruction, backend.program

    def prepare(self, calls):
        """The simulator compiles each kernel as it meets it."""


@parametrize("target", [target for target in SHADER_TARGETS if target.name == "simulator"])
@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_a_step_is_nothing_but_launches_and_gives_the_logits(kind, target, monkeypatch):
    monkeypatch.setattr(step, "device_for", lambda _: Simulated(target.make_backend()))
    model = packed_model(kind)
    check_replays(model, prompts(4, padding=2), max_new_tokens=4)
    assert mq.explain(model).leftovers == ()


@parametrize("target", [target for target in SHADER_TARGETS if target.name == "simulator"])
@pytest.mark.parametrize("kind", [kind for kind in HYBRID_KINDS if kind != "lfm2_moe"])
def test_so_is_that_of_a_model_with_recurrent_layers(kind, target, monkeypatch):
    monkeypatch.setattr(step, "device_for", lambda _: Simulated(target.make_backend()))
    model, inputs = packed_hybrid(kind), prompts(4, padding=2)
    output = check_replays(model, inputs, max_new_tokens=4)
    assert mq.explain(model).leftovers == ()
    assert errors_by_step(float_hybrid(kind), inputs, output).max() <= 2e-4


@parametrize("target", [target for target in SHADER_TARGETS if target.name == "simulator"])
@pytest.mark.parametrize("variant", ["e2b", "26b-a4b"])
def test_so_is_that_of_gemma4(variant, target, monkeypatch):
    monkeypatch.setattr(step, "device_for", lambda _: Simulated(target.make_backend()))
    model = packed_gemma4(variant)
    check_replays(model, prompts(4, padding=2), max_new_tokens=4)
    assert mq.explain(model).leftovers == ()


@pytest.mark.fake_mps
@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe_text", "nemotron_h", "gemma3_text", "gpt_oss", "e2b"]
)
def test_a_token_costs_one_wait_and_no_aten_operator(kind):
    make = packed_hybrid if kind in HYBRID_KINDS else packed_model
    make = packed_gemma4 if kind in GEMMA4_VARIANTS else make
    model, inputs = make(kind).to("mps"), prompts(2, padding=1, device="mps")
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
