"""Our kernels beside torch's own: the linear layer, the experts and the packed key-value cache."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._base.text import dtype_name
from .._device import device_for
from .._device.device import Run
from .._formats import FORMATS
from .._formats.kv_tables import check_head_size, gaussian_centroids, hadamard_rotation
from .._formats.samples import random_packed
from .._nn import QuantMoE
from .._ops.attention import kv_attention
from .._ops.cache import READ_BLOCK, PackedCache, kv_read
from .._ops.dense import linear
from .tables import Row
from .timing import read_rate, seconds_per_call

_INT4_GROUP = 32
_LEAST_ROUTINGS = 4
# These bound a round's length, and the size of its graph, when the data is tiny.
_MOST_WEIGHTS, _MOST_LAYERS, _MOST_CACHES = 4096, 64, 1025


@dataclass(frozen=True)
class Setup:
    device: torch.device
    # Of our activations.
    dtypes: Sequence[torch.dtype]
    # A contender reads this much before it meets the same data again, so no cache can hold it.
    rotated_bytes: int

    @cached_property
    def read_rate(self) -> float:
        return read_rate(self.device, 2 * self.rotated_bytes)

    def copies(self, size: int, most: int) -> int:
        return min(most, self.rotated_bytes // size + 1)


def _speed(size: float, seconds: float, best_rate: float | None = None) -> Row:
    """`size` is the bytes of weights or of cache that a call must read."""
    share = {} if best_rate is None else {"share_of_read_rate": size / seconds / best_rate}
    return {"microseconds": seconds * 1e6, "gb_per_s": size / seconds / 1e9, **share}


# A name, the activations' dtype, the weight's tensors, and their product with activations.
_Product = tuple[str, torch.dtype, list[Tensor], Callable[..., Tensor]]


def int4_takes(rows: int, width: int) -> bool:
    """Whether torch's int4 op accepts this shape on every device."""
    return rows % 16 == 0 and width % 128 == 0


