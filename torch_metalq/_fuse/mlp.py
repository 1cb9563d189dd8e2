"""Gated feed-forward blocks: `down(activation(gate(x)) * up(x))`."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch import Tensor, nn

from .._ops.gates import ACTIVATIONS
from .._ops.joint import gated_linear
from .fused_module import Bystanders, FusedModule, can_skip, has_global_hooks, linear_operands
from .norm import absorb
from .probes import Probe, activations, agree, bystanders, require, twin

# Apart, or as one matrix with the gate first.
_INPUTS = (("gate_proj", "up_proj"), ("gate_up_proj",))


@dataclass(frozen=True)
class MlpPlan:
    forward: Callable[..., Any]
    inputs: tuple[str, ...]
    activation: str
    bystanders: Bystanders


class FusedMlp(FusedModule):
    def _is_as_confirmed(self) -> bool:
        plan = self._plan
        return self._unfused.forward is plan.forward and can_skip(self._modules, plan.bystanders)

    def _gated(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        """The down projection's input."""
        plan = self._plan
        children: dict[str, Any] = self._modules
        x, normalise = absorb(norm, x)
        gate = linear_operands(children[plan.inputs[0]], x.dtype)
        if len(plan.inputs) == 2:
            up = linear_operands(children[plan.inputs[1]], x.dtype)
        elif gate is not None:
            packed, format, bias = gate
            half = packed.shape[0] // 2
            gate = packed[:half], format, None if bias is None else bias[:half]
            up = packed[half:], format, None if bias is None else bias[half:]
        if gate is not None and up is not None:
            y: Tensor = gated_linear(
                x, gate[0], gate[1], up[0], up[1], plan.activation, gate[2], up[2], *normalise
            )
            return y
        if normalise[0] is not None:
            x = norm(x)  # type: ignore[misc]
        return _gate(plan.activation, [children[name](x) for name in plan.inputs])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or has_global_hooks() or not self._is_as_confirmed():
            return self._unfused.forward(self, *args, **kwargs)
        return self._modules["down_proj"](self._gated(args[0], None))  # type: ignore[misc]


def _gate(activation: str, projected: list[Tensor]) -> Tensor:
    gate, up = projected if len(projected) == 2 else projected[0].chunk(2, dim=-1)
    gated: Tensor = ACTIVATIONS[activation](gate) * up
    return gated


def _input_names(module: nn.Module) -> tuple[str, ...] | None:
    return next((names for names in _INPUTS if module._modules.keys() >= set(names)), None)


def looks_like_mlp(module: nn.Module) -> bool:
    return "down_proj" in module._modules and _input_names(module) is not None


def confirm_mlp(mlp: Any) -> MlpPlan:
    inputs = _input_names(mlp)
    assert inputs is not None
    parts = (*inputs, "down_proj")
    others = bystanders(mlp, parts)
    require(len(signature(type(mlp).forward).parameters) == 2, "it takes further arguments")
    x = activations(0, mlp._modules[inputs[0]].in_features)
    answers = [activations(i, mlp._modules[n].out_features) for i, n in enumerate(parts, 1)]
    gated = {name: _gate(name, answers[:-1]) for name in ACTIVATIONS}
    for training in (False, True):
        probes = {name: Probe(answer) for name, answer in zip(parts, answers, strict=True)}
        y = twin(mlp, training, probes)(x.clone())
        require(all(agree(probes[n].input(), x) for n in inputs), "it alters its input")
        require(agree(y, answers[-1]), "it alters the down projection's output")
        found = probes["down_proj"].input()
        gated = {name: value for name, value in gated.items() if agree(found, value)}
        require(gated, f"its gate is none of {', '.join(ACTIVATIONS)}")
    return MlpPlan(type(mlp).forward, inputs, next(iter(gated)), others)
