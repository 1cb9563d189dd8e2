"""Calls a compiled graph again on the same tensors, as a CUDA graph does, but on the CPU.

Checking dynamo's guards and gathering the weights is a tenth of a small model's step.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Each graph that ran, with its arguments and its results.
_calls: ContextVar[list[tuple[Any, Any, Any]] | None] = ContextVar("calls", default=None)


@dataclass(frozen=True)
class RecordingBackend:
    backend: Any
    options: dict[str, Any] | None

    def __call__(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        if self.backend == "inductor":
            # This takes seconds to import.
            from torch._inductor.compile_fx import compile_fx

            compiled: Any = compile_fx(graph, inputs, config_patches=self.options)
        else:
            compiled = torch._dynamo.lookup_backend(self.backend)(graph, inputs)

        def run(*arguments: Any) -> Any:
            results = compiled(*arguments)
            if (calls := _calls.get()) is not None:
                calls.append((compiled, arguments, results))
            return results

        return run


def has_hooks(model: torch.nn.Module) -> bool:
    """What a hook does in Python is outside the graph, so a replay would leave it out."""
    return torch.nn.modules.module._has_any_global_hook() or any(
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        for module in model.modules()
    )


def record(step: Callable[[], Tensor], tokens: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
    """The step's logits, and a way to take the next step while no input changes its shape."""
    calls: list[tuple[Any, Any, Any]] = []
    previous = _calls.set(calls)
    try:
        logits = step()
    finally:
        _calls.reset(previous)
    # Only if one graph went all the way from the tokens to the logits.
    if len(calls) == 1:
        graph, arguments, results = calls[0]
        places = [i for i, result in enumerate(results) if result is logits]
        if places and any(argument is tokens for argument in arguments):
            return logits, lambda: graph(*arguments)[places[0]]
    return logits, step
