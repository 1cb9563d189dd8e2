"""Tools for finding out what a forward method computes.

The method runs on a twin of its module, on the CPU, whose children give made-up values. So the
weights, their rounding and the device can neither hide a difference nor cause one.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from .._base.text import first_line
from .._nn.packed_module import plain_settings
from .fused_module import Bystanders, unfused_class

# Three, so that a batch cannot unpack as a pair.
BATCH, TOKENS = 3, 2


class UnconfirmedError(Exception):
    """Says why a module is left alone."""


@contextmanager
def probing() -> Iterator[None]:
    """Any failure of the code under trial means that it is not what it looked like."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        try:
            yield
        except UnconfirmedError:
            raise
        except Exception as error:
            detail = first_line(error)
            raise UnconfirmedError(f"a trial raised {type(error).__name__}: {detail}") from error


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnconfirmedError(reason)


def noise(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


@lru_cache(maxsize=32)
def activations(seed: int, width: int) -> Tensor:
    """Tokens from tiny to huge, off centre, so that an epsilon, a clamp or a mean shows."""
    sizes = torch.logspace(-3, 3, BATCH * TOKENS, dtype=torch.float32, device="cpu")
    return (noise(seed, BATCH, TOKENS, width) + 0.5) * sizes.view(BATCH, TOKENS, 1)


def agree(found: Any, expected: Tensor) -> bool:
    """Token by token, to within a few roundings."""
    if not isinstance(found, Tensor):
        return False
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    bound = max(1e-5, 2 * torch.finfo(expected.dtype).eps)
    error = (found.float() - expected.float()).norm(dim=-1)
    return bool((error <= bound * expected.float().norm(dim=-1)).all())


def _hollow(module: nn.Module, training: bool) -> Any:
    """The module's class and plain attributes, without its hooks, tensors or children."""
    hollow = object.__new__(unfused_class(module))
    vars(hollow).update(vars(module))
    vars(hollow).pop("forward", None)
    nn.Module.__init__(hollow)
    # Whether a dropout is active is looked up on each call.
    hollow.training = training and type(module) is not nn.Dropout
    # Calls go straight here, past global hooks.
    vars(hollow)["_compiled_call_impl"] = hollow.forward
    return hollow


def twin(
    module: nn.Module, training: bool, probes: Mapping[str, Callable[..., Any]] | None = None
) -> Any:
    """A copy with random float32 parameters, in which `probes` answer for the named children."""
    made = _hollow(module, training)
    for seed, (name, value) in enumerate(module._parameters.items()):
        made._parameters[name] = None if value is None else noise(100 + seed, *value.shape)
    for name, buffer in module._buffers.items():
        made._buffers[name] = None if buffer is None else buffer.to("cpu", copy=True)
    for name, child in module._modules.items():
        if child is not None and probes and name in probes:
            made._modules[name] = _hollow(child, training)
            vars(made._modules[name]).update(forward=probes[name], _compiled_call_impl=probes[name])
        else:
            made._modules[name] = None if child is None else twin(child, training)
    return made


class Opaque:
    """An argument that can only be passed on."""

    def __bool__(self) -> bool:
        raise UnconfirmedError("it acts on arguments that are meant for attention")


class Probe:
    """Gives a fixed answer, and keeps what it was called with."""

    def __init__(self, answer: Tensor) -> None:
        self.answer = answer
        # Whether the answer comes first in a pair, as attention's does.
        self.is_paired = False
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append((args, kwargs))
        return (self.answer.clone(), None) if self.is_paired else self.answer.clone()

    def input(self) -> Any:
        """The argument of the only call, if there was just one of each."""
        if len(self.calls) != 1:
            return None
        args, kwargs = self.calls[0]
        return args[0] if len(args) == 1 and not kwargs else None


def has_tensors(module: nn.Module, recurse: bool = True) -> bool:
    return bool([*module.parameters(recurse), *module.buffers(recurse)])


def bystanders(module: nn.Module, parts: tuple[str, ...]) -> Bystanders:
    """The other children. A learned value that does nothing today may do something tomorrow."""
    require(not has_tensors(module, recurse=False), "it has parameters or buffers of its own")
    others = {n: c for n, c in module._modules.items() if c is not None and n not in parts}
    for name, child in others.items():
        require(not has_tensors(child), f"it has a further part, {name}")
    return tuple((name, type(child), plain_settings(child)) for name, child in others.items())
