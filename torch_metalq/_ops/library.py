"""The operators on one packed weight, or on a layer of experts."""

from typing import Any

import torch
from torch import Tensor

from .._backends import backend_for
from . import expert_gradients
from .checks import check_dequantize, check_embedding, check_grouped_linear, check_linear, check_moe
from .gradients import linear_backward, save_for_linear_backward
from .registry import define


def _linear(x: Tensor, packed: Tensor, format: str, bias: Tensor | None = None) -> Tensor:
    found = check_linear(x, packed, format, bias)
    return backend_for(x.device).linear(x, packed, found, bias)


def _fake_linear(x: Tensor, packed: Tensor, format: str, bias: Tensor | None = None) -> Tensor:
    check_linear(x, packed, format, bias)
    return x.new_empty((*x.shape[:-1], packed.shape[0]))


def _dequantize(packed: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    found = check_dequantize(packed, format, dtype)
    return backend_for(packed.device).dequantize(packed, found, dtype)


def _fake_dequantize(packed: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    width = check_dequantize(packed, format, dtype).row_width(packed.shape[-1])
    return packed.new_empty((*packed.shape[:-1], width), dtype=dtype)


def _embedding(ids: Tensor, packed: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    found = check_embedding(ids, packed, format, dtype)
    return backend_for(packed.device).embedding(ids, packed, found, dtype)


def _fake_embedding(ids: Tensor, packed: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    width = check_embedding(ids, packed, format, dtype).row_width(packed.shape[-1])
    return packed.new_empty((*ids.shape, width), dtype=dtype)


def _grouped_linear(
    x: Tensor, ids: Tensor, packed: Tensor, format: str, bias: Tensor | None = None
) -> Tensor:
    found = check_grouped_linear(x, ids, packed, format, bias)
    return backend_for(x.device).grouped_linear(x, ids, packed, found, bias)


def _fake_grouped_linear(
    x: Tensor, ids: Tensor, packed: Tensor, format: str, bias: Tensor | None = None
) -> Tensor:
    check_grouped_linear(x, ids, packed, format, bias)
    return x.new_empty((*ids.shape, packed.shape[1]))


def _moe(x: Tensor, ids: Tensor, weights: Tensor, *experts: Any) -> Tensor:
    found = check_moe(x, ids, weights, *experts)
    return backend_for(x.device).moe(x, ids, weights, found)


def _fake_moe(x: Tensor, ids: Tensor, weights: Tensor, *experts: Any) -> Tensor:
    check_moe(x, ids, weights, *experts)
    return x.new_empty(x.shape)


linear = define(
    "linear(Tensor x, Tensor packed, str format, Tensor? bias=None)",
    *(_linear, _fake_linear),
    *(linear_backward, save_for_linear_backward),
)
define("dequantize(Tensor packed, str format, ScalarType dtype)", _dequantize, _fake_dequantize)
embedding = define(
    "embedding(Tensor ids, Tensor packed, str format, ScalarType dtype)",
    *(_embedding, _fake_embedding),
)
grouped_linear = define(
    "grouped_linear(Tensor x, Tensor expert_ids, Tensor packed, str format, Tensor? bias=None)",
    *(_grouped_linear, _fake_grouped_linear),
    *(expert_gradients.grouped_backward, expert_gradients.save_for_grouped_backward),
)
moe = define(
    "moe(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, str gate_up_format, "
    "Tensor down, str down_format, str activation='silu')",
    *(_moe, _fake_moe),
    *(expert_gradients.moe_backward, expert_gradients.save_for_moe_backward),
)
define(
    "_through_transposed_experts(Tensor grad, Tensor expert_ids, Tensor packed, str format)",
    expert_gradients.through_transposed_experts,
    expert_gradients.fake_through_transposed_experts,
)


def dequantize(packed: Tensor, format: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decode uint8 `[..., row_bytes]` to `[..., K]`. In float32 this equals ggml's, bit for bit."""
    decoded: Tensor = torch.ops.metalq.dequantize.default(packed, format, dtype)
    return decoded
