"""Nothing large stays in float without a known reason, in any family at its real size.

With TORCH_METALQ_TEST_ALL=1 the sweep takes every causal family of transformers.
"""

import pytest
import torch
import transformers

from tests.support.families import FAMILIES
from tests.support.targets import TEST_ALL, parametrize
from torch_metalq._measure.subject import SHAPES, Subject
from torch_metalq._quantize.plan import plan_packing

SAMPLE = """deepseek_v3 dory falcon gemma3n_text gemma4 gemma4_text glm4_moe_lite gpt_oss jetmoe
    qwen3_5 qwen3_5_moe qwen3_next"""
# The families that are less than 99% packed: the least share, and why the largest leftover stays.
INCOMPLETE = {
    # These two default configs have widths that no released model has.
    "deepseek_v2": (0.07, "down_proj of these experts stays in float"),
    "nemotron_h": (0.72, "down_proj of these experts stays in float"),
    "falcon_mamba": (0.97, "its width, 48,"),
    "mamba": (0.97, "its width, 48,"),
    "phi4_multimodal": (0.95, "Conv"),
    "got_ocr2": (0.98, "Conv2d"),
    "jetmoe": (0.03, "JetMoeParallelExperts"),
    "opt": (0.98, "OPTLearnedPositionalEmbedding"),
    "recurrent_gemma": (0.98, "RecurrentGemmaRglru"),
    "xlnet": (0.64, "XLNetRelativeAttention"),
    "zamba": (0.95, "ZambaMambaMixer"),
}


def planned(family, auto_class, recipe):
    try:
        with torch.device("meta"):
            model = auto_class.from_config(transformers.CONFIG_MAPPING[family]())
    except Exception as error:
        if family in SAMPLE.split() and family in transformers.CONFIG_MAPPING:
            raise
        pytest.skip(f"transformers cannot build it from its defaults: {error!r}")
    model.tie_weights()
    return model, plan_packing(model, recipe, (), None, None, values_to_come=True)


def packed_share(model, plan):
    packed = sum(decision.matrix.parameter.numel() for decision in plan.to_pack)
    return packed / sum(parameter.numel() for parameter in model.parameters())


@parametrize("family", [f for f in FAMILIES if TEST_ALL or f in SAMPLE.split()])
def test_a_family_is_packed_whole(family):
    model, plan = planned(family, transformers.AutoModelForCausalLM, "q4_k_m")
    share = packed_share(model, plan)
    left = sorted((d for d in plan.decisions if d.skipped), key=lambda d: -d.bytes_before)
    if family in INCOMPLETE:
        least, reason = INCOMPLETE[family]
        assert least <= share < 0.99
        assert any(reason in decision.skipped for decision in left[:3])
    else:
        assert share >= 0.99, [(decision.name, decision.skipped) for decision in left[:3]]


@parametrize("shape", [shape for shape in SHAPES if shape.startswith(("qwen3.5", "gemma"))])
def test_so_is_each_released_shape(shape):
    model = Subject(shape, True, torch.device("cpu"), torch.bfloat16).outline()
    plan = plan_packing(model, "q4_k_m", (), None, None, values_to_come=True)
    assert packed_share(model, plan) >= 0.99


@parametrize("family", ["gemma3", "idefics3", "llava", "mistral3", "qwen3_5"])
def test_a_recipe_keeps_all_but_the_language_model_at_eight_bits(family):
    model, plan = planned(family, transformers.AutoModelForImageTextToText, "q3_k_m")
    language = {*model.get_decoder().modules(), model.get_output_embeddings()}
    for decision in plan.to_pack:
        is_tower = decision.matrix.uses[0].module not in language
        assert (decision.asked.name == "q8_0") == is_tower, decision.name
