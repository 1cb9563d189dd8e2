"""Which matrices are taken for a router's, and so stay in float."""

import copy

import pytest
import transformers
from torch import nn

import torch_metalq as mq
from tests.support.models import assert_matches_twin, tiny_model
from tests.support.targets import parametrize

# As many experts as the hidden states are wide, so that no size alone tells a router.
SIZES = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **{"num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
}
GEMMA4 = {
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "global_head_dim": 16},
    **{"vocab_size_per_layer_input": 160, "hidden_size_per_layer_input": 32},
}
# The settings, and the routers of the first layer.
FAMILIES = {
    # Its linear attention is a "MoeGatedDeltaNet".
    "qwen3_5_moe_text": (QWEN3_5, {"mlp.gate", "mlp.shared_expert_gate"}),
    # Its per_layer_input_gate sits beside the experts, and has nothing to do with them.
    "gemma4_text": (GEMMA4, {"router.proj"}),
    # Its dense block is a "GatingMLP".
    "moshi": ({"ffn_dim": 128}, set()),
    # Neither the class nor the layer has a usual name.
    "hunyuan_v1_moe": ({}, {"mlp.gate.wg"}),
    # No child of its feed-forward block is called "experts".
    "jetmoe": (
        {"head_dim": 32, "num_local_experts": 4},
        {"mlp.router.layer", "self_attention.experts.router.layer"},
    ),
    "zaya": (
        {"num_experts_per_tok": 1, "router_hidden_size": 32},
        {"mlp.gate.down_proj", *(f"mlp.gate.router_mlp.{n}" for n in ("fc1", "fc2", "out_proj"))},
    ),
}


def routers(model, prefix=""):
    # In bf16 blocks no activation is rounded to int8, which some tiny models would amplify.
    layers = mq.quantize_model(model, "bf16").layers
    names = (layer.name for layer in layers if "a router" in (layer.skipped or ""))
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


@parametrize("kind", FAMILIES)
def test_routers_stay_in_float_and_their_namesakes_are_packed(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    settings, expected = FAMILIES[kind]
    original = tiny_model(kind, **SIZES | settings)
    # Rounding must not change the choice of experts.
    for layer in original.model.layers:
        for name in expected:
            nn.init.zeros_(layer.get_submodule(name).weight)
    model = copy.deepcopy(original)
    assert routers(model, "model.layers.0.") == expected
    assert_matches_twin(model, original)


def test_a_list_of_experts_tells_its_router_by_its_length():
    def mlp():
        return nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32))

    block = nn.ModuleDict({"experts": nn.ModuleList(mlp() for _ in range(3)), "shared": mlp()})
    block.update({"scores": nn.Linear(32, 3), "gate": nn.Linear(32, 16)})
    assert routers(nn.ModuleDict({"moe": block, "head": nn.Linear(32, 3)})) == {"moe.scores"}
