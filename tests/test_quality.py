"""Real models against themselves in float32."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq
from tests.models import GRANITE, SMOLLM2
from tests.tools import missing

WINDOWS, WINDOW_TOKENS = 2, 512


def opticks_body():
    # Go ships Newton's Opticks as test data.
    places = ["usr/share/go*", "usr/local/go", "opt/homebrew/opt/go/libexec"]
    for place in places:
        for path in Path("/").glob(f"{place}/src/testdata/Isaac.Newton-Opticks.txt"):
            return path.read_text(encoding="utf-8")[100_000:110_000]
    return missing("Newton's Opticks, from Go's sources,")


def assert_all_but_routers_are_packed(report):
    assert all((layer.format is None) == layer.name.endswith("router") for layer in report.layers)


def test_granite_in_q4_0_takes_under_800_megabytes():
    model = AutoModelForCausalLM.from_pretrained(GRANITE)
    assert_all_but_routers_are_packed(mq.quantize_model(model, "q4_0"))
    size = sum(parameter.nbytes for parameter in model.float().parameters())
    print(f"parameters: {size / 1e6:.1f} MB")
    assert size < 800e6


@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
@torch.no_grad()
def test_q8_0_stays_close_to_float32(name):
    ids = AutoTokenizer.from_pretrained(name)(opticks_body(), return_tensors="pt").input_ids
    windows = ids[0, : WINDOWS * WINDOW_TOKENS].view(WINDOWS, WINDOW_TOKENS)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = model(windows).logits.flatten(0, 1).log_softmax(-1)
    assert_all_but_routers_are_packed(mq.quantize_model(model, "q8_0"))

    packed = model(windows).logits.flatten(0, 1).log_softmax(-1)
    divergence = F.kl_div(packed, exact, log_target=True, reduction="batchmean").item()
    print(f"mean KL from float32: {divergence:.4f}")
    assert 0 < divergence <= 0.006
