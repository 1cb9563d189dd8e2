"""What a subclass of nn.Linear or nn.Embedding does with its weight, found by running it."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

DESCRIPTIONS = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape")}
_STEPS_OF_A_PRODUCT = {Tensor.T.__get__, Tensor.t, Tensor.matmul, torch.matmul, Tensor.add}  # type: ignore[attr-defined]


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in DESCRIPTIONS:
            self.seen.append((function, (*args, *(kwargs or {}).values())))
        return function(*args, **(kwargs or {}))


def _traced(layer: nn.Module, x: Tensor) -> tuple[Any, list[tuple[Any, tuple[Any, ...]]]]:
    """Its result, and each torch function that it calls; none if it fails."""
    with _Calls() as calls:
        try:
            return type(layer).forward(layer, x), calls.seen
        except Exception:
            return None, []


def _on_meta(module: nn.Module, training: bool) -> nn.Module:
    """A copy with no values and no hooks."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | vars(nn.Module()), training=training)
    vars(twin).pop("forward", None)
    for kind in ("_parameters", "_buffers"):
        for name, tensor in vars(module)[kind].items():
            vars(twin)[kind][name] = tensor if tensor is None else tensor.detach().to("meta")
    for name, child in module._modules.items():
        twin._modules[name] = child if child is None else _on_meta(child, training)
    return twin


def _uses_weight_as_its_base(layer: Any) -> bool:
    is_table, weight = isinstance(layer, nn.Embedding), layer._parameters["weight"]
    if is_table:
        x = torch.empty(2, 3, dtype=torch.int64, device="meta")
    else:
        x = weight.new_empty(2, 3, weight.shape[1])
    uses = [call for call in _traced(layer, x)[1] if any(given is weight for given in call[1])]
    if len(uses) != 1:
        return False
    ((function, args),) = uses
    # A table of positions looks up ids of its own.
    return function is F.embedding and args[0] is x if is_table else function is F.linear


def wraps_its_base(layer: nn.Module) -> bool:
    """Whether its own forward method leaves the weight to the usual product or look-up."""
    if type(layer).forward in (nn.Linear.forward, nn.Embedding.forward):
        # Such a class only marks a layer, as one whose owner reads its weight.
        return False
    return all(_uses_weight_as_its_base(_on_meta(layer, training)) for training in (False, True))


def _multiplies(float_class: Any, has_bias: bool, training: bool) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in ((2, 3, 5), (4, 5), (4,))
    )
    layer = object.__new__(float_class)
    vars(layer).update(vars(nn.Module()), training=training, in_features=5, out_features=4)
    layer._parameters.update(weight=weight, bias=bias if has_bias else None)
    y, calls = _traced(layer, x)
    if not isinstance(y, Tensor) or any(call[0] not in _STEPS_OF_A_PRODUCT for call in calls):
        return False
    expected = F.linear(x, weight, layer.bias)
    return y.shape == expected.shape and bool(y.allclose(expected))


@cache
def spells_out_the_product(float_class: type) -> bool:
    """Whether it is a linear layer whose forward method is `x @ weight.T + bias`, and no more."""
    return issubclass(float_class, nn.Linear) and all(
        _multiplies(float_class, has_bias, training)
        for has_bias in (False, True)
        for training in (False, True)
    )
