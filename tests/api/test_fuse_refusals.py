"""Modules that have Llama's parts and names, but compute something else.

The models are as transformers initialises them: with norm weights of one, and branches that the
residual dwarfs. So a comparison of their outputs would miss most of these.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama

import torch_metalq as mq
from tests.support.models import fill_repeatably, tiny_model
from tests.support.references import relative_error
from tests.support.targets import parametrize

IDS = torch.arange(3, 17).view(2, -1)


def unit(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


NORMS = {
    "centred": lambda m, x: m.weight * unit(x - x.mean(-1, keepdim=True), m.variance_epsilon),
    "weight_first": lambda m, x: unit(m.weight * x, m.variance_epsilon),
    "weight_squared": lambda m, x: m.weight**2 * unit(x, m.variance_epsilon),
    "fixed_epsilon": lambda m, x: m.weight * unit(x, 1e-6),
    "epsilon_outside": lambda m, x: (
        m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + m.variance_epsilon)
    ),
    "grouped": lambda m, x: (
        m.weight * unit(x.unflatten(-1, (2, -1)), m.variance_epsilon).flatten(-2)
    ),
    "gated": lambda m, x, gate=1: m.weight * unit(x * gate, m.variance_epsilon),
    "in_float32": lambda m, x: m.weight * unit(x.float(), m.variance_epsilon),
}


def gated(m, x):
    return m.act_fn(m.gate_proj(x)) * m.up_proj(x)


MLPS = {
    "swapped": lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)),
    "clamped": lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=7)) * m.up_proj(x)),
    "quick_gelu": lambda m, x: m.down_proj(
        (g := m.gate_proj(x)) * (1.702 * g).sigmoid() * m.up_proj(x)
    ),
    "scaled_input": lambda m, x: m.down_proj(gated(m, 1.001 * x)),
    "shortcut": lambda m, x: m.down_proj(gated(m, x)) + x / 1000,
    "dropout": lambda m, x: F.dropout(m.down_proj(gated(m, x)), 0.1, m.training),
}


def attention_like(before=lambda x: x, query=lambda q, x: q, after=lambda y, x: y):
    def forward(self, hidden_states, position_embeddings=None, **kwargs):
        x, shape = before(hidden_states), (*hidden_states.shape[:-1], -1, self.head_dim)
        parts = query(self.q_proj(x), x), self.k_proj(x), self.v_proj(x)
        q, k, v = (part.view(shape).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return after(self.o_proj(y.transpose(1, 2).flatten(2)), x), None

    return forward


ATTENTIONS = {
    "scaled_input": attention_like(before=lambda x: x * 1.001),
    "reads_its_input": attention_like(query=lambda q, x: q + x),
    "clips_in_place": attention_like(query=lambda q, x: q.clamp_(-8, 8)),
    "scaled_output": attention_like(after=lambda y, x: y * 1.001),
    "gated_output": attention_like(after=lambda y, x: y * x.sigmoid()),
}


def layer_like(
    first=lambda x, normed, y: x + y,
    second=lambda x, h: h,
    last=lambda y: y,
    options=lambda kwargs: kwargs,
):
    def forward(self, hidden_states, **kwargs):
        normed = self.input_layernorm(hidden_states)
        h = first(hidden_states, normed, self.self_attn(normed, **options(kwargs))[0])
        return last(h + self.mlp(self.post_attention_layernorm(second(hidden_states, h))))

    return forward


LAYERS = {
    "parallel": layer_like(second=lambda x, h: x),
    "normed_residual": layer_like(first=lambda x, normed, y: normed + y),
    "scaled_branch": layer_like(first=lambda x, normed, y: x + 0.999 * y),
    "cast_branch": layer_like(first=lambda x, normed, y: x + y.to(x.dtype)),
    "clamped_in_half": layer_like(last=lambda y: y.clamp(-99, 99) if y.dtype == torch.half else y),
    "adds_an_argument": layer_like(options=lambda kwargs: kwargs | {"is_causal": False}),
}
LOOK_ALIKES = {"input_layernorm": NORMS, "mlp": MLPS, "self_attn": ATTENTIONS, "": LAYERS}


def model_with(part="", forward=None):
    model = tiny_model(num_hidden_layers=1)
    module = model.model.layers[0].get_submodule(part)
    if forward:
        module.__class__ = type("LookAlike", (type(module),), {"forward": forward})
    mq.quantize_model(model, "bf16")
    return model


def fuse_and_compare(model):
    """Gives both models weights under which a wrong guess shows, once the guess is made."""
    unfused = copy.deepcopy(model)
    report = mq.fuse(model)
    weights = fill_repeatably(tiny_model(num_hidden_layers=1))
    mq.quantize_model(weights, "bf16")
    with torch.no_grad():
        for each in (model, unfused):
            each.load_state_dict(weights.state_dict(), strict=False)
        assert relative_error(model(IDS).logits, unfused(IDS).logits) < 1e-4
    return report


@parametrize("part, case", [(part, case) for part, cases in LOOK_ALIKES.items() for case in cases])
def test_a_look_alike_is_left_alone(part, case):
    report = fuse_and_compare(model_with(part, LOOK_ALIKES[part][case]))
    name = f"model.layers.0.{part}".rstrip(".")
    assert list(report.left) == [name]
    assert "raised" not in report.left[name]
    assert name not in report.fused
    # All else is still fused.
    assert ("model.layers.0" if part else "model.layers.0.mlp") in report.fused


@parametrize(
    "part, forward",
    [
        ("input_layernorm", lambda m, x: m.weight * unit(x, m.variance_epsilon)),
        ("input_layernorm", lambda m, x: (1 + m.weight) * unit(x, m.variance_epsilon)),
        ("mlp", lambda m, x: m.down_proj(m.up_proj(x) * F.gelu(m.gate_proj(x)))),
        ("self_attn", attention_like()),
        ("", layer_like()),
    ],
)
def test_the_same_sums_in_other_words_are_fused(part, forward):
    steps = fuse_and_compare(model_with(part, forward)).fused["model.layers.0"]
    assert {"norm + qkv", "output + residual", "norm + gate + up", "down + residual"} <= set(steps)


def test_a_learned_factor_is_not_trusted_to_stay_at_one():
    model = model_with()
    model.model.layers[0].factor = nn.Parameter(torch.ones(()))
    assert "parameters" in mq.fuse(model).left["model.layers.0"]


def test_another_kind_of_rotary_is_kept(monkeypatch):
    def interleaved(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)

    monkeypatch.setattr(llama, "rotate_half", interleaved)
    report = fuse_and_compare(model_with())
    assert report.left == {"model.layers.0.self_attn": "its rotary embedding is of another kind"}
    assert "norm + qkv" in report.fused["model.layers.0"]
