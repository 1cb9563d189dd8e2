"""Defines an operator in `torch.ops.metalq`.

Its Python kernel serves any device. Native code overrides that for its own when it loads, and
calls back to it for arguments that it does not accept.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._backends import replaying

# The low-level interface: the `custom_op` decorator costs tens of microseconds a call.
_library = torch.library.Library("metalq", "DEF")


def define(
    signature: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save_for_backward: Callable[..., None] | None = None,
) -> Any:
    name = _library.define(f"{signature} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, replaying(kernel), "CUDA")
    torch.library.register_fake(f"metalq::{name}", fake, lib=_library)
    if backward:
        torch.library.register_autograd(
            f"metalq::{name}", backward, setup_context=save_for_backward, lib=_library
        )
    return getattr(torch.ops.metalq, name).default
