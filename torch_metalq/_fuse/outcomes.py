"""Works out, for the report, which path each part of a fused model takes at present."""

from typing import Any

from torch import nn

from .attention import can_bypass
from .delta_net import FusedDeltaNet
from .fused_module import Bystanders, can_skip, why_called, why_linear_is_called
from .layer import FusedLayer, LayerPlan
from .mlp import FusedMlp
from .norm import FusedNorm
from .patterns import Branch
from .report import FusionReport
from .rotary import Rotation


class _Survey:
    def __init__(self, model: nn.Module, refusals: dict[nn.Module, str]) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        self.left = dict(refusals)
        # Modules that a layer's entry covers.
        self.absorbed: set[nn.Module] = set()

    def _passes(self, module: nn.Module, reason: str | None) -> bool:
        if reason:
            self.left.setdefault(module, reason)
        return not reason

    def _are_packed(self, parent: Any, names: tuple[str, ...]) -> bool:
        linears = [parent._modules[name] for name in names]
        passed = [self._passes(linear, why_linear_is_called(linear)) for linear in linears]
        return all(passed)

    def _can_skip(self, parent: Any, bystanders: Bystanders) -> bool:
        needed = [pair[0] for pair in bystanders if not can_skip(parent._modules, (pair,))]
        return self._passes(parent, f"its {needed[0]} has to be called" if needed else None)

    def _into(self, layer: Any, branch: Branch, inputs: tuple[str, ...], step: str) -> list[str]:
        if not self._are_packed(layer._modules[branch.body], inputs):
            return []
        norm = layer._modules.get(branch.before)
        if not isinstance(norm, FusedNorm) or why_called(norm):
            return [step]
        self.absorbed.add(norm)
        return [f"norm + {step}"]

    def _out_of(self, layer: Any, branch: Branch, name: str, step: str) -> list[str]:
        is_fused = not branch.after and self._are_packed(layer._modules[branch.body], (name,))
        return [f"{step} + residual"] if is_fused else []

    def _rotary(self, attention: nn.Module, rotation: Rotation | None) -> list[str]:
        if rotation is None:
            return []
        reason = None if rotation.confirmed else "its rotary embedding is of another kind"
        return ["rotary"] if self._passes(attention, reason) else []

    def _layer_steps(self, layer: Any) -> list[str]:
        plan: LayerPlan = layer._plan
        if not self._can_skip(layer, plan.bystanders):
            return []
        steps, branch = [], plan.pattern.attention
        body = layer._modules[branch.body]
        if plan.attention is None or not can_bypass(plan.attention, body, {}):
            self._passes(body, plan.why_no_attention or why_called(body))
        else:
            steps += self._into(layer, branch, plan.attention.inputs, "qkv")
            steps += self._rotary(body, plan.attention.rotation)
            steps += self._out_of(layer, branch, "o_proj", "output")
        branch = plan.pattern.feed_forward
        body = layer._modules[branch.body]
        if not isinstance(body, FusedMlp):
            self._passes(body, "it is not a dense gated block")
        elif not why_called(body) and body._is_as_confirmed():
            self.absorbed.add(body)
            steps += self._into(layer, branch, body._plan.inputs, "gate + up")
            steps += self._out_of(layer, branch, "down_proj", "down")
        return steps

    def steps(self, module: nn.Module) -> list[str]:
        """A layer must be asked before its children."""
        if module in self.absorbed:
            return []
        if isinstance(module, FusedLayer):
            return self._layer_steps(module)
        if isinstance(module, FusedMlp):
            plan = module._plan
            is_fused = self._can_skip(module, plan.bystanders)
            return ["gate + up"] if is_fused and self._are_packed(module, plan.inputs) else []
        if isinstance(module, FusedDeltaNet):
            reason = (
                None if module._is_as_confirmed() else "one of its parts has hooks or has changed"
            )
            if self._passes(module, reason):
                self.left.pop(module.get_submodule("norm"), None)
                return ["convolution", "delta rule", "gated norm"]
        return ["norm"] if isinstance(module, FusedNorm) else []


def describe(model: nn.Module, refusals: dict[nn.Module, str]) -> FusionReport:
    survey = _Survey(model, refusals)
    steps = {name: tuple(survey.steps(module)) for module, name in survey.names.items()}
    left = {name: survey.left[m] for m, name in survey.names.items() if m in survey.left}
    return FusionReport({name: found for name, found in steps.items() if found}, left)
