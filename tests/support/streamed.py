"""Small models and layers that stream their experts, and their resident twins."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.models import CACHE, tiny_model

# A budget counts each expert in whole pages.
PAGE = 16 * 1024
EXPERTS, TOP_K = 4, 2
# An expert of these sizes takes one page, two and three.
FORMATS = ["q4_0", "q8_0", "f16"]
LEAST, WHOLE = TOP_K * 3 * PAGE, EXPERTS * 6 * PAGE
IDS = torch.tensor([[3, 14, 15, 9, 26, 53, 58, 7, 32]])


def mixed_model():
    model = tiny_model(
        "granitemoe",
        num_hidden_layers=len(FORMATS),
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        initializer_range=0.2,
    )
    overrides = {f"layers.{index}.*.experts": format for index, format in enumerate(FORMATS)}
    mq.quantize_model(model, "q8_0", overrides=overrides)
    return model


def load_folder(folder, budget, device="cpu", **settings):
    config = mq.MetalQConfig(expert_budget=budget)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=device, **settings
    )


@torch.no_grad()
def logits(model, ids=IDS):
    """Of a prompt, and then of two tokens through the cache."""
    ids = ids.to(model.device)
    outputs = [model(ids[:, :-2], use_cache=True)]
    cache = outputs[0].past_key_values
    outputs += [model(token, **{CACHE: cache}) for token in ids[:, -2:].split(1, dim=1)]
    return torch.cat([output.logits for output in outputs], dim=1).cpu()


@pytest.fixture(scope="module")
def sharded_folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("packed")
    mixed_model().save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder


def resident(folder, device="cpu"):
    return AutoModelForCausalLM.from_pretrained(folder, device_map=device)
