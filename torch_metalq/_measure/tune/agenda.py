"""The products that a packed model runs, and which of them to time first."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._device.candidates import TOKEN_RANGES, TokenRange
from ..._device.tuned_file import TunedTable
from ..._device.vendor_matmul import vendor_serves
from ..._formats import FORMATS
from ..._nn import QuantLinear, QuantMoE
from ..._nn.float_experts import experts_per_token, takes_every_token
from ..._plan.launch import GROUP_VALUES
from ..._plan.problem import Matrix, Product
from ..._plan.profiles import Profile
from ..subject import SHAPES

_COMMON_SHAPES = ("llama-3-8b", "llama-3.2-1b", "granite-3.1-1b-a400m")
# A guess at how much each range matters, by its most tokens: decoding, then prompts, then batches.
_RANGE_WEIGHTS = {1: 100, 512: 8, 128: 6, 32: 6, 256: 5, 64: 5, 1024: 4, 16: 4, 4: 3, 8: 3}
_OTHER_RANGES_WEIGHT = 2
_ROLE_WEIGHTS = {"layer": 1.0, "head": 1.0, "unfused": 0.2}
# Generation gives the head one token a sequence.
_MOST_HEAD_TOKENS = 32


class Demand(NamedTuple):
    product: Product
    # In one forward pass.
    calls: int
    # "layer"; "unfused", for a part of a product that `fuse` joins; or "head".
    role: str


def _matrix(module: Any, name: str = "weight") -> Matrix:
    format, (*_, rows, row_bytes) = FORMATS[module._formats[name]], module._packed(name).shape
    return Matrix(format, rows, format.row_width(row_bytes))


def _joint(module: nn.Module) -> tuple[str, tuple[Matrix, ...], list[nn.Module]] | None:
    """The kind and matrices of the product that `fuse` would make here, and its layers."""
    children = {n: child for n, child in module.named_children() if isinstance(child, QuantLinear)}
    for kind, last, names in (
        ("qkv", "o_proj", ("q_proj", "k_proj", "v_proj")),
        ("qkv", "o_proj", ("qkv_proj",)),
        ("gated", "down_proj", ("gate_proj", "up_proj")),
        ("gated", "down_proj", ("gate_up_proj",)),
    ):
        if last not in module._modules or not children.keys() >= set(names):
            continue
        layers: list[nn.Module] = [children[name] for name in names]
        first, *others = map(_matrix, layers)
        if not others and kind == "qkv":
            others = [first._replace(rows=0)] * 2
        elif not others:
            first = first._replace(rows=first.rows // 2)
            others = [first]
        if all(matrix.width == first.width for matrix in others):
            return kind, (first, *others), layers
    return None


def _routed(module: QuantMoE, config: Any) -> Iterator[Product]:
    matrices = tuple(_matrix(module, name) for name in (module._first_name, "down_proj"))
    top_k = experts_per_token(config) or 1
    if module._float_class and takes_every_token(module._float_class):
        top_k = 1
    experts = len(module._packed("down_proj"))
    routing = (experts, min(top_k, experts))
    if module._fused_activation:
        yield Product("moe", module._dtype, matrices, *routing)
    else:
        yield from (Product("grouped", module._dtype, (matrix,), *routing) for matrix in matrices)


def model_demands(model: Any) -> list[Demand]:
    """`model` may be on the meta device."""
    calls: Counter[tuple[Product, str]] = Counter()
    roles: dict[nn.Module, str] = {model.get_output_embeddings(): "head"}
    for module in model.modules():
        if joint := _joint(module):
            kind, matrices, layers = joint
            calls[Product(kind, layers[0]._dtype, matrices), "layer"] += 1  # type: ignore[arg-type]
            roles |= dict.fromkeys(layers, "unfused")
        if isinstance(module, QuantLinear):
            product = Product("linear", module._dtype, (_matrix(module),))
            calls[product, roles.get(module, "layer")] += 1
        elif isinstance(module, QuantMoE):
            calls.update((p, "layer") for p in _routed(module, model.config.get_text_config()))
    # Ragged rows take other kernels, which are left as they are.
    return [
        Demand(product, count, role)
        for (product, role), count in calls.items()
        if all(matrix.width % GROUP_VALUES == 0 for matrix in product.matrices)
    ]


def common_models(format: str | None, dtype: torch.dtype | None) -> dict[str, list[Demand]]:
    from ..._hf.outline import packed_outline
    from ..._hf.packing import Packing
    from ..._hf.random_models import config_of

    dtype = dtype or torch.bfloat16
    return {
        name: model_demands(packed_outline(config_of(SHAPES[name]), Packing(format), dtype))
        for name in _COMMON_SHAPES
    }


class Case(NamedTuple):
    product: Product
    tokens: TokenRange


def ranges_of(demand: Demand, profile: Profile) -> Iterator[TokenRange]:
    """Those in which it runs on the shaders."""
    product = demand.product
    formats, width = [matrix.format for matrix in product.matrices], product.matrices[0].width
    rows = sum(matrix.rows for matrix in product.matrices)
    for tokens in TOKEN_RANGES:
        if demand.role == "head" and tokens.most > _MOST_HEAD_TOKENS:
            break
        if product.experts or not vendor_serves(
            profile, formats, product.dtype, width, tokens.least, rows
        ):
            yield tokens


def _bytes_a_token(demand: Demand) -> int:
    product = demand.product
    return demand.calls * max(1, product.top_k) * sum(matrix.nbytes for matrix in product.matrices)


def agenda(models: Iterable[Sequence[Demand]], profile: Profile, timed: TunedTable) -> list[Case]:
    """Those that are not yet `timed`, by their share of a model's time."""
    weights: dict[Case, float] = defaultdict(float)
    for demands in models:
        total = sum(_bytes_a_token(demand) for demand in demands if demand.role != "unfused")
        for demand in demands:
            share = _ROLE_WEIGHTS[demand.role] * _bytes_a_token(demand) / total
            for tokens in ranges_of(demand, profile):
                weight = _RANGE_WEIGHTS.get(tokens.most, _OTHER_RANGES_WEIGHT)
                weights[Case(demand.product, tokens)] += share * weight
    return sorted((case for case in weights if case not in timed), key=lambda c: -weights[c])
