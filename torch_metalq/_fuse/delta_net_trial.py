"""Confirms that a module is a gated delta net, by running its own code beside the references."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn

from .._nn.packed_module import plain_settings
from .._ops.gated_delta import GatedDelta
from .._ops.gated_norm import GatedNorm
from .._ops.operator import Operator
from .._ops.short_conv import ShortConv
from .delta_net import DeltaNetPlan, empty_states, inputs_of, mixed, projected
from .probes import Probe, noise, require, twin

_OTHER = "it is not a plain gated delta net"
# More than a convolution has taps, so that each tap shows.
_TOKENS = 9
# transformers solves for a chunk of tokens at once, which rounds otherwise than one after another.
_MOST_ERROR = 1e-3

# By all that a trial depends on, since a model has dozens of layers that are alike.
_confirmed: dict[object, DeltaNetPlan] = {}


class _EmptyCache:
    """Answers as transformers' does before a prompt, and keeps what it is given."""

    def __init__(self) -> None:
        self.given: dict[tuple[str, int, int], Tensor] = {}

    def _nothing(self, *_: Any, **__: Any) -> None:
        return None

    has_previous_state = get_conv_state = get_recurrent_state = _nothing

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_conv_state(self, x: Tensor, layer: int, state_idx: int = 0, **_: Any) -> Tensor:
        return self.given.setdefault(("conv", layer, state_idx), x)

    def update_recurrent_state(self, state: Tensor, layer: int, state_idx: int = 0) -> Tensor:
        return self.given.setdefault(("recurrent", layer, state_idx), state)


@contextmanager
def _without_advice() -> Iterator[None]:
    """transformers would say that slow code is running, of which a trial is the only use."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "falling back to its reference" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _by_reference(operator: Callable[..., Operator], *arguments: Any) -> Tensor:
    call = operator(*arguments)
    call.check()
    return call.reference()


_REFERENCES = tuple(partial(_by_reference, op) for op in (ShortConv, GatedDelta, GatedNorm))


def _is_close(found: Any, expected: Tensor) -> bool:
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= _MOST_ERROR * expected.norm())


def _try(net: Any, plan: DeltaNetPlan) -> None:
    rows = {name: net._modules[name].out_features for name in (*plan.inputs, "out_proj")}
    probes = {name: Probe(noise(i, 1, _TOKENS, n)) for i, (name, n) in enumerate(rows.items())}
    copy, cache = twin(net, training=False, probes=probes), _EmptyCache()
    # Large, to see that the attribute is what the norm reads.
    copy.norm.variance_epsilon = 0.01
    x, mask = noise(9, 1, _TOKENS, rows["out_proj"]), noise(10, 1, _TOKENS) > 0
    y = copy(x.clone(), attention_mask=mask, **{plan.cache_name: cache})
    require(all(_is_close(probes[n].input(), x * mask[..., None]) for n in plan.inputs), _OTHER)
    require(_is_close(y, probes["out_proj"].answer), _OTHER)

    projections, states = projected(copy, plan.inputs, x), empty_states(copy, x)
    expected = mixed(copy, projections, states, _REFERENCES)
    require(_is_close(probes["out_proj"].input(), expected), _OTHER)
    kept = {
        ("conv", net.layer_idx, 0): projections[0].mT,
        ("recurrent", net.layer_idx, 0): states[1],
    }
    is_alike = all(_is_close(cache.given.get(key), state) for key, state in kept.items())
    require(is_alike and len(cache.given) == len(kept), "it keeps its state in another way")


def _description(module: nn.Module) -> object:
    settings = tuple(pair for pair in plain_settings(module) if pair[0] != "layer_idx")
    shapes = tuple((name, p.shape) for name, p in module.named_parameters(recurse=False))
    return type(module), type(module).forward, settings, shapes


def confirm_delta_net(net: Any) -> DeltaNetPlan:
    inputs, forward = inputs_of(net), type(net).forward
    assert inputs is not None
    require(net._modules.keys() == {*inputs, "conv1d", "norm", "out_proj"}, _OTHER)
    require(net._parameters.keys() == {"A_log", "dt_bias"} and not net._buffers, _OTHER)
    key = (inputs, *map(_description, (net, net.conv1d, net.norm)))
    if key not in _confirmed:
        cache_name = "cache" if "cache" in signature(forward).parameters else "cache_params"
        plan = DeltaNetPlan(forward, inputs, cache_name, net.activation)
        with _without_advice():
            _try(net, plan)
        _confirmed[key] = plan
    return _confirmed[key]
