"""One forward method for every decoder layer that follows a pattern."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.dense import residual_linear
from .attention import AttentionPlan, attend, can_bypass, project, record_weights
from .attention_trial import confirm_attention
from .fused_module import (
    Bystanders,
    FusedModule,
    can_skip,
    has_global_hooks,
    is_watched,
    linear_operands,
)
from .mlp import FusedMlp
from .patterns import Arguments, Pattern, confirm_pattern
from .probes import UnconfirmedError


@dataclass(frozen=True)
class LayerPlan:
    forward: Callable[..., Any]
    pattern: Pattern
    arguments: Arguments
    bystanders: Bystanders
    # None, with a reason, where attention is called as it is.
    attention: AttentionPlan | None
    why_no_attention: str | None


def _add(residual: Tensor, y: Tensor, after: Any, scale: float) -> Tensor:
    return torch.add(residual, y if after is None else after(y), alpha=scale)


def _project_and_add(residual: Tensor, x: Tensor, linear: Any, after: Any, scale: float) -> Tensor:
    # Under autocast, attention's dtype is not the residual's.
    if after is None and x.dtype == residual.dtype:
        operands = linear_operands(linear, x.dtype)
        if operands is not None:
            packed, format, bias = operands
            y: Tensor = residual_linear(x, packed, format, residual, bias, scale)
            return y
    return _add(residual, linear(x), after, scale)


class FusedLayer(FusedModule):
    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        plan: LayerPlan = self._plan
        children: dict[Any, Any] = self._modules
        if (
            self._unfused.forward is not plan.forward
            or has_global_hooks()
            or not can_skip(children, plan.bystanders)
        ):
            return self._unfused.forward(self, hidden_states, *args, **kwargs)
        pattern, arguments, x = plan.pattern, plan.arguments, hidden_states
        for i, value in enumerate(args):
            kwargs[arguments.positional[i]] = value
        for name, value in arguments.defaults:
            kwargs.setdefault(name, value)
        for name in arguments.dropped:
            kwargs.pop(name, None)
        scale = getattr(self, pattern.scale) if pattern.scale else 1.0

        branch = pattern.attention
        body = children[branch.body]
        before, after = children.get(branch.before), children.get(branch.after)
        if plan.attention is not None and can_bypass(plan.attention, body, kwargs):
            projected = project(plan.attention.inputs, body._modules, x, before)
            heads, weights = attend(plan.attention, body, projected, kwargs)
            record_weights(body, weights)
            x = _project_and_add(x, heads, body._modules["o_proj"], after, scale)
        else:
            y = body(hidden_states=x if before is None else before(x), **kwargs)
            x = _add(x, y[0], after, scale)

        branch = pattern.feed_forward
        body = children[branch.body]
        before, after = children.get(branch.before), children.get(branch.after)
        if isinstance(body, FusedMlp) and not is_watched(body) and body._is_as_confirmed():
            down = body._modules["down_proj"]
            return _project_and_add(x, body._gated(x, before), down, after, scale)
        y = body(x if before is None else before(x))
        # Some blocks of experts add their router's scores, and Llama 4's flattens the tokens.
        y = y[0] if isinstance(y, tuple) else y
        return _add(x, y if y.dim() == x.dim() else y.view(x.shape), after, scale)


def looks_like_layer(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList) and any(
        name == "self_attn" or type(child).__name__.endswith("Attention")
        for name, child in module._modules.items()
    )


def confirm_layer(layer: Any) -> LayerPlan:
    found = (type(layer).forward, *confirm_pattern(layer))
    try:
        return LayerPlan(*found, confirm_attention(layer.self_attn), None)
    except UnconfirmedError as reason:
        return LayerPlan(*found, None, str(reason))
