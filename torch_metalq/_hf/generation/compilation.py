"""Compiles a model's decoding step once, and keeps it for as long as the model lives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.exc import TorchDynamoException

from .replay import RecordingBackend

Forward = Callable[..., Any]

# Starting threads costs more than a loop of fewer steps than this for each.
_CPU_OPTIONS = {"cpp.min_chunk_size": 8192}

# By model: what was asked for, and the result.
_kept: WeakKeyDictionary[Any, tuple[object, Forward]] = WeakKeyDictionary()
_serial_numbers = count()


class CompilationError(RuntimeError):
    def __init__(self, device: torch.device, cause: BaseException) -> None:
        cause = getattr(cause, "inner_exception", cause)
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        self.problem = f"torch.compile failed on this model's step on {device.type}: {reason}"
        super().__init__(f"{self.problem}\nPass disable_compile=True to generate without it.")


@contextmanager
def explaining_failure(device: torch.device) -> Iterator[None]:
    try:
        yield
    except TorchDynamoException as error:
        raise CompilationError(device, error) from error


def _settings(device: torch.device, config: Any) -> dict[str, Any]:
    given = {} if config is None else vars(config)
    settings = {name: given[name] for name in ("fullgraph", "dynamic", "backend") if name in given}
    if settings.get("backend", "inductor") != "inductor":
        return settings
    # Every mode's switch for CUDA graphs means nothing elsewhere.
    options = dict(
        torch._inductor.list_mode_options(given.get("mode", "reduce-overhead") or "default")
    )
    if device.type != "cuda":
        options.pop("triton.cudagraphs", None)
    # Checking the shape of each weight and result costs as much as a small kernel.
    options |= {"size_asserts": False, "alignment_asserts": False}
    if device.type == "cpu":
        options |= _CPU_OPTIONS
    return settings | {"options": options | (given.get("options") or {})}


def _own_copy(function: Any) -> Forward:
    """Dynamo files graphs under a function's code and name, and allows each only a few."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial_numbers)}")
    return FunctionType(code, function.__globals__)


def compiled_for(model: Any, forward: Forward, config: Any) -> Forward:
    """`config` is a CompileConfig, or None. Guards notice if the model has changed since."""
    settings = _settings(model.device, config)
    if model not in _kept or _kept[model][0] != (forward, settings):
        given = dict(settings)
        if model.device.type == "cpu":
            backend = given.get("backend", "inductor")
            given["backend"] = RecordingBackend(backend, given.pop("options", None))
        _kept[model] = (forward, settings), torch.compile(_own_copy(forward), **given)
    return _kept[model][1]
