"""Models whose logits depend on their attention, and ways to run them on a cache."""

import pytest
import torch

from tests.support.models import CACHE, tiny_model
from tests.support.targets import DEVICES, ON_APPLE_GPU

WINDOW = 6
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
# Eager, because that is the implementation that caps scores and has sinks.
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 16},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": {},
}
# The fake device compiles each shader slowly, so it takes the first few tests alone.
REAL_DEVICES = [device for device in DEVICES if device != "mps" or ON_APPLE_GPU]
on_real_devices = pytest.mark.parametrize("device", REAL_DEVICES)


def make(kind="llama", device="cpu", **settings):
    """With weights large enough that attention matters to the logits."""
    eager = {"attn_implementation": "eager"} if kind in ("gemma2", "gpt_oss") else {}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    model = tiny_model(kind, **KINDS.get(kind, {}) | eager | ids | settings)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or name.endswith("sinks"):
            parameter.data.normal_(0, 0.12 if parameter.dim() > 1 else 2)
    return model.to(device)


def tokens(batch, count, device="cpu"):
    return torch.randint(2, 160, (batch, count)).to(device)


def feed(model, cache, ids, sizes, mask=None, start=0):
    logits = []
    for size in sizes:
        part, inputs = slice(start, start + size), {CACHE: cache}
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp_min(0)
            inputs |= {"attention_mask": mask[:, : part.stop], "position_ids": positions[:, part]}
        logits.append(model(ids[:, part], **inputs).logits)
        start = part.stop
    return torch.cat(logits, 1)


def error(found, expected):
    found, expected = found.cpu().double(), expected.cpu().double()
    return ((found - expected).norm() / expected.norm()).item()


def generate(model, ids, cache, new=6, **settings):
    settings = {"attention_mask": torch.ones_like(ids), "disable_compile": True} | settings
    settings |= {"return_dict_in_generate": True, "output_logits": True, CACHE: cache}
    output = model.generate(ids, max_new_tokens=new, **settings)
    return output.sequences, torch.stack(output.logits, 1)
