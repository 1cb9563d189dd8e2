"""Streaming a whole model: whether it needs a budget, setting one up, and how well it serves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from .._base.amounts import Amount
from .._base.text import format_bytes
from .._device import device_for
from .._nn import QuantMoE
from .._nn.float_experts import experts_per_token, float_experts
from .._quantize.survey import parameter_bytes
from .arena import ExpertStore
from .budget import least_bytes, parse_budget, whole_bytes
from .files import Locate, StoredLayer, StoredMatrix, locate_in_safetensors
from .layer import find_store, make_streamed

# The rest is for caches, activations and the system.
_SHARE_FOR_WEIGHTS = 0.6
# Of what the system allows a process, which on a Mac leaves the system's own share out already.
_SHARE_OF_LIMIT = 0.9
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "invalid buffer size")


@dataclass(frozen=True)
class _Needs:
    """What a model takes, in bytes: whether that fits a device, and if not, which budget would."""

    other_weights: int
    experts: int
    least_budget: int

    def _advice(self, device: torch.device, tried: int) -> str:
        memory, limit = device_for(device).memory(), device_for(device).memory_limit()
        room = int(min(_SHARE_FOR_WEIGHTS * memory, _SHARE_OF_LIMIT * limit)) - self.other_weights
        budget = room if room < tried else tried // 2
        unit, size = ("GB", 10**9) if budget >= 4 * 10**9 else ("MB", 10**6)
        count = max(budget // size, -(-self.least_budget // size))
        return (
            f'Stream its experts from the file with expert_budget="{count}{unit}", or on the '
            f"command line --expert-budget {count}{unit}."
        )

    def _problem(self, held: int) -> str:
        total, experts = format_bytes(self.other_weights + held), format_bytes(held)
        return f"this model needs {total}, of which {experts} is for experts"

    def check(self, device: torch.device, budget: int | None) -> None:
        held = self.experts if budget is None else min(budget, self.experts)
        memory = device_for(device).memory_limit()
        if self.other_weights + held <= memory:
            return
        can_help = self.other_weights + self.least_budget <= memory
        advice = self._advice(device, held) if can_help else "No expert budget would make it fit."
        raise torch.OutOfMemoryError(
            f"{self._problem(held)}, but {device.type} has {format_bytes(memory)}. {advice}"
        )

    @contextmanager
    def advising(self, device: torch.device) -> Iterator[None]:
        """Around loading it whole: others may be using the device too."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            is_known = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not is_known and not any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
                raise
            raise torch.OutOfMemoryError(
                f"{device.type} ran out of memory: {self._problem(self.experts)}. "
                f"{self._advice(device, self.experts)}"
            ) from error


def is_distributed(model: Any) -> bool:
    return getattr(model.config, "distributed_config", None) is not None


def _packed_names(module: nn.Module) -> tuple[str, ...]:
    """While `from_pretrained` loads it, a module has packed shapes and its float class."""
    if isinstance(module, QuantMoE):
        return tuple(name for name in module.formats if name in module._parameters)
    names = experts.names if (experts := float_experts(module)) else ()
    return tuple(name for name in names if module.get_parameter(name).dtype == torch.uint8)


def _packed_experts(model: nn.Module) -> dict[str, tuple[nn.Module, tuple[str, ...]]]:
    """By name, each module that has some, and the names of its packed parameters."""
    found = {name: (module, _packed_names(module)) for name, module in model.named_modules()}
    return {name: (module, names) for name, (module, names) in found.items() if names}


def _layers(model: nn.Module, locate: Locate) -> list[StoredLayer]:
    return [
        StoredLayer({n: locate(f"{key}.{n}", tuple(module._parameters[n].shape)) for n in names})  # type: ignore[union-attr]
        for key, (module, names) in _packed_experts(model).items()
    ]


def _top_k(model: Any, layers: list[StoredLayer]) -> int:
    """It only sets the minimum: a token's experts can pass through a single slot."""
    config = model.config.get_text_config()
    top_k = experts_per_token(config) or 1
    return min(top_k, *(layer.experts for layer in layers))


def _needs(model: nn.Module, layers: list[StoredLayer]) -> _Needs:
    experts = sum(layer.experts * layer.expert_bytes for layer in layers)
    least = least_bytes(layers, _top_k(model, layers))
    return _Needs(parameter_bytes(model) - experts, experts, least)


def _needs_when_whole(model: nn.Module) -> _Needs | None:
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


def _plan_store(model: Any, locate: Locate, budget: Amount, device: torch.device) -> ExpertStore:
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


def _make_streamed(model: nn.Module, store: ExpertStore) -> None:
    make_streamed((module for module, _ in _packed_experts(model).values()), store)


def stream_experts(model: Any, locate: Locate, budget: Amount, device: torch.device) -> None:
    """For a packed model on meta, before its other weights are read."""
    _make_streamed(model, _plan_store(model, locate, budget, device))


class StreamedCheckpoint:
    """Keeps a saved folder's experts from `from_pretrained`, and streams them instead."""

    def __init__(
        self,
        model: Any,
        files: Sequence[str],
        key_in_model: Callable[[str], str],
        budget: Amount,
        device: torch.device,
    ) -> None:
        """The model is on meta, and has its packed shapes."""
        if not files:
            raise ValueError("experts can be streamed from a folder, but not from a state dict")
        if is_distributed(model):
            raise ValueError("an expert budget cannot be combined with a distributed_config")
        locate = locate_in_safetensors(files, key_in_model)
        self._store = _plan_store(model, locate, budget, device)
        self._hidden = _packed_experts(model)
        # By key. No longer parameters to load, but the model's initialisation looks for them.
        self.outlines: dict[str, Any] = {}
        for key, (module, names) in self._hidden.items():
            for name in names:
                vars(module)[name] = self.outlines[f"{key}.{name}"] = module._parameters.pop(name)

    def restore_shapes(self) -> None:
        for module, names in self._hidden.values():
            module._parameters.update({name: vars(module).pop(name) for name in names})

    def finish(self, model: Any) -> None:
        """Once the layers have their packed classes."""
        _make_streamed(model, self._store)
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise ValueError("a model that streams its experts must be on one device")
        # On the file's mapped pages, a file that shrank would be a crash.
        for tensor in chain(model.parameters(), model.buffers()):
            if tensor.is_cpu:
                tensor.data = tensor.data.clone()


@dataclass(frozen=True)
class StreamingReport:
    """An expert counts once for each call of its layer, however many tokens chose it."""

    # What all the experts would take in memory, and what their slots do take.
    expert_bytes: int
    arena_bytes: int
    hits: int
    misses: int
    bytes_read: int

    @property
    def hit_rate(self) -> float:
        """0 until the model has run."""
        return self.hits / max(1, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.arena_bytes)} of {format_bytes(self.expert_bytes)} in memory, "
            f"{self.hit_rate:.1%} hit rate, {format_bytes(self.bytes_read)} read"
        )


def streaming_report(model: nn.Module, *, reset: bool = False) -> StreamingReport:
    """For a model with an `expert_budget`: since it was loaded, or since the last `reset`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if (store := find_store(model)) is None:
        raise ValueError("this model does not stream its experts; load it with an expert_budget")
    with store.lock:
        traffic = store.traffic
        counts = traffic.hits, traffic.misses, traffic.bytes_read
        if reset:
            traffic.hits = traffic.misses = traffic.bytes_read = 0
    return StreamingReport(whole_bytes(store.layers), store.arena_bytes, *counts)
