import warnings

import pytest
import torch
from torch import nn

import torch_metalq as mq
from tests.support.models import assert_matches_twin, formats_of, tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


def test_the_default_gives_sensitive_matrices_more_bits():
    original = tiny_model(**WIDE, tie_word_embeddings=False)
    model = tiny_model(**WIDE, tie_word_embeddings=False)
    model.load_state_dict(original.state_dict())
    formats = formats_of(mq.quantize_model(model))
    assert {name.split(".")[-1]: f for name, f in formats.items() if ".1." not in name} == {
        **dict.fromkeys(["embed_tokens", "q_proj", "o_proj", "gate_proj", "up_proj"], "q4_k"),
        **dict.fromkeys(["k_proj", "down_proj"], "q5_k"),
        **dict.fromkeys(["v_proj", "lm_head"], "q6_k"),
    }
    assert {f for name, f in formats.items() if ".1.mlp" in name} == {"q6_k"}
    assert_matches_twin(model, original)


def test_a_tied_table_has_the_heads_format_and_a_sparse_models_attention_gets_more():
    model = tiny_model("mixtral", **WIDE, num_local_experts=2)
    formats = formats_of(mq.quantize_model(model, "Q3_K_M", overrides={"layers.1": "q5_k_m"}))
    assert formats["model.embed_tokens"] == "q6_k"
    assert formats["model.layers.0.self_attn.q_proj"] == "q5_k"
    assert formats["model.layers.0.mlp.gate"] is None
    assert model.model.layers[0].mlp.experts.formats == {
        "gate_up_proj": "q3_k",
        "down_proj": "q4_k",
    }
    assert formats["model.layers.1.self_attn.v_proj"] == "q8_0"


@pytest.mark.parametrize(
    ("format", "narrow"), [("q4_k_m", "q5_0"), ("q6_k", "q8_0"), ("iq2_xxs", "iq4_nl")]
)
@pytest.mark.filterwarnings("error")
def test_a_width_that_does_not_fill_the_blocks_gets_a_format_that_fits(format, narrow):
    model = nn.ModuleDict({f"width_{k}": nn.Linear(k, 8) for k in (576, 896, 2688, 100)})
    report = mq.quantize_model(model, format)
    asked = format.removesuffix("_m")
    found = [(layer.format, layer.instead_of) for layer in report.layers]
    assert found == [(narrow, asked)] * 3 + [(None, None)]
    assert str(report).count(f"its width does not fill {asked}'s blocks") == 3
    assert f"width, 100, does not fill {asked}'s blocks of 256, or {narrow}'s" in str(report)
    assert "3 of 4 matrices packed (3 in another format" in report.summary()


def warnings_of(model, format, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mq.quantize_model(model, format, **settings)
    return [str(warning.message) for warning in caught]


def test_q2_0_warns_once_unless_each_block_is_ternary():
    def layers():
        return nn.Sequential(*(nn.Linear(128, 8) for _ in range(5)))

    (message,) = warnings_of(layers(), "q2_0")
    assert "ternary" in message
    assert "0, 1, 2 and 2 more" in message

    ternary = layers()
    for layer in ternary:
        layer.weight.data = (torch.randint(-1, 2, (8, 2, 64)) * torch.rand(8, 2, 1)).flatten(1)
    assert warnings_of(ternary, "q2_0") == []


def test_iq2_warns_once_about_the_matrices_that_could_have_importance_and_do_not():
    def layers():
        return nn.Sequential(nn.Embedding(4, 256), nn.Linear(256, 4), nn.Linear(256, 4))

    model = layers()
    (message,) = warnings_of(model, "iq2_xs")
    assert "there is none for 1, 2." in message
    assert model[1].format == "iq2_xs"
    importance = {"1.weight": torch.rand(256)}
    (message,) = warnings_of(layers(), "iq2_m", importance=importance)
    assert "there is none for 2." in message
    assert warnings_of(layers(), "iq2_m", importance=importance, skip="2") == []
