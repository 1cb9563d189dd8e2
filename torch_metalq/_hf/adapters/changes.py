"""What a PEFT model's active adapters would add to each tensor of the model beneath them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from ..._nn.adapted_experts import Factors
from ..._nn.packed_module import PackedModule
from ..._quantize.patch import unpack_model
from ..._quantize.survey import Use


@dataclass(eq=False)
class Change:
    # Its key is that of the model without adapters.
    use: Use
    # Works the change out. The result gives a part of it in float32: some experts of a stack, or
    # for `slice(None)` all of any tensor.
    find: Callable[[], Callable[[slice], Tensor]]


def _cannot_merge(cause: str) -> ValueError:
    return ValueError(f"this adapter cannot be merged: {cause}. The model is unchanged.")


def _check_kind(model: Any) -> None:
    if not isinstance(model, PeftModel):
        raise TypeError(
            "expected a PeftModel, as from get_peft_model, PeftModel.from_pretrained or "
            f"torch_metalq.load(..., adapter=...), got {type(model).__name__}"
        )
    for config in model.peft_config.values():
        if config.peft_type != "LORA":
            raise _cannot_merge(f"it is {type(config).__name__}'s kind, and not LoRA")
        if getattr(config, "layer_replication", None):
            raise _cannot_merge("with layer_replication, several layers share each weight")


def _float_copy(module: nn.Module) -> nn.Module:
    twin = copy.deepcopy(module).float()
    unpack_model(twin)
    return twin


def _tensor(module: nn.Module, name: str) -> Tensor:
    if isinstance(module, PackedModule) and name in module._formats:
        return module._decoded(name)
    return getattr(module, name)  # type: ignore[no-any-return]


def _by_merging(wrapper: Any, use: Use) -> Callable[[slice], Tensor]:
    """PEFT knows each variant of LoRA, so it does the merge, on a float copy of the layer."""
    layer, twin = _float_copy(use.module), copy.copy(wrapper)
    before = _tensor(layer, use.parameter_name).clone()
    twin._modules, twin.merged_adapters = {**wrapper._modules, "base_layer": layer}, []
    try:
        twin.merge(
            adapter_names=[n for n in twin.active_adapters if n not in wrapper.merged_adapters]
        )
    except (NotImplementedError, RuntimeError) as error:
        raise _cannot_merge(str(error).rstrip(".")) from error
    return _tensor(layer, use.parameter_name).sub_(before).__getitem__


def _by_difference(trained: nn.Module, use: Use) -> Callable[[slice], Tensor]:
    after = _tensor(trained, use.parameter_name)
    before = _tensor(use.module, use.parameter_name).to(after.dtype)
    return (after.float() - before.float()).__getitem__


def _by_factors(wrapper: Any) -> Callable[[slice], Tensor]:
    names = [n for n in wrapper.active_adapters if n not in wrapper.merged_adapters]
    names = [name for name in names if name in wrapper.lora_A]
    weight, terms = wrapper.get_param(), []
    for name in names:
        *pair, scale = (
            wrapper.get_delta_factors(name) if weight.dim() == 3 else _pair(wrapper, name)
        )
        terms.append(Factors(tuple(factor.float() for factor in pair), scale))
    nothing = torch.zeros((), device=weight.device).expand(weight.shape)
    return lambda part: sum((term.product(part) for term in terms), start=nothing[part])


def _pair(wrapper: Any, name: str) -> tuple[Tensor, float]:
    return wrapper.get_delta_weight(name), 1.0


def _changes_in(name: str, module: Any) -> Iterator[Change]:
    if isinstance(module, ModulesToSaveWrapper):
        for adapter in module.active_adapters:
            for inner, part in module.original_module.named_modules():
                trained = module.modules_to_save[adapter].get_submodule(inner)
                for own, tensor in (part._parameters | part._buffers).items():
                    use = Use(f"{name}.{inner}".rstrip("."), part, own)
                    if tensor is not None and (use.format or tensor.is_floating_point()):
                        yield Change(use, partial(_by_difference, trained, use))
    elif isinstance(module, TrainableTokensWrapper):
        yield from _changes_in(name, module.token_adapter)
    elif isinstance(module, ParamWrapper):
        use = Use(name, module.get_base_layer(), module.parameter_name)
        yield Change(use, partial(_by_factors, module))
        if isinstance(module.base_layer, ParamWrapper):
            yield from _changes_in(name, module.base_layer)
    elif isinstance(getattr(module, "base_layer", None), nn.MultiheadAttention):
        raise _cannot_merge(f"{name} is an nn.MultiheadAttention")
    elif isinstance(module, BaseTunerLayer):
        has_bias = any(getattr(module, "lora_bias", {}).values())
        for own in ("weight", "bias") if has_bias else ("weight",):
            use = Use(name, module.get_base_layer(), own)
            if getattr(use.module, own) is None:
                raise _cannot_merge(f"it gives {name} a bias, which that layer lacks")
            yield Change(use, partial(_by_merging, module, use))
    else:
        for child_name, child in module.named_children():
            yield from _changes_in(f"{name}.{child_name}".lstrip("."), child)


def find_changes(model: Any) -> list[Change]:
    _check_kind(model)
    return list(_changes_in("", model.get_base_model()))
