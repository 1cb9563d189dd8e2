"""Gated delta nets: three launches between the projections, for a token or a prompt.

transformers' own code takes hundreds, so packing a model fuses these without being asked. That code
still runs for gradients, and for a cache that keeps its past states.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._nn import QuantLinear
from .._ops.checks import FLOAT_DTYPES
from .._ops.dense import linear
from .._ops.gated_delta import gated_delta
from .._ops.gated_norm import gated_norm
from .._ops.short_conv import short_conv
from .fused_module import FusedModule, has_global_hooks, is_watched

# The projections of Qwen3.5; and those of Qwen3-Next, in which each key head has its rows together.
APART = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
INTERLEAVED = ("in_proj_qkvz", "in_proj_ba")
# With any of these, a row of the batch holds several sequences.
_BOUNDARIES = ("cu_seq_lens_q", "seq_idx")

# The convolution's and the delta rule's.
States = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class DeltaNetPlan:
    forward: Callable[..., Any]
    inputs: tuple[str, ...]
    cache_name: str
    activation: str


def projected(net: Any, inputs: tuple[str, ...], x: Tensor) -> tuple[Tensor, ...]:
    """The convolution's input, the norm's gate, and the delta rule's strength and decay."""
    results = [net._modules[name](x) for name in inputs]
    heads = (net.num_k_heads, net.num_v_heads // net.num_k_heads)
    if inputs == APART:
        qkv, gate, strength, decay = results
        strength, decay = (gates.view(*x.shape[:2], *heads) for gates in (strength, decay))
    else:
        vectors, gates = (rows.view(*x.shape[:2], heads[0], -1) for rows in results)
        widths = [net.head_k_dim] * 2 + [heads[1] * net.head_v_dim] * 2
        *parts, gate = vectors.split(widths, dim=-1)
        qkv = torch.cat([part.flatten(2) for part in parts], dim=-1)
        strength, decay = gates.chunk(2, dim=-1)
    return qkv, gate.reshape(-1, *heads, net.head_v_dim), strength, decay


def empty_states(net: Any, x: Tensor) -> States:
    channels, _, taps = net.conv1d.weight.shape
    heads = (net.num_v_heads, net.head_k_dim, net.head_v_dim)
    return x.new_zeros(len(x), channels, taps), x.new_zeros(len(x), *heads, dtype=torch.float32)


def mixed(
    net: Any,
    projections: tuple[Tensor, ...],
    states: States,
    operators: tuple[Callable[..., Tensor], ...] = (short_conv, gated_delta, gated_norm),
    tiled: bool = False,
) -> Tensor:
    """What the output projection is given. The states move on in place."""
    (qkv, gate, strength, decay), (convolve, scan, normalise) = projections, operators
    conv, norm = net._modules["conv1d"], net._modules["norm"]
    convolved = convolve(qkv, states[0], conv.weight, conv.bias, True)
    y = scan(convolved, states[1], decay, strength, net.A_log, net.dt_bias)
    y = y.view(gate.shape)
    if tiled:
        y, gate = y.transpose(1, 2), gate.transpose(1, 2)
    y = normalise(y, gate, norm.weight, norm.variance_epsilon, False)
    return y.view(*qkv.shape[:2], -1)


def _would_tile(output: Any, heads: tuple[int, ...]) -> bool:
    """Whether it only reorders these heads and multiplies. The norm can reorder at no cost."""
    is_plain = type(output) is QuantLinear and not is_watched(output)
    return is_plain and output._tiled_as == heads and output.bias is None


def _holds_latest_state(cache: Any, index: int) -> bool:
    """False for a cache of the wrong kind too, which the module's own code then reports."""
    is_there = not cache.offloading and index < len(cache.layers)
    return is_there and not getattr(cache.layers[index], "record_past", True)


def _kept_states(cache: Any, index: int) -> States | None:
    if cache is None or not cache.has_previous_state(index, state_idx=0):
        return None
    layer = cache.layers[index]
    return layer.conv_states[0], layer.recurrent_states[0]


class FusedDeltaNet(FusedModule):
    def _is_as_confirmed(self: Any) -> bool:
        children = self._modules
        return (
            self._unfused.forward is self._plan.forward
            and self.activation == self._plan.activation
            and self.A_log.dtype == self.dt_bias.dtype
            and not (is_watched(children["conv1d"]) or is_watched(children["norm"]))
            and not has_global_hooks()
        )

    def _serves(self: Any, x: Tensor, cache: Any, arguments: Mapping[str, Any]) -> bool:
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters())):
            return False
        if cache is not None and not _holds_latest_state(cache, self.layer_idx):
            return False
        children = self._modules
        return (
            x.dtype == children["conv1d"].weight.dtype == children["norm"].weight.dtype
            and x.dtype in FLOAT_DTYPES
            and x.numel() > 0
            and not torch.is_autocast_enabled(x.device.type)
            and all(arguments.get(name) is None for name in _BOUNDARIES)
            and self._is_as_confirmed()
        )

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        plan, x, index = self._plan, hidden_states, self.layer_idx
        # The name that newer releases have deprecated may still be in use.
        cache: Any = kwargs.get(plan.cache_name, kwargs.get("cache_params"))
        if args or not self._serves(x, cache, kwargs):
            return self._unfused.forward(self, x, *args, **kwargs)
        kept = _kept_states(cache, index)
        if kept and not (
            (kept[0].dtype, kept[1].dtype) == (x.dtype, torch.float32)
            and all(state.is_contiguous() for state in kept)
        ):
            return self._unfused.forward(self, x, **kwargs)

        if (mask := kwargs.get("attention_mask")) is not None:
            x = (x * mask[:, :, None]).to(x.dtype)
        projections, states = projected(self, plan.inputs, x), kept or empty_states(self, x)
        output = self._modules["out_proj"]
        tiled = _would_tile(output, projections[1].shape[1:3])
        y = mixed(self, projections, states, tiled=tiled)
        if kept:
            # Only newer releases count a recurrent layer's tokens.
            count = getattr(cache.layers[index], "cumulative_length_linear", None)
            if count is not None:
                count.add_(x.shape[1])
        elif cache is not None:
            cache.update_conv_state(projections[0].mT, index, conv_kernel_size=states[0].shape[2])
            cache.update_recurrent_state(states[1], index)
        return linear(y, output.packed, output._formats["weight"]) if tiled else output(y)


def inputs_of(module: nn.Module) -> tuple[str, ...] | None:
    return next((n for n in (APART, INTERLEAVED) if module._modules.keys() >= set(n)), None)


def looks_like_delta_net(module: nn.Module) -> bool:
    return "A_log" in module._parameters and inputs_of(module) is not None
