"""Scoring a model against its float original."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq
from tests.support.models import GRANITE, SMOLLM2, fill_repeatably, tiny_model
from tests.support.targets import DEVICES, TEST_ALL, parametrize
from tests.support.texts import opticks_body
from torch_metalq._measure import quality
from torch_metalq._measure.quality import Reference
from torch_metalq._measure.subject import sharing_weights
from torch_metalq._quantize.calibration import token_windows


@parametrize("device", DEVICES)
@torch.no_grad()
def test_scores_in_small_chunks_equal_those_from_whole_logits(device, monkeypatch):
    monkeypatch.setattr(quality, "_MOST_LOGITS", 160 * 13)
    # Gemma 2 caps its logits after the head.
    model = fill_repeatably(tiny_model("gemma2", final_logit_softcapping=3.0)).to(device)
    before, windows = copy.deepcopy(model.state_dict()), torch.randint(1, 160, (2, 40))
    packed = sharing_weights(model)
    assert packed.lm_head.weight is model.lm_head.weight
    mq.quantize_model(packed, "q4_0")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    lengths = []
    packed.lm_head.register_forward_hook(lambda *call: lengths.append(call[-1].shape[1]))
    score = Reference(model, windows).score(packed, "q4_0")
    assert max(lengths) == 13

    exact, found = (
        torch.cat([m(ids[None].to(device)).logits for ids in windows]).cpu().log_softmax(-1)
        for m in (model, packed)
    )
    divergence = F.kl_div(found, exact, log_target=True, reduction="sum") / 80
    loss = F.nll_loss(found[:, :-1].flatten(0, 1), windows[:, 1:].flatten())
    agreement = (found.argmax(-1) == exact.argmax(-1)).float().mean()
    assert score.mean_kl == pytest.approx(divergence.item(), rel=1e-2)
    assert score.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
    assert 0.2 < score.top1_agreement == pytest.approx(agreement.item(), abs=0.02)


# By the widths of the cache's keys and values.
MOST_PERPLEXITY_RISE = {
    SMOLLM2: {(8, 4): 0.02, (4, 4): 0.07},
    GRANITE: {(8, 4): 0.02, (4, 4): 0.12},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM2, GRANITE] if TEST_ALL else [SMOLLM2])
def test_attending_through_the_packed_cache_raises_perplexity_little(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    windows = token_windows(model, tokenizer, opticks_body(), 2, 512)
    reference = Reference(model, windows)
    exact = reference.score(model, "float32").perplexity
    for kv_bits, most in MOST_PERPLEXITY_RISE[name].items():
        score = reference.score(model, "float32", kv_bits)
        print(f"{kv_bits}: perplexity {score.perplexity:.2f}, from {exact:.2f}")
        assert score.mean_kl > 1e-4
        assert score.perplexity <= (1 + most) * exact
