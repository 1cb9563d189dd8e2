"""A draft model's own calls of `generate` may overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.generating import generate, prompts
from tests.support.replaying import packed_model
from torch_metalq._hf.generation.prompt import Prompt


@pytest.mark.usefixtures("always_drafting")
def test_two_threads_share_a_draft_model(monkeypatch):
    model, draft, inputs = packed_model(), packed_model(), prompts(batch=1, padding=0)
    plain, main = generate(model, inputs), threading.current_thread()
    has_begun, may_go_on, run = threading.Event(), threading.Event(), Prompt.run

    def run_in_turn(prompt, recordings):
        """One thread is in the midst of the draft model's prompt from before the other's ends."""
        if prompt._model is draft and threading.current_thread() is main:
            others.append(pool.submit(model.generate, **inputs, assistant_model=draft))
            assert has_begun.wait(60)
        elif prompt._model is draft:
            has_begun.set()
            assert may_go_on.wait(60)
        return run(prompt, recordings)

    monkeypatch.setattr(Prompt, "run", run_in_turn)
    with ThreadPoolExecutor(1) as pool:
        others = []
        assert torch.equal(model.generate(**inputs, assistant_model=draft), plain)
        may_go_on.set()
        assert torch.equal(others[0].result(), plain)