def _int4(rows: int, width: int, device: torch.device) -> _Product:
    scales = 0.01 * torch.randn(width // _INT4_GROUP, rows, 2, device=device, dtype=torch.bfloat16)
    if device_for(device).is_gpu:
        codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8, device=device)
        packed, mm = torch._convert_weight_to_int4pack(codes, 8), torch._weight_int4pack_mm
    else:
        codes = torch.randint(16, (rows, width), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        mm = torch._weight_int4pack_mm_for_cpu
    return "torch int4", torch.bfloat16, [packed, scales], lambda x, w, s: mm(x, w, _INT4_GROUP, s)


def _products(setup: Setup, shape: tuple[int, int], formats: Sequence[str]) -> Iterator[_Product]:
    """The baseline comes first."""
    weight = 0.02 * torch.randn(shape, device=setup.device, dtype=torch.bfloat16)
    yield "torch bf16", torch.bfloat16, [weight], F.linear
    if not device_for(setup.device).is_gpu:
        yield "torch float32", torch.float32, [weight.float()], F.linear
    if int4_takes(*shape):
        yield _int4(*shape, setup.device)
    for format in formats:
        packed = random_packed(FORMATS[format], shape, setup.device)
        for dtype in setup.dtypes:
            yield f"metalq {format}", dtype, [packed], partial(linear, format=format)


def bench_linear(
    setup: Setup, shape: tuple[int, int], token_counts: Sequence[int], formats: Sequence[str]
) -> list[Row]:
    (rows, width), rate, results = shape, setup.read_rate, []
    baseline: dict[int, float] = {}
    for name, dtype, weight, multiply in _products(setup, shape, formats):
        size = sum(part.nbytes for part in weight)
        count = setup.copies(size, _MOST_WEIGHTS)
        copies = [[part.clone() for part in weight] for _ in range(count)]
        for tokens in token_counts:
            x = torch.randn(tokens, width, device=setup.device, dtype=dtype)
            seconds = seconds_per_call([partial(multiply, x, *c) for c in copies], setup.device)
            case = {"rows": rows, "width": width, "tokens": tokens, "kernel": name}
            speed = {"dtype": dtype_name(dtype), **_speed(size, seconds, rate)}
            speedup = baseline.setdefault(tokens, seconds) / seconds
            results.append({**case, **speed, "speedup_over_bf16": speedup})
    return sorted(results, key=itemgetter("tokens"))


class MoeShape(NamedTuple):
    experts: int = 128
    hidden: int = 2048
    intermediate: int = 768
    top_k: int = 8

    def describe(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self._asdict().items())

    def random_layer(self, format: str, device: torch.device) -> QuantMoE:
        experts, hidden, inner, _ = self
        layer = QuantMoE(experts, hidden, inner, format=format, device=device)
        for name, size in (("gate_up_proj", (2 * inner, hidden)), ("down_proj", (hidden, inner))):
            packed = random_packed(FORMATS[format], (experts, *size), device)
            layer.load_state_dict({name: packed}, strict=False)
        return layer

    def random_routing(
        self, tokens: int, device: torch.device, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A layer's arguments: the activations, and each token's experts and their weights."""
        weights, ids = torch.randn(tokens, self.experts).softmax(-1).topk(self.top_k)
        x = torch.randn(tokens, self.hidden)
        return x.to(device, dtype), ids.to(device), weights.to(device, dtype)


def _bare_products(layer: nn.Module, x: Tensor, ids: Tensor, _: Tensor) -> Run:
    """The sort before them and the weighted sum after them are left out of the time."""
    gate_up, down = layer.get_parameter("gate_up_proj").mT, layer.get_parameter("down_proj").mT
    in_order, order = ids.flatten().cpu().sort()
    ends = in_order.bincount(minlength=len(down)).cumsum(0).to(down.device, torch.int32)
    rows = x[order.to(down.device) // ids.shape[1]]

    def call() -> Tensor:
        gate, up = torch._grouped_mm(rows, gate_up, ends).chunk(2, dim=-1)
        return torch._grouped_mm(F.silu(gate) * up, down, ends)

    return call


def _expert_layers(
    setup: Setup, shape: MoeShape, formats: Sequence[str]
) -> Iterator[tuple[str, torch.dtype, nn.Module, Callable[..., Run]]]:
    """The baseline comes first. Each has a function that binds a layer to a routing."""
    from .._hf.random_models import float_experts_module

    experts, hidden, inner, _ = shape
    gate_up, down = (
        torch.randn(experts, *size, device=setup.device, dtype=torch.bfloat16).mul_(0.02)
        for size in ((2 * inner, hidden), (hidden, inner))
    )
    theirs = float_experts_module(gate_up, down)
    yield "transformers bf16", torch.bfloat16, theirs, partial
    # torch has no grouped product there.
    if setup.device.type != "mps":
        yield "_grouped_mm alone", torch.bfloat16, theirs, _bare_products
    for format in formats:
        ours = shape.random_layer(format, setup.device)
        for dtype in setup.dtypes:
            yield f"metalq {format}", dtype, ours, partial


def bench_moe(
    setup: Setup, shape: MoeShape, token_counts: Sequence[int], formats: Sequence[str]
) -> list[Row]:
    results = []
    baseline: dict[int, float] = {}
    for name, dtype, layer, bind in _expert_layers(setup, shape, formats):
        size = sum(parameter.nbytes for parameter in layer.parameters())
        count = setup.copies(size, _MOST_LAYERS)
        layers = [layer, *(copy.deepcopy(layer) for _ in range(count - 1))]
        for tokens in token_counts:
            # Every contender gets the same routings, and enough of them to reach all the experts.
            torch.manual_seed(tokens)
            rounds = max(_LEAST_ROUTINGS, count, count * shape.experts // (tokens * shape.top_k))
            routings = [shape.random_routing(tokens, setup.device, dtype) for _ in range(rounds)]
            calls = [bind(own, *routing) for own, routing in zip(cycle(layers), routings)]
            seconds = seconds_per_call(calls, setup.device)
            chosen = sum(len(ids.cpu().unique()) for _, ids, _ in routings) / rounds
            case = {"tokens": tokens, "kernel": name, "dtype": dtype_name(dtype)}
            speed = _speed(size * chosen / shape.experts, seconds)
            speedup = baseline.setdefault(tokens, seconds) / seconds
            results.append({**case, **speed, "speedup_over_transformers": speedup})
    return sorted(results, key=itemgetter("tokens"))


@dataclass(frozen=True)
class KvShape:
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    key_bits: int = 8
    value_bits: int = 4

    def __post_init__(self) -> None:
        check_head_size(self.head_dim)
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} key heads")

    def describe(self, dtype: torch.dtype) -> str:
        return (
            f"One decoding step in {dtype_name(dtype)}, with {self.heads} query and "
            f"{self.kv_heads} key heads of {self.head_dim}"
        )

    def random_cache(self, tokens: int, device: torch.device) -> PackedCache:
        """A full cache of random codes, at scales that make keys and values about unit normal."""
        slots, size = (1, self.kv_heads, tokens), self.head_dim
        widths = (self.key_bits, self.value_bits)
        keys, values = (
            torch.randint(256, (*slots, size * bits // 8), dtype=torch.uint8, device=device)
            for bits in widths
        )
        steps = torch.tensor([1 / 74 if bits == 8 else 2 / 3 for bits in widths], device=device)
        return PackedCache(
            key_codes=keys,
            value_codes=values,
            scales=steps * (0.5 + torch.rand(*slots, 2, device=device)),
            length=torch.tensor([tokens], device=device),
            rotation=hadamard_rotation(size).to(device),
            centroids=gaussian_centroids().to(device),
            key_mean=torch.zeros(1, self.kv_heads, size, device=device),
            key_gain=torch.ones(1, self.kv_heads, size, device=device),
        )


def bench_read(setup: Setup, head_dim: int) -> list[Row]:
    """A sequential read of float16, and a gather from as many bytes of 4-bit codes."""
    best, size = setup.read_rate, 2 * setup.rotated_bytes

    def timed(kernel: str, block: Tensor, table: Tensor | None) -> Row:
        rows = block.to(setup.device).repeat(size // block.nbytes + 1, 1)
        seconds = seconds_per_call([partial(kv_read, rows, table)], setup.device)
        rate = rows.nbytes / seconds
        values = {"kernel": kernel, "values_per_s": len(rows) * head_dim / seconds}
        return {**values, "gb_per_s": rate / 1e9, "share_of_read_rate": rate / best}

    nibbles = torch.randint(256, (READ_BLOCK, head_dim // 2), dtype=torch.uint8)
    table = gaussian_centroids()[:, None] * (0.5 + torch.rand(head_dim))
    return [
        timed("float16 in order", torch.randn(READ_BLOCK, head_dim).half(), None),
        timed(f"nibbles, [16, {head_dim}] table", nibbles, table.to(setup.device)),
    ]


def grouped_sdpa(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)


def folded_sdpa(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """A group's heads take the place of tokens, so that they share each read."""
    folded = queries.view(*keys.shape[:2], -1, keys.shape[-1])
    return F.scaled_dot_product_attention(folded, keys, values)


def bench_attention(setup: Setup, shape: KvShape, tokens: int) -> list[Row]:
    """One decoding step over a cache of this many tokens."""
    rate, device, dtype, width = setup.read_rate, setup.device, setup.dtypes[0], shape.head_dim

    def timed(kernel: str, attend: Callable[..., Tensor], stored: Sequence[Tensor]) -> Row:
        size = sum(part.nbytes for part in stored)
        spares = setup.copies(size, _MOST_CACHES) - 1
        copies = [stored, *([part.clone() for part in stored] for _ in range(spares))]
        seconds = seconds_per_call([partial(attend, *c) for c in copies], device)
        case = {"tokens": tokens, "kernel": kernel, "dtype": dtype_name(dtype)}
        return {**case, "cache_bytes": size, **_speed(size, seconds, rate)}

    queries = torch.randn(1, shape.heads, 1, width, device=device, dtype=dtype)
    floats = torch.randn(2, 1, shape.kv_heads, tokens, width, device=device, dtype=dtype).unbind()
    rows = [
        timed("SDPA enable_gqa", partial(grouped_sdpa, queries), floats),
        timed("SDPA folded", partial(folded_sdpa, queries), floats),
    ]
    best_sdpa = min(row["microseconds"] for row in rows)
    cache = shape.random_cache(tokens, device)
    others = (*cache[3:], queries, None, width**-0.5, 0, 0.0)
    name = f"metalq {shape.key_bits},{shape.value_bits}"
    rows.append(timed(name, lambda *stored: kv_attention(*stored, *others), cache[:3]))
    return [{**row, "speedup_over_sdpa": best_sdpa / row["microseconds"]} for row in rows]
