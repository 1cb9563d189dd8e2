"""The role of each matrix in a model, and the format that a recipe gives it."""

import pytest
from torch import nn

import torch_metalq as mq
from torch_metalq._formats.recipes import RECIPES, Role, find_recipe, find_roles, fitting_format


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.HEAD, "lm_head embed_out language_model.lm_head transformer.output_layer"),
        (Role.EMBEDDING, "model.embed_tokens transformer.wte gpt_neox.embed_in shared"),
        (Role.VALUE, "#.self_attn.v_proj #.attention.wv #.layer.0.SelfAttention.v"),
        (Role.VALUE, "#.self_attn.kv_b_proj #.attention.self.value #.mixer.v_proj"),
        (Role.KEY, "#.self_attn.k_proj #.attention.k_lin"),
        (Role.FUSED_QKV, "#.self_attn.qkv_proj #.attention.query_key_value #.attn.Wqkv"),
        (Role.DOWN, "#.mlp.down_proj #.mlp.dense_4h_to_h #.fc2 #.mlp.c_proj #.output.dense"),
        (Role.DOWN, "#.feed_forward.w2 #.layer.1.DenseReluDense.wo #.shared_mlp.output_linear"),
        (None, "#.attention.wo #.attn.c_proj #.attention.output.dense #.mlp.gate_up_proj 0"),
    ],
)
def test_roles_are_told_from_each_familys_names(role, names):
    for name in names.replace("#", "model.layers.3").split():
        roles = find_roles([f"{name}.weight", "model.layers.9.mlp.up_proj.weight"])
        assert roles[f"{name}.weight"] == ({role} if role else set()), name


def test_each_stack_has_its_own_depth_and_sparsity():
    expected = {
        "text.layers.2.mlp.experts.gate_up_proj": set(),
        "text.layers.2.mlp.shared_experts.up_proj.weight": {Role.BESIDE_EXPERTS},
        "text.layers.10.mlp.experts.7.w2.weight": {Role.DOWN, Role.LAST_EXPERTS},
        "encoder.layers.2.mlp.fc1.weight": {Role.LAST_MLP},
    }
    assert find_roles(expected) == expected


def test_a_tower_is_one_only_beside_other_layers():
    tower, projector, text = "visual.blocks.0.attn.proj", "vocab_projector", "layers.0.attn.q_proj"
    assert find_roles([tower, projector]) == {tower: set(), projector: set()}
    assert find_roles([text, projector]) == {text: set(), projector: set()}
    roles = find_roles([tower, projector, text])
    assert roles == {tower: {Role.TOWER}, projector: {Role.TOWER}, text: set()}


@pytest.mark.parametrize("width", [256, 576])
def test_no_role_gets_fewer_bits_than_the_base_or_than_in_a_smaller_recipe(width):
    def bits(recipe, roles):
        return fitting_format(recipe.format_for(roles), width).bits_per_weight

    for role in Role:
        assert all(bits(recipe, [role]) >= bits(recipe, []) for recipe in RECIPES.values())
        ladder = [bits(RECIPES[name], [role]) for name in ("iq2_m", "q3_k_m", "q4_k_m", "q5_k_m")]
        assert ladder == sorted(ladder)


def test_a_formats_name_means_that_format_alone():
    assert find_recipe("Q4_K").format_for(Role).name == "q4_k"
    with pytest.raises(ValueError, match=r"'q4_k_s'; the known formats are q4_0.*recipes are iq2"):
        mq.quantize_model(nn.Linear(32, 32), "q4_k_s")
    with pytest.raises(TypeError, match="by its name"):
        mq.quantize_model(nn.Linear(32, 32), mq.FORMATS["q4_0"])
