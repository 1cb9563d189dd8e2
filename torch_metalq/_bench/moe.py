"""QuantMoE beside transformers' bfloat16 experts, and beside the bare grouped products in them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._formats import FORMATS
from .._formats.samples import random_packed
from .._nn import QuantMoE
from .timing import Call, seconds_per_call

_TRANSFORMERS = "transformers bf16"
_MOST_COPIES = 64
_LEAST_ROUTINGS = 4


class MoeShape(NamedTuple):
    experts: int
    hidden: int
    intermediate: int
    top_k: int


@dataclass(frozen=True)
class MoeResult:
    tokens: int
    kernel: str
    dtype: str
    microseconds: float
    # Of the chosen experts' bytes alone.
    gb_per_s: float
    speedup_over_transformers: float


class _Routing(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


class _Contender(NamedTuple):
    name: str
    dtype: torch.dtype
    layer: nn.Module
    prepare: Callable[[nn.Module, _Routing], Call]


def _whole_layer(layer: nn.Module, routing: _Routing) -> Call:
    return partial(layer, *routing)


def _bare_products(layer: nn.Module, routing: _Routing) -> Call:
    """The sort before them and the weighted sum after them are left out of the time."""
    gate_up, down = layer.get_parameter("gate_up_proj").mT, layer.get_parameter("down_proj").mT
    ids, order = routing.ids.flatten().cpu().sort()
    ends = ids.bincount(minlength=len(down)).cumsum(0).to(down.device, torch.int32)
    rows = routing.x[order.to(down.device) // routing.ids.shape[1]]

    def call() -> Tensor:
        gate, up = torch._grouped_mm(rows, gate_up, ends).chunk(2, dim=-1)
        return torch._grouped_mm(F.silu(gate) * up, down, ends)

    return call


def _contenders(
    shape: MoeShape, formats: Sequence[str], dtypes: Sequence[torch.dtype], device: torch.device
) -> Iterator[_Contender]:
    from .._hf.experts import float_experts_module

    experts, hidden, inner, _ = shape
    gate_up, down = (
        torch.randn(experts, *size, device=device, dtype=torch.bfloat16).mul_(0.02)
        for size in ((2 * inner, hidden), (hidden, inner))
    )
    theirs = float_experts_module(gate_up, down)
    yield _Contender(_TRANSFORMERS, torch.bfloat16, theirs, _whole_layer)
    if device.type != "mps":
        yield _Contender("_grouped_mm alone", torch.bfloat16, theirs, _bare_products)
    for format in formats:
        ours = QuantMoE(experts, hidden, inner, format=format, device=device)
        for name, matrix in (("gate_up_proj", gate_up), ("down_proj", down)):
            packed = random_packed(FORMATS[format], matrix.shape, device)
            ours.load_state_dict({name: packed}, strict=False)
        for dtype in dtypes:
            yield _Contender(f"metalq {format}", dtype, ours, _whole_layer)


def _random_routing(shape: MoeShape, tokens: int) -> _Routing:
    weights, ids = torch.randn(tokens, shape.experts).softmax(-1).topk(shape.top_k)
    return _Routing(torch.randn(tokens, shape.hidden), ids, weights)


def bench_moe(
    shape: MoeShape,
    token_counts: Sequence[int],
    formats: Sequence[str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    rotated_bytes: int,
) -> list[MoeResult]:
    """Each contender reads about `rotated_bytes` of weights before it meets the same ones again."""
    results = []
    baseline: dict[int, float] = {}
    for name, own_dtype, layer, prepare in _contenders(shape, formats, dtypes, device):
        size = sum(parameter.nbytes for parameter in layer.parameters())
        count = min(_MOST_COPIES, rotated_bytes // size + 1)
        layers = [layer, *(copy.deepcopy(layer) for _ in range(count - 1))]
        for tokens in token_counts:
            # Every contender gets the same routings, and enough of them to reach all the experts.
            torch.manual_seed(tokens)
            rounds = max(_LEAST_ROUTINGS, count, count * shape.experts // (tokens * shape.top_k))
            routings = [_random_routing(shape, tokens) for _ in range(rounds)]
            calls = [
                prepare(
                    own,
                    _Routing(
                        x.to(device, own_dtype), ids.to(device), weights.to(device, own_dtype)
                    ),
                )
                for own, (x, ids, weights) in zip(cycle(layers), routings)
            ]
            seconds = seconds_per_call(calls, device)
            chosen = sum(len(routing.ids.unique()) for routing in routings) / rounds
            results.append(
                MoeResult(
                    tokens=tokens,
                    kernel=name,
                    dtype=str(own_dtype).removeprefix("torch."),
                    microseconds=seconds * 1e6,
                    gb_per_s=size * chosen / shape.experts / seconds / 1e9,
                    speedup_over_transformers=baseline.setdefault(tokens, seconds) / seconds,
                )
            )
    return sorted(results, key=lambda result: result.tokens)
