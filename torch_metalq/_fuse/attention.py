"""Runs attention's own forward method between projections that are made outside it.

The method gets stand-ins for its module and its input. They are not tensors, so code that wants
more of the input than its projections, or touches the output, fails instead of going wrong.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.joint import qkv_linear
from .fused_module import is_watched, linear_operands
from .norm import absorb
from .probes import (
    BATCH,
    TOKENS,
    Probe,
    UnconfirmedError,
    activations,
    agree,
    noise,
    probing,
    require,
    twin,
)
from .rotary import with_fused_rotary

_INPUTS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))


@dataclass(frozen=True)
class AttentionPlan:
    kind: Any
    forward: Callable[..., Any]
    inputs: tuple[str, ...]
    # With the rotary operator, unless there is a reason.
    eager_forward: Callable[..., Any]
    why_no_rotary: str | None


class _Projected:
    """In place of the hidden states."""

    def __init__(self, x: Tensor, parts: Sequence[Tensor]) -> None:
        self.shape, self.parts = x.shape, parts

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


class _Unprojected:
    """In place of the output."""

    def __init__(self, heads: Tensor) -> None:
        self.heads = heads


class _StandIn:
    """In place of the module, which still holds every attribute."""

    _attention: nn.Module

    def __init__(self, attention: nn.Module) -> None:
        object.__setattr__(self, "_attention", attention)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attention, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._attention, name, value)

    def q_proj(self, x: _Projected) -> Tensor:
        return x.parts[0]

    def k_proj(self, x: _Projected) -> Tensor:
        return x.parts[1]

    def v_proj(self, x: _Projected) -> Tensor:
        return x.parts[2]

    def o_proj(self, heads: Tensor) -> _Unprojected:
        return _Unprojected(heads)

    qkv_proj = q_proj


def _only_records_weights(attention: nn.Module) -> bool:
    """The first `output_hidden_states` or `output_attentions` leaves such hooks on for good."""
    if attention._forward_pre_hooks or attention._backward_hooks or attention._backward_pre_hooks:
        return False
    for hook in attention._forward_hooks.values():
        if getattr(hook, "__name__", None) != "output_capturing_hook":
            return False
    return "forward" not in attention.__dict__


def can_bypass(plan: AttentionPlan, attention: nn.Module) -> bool:
    if type(attention) is not plan.kind or plan.kind.forward is not plan.forward:
        return False
    return not is_watched(attention) or _only_records_weights(attention)


def _project(
    names: tuple[str, ...], children: dict[str, Any], x: Tensor, norm: Any
) -> Sequence[Tensor]:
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


def attend(
    plan: AttentionPlan, attention: nn.Module, x: Tensor, norm: Any, kwargs: dict[str, Any]
) -> Tensor:
    """The output projection's input."""
    projected = _Projected(x, _project(plan.inputs, attention._modules, x, norm))
    # The compiler can merge a plain rotation with its neighbours.
    forward = plan.forward if torch.compiler.is_compiling() else plan.eager_forward
    output, weights = forward(_StandIn(attention), projected, **kwargs)
    for hook in attention._forward_hooks.values():
        hook(attention, (), (output, weights))
    heads: Tensor = output.heads
    return heads


class _EmptyCache:
    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _arguments(attention: Any, angles: int, cache: _EmptyCache | None) -> dict[str, Any]:
    embeddings = noise(8, BATCH, TOKENS, angles), noise(9, BATCH, TOKENS, angles)
    known = {
        "position_embeddings": embeddings,
        "position_ids": torch.arange(TOKENS, device="cpu")[None],
        "attention_mask": None,
        "cache": cache,
        "past_key_values": cache,
    }
    taken = signature(type(attention).forward).parameters
    return {name: value for name, value in known.items() if name in taken}


def _trial(attention: Any, inputs: tuple[str, ...], training: bool, kwargs: dict[str, Any]) -> None:
    x = activations(0, attention._modules[inputs[0]].in_features)
    rows = [attention._modules[name].out_features for name in inputs]
    joined = noise(1, BATCH, TOKENS, sum(rows))
    parts = joined.split_with_sizes(rows, -1)
    probes = {name: Probe(part) for name, part in zip(inputs, parts, strict=True)}
    probes["o_proj"] = Probe(activations(2, attention.o_proj.out_features))
    made = twin(attention, training, probes)
    made.attention_dropout = 0.0
    if hasattr(made, "config"):
        # Any other implementation may need a GPU, or a cache of its own.
        made.config = copy.copy(made.config)
        vars(made.config)["_attn_implementation_internal"] = "eager"

    y, _ = made(x.clone(), **kwargs)
    require(all(agree(probes[name].input(), x) for name in inputs), "it alters its input")
    require(agree(y, probes["o_proj"].answer), "it alters the output projection's result")
    try:
        output, _ = type(made).forward(_StandIn(made), _Projected(x, parts), **kwargs)
        is_same = agree(output.heads, probes["o_proj"].input())
    except (AttributeError, TypeError):
        is_same = False
    is_same &= all(len(probe.calls) == 1 for probe in probes.values())
    require(is_same, "it does more with its input or output than project them")
    # Autograd forbids that in views of one result.
    require(joined._version == 0, "it changes its projections in place")


def _rotary_width(attention: Any, inputs: tuple[str, ...]) -> int:
    """The width of cos and sin is the model's business, so each usual one is tried."""
    width: int = getattr(attention, "rotary_ndims", attention.head_dim)
    try:
        _trial(attention, inputs, False, _arguments(attention, width, None))
    except RuntimeError:
        width //= 2
        _trial(attention, inputs, False, _arguments(attention, width, None))
    return width


def _has_partial_rotary(attention: Any) -> bool:
    rope = getattr(getattr(attention, "config", None), "rope_parameters", None) or {}
    # There may be a set of parameters for each type of layer.
    sets = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return any(each.get("partial_rotary_factor") not in (None, 1) for each in sets)


def confirm_attention(attention: nn.Module) -> AttentionPlan:
    children = attention._modules
    inputs = next((names for names in _INPUTS if children.keys() >= {*names, "o_proj"}), None)
    if inputs is None:
        raise UnconfirmedError("its projections are not q, k, v and o")
    for name, child in attention.named_children():
        is_linear = any(isinstance(inner, nn.Linear) for inner in child.modules())
        require(not is_linear or name in (*inputs, "o_proj"), f"it has a further part, {name}")
    with probing():
        width = _rotary_width(attention, inputs)
        for training in (False, True):
            _trial(attention, inputs, training, _arguments(attention, width, _EmptyCache()))
    kind = type(attention)
    in_part = width != attention.head_dim or _has_partial_rotary(attention)
    try:
        fused = with_fused_rotary(kind.forward, in_part)
        return AttentionPlan(kind, kind.forward, inputs, fused, None)
    except UnconfirmedError as reason:
        return AttentionPlan(kind, kind.forward, inputs, kind.forward, str(reason))
