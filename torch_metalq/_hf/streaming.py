"""Leaves a model's experts in their files, or says when it should have."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from .._nn import QuantMoE
from .._nn.moe import float_experts
from .._quantize.survey import parameter_bytes
from .._stream import Amount, parse_budget
from .._stream.fit import Needs
from .._stream.layer import make_streamed
from .._stream.pools import least_bytes, whole_bytes
from .._stream.store import ExpertStore
from .._stream.stored import StoredLayer, StoredMatrix

NOT_PACKED = (
    "an expert budget needs a model that is stored packed, because experts are read from its file "
    "as they are. Use a GGUF file, or save this model once with `torch-metalq quantize`."
)

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")

# From a packed parameter's key and shape.
Locate = Callable[[str, tuple[int, ...]], StoredMatrix]


def is_distributed(model: Any) -> bool:
    return getattr(model.config, "distributed_config", None) is not None


def _packed_names(module: nn.Module) -> tuple[str, ...]:
    """While `from_pretrained` loads it, a module has packed shapes and its float class."""
    if isinstance(module, QuantMoE):
        return tuple(name for name in module.formats if name in module._parameters)
    names = experts.names if (experts := float_experts(module)) else ()
    return tuple(name for name in names if module.get_parameter(name).dtype == torch.uint8)


def packed_experts(model: nn.Module) -> dict[str, tuple[nn.Module, tuple[str, ...]]]:
    """By name, each module that has some, and the names of its packed parameters."""
    found = {name: (module, _packed_names(module)) for name, module in model.named_modules()}
    return {name: (module, names) for name, (module, names) in found.items() if names}


def _layers(model: nn.Module, locate: Locate) -> list[StoredLayer]:
    return [
        StoredLayer({n: locate(f"{key}.{n}", tuple(module._parameters[n].shape)) for n in names})  # type: ignore[union-attr]
        for key, (module, names) in packed_experts(model).items()
    ]


def _top_k(model: Any, layers: list[StoredLayer]) -> int:
    """It only sets the minimum: a token's experts can pass through a single slot."""
    config = model.config.get_text_config()
    stated = (getattr(config, name, None) for name in _TOP_K_NAMES)
    top_k = next((value for value in stated if isinstance(value, int) and value > 0), 1)
    return min(top_k, *(layer.experts for layer in layers))


def _needs(model: nn.Module, layers: list[StoredLayer]) -> Needs:
    experts = sum(layer.experts * layer.expert_bytes for layer in layers)
    least = least_bytes(layers, _top_k(model, layers))
    return Needs(parameter_bytes(model) - experts, experts, least)


def _needs_when_whole(model: nn.Module) -> Needs | None:
    """None if a budget would change nothing, or the model is shared out among processes."""
    layers = _layers(model, lambda _, shape: StoredMatrix(shape, ()))
    return _needs(model, layers) if layers and not is_distributed(model) else None


def check_fit(model: nn.Module, device: torch.device) -> None:
    """Before its weights are read: a Mac would swap for minutes, and Linux kill the process."""
    if needs := _needs_when_whole(model):
        needs.check(device, None)


def advising_a_budget(model: nn.Module, device: torch.device) -> AbstractContextManager[None]:
    """Around putting all of a model on a device."""
    needs = _needs_when_whole(model)
    return needs.advising(device) if needs else nullcontext()


def plan_store(model: Any, locate: Locate, budget: Amount, device: torch.device) -> ExpertStore:
    """For a model on meta. Reads no weight."""
    if not (layers := _layers(model, locate)):
        has_experts = any(map(float_experts, model.modules()))
        lack = "its experts are not packed" if has_experts else "it has no routed experts"
        raise ValueError(
            f"an expert budget cannot apply to this {type(model).__name__}: {lack}. "
            "Load it without one."
        )
    in_bytes = parse_budget(budget).in_bytes(whole_bytes(layers))
    store = ExpertStore(layers, _top_k(model, layers), in_bytes)
    _needs(model, layers).check(device, in_bytes)
    return store


def stream_experts(model: nn.Module, store: ExpertStore) -> None:
    make_streamed((module for module, _ in packed_experts(model).values()), store)
