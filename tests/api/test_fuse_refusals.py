"""Modules that have Llama's parts and names, but compute something else.

The models are as transformers initialises them: with norm weights of one, and branches that the
residual dwarfs. So a comparison of their outputs would miss most of these.
"""

import copy
import inspect

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama.modeling_llama import (
    ALL_ATTENTION_FUNCTIONS,
    apply_rotary_pos_emb,
    eager_attention_forward,
)

import torch_metalq as mq
from tests.support.models import CACHE, fill_repeatably, tiny_model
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


def attention_like(
    before=lambda x: x,
    query=lambda m, q, x: q,
    mask=lambda mask: mask,
    keywords=lambda m: {"scaling": m.scaling},
    cached=lambda k: k,
    eager=None,
    after=lambda y, x: y,
):
    def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
        x, shape = before(hidden_states), (*hidden_states.shape[:-1], -1, self.head_dim)
        parts = query(self, self.q_proj(x), x), self.k_proj(x), self.v_proj(x)
        q, k, v = (part.view(shape).transpose(1, 2) for part in parts)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        if (cache := kwargs.pop(CACHE, None)) is not None:
            k, v = cache.update(k, v, self.layer_idx)
            k = cached(k)
        name = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager or eager_attention_forward)
        dropout = self.attention_dropout * self.training
        y, weights = attend(
            self, q, k, v, mask(attention_mask), dropout=dropout, **keywords(self), **kwargs
        )
        return after(self.o_proj(y.flatten(2)), x), weights

    forward.__signature__ = inspect.signature(llama.LlamaAttention.forward)
    return forward


def attends_by_itself(self, hidden_states, **kwargs):
    parts = (linear(hidden_states) for linear in (self.q_proj, self.k_proj, self.v_proj))
    q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return self.o_proj(y.transpose(1, 2).flatten(2)), None


def doubled_if(condition):
    return attention_like(query=lambda m, q, x: 2 * q if condition(m, q) else q)


ATTENTIONS = {
    "scaled_input": attention_like(before=lambda x: x * 1.001),
    "reads_its_input": attention_like(query=lambda m, q, x: q + x),
    "clips_in_place": attention_like(query=lambda m, q, x: q.clamp_(-8, 8)),
    "drops_the_mask": attention_like(mask=lambda mask: None),
    "own_scaling": attention_like(keywords=lambda m: {"scaling": m.scaling / 2}),
    "constant_scaling": attention_like(keywords=lambda m: {"scaling": 0.25}),
    "bidirectional": attention_like(keywords=lambda m: {"scaling": m.scaling, "is_causal": False}),
    "alters_cached_keys": attention_like(cached=lambda k: k * 1.001),
    "own_eager_attention": attention_like(eager=lambda m, q, *_, **__: (q.transpose(1, 2), None)),
    "singles_out_a_step": doubled_if(lambda m, q: q.shape[1] == 1),
    "singles_out_training": doubled_if(lambda m, q: m.training),
    "singles_out_bfloat16": doubled_if(lambda m, q: q.dtype == torch.bfloat16),
    "singles_out_sdpa": doubled_if(lambda m, q: m.config._attn_implementation == "sdpa"),
    "attends_by_itself": attends_by_itself,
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
