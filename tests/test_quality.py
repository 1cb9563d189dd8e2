"""A real model against itself in float32."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metalq as mq
from tests.models import SMOLLM2
from tests.tools import missing

WINDOWS, WINDOW_TOKENS = 2, 512


def opticks_body():
    # Go ships Newton's Opticks as test data.
    places = ["usr/share/go*", "usr/local/go", "opt/homebrew/opt/go/libexec"]
    for place in places:
        for path in Path("/").glob(f"{place}/src/testdata/Isaac.Newton-Opticks.txt"):
            return path.read_text(encoding="utf-8")[100_000:110_000]
    return missing("Newton's Opticks, from Go's sources,")


@torch.inference_mode()
def test_smollm2_in_q8_0_stays_close_to_float32():
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(opticks_body(), return_tensors="pt").input_ids
    windows = ids[0, : WINDOWS * WINDOW_TOKENS].view(WINDOWS, WINDOW_TOKENS)
    original = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model = copy.deepcopy(original)
    assert all(layer.format == "q8_0" for layer in mq.quantize_model(model, "q8_0").layers)

    exact, packed = (run(windows).logits.flatten(0, 1).log_softmax(-1) for run in (original, model))
    divergence = F.kl_div(packed, exact, log_target=True, reduction="batchmean").item()
    print(f"mean KL from float32: {divergence:.4f}")
    assert 0 < divergence <= 0.006
