"""Runs a layer whose experts come a few at a time, with the bits that the resident layer gives."""

from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .. import _ops
from .._plan import chunk_tokens
from .moe import QuantMoE


class Wave(NamedTuple):
    # int32 [E] on the device: each expert's slot in this wave's buffer, or -1.
    slots: Tensor
    # By packed parameter name: uint8 [slots, rows, row_bytes], a strided view into one buffer.
    weights: Mapping[str, Tensor]


Waves = Callable[[Tensor], Iterator[Wave]]


def run_in_waves(layer: QuantMoE, x: Tensor, ids: Tensor, weights: Tensor, waves: Waves) -> Tensor:
    """What the layer gives when it is resident. Of its packed parameters only shapes are read.

    `waves` is called with each chunk's ids, and must put every expert that they name in exactly one
    wave; a token whose expert is in none gets NaN. All of a wave's work is enqueued before the next
    is asked for.
    """
    if torch.compiler.is_compiling():
        eager: Callable[..., Tensor] = torch.compiler.disable(run_in_waves)
        return eager(layer, x, ids, weights, waves)
    if x.dim() > 2 and ids.shape[:-1] == x.shape[:-1]:
        x_rows, ids, weights = (t.flatten(0, -2) for t in (x, ids, weights))
        return run_in_waves(layer, x_rows, ids, weights, waves).view(x.shape)
    if ids.dim() != 2 or x.shape != (ids.shape[0], layer._packed("down_proj").shape[1]):
        raise ValueError(
            f"x must have shape [tokens, {layer._packed('down_proj').shape[1]}] and expert_ids "
            f"[tokens, k], got {list(x.shape)} and {list(ids.shape)}"
        )
    _ops.check_routing_weights(weights, ids)
    if torch.is_grad_enabled():
        inputs = [t for t in (x, weights, *layer.parameters()) if t.requires_grad]
        if inputs:
            y: Tensor = _WithoutGradient.apply(  # type: ignore[no-untyped-call]
                lambda: run_in_waves(layer, x, ids, weights, waves), *inputs
            )
            return y
    if ids.numel() == 0:
        return x.new_zeros(x.shape)
    if layer._fused_activation is None:
        return layer._unfused_in_chunks(
            x, ids, weights, lambda x, ids: _own_gate(layer, x, ids, waves)
        )
    return _fused_in_chunks(layer, x, ids, weights, waves)


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and refuses the backward pass."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError(
            "experts that are streamed have no gradient; to train, load the model without "
            "expert_budget"
        )


def _for_each(waves: Iterator[Wave], experts: int, run: Callable[[Wave], object]) -> None:
    try:
        for wave in waves:
            if wave.slots.shape != (experts,):
                raise ValueError(
                    f"the slot table must have shape [{experts}], got {list(wave.slots.shape)}"
                )
            run(wave)
    finally:
        # After an error its clean-up must not wait until the traceback is dropped.
        if isinstance(waves, GeneratorType):
            waves.close()


def _fused_in_chunks(
    layer: QuantMoE, x: Tensor, ids: Tensor, weights: Tensor, waves: Waves
) -> Tensor:
    formats, dtype = layer._formats, _ops.entry_dtype(x)
    experts, hidden, _ = layer._packed("down_proj").shape
    tokens, top_k = ids.shape

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        results = x.new_full((*ids.shape, hidden), torch.nan, dtype=dtype)
        _for_each(
            *(waves(ids), experts),
            lambda wave: _ops.moe_wave(
                *(results, x, ids, wave.slots),
                *(wave.weights["gate_up_proj"], formats["gate_up_proj"]),
                *(wave.weights["down_proj"], formats["down_proj"]),
                *(layer._fused_activation, tokens),
            ),
        )
        y: Tensor = _ops.moe_combine(results, ids, weights, experts, x.dtype)
        return y

    inner = layer._packed("gate_up_proj").shape[1] // 2
    step = chunk_tokens(tokens, top_k, (inner + hidden) * dtype.itemsize)
    if step == tokens:
        return run(x, ids, weights)
    chunks = zip(x.split(step), ids.split(step), weights.split(step), strict=True)
    return torch.cat([run(*chunk) for chunk in chunks])


def _own_gate(layer: QuantMoE, x: Tensor, ids: Tensor, waves: Waves) -> Tensor:
    """A row for each entry."""
    experts, hidden, _ = layer._packed("down_proj").shape
    first = layer._first_name
    before_gate = x.new_zeros(*ids.shape, layer._packed(first).shape[1])
    results = x.new_full((*ids.shape, hidden), torch.nan)
    results.masked_fill_(((ids < 0) | (ids >= experts))[..., None], 0)

    def project(name: str, out: Tensor, x: Tensor, wave: Wave) -> None:
        weight = (wave.weights[name], layer._formats[name], layer._bias(name, x.dtype))
        _ops.grouped_wave(out, x, ids, wave.slots, *weight)

    def run(wave: Wave) -> None:
        project(first, before_gate, x, wave)
        # On every row: a vectorised function's bits may depend on where in a tensor a value is.
        project("down_proj", results, layer._activated(before_gate), wave)

    _for_each(waves(ids), experts, run)
    return results.flatten(0, 1)
