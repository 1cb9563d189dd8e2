"""The operators that each do several steps of a decoder layer in one launch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._backends import Norm, Projection, backend_for
from . import fused_gradients as gradients
from .checks import check_activation, check_float_dtype, check_linear
from .registry import define

_EPS = 1e-6
_NORM = f"Tensor? norm_weight=None, float norm_eps={_EPS}, bool norm_one_plus=False"

_Matrix = tuple[Tensor, str, Tensor | None]


def _check_beside(x: Tensor, tensor: Tensor, what: str, shape: Sequence[int]) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{what} is on {tensor.device} but x is on {x.device}")
    if tensor.dtype != x.dtype:
        raise TypeError(f"{what} must have x's dtype, {x.dtype}, got {tensor.dtype}")
    if tensor.shape != tuple(shape):
        raise ValueError(f"{what} must have shape {list(shape)}, got {list(tensor.shape)}")


def _parts(x: Tensor, **matrices: _Matrix) -> list[Projection]:
    parts = []
    for name, (packed, format, bias) in matrices.items():
        try:
            parts.append(Projection(packed, check_linear(x, packed, format, bias), bias))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
    return parts


def _check_norm(x: Tensor, weight: Tensor, eps: float = _EPS, one_plus: bool = False) -> Norm:
    check_float_dtype(x.dtype, "x")
    if x.dim() == 0:
        raise ValueError("x must have shape [..., K], got a scalar")
    _check_beside(x, weight, "the norm's weight", x.shape[-1:])
    return Norm(weight, eps, one_plus)


def _optional_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = _EPS, one_plus: bool = False
) -> Norm | None:
    return None if weight is None else _check_norm(x, weight, eps, one_plus)


def _check_qkv(
    x: Tensor,
    q: Tensor,
    q_format: str,
    k: Tensor,
    k_format: str,
    v: Tensor,
    v_format: str,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *norm: Any,
) -> tuple[list[Projection], Norm | None]:
    parts = _parts(x, q=(q, q_format, q_bias), k=(k, k_format, k_bias), v=(v, v_format, v_bias))
    return parts, _optional_norm(x, *norm)


def _qkv_linear(x: Tensor, *arguments: Any) -> Tensor:
    checked = _check_qkv(x, *arguments)
    return backend_for(x.device).qkv_linear(x, *checked)


def _fake_qkv_linear(x: Tensor, *arguments: Any) -> Tensor:
    parts, _ = _check_qkv(x, *arguments)
    return x.new_empty((*x.shape[:-1], sum(part.packed.shape[0] for part in parts)))


def _check_gated(
    x: Tensor,
    gate: Tensor,
    gate_format: str,
    up: Tensor,
    up_format: str,
    activation: str = "silu",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *norm: Any,
) -> tuple[list[Projection], str, Norm | None]:
    parts = _parts(x, gate=(gate, gate_format, gate_bias), up=(up, up_format, up_bias))
    if gate.shape[0] != up.shape[0]:
        raise ValueError(f"gate has {gate.shape[0]} rows, but up has {up.shape[0]}")
    check_activation(activation)
    return parts, activation, _optional_norm(x, *norm)


def _gated_linear(x: Tensor, *arguments: Any) -> Tensor:
    checked = _check_gated(x, *arguments)
    return backend_for(x.device).gated_linear(x, *checked)


def _fake_gated_linear(x: Tensor, gate: Tensor, *arguments: Any) -> Tensor:
    _check_gated(x, gate, *arguments)
    return x.new_empty((*x.shape[:-1], gate.shape[0]))


def _check_residual(
    x: Tensor,
    packed: Tensor,
    format: str,
    residual: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Projection, Tensor, float]:
    part = Projection(packed, check_linear(x, packed, format, bias), bias)
    _check_beside(x, residual, "residual", (*x.shape[:-1], packed.shape[0]))
    return part, residual, scale


def _residual_linear(x: Tensor, *arguments: Any) -> Tensor:
    checked = _check_residual(x, *arguments)
    return backend_for(x.device).residual_linear(x, *checked)


def _fake_residual_linear(x: Tensor, *arguments: Any) -> Tensor:
    _, residual, _ = _check_residual(x, *arguments)
    return x.new_empty(residual.shape)


def _rms_norm(x: Tensor, *arguments: Any) -> Tensor:
    norm = _check_norm(x, *arguments)
    return backend_for(x.device).rms_norm(x, norm)


def _fake_rms_norm(x: Tensor, *arguments: Any) -> Tensor:
    _check_norm(x, *arguments)
    return x.new_empty(x.shape)


def _check_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_float_dtype(x.dtype, "x")
    if x.dim() != 4:
        raise ValueError(f"x must have shape [batch, heads, tokens, D], got {list(x.shape)}")
    batch, _, tokens, size = x.shape
    if (
        cos.dim() != 3
        or (cos.shape[0] != batch and cos.shape[0] != 1)
        or cos.shape[1] != tokens
        or cos.shape[2] % 2
        or not 0 < cos.shape[2] <= size
    ):
        raise ValueError(
            f"cos must have shape [{batch} or 1, {tokens}, R], with R even and from 2 to {size}; "
            f"got {list(cos.shape)}"
        )
    _check_beside(x, cos, "cos", cos.shape)
    _check_beside(x, sin, "sin", cos.shape)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _check_rotary(x, cos, sin)
    return backend_for(x.device).rotary(x, cos, sin)


def _fake_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    _check_rotary(x, cos, sin)
    return x.new_empty(x.shape)


qkv_linear = define(
    "qkv_linear(Tensor x, Tensor q, str q_format, Tensor k, str k_format, Tensor v, str v_format, "
    f"Tensor? q_bias=None, Tensor? k_bias=None, Tensor? v_bias=None, {_NORM})",
    *(_qkv_linear, _fake_qkv_linear, gradients.qkv_backward, gradients.save_inputs),
)
gated_linear = define(
    "gated_linear(Tensor x, Tensor gate, str gate_format, Tensor up, str up_format, "
    f"str activation='silu', Tensor? gate_bias=None, Tensor? up_bias=None, {_NORM})",
    *(_gated_linear, _fake_gated_linear, gradients.gated_backward, gradients.save_inputs),
)
residual_linear = define(
    "residual_linear(Tensor x, Tensor packed, str format, Tensor residual, Tensor? bias=None, "
    "float scale=1.0)",
    *(_residual_linear, _fake_residual_linear),
    *(gradients.residual_backward, gradients.save_for_residual_backward),
)
rms_norm = define(
    f"rms_norm(Tensor x, Tensor weight, float eps={_EPS}, bool one_plus=False)",
    *(_rms_norm, _fake_rms_norm, gradients.norm_backward, gradients.save_inputs),
)
rotary = define(
    "rotary(Tensor x, Tensor cos, Tensor sin)",
    *(_rotary, _fake_rotary, gradients.rotary_backward, gradients.save_inputs),
)
