"""Random experts and routings, and their exact results."""

import torch
import torch.nn.functional as F

import torch_metalq as mq
from tests.support.references import (
    CPU_BOUND,
    MAT_VEC_BOUNDS,
    TILED_BOUNDS,
    ggml_decode,
    random_weight,
    relative_error,
)
from tests.support.targets import Experts
from torch_metalq._plan.profiles import MatVec

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def random_stack(experts, rows, width, format):
    return random_weight(experts * rows, width, format).view(experts, rows, -1)


def random_experts(count, hidden, inner, formats=("q4_0", "q4_0"), activation="silu"):
    gate_up = random_stack(count, 2 * inner, hidden, formats[0])
    down = random_stack(count, hidden, inner, formats[1])
    return experts_from(gate_up, formats[0], down, formats[1], activation)


def experts_from(gate_up, first, down, second, activation):
    """The inverse of `op_arguments`."""
    return Experts(gate_up, mq.FORMATS[first], down, mq.FORMATS[second], activation)


def op_arguments(experts, device):
    """The arguments of torch.ops.metalq.moe that follow the routing."""
    gate_up, first, down, second, activation = experts
    return gate_up.to(device), first.name, down.to(device), second.name, activation


def random_routing(tokens, top_k, experts, dtype=torch.int64):
    weights, ids = torch.randn(tokens, experts).softmax(-1).topk(top_k)
    return ids.to(dtype), weights


def float_grouped(x, ids, matrices, bias=None):
    """Each entry times its expert's matrix, in the matrices' dtype."""
    rows = (x if x.dim() == 3 else x[:, None].expand(-1, ids.shape[1], -1)).to(matrices.dtype)
    y = rows.new_zeros(*ids.shape, matrices.shape[1])
    for expert in ids[(ids >= 0) & (ids < len(matrices))].unique().tolist():
        own_bias = None if bias is None else bias[expert].to(matrices.dtype)
        y[ids == expert] = F.linear(rows[ids == expert], matrices[expert], own_bias)
    return y


def float_moe(x, ids, weights, experts, dtype=torch.float64):
    gate_up = ggml_decode(experts.gate_up, experts.gate_up_format.name).to(dtype)
    down = ggml_decode(experts.down, experts.down_format.name).to(dtype)
    gate, up = float_grouped(x, ids, gate_up).chunk(2, dim=-1)
    results = float_grouped(ACTIVATIONS[experts.activation](gate) * up, ids, down)
    kept = (ids >= 0) & (ids < len(down))
    return (results * weights.to(dtype).where(kept, 0)[..., None]).sum(1)


def product_bound(target, dtype, tokens, geometry=None):
    """The numeric contract for one product. One token always takes the mat-vec."""
    if target.name == "cpu":
        return CPU_BOUND
    is_mat_vec = isinstance(geometry, MatVec) if geometry else tokens == 1 or not target.profile
    return (MAT_VEC_BOUNDS if is_mat_vec else TILED_BOUNDS)[dtype]


def assert_moe_is_right(target, x, ids, weights, experts, geometry=None):
    y = target.moe(x, ids, weights, experts, geometry)
    assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, x.dtype, True)
    allowed = 2 * product_bound(target, x.dtype, len(x), geometry)
    assert relative_error(y, float_moe(x, ids, weights, experts)) <= allowed
    return y


def assert_grouped_is_right(target, x, ids, packed, format, bias=None, geometry=None):
    y = target.grouped_linear(x, ids, packed, format, bias, geometry)
    exact = float_grouped(x, ids, ggml_decode(packed, format).double(), bias)
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, x.dtype, True)
    assert relative_error(y, exact) <= product_bound(target, x.dtype, len(x), geometry)
    assert not y[(ids < 0) | (ids >= len(packed))].any()
    return y
