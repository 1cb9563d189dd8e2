"""The parts of the loop that only a GPU or a signal leads to, run on the CPU."""

import pytest
import torch
from transformers import DynamicCache

from tests.support.generating import PaceCases, generate, prompts
from tests.support.models import CACHE
from tests.support.replaying import packed_model
from torch_metalq._hf.generation import handover
from torch_metalq._step.step import Step


class TestRunningAhead(PaceCases):
    @pytest.fixture(autouse=True)
    def _running_ahead(self, monkeypatch):
        monkeypatch.setattr(handover.Handover, "is_asynchronous", True)


def test_an_interrupt_as_a_replay_returns_leaves_a_recurrent_cache_whole(monkeypatch):
    model = packed_model("lfm2", layer_types=["conv", "full_attention"])
    inputs, cache = prompts(batch=1, padding=0), DynamicCache(config=model.config)
    whole, bind = generate(model, inputs), Step.bind

    def interrupted(step, *arguments):
        replay = bind(step, *arguments)
        run = replay.run

        def run_and_raise():
            run()
            raise KeyboardInterrupt

        replay.run = run_and_raise
        return replay

    monkeypatch.setattr(Step, "bind", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(model, inputs, {CACHE: cache})
    held = int(cache.get_seq_length())
    assert held == 8
    found = model(whole[:, held, None], **{CACHE: cache}).logits[:, -1]
    torch.testing.assert_close(found, model(whole[:, : held + 1]).logits[:, -1], atol=1e-3, rtol=0)
