"""Tiny models with LoRA adapters."""

import copy

import torch
from peft import LoraConfig, get_peft_model

import torch_metalq as mq
from tests.support.models import decoded_twin

IDS = torch.arange(3, 43).view(2, -1)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def with_lora(model, targets="all-linear", **settings):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, **settings))


def slightly_tuned(model, targets="all-linear", step=2e-3, **settings):
    """As training leaves it: a weight changes by a small part of a level of a 4-bit format."""
    model = with_lora(model, targets, **settings)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            size = step if "lora_" in name and "magnitude" not in name else step / 10
            size /= 10 if "lora_embedding" in name else 1
            parameter.data += size * torch.randn(parameter.shape).to(parameter)
    return model.eval()


def gradients(model, ids, part=""):
    ids = ids.to(model.device)
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    trained = (p for name, p in model.named_parameters() if p.requires_grad and part in name)
    return torch.cat([p.grad.flatten().cpu() for p in trained])


def packed_and_twin(original, format="q4_0"):
    model = copy.deepcopy(original)
    mq.quantize_model(model, format)
    return model, decoded_twin(original, model)
