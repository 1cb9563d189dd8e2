"""The usual attention, from one joint projection up to the output projection's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from .._ops.joint import qkv_linear
from .fused_module import is_watched, linear_operands
from .norm import absorb
from .rotary import Rotation, rotate

# How far the queries and keys have come when they are normed: as projected, split into heads,
# transposed to [batch, heads, tokens, D], or rotated too.
NormInput = Literal["projected", "split", "transposed", "rotated"] | None


class Attribute(NamedTuple):
    """Of an attention module, or of its config."""

    name: str
    in_config: bool

    def read(self, attention: Any) -> Any:
        return getattr(attention.config if self.in_config else attention, self.name, None)


@dataclass(frozen=True)
class AttentionPlan:
    kind: Any
    forward: Callable[..., Any]
    # The model's Python module, in which its functions are looked up at each call.
    source: Any
    inputs: tuple[str, ...]
    # The widths of the queries, keys and values, where one projection makes them all.
    widths: tuple[int, ...]
    # The names of the queries' and the keys' norms.
    norms: tuple[str, str]
    norm_input: NormInput
    rotation: Rotation | None
    cache_argument: str
    cache_takes_kwargs: bool
    unused_arguments: tuple[str, ...]
    dropout: Attribute
    # The attention function's other keywords, beside the caller's. One with no attribute is None.
    settings: tuple[tuple[str, Attribute | None], ...]
    # Whatever else the model's forward method consulted, with the value that it found.
    conditions: tuple[tuple[Attribute, Any], ...]


def _only_records_weights(attention: nn.Module) -> bool:
    """The first `output_hidden_states` or `output_attentions` leaves such hooks on for good."""
    if attention._forward_pre_hooks or attention._backward_hooks or attention._backward_pre_hooks:
        return False
    for hook in attention._forward_hooks.values():
        if getattr(hook, "__name__", None) != "output_capturing_hook":
            return False
    return "forward" not in attention.__dict__


def can_bypass(plan: AttentionPlan, attention: nn.Module, kwargs: dict[str, Any]) -> bool:
    if type(attention) is not plan.kind or plan.kind.forward is not plan.forward:
        return False
    # The module knows what to do with the cache's deprecated name.
    if "past_key_values" in kwargs and plan.cache_argument != "past_key_values":
        return False
    for attribute, value in plan.conditions:
        if attribute.read(attention) != value:
            return False
    return not is_watched(attention) or _only_records_weights(attention)


def project(
    names: tuple[str, ...], children: dict[str, Any], x: Tensor, norm: Any
) -> Sequence[Tensor]:
    """What each of the named children makes of `norm(x)`."""
    x, normalise = absorb(norm, x)
    dtype = x.dtype
    q = linear_operands(children[names[0]], dtype)
    if q is not None and len(names) == 1:
        packed, format, bias = q
        none = packed[:0]
        matrices = (packed, format, none, format, none, format)
        return (qkv_linear(x, *matrices, bias, None, None, *normalise),)
    if q is not None:
        k = linear_operands(children[names[1]], dtype)
        v = linear_operands(children[names[2]], dtype)
        if k is not None and v is not None:
            y = qkv_linear(x, q[0], q[1], k[0], k[1], v[0], v[1], q[2], k[2], v[2], *normalise)
            rows = (q[0].shape[0], k[0].shape[0], v[0].shape[0])
            parts: Sequence[Tensor] = y.split_with_sizes(rows, -1)
            return parts
    if normalise[0] is not None:
        x = norm(x)
    return [children[name](x) for name in names]


def _heads(x: Tensor, shape: tuple[int, ...], norm: Any, norm_input: NormInput) -> Tensor:
    x = (norm(x) if norm_input == "projected" else x).view(shape)
    x = (norm(x) if norm_input == "split" else x).transpose(1, 2)
    return norm(x) if norm_input == "transposed" else x


def attend(
    plan: AttentionPlan, attention: Any, projected: Sequence[Tensor], kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The output projection's input, and the attention weights. This uses up `kwargs`."""
    source, children = plan.source, attention._modules
    angles, mask = kwargs.pop("position_embeddings", None), kwargs.pop("attention_mask", None)
    cache = kwargs.pop(plan.cache_argument, None)
    for name in plan.unused_arguments:
        kwargs.pop(name, None)

    q, k, v = projected[0].split_with_sizes(plan.widths, -1) if plan.widths else projected
    batch, tokens, _ = q.shape
    shape = (batch, tokens, -1, attention.head_dim)
    q_norm, k_norm = children.get(plan.norms[0]), children.get(plan.norms[1])
    q = _heads(q, shape, q_norm, plan.norm_input)
    k = _heads(k, shape, k_norm, plan.norm_input)
    v = _heads(v, shape, None, None)
    if plan.rotation is not None:
        q, k = rotate(plan.rotation, source.apply_rotary_pos_emb, q, k, *angles)
    if plan.norm_input == "rotated":
        q, k = q_norm(q), k_norm(k)
    if cache is not None:
        more = {"kwargs": kwargs} if plan.cache_takes_kwargs else {}
        k, v = cache.update(k, v, attention.layer_idx, **more)

    function = source.ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, source.eager_attention_forward
    )
    settings = {
        name: None if held is None else held.read(attention) for name, held in plan.settings
    }
    dropout = plan.dropout.read(attention) if attention.training else 0.0
    y, weights = function(attention, q, k, v, mask, dropout=dropout, **settings, **kwargs)
    return y.reshape(batch, tokens, -1).contiguous(), weights


def record_weights(attention: nn.Module, weights: Tensor | None) -> None:
    """For the hooks that `can_bypass` allows, which never look at the output."""
    for hook in attention._forward_hooks.values():
        hook(attention, (), (None, weights))
