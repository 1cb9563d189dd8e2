"""The `torch.ops.metalq` operators.

The kernels here serve any device. Native code overrides them for its own when it loads, and
calls back to them for arguments that it does not accept.
"""

from collections.abc import Callable

import torch

from .._backends import backend_for
from .checks import check_dequantize, check_embedding, check_linear
from .gradients import linear_backward, save_for_linear_backward


def _linear(
    x: torch.Tensor, packed: torch.Tensor, format: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    found = check_linear(x, packed, format, bias)
    return backend_for(x.device).linear(x, packed, found, bias)


def _fake_linear(
    x: torch.Tensor, packed: torch.Tensor, format: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    check_linear(x, packed, format, bias)
    return x.new_empty((*x.shape[:-1], packed.shape[0]))


def _dequantize(packed: torch.Tensor, format: str, dtype: torch.dtype) -> torch.Tensor:
    found = check_dequantize(packed, format, dtype)
    return backend_for(packed.device).dequantize(packed, found, dtype)


def _fake_dequantize(packed: torch.Tensor, format: str, dtype: torch.dtype) -> torch.Tensor:
    width = check_dequantize(packed, format, dtype).row_width(packed.shape[-1])
    return packed.new_empty((*packed.shape[:-1], width), dtype=dtype)


def _embedding(
    ids: torch.Tensor, packed: torch.Tensor, format: str, dtype: torch.dtype
) -> torch.Tensor:
    found = check_embedding(ids, packed, format, dtype)
    return backend_for(packed.device).embedding(ids, packed, found, dtype)


def _fake_embedding(
    ids: torch.Tensor, packed: torch.Tensor, format: str, dtype: torch.dtype
) -> torch.Tensor:
    width = check_embedding(ids, packed, format, dtype).row_width(packed.shape[-1])
    return packed.new_empty((*ids.shape, width), dtype=dtype)


_OPERATORS: dict[str, tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]] = {
    "linear(Tensor x, Tensor packed, str format, Tensor? bias=None)": (_linear, _fake_linear),
    "dequantize(Tensor packed, str format, ScalarType dtype)": (_dequantize, _fake_dequantize),
    "embedding(Tensor ids, Tensor packed, str format, ScalarType dtype)": (
        _embedding,
        _fake_embedding,
    ),
}

# The low-level interface: the `custom_op` decorator costs tens of microseconds a call.
_library = torch.library.Library("metalq", "DEF")
for _signature, (_kernel, _fake) in _OPERATORS.items():
    _name = _library.define(f"{_signature} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"metalq::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "metalq::linear", linear_backward, setup_context=save_for_linear_backward, lib=_library
)

linear = torch.ops.metalq.linear.default
embedding = torch.ops.metalq.embedding.default


def dequantize(
    packed: torch.Tensor, format: str, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Decode uint8 `[..., row_bytes]` to `[..., K]`. In float32 this equals ggml's, bit for bit."""
    decoded: torch.Tensor = torch.ops.metalq.dequantize.default(packed, format, dtype)
    return decoded
