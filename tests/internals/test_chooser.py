"""The loop's choice of a token avoids what goes wrong on MPS."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.support.generating import generate, prompts
from tests.support.replaying import packed_model
from tests.support.targets import DEVICES
from torch_metalq._hf.generation.choosing import _draw_exponential
from torch_metalq._ops.choosing import choose


@pytest.mark.parametrize("device", [device for device in DEVICES if device == "mps"])
def test_a_draw_that_was_rounded_to_zero_does_not_choose_a_hopeless_token(device, monkeypatch):
    draws = torch.tensor([[1.0, -0.0, torch.finfo().tiny, 2.0**-24]])
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda noise, **_: noise.copy_(draws))
    _draw_exponential(noise := torch.empty(1, 4, device=device))
    chosen = torch.zeros(2, 1, dtype=torch.int64)
    for logits, token in [([0.0, -25, -25, -25], 0), ([0.0, -25, -25, -16], 3)]:
        choose(torch.tensor([logits]), chosen, noise=noise.cpu())
        assert chosen[0] == token


@pytest.mark.parametrize(("ignored", "lengths"), [(None, 2), (9, 12)])
def test_a_repetition_penalty_meets_few_shapes(ignored, lengths, monkeypatch):
    seen, usual = set(), RepetitionPenaltyLogitsProcessor.__call__

    def noting(self, ids, scores):
        seen.add(ids.shape)
        return usual(self, ids, scores)

    monkeypatch.setattr(RepetitionPenaltyLogitsProcessor, "__call__", noting)
    model = packed_model(num_hidden_layers=1)
    asked = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    penalty = RepetitionPenaltyLogitsProcessor(5.0, ignored)
    output = generate(model, prompts(), asked, logits_processor=[penalty])
    assert len(seen) == lengths
    for step, (logits, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        assert torch.equal(scores, usual(penalty, output.sequences[:, : 7 + step], logits))
