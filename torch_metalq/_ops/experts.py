"""What the operators on stacks of experts share: their checks, their sizes and their examples."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._plan.operands import weight_rows
from .._plan.problem import Product
from .._plan.profiles import Geometry
from .checks import check_device, check_float_dtype, check_ids, check_packed
from .examples import CPU
from .routing import Choices, ExpertMatrix

MOST_EXPERTS = 1024
EXAMPLE_EXPERTS = 3
# Every plan's first two.
X_OPERAND, IDS_OPERAND = 0, 1


def check_expert_count(experts: int) -> None:
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"there must be from 1 to {MOST_EXPERTS} experts, got {experts}")


def check_stack(packed: Tensor, what: str, format_name: str) -> tuple[Format, int]:
    if packed.dim() != 3:
        raise ValueError(
            f"{what} must have shape [experts, rows, row_bytes], got {list(packed.shape)}"
        )
    check_expert_count(packed.shape[0])
    return check_packed(packed, format_name)


def check_routed(x: Tensor, ids: Tensor, packed: Tensor) -> None:
    check_float_dtype(x.dtype, "x")
    check_device(x, "x", packed)
    check_ids(ids, "expert_ids", packed)
    if ids.dim() != 2:
        raise ValueError(f"expert_ids must have shape [tokens, k], got {list(ids.shape)}")


def check_routing_weights(weights: Tensor, ids: Tensor) -> None:
    check_float_dtype(weights.dtype, "expert_weights")
    if weights.shape != ids.shape:
        raise ValueError(
            f"expert_weights must have expert_ids' shape, {list(ids.shape)}, "
            f"got {list(weights.shape)}"
        )


def check_expert_shapes(gate_up: Sequence[int], down: Sequence[int]) -> None:
    """The shapes count values, not bytes."""
    if len(down) != 3 or tuple(gate_up) != (down[0], 2 * down[2], down[1]):
        raise ValueError(
            "gate_up must hold [E, 2I, H] values and down [E, H, I]; "
            f"got {list(gate_up)} and {list(down)}"
        )


def entries_by_expert(ids: Tensor, experts: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert in use, with the row and column of every id that names it. Waits for a GPU."""
    on_host = ids.cpu()
    for expert in on_host.unique().tolist():
        if 0 <= expert < experts:
            token, choice = (on_host == expert).nonzero().to(ids.device).unbind(1)
            yield expert, token, choice


def choices_of(ids: Tensor, experts: int) -> Choices:
    return Choices(ids.shape[0], ids.shape[1], experts, ids.dtype)


def stacked_matrix(
    packed: Tensor, name: str, activation: str | None = None
) -> tuple[Tensor, ExpertMatrix]:
    format = find_format(name)
    weight, width, wide = weight_rows(packed, format)
    outputs = packed.shape[1] // (2 if activation else 1)
    return weight.tensor, ExpertMatrix(format, outputs, width, weight.stride, wide, activation)


def typical_routing(product: Product, tokens: int) -> tuple[Choices, torch.dtype, int, int]:
    choices = Choices(tokens, product.top_k, product.experts, torch.int64)
    return choices, product.dtype, product.matrices[0].width, product.top_k


def typical_matrices(product: Product) -> tuple[ExpertMatrix, ...]:
    return tuple(
        ExpertMatrix(format, rows, width, format.row_bytes(width), wide=True)
        for format, rows, width in product.matrices
    )


def example_ids(geometry: Geometry, dtype: torch.dtype) -> Tensor:
    """Expert 0 needs two tiles, expert 1 is idle, and some entries are dropped."""
    tokens, cycle = geometry.tokens + 3, [2, EXAMPLE_EXPERTS, 2, -1]
    second = torch.tensor(cycle, dtype=dtype, device=CPU).repeat(tokens)[:tokens]
    return torch.stack([torch.zeros_like(second), second], dim=1)
