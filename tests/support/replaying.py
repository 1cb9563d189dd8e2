"""Compares what `generate` replays with one uncached pass of the model's own code."""

import copy

import pytest
import torch
import transformers

import torch_metalq as mq
from tests.support.generating import generate
from tests.support.models import MOE_KINDS, MOE_SIZES, fill_repeatably, tiny_model

LOGITS = {"output_logits": True, "return_dict_in_generate": True}
WINDOW = 5
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {
    **{"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 4096},
    **{"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75},
}
_GRANITE = {
    **{"residual_multiplier": 0.5, "embedding_multiplier": 2.0},
    **{"attention_multiplier": 0.2, "logits_scaling": 2.0},
}
# Every model type that a GGUF file can hold, with whatever sets its step apart.
GGUF_KINDS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": _MIXED | {"final_logit_softcapping": 3.0},
    "phi3": {"pad_token_id": 0, "rope_parameters": _LONG_ROPE, "max_position_embeddings": 8192},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | MOE_SIZES | MOE_KINDS["granitemoe"],
    "qwen2_moe": MOE_SIZES
    | {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    **{k: MOE_SIZES | MOE_KINDS[k] for k in ("mixtral", "qwen3_moe", "olmoe")},
    "gpt_oss": MOE_SIZES | MOE_KINDS["gpt_oss"] | _MIXED,
}


def packed_model(kind="llama", format="bf16", **settings):
    """In float32 on bf16 weights a product is exact to 1e-5, so that any fault stands out."""
    settings = GGUF_KINDS.get(kind, {}) | {"tie_word_embeddings": False} | settings
    model = fill_repeatably(tiny_model(kind, **settings | {"eos_token_id": None}))
    mq.quantize_model(model, format)
    model.generation_config.pad_token_id = 0
    return model


def switching_model(kind):
    """Its rotary embedding changes once a sequence is longer than 20 tokens."""
    rotary = _LONG_ROPE | {"original_max_position_embeddings": 20}
    if kind == "phi3":
        return packed_model(kind, rope_parameters=rotary, original_max_position_embeddings=20)
    if kind == "dynamic":
        rotary = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
        windows = _MIXED | {"use_sliding_window": True}
        return packed_model("qwen2", **windows, rope_parameters=rotary, max_position_embeddings=20)
    rotary |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "partial_rotary_factor": 1.0}
    return packed_model(rope_parameters=rotary, max_position_embeddings=80)


def noisy_copy(model, noise=0.25):
    """It guesses many of the model's tokens, but not all."""
    draft, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    norms = (part for name, part in draft.get_decoder().named_children() if name.endswith("norm"))
    weight = next(norms).weight
    with torch.no_grad():
        weight += noise * torch.randn(weight.shape, generator=generator).to(weight)
    return draft


def prompt_bound(device):
    """NVIDIA's tiles keep 11 bits of a float32, so each of some ten products may be 2e-3 off."""
    return 2e-2 if device == "cuda" else 5e-4


def errors_by_step(model, inputs, output):
    """Of `generate`'s logits, for each sequence and step."""
    ids, given = output.sequences[:, :-1].to(model.device), inputs["attention_mask"]
    mask = torch.cat([given, given.new_ones(len(ids), ids.shape[1] - given.shape[1])], dim=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    found = torch.stack(output.logits, dim=1).cpu()
    exact = logits[:, -found.shape[1] :].float().cpu()
    return (found - exact).norm(dim=-1) / exact.norm(dim=-1)


def check_replays(model, inputs, bound=2e-4, **settings):
    """Generates, demands a replay with the right logits at every step, and gives the output."""
    output = model.generate(**inputs | LOGITS | settings)
    assert mq.explain(model).recorded, mq.explain(model).reason
    assert errors_by_step(model, inputs, output).max() <= bound
    return output


def is_recorded_if_it_can_be(report):
    """transformers 5.17 replaces a long rotary embedding's frequencies at every step."""
    is_oldest = transformers.__version__.startswith("5.17.")
    return report.recorded or (is_oldest and "(long_inv_freq)" in report.reason)


def eagerly(model, *settings, **more):
    """`generate` in transformers' own loop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_METALQ_RECORD", "0")
        output = generate(model, *settings, **more)
    assert mq.explain(model).reason == "TORCH_METALQ_RECORD is 0"
    return output
