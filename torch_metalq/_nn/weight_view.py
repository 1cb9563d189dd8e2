"""What a packed layer shows as `.weight`.

Model code casts activations to `layer.weight.dtype`, which would destroy them if that were uint8.
So the parameter is the packed bytes, and the attribute is this float view of them.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from .._base.settings import warn_once
from .._formats import find_format
from .._ops.dense import linear
from .._ops.rows import dequantize

_READ_ONLY = (
    "a packed weight cannot be changed in place, resized or parametrised. To merge an adapter or "
    "change weights once, call model.dequantize() first, and quantize_model(model) afterwards. If "
    "the model or an adapter does this as it runs, as LoRA on experts does, name the layer in "
    "`skip` or leave it out of the adapter."
)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not isinstance(weight, WeightView) or weight.dim() != 2 or weight.transposed:
        return NotImplemented
    return linear(input, weight.packed, weight.format, bias)


def _decode(
    packed: torch.Tensor, format: str, dtype: torch.dtype, transposed: bool
) -> torch.Tensor:
    values = dequantize(packed, format, dtype)
    return values.mT.contiguous() if transposed else values


class WeightView(torch.Tensor):
    """A read-only `[..., rows, K]` float tensor, or its transpose, that holds no values."""

    packed: nn.Parameter
    format: str
    transposed: bool
    # Passes for a Parameter, so `get_parameter` finds it and transformers can tie it.
    _is_param = True

    def __new__(
        cls, packed: nn.Parameter, format: str, dtype: torch.dtype, transposed: bool
    ) -> "WeightView":
        shape = (*packed.shape[:-1], find_format(format).row_width(packed.shape[-1]))
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        view = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        view.packed, view.format, view.transposed = packed, format, transposed
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.format} weight of shape {list(self.shape)} on {self.device}>"

    def _decoded(self) -> torch.Tensor:
        warn_once(
            "a packed layer's .weight was used as a tensor, so each such use decodes a float copy "
            "of it. If that is slow, name the layer in quantize_model's `skip`."
        )
        return _decode(self.packed, self.format, self.dtype, self.transposed)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and (y := _linear(*args, **kwargs)) is not NotImplemented:
            return y
        if func in _ASSIGNMENTS and isinstance(args[0], WeightView):
            raise RuntimeError(_READ_ONLY)
        if func in _NEED_STORAGE:
            args = (args[0]._decoded(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            return WeightView(args[0].packed, args[0].format, args[0].dtype, args[0].transposed)
        for i, argument in enumerate(func._schema.arguments):
            value = args[i] if i < len(args) else kwargs.get(argument.name)
            if argument.is_write and isinstance(value, WeightView):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(WeightView, WeightView._decoded, (args, kwargs))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._decoded()

    def data_ptr(self) -> int:
        return self.packed.data_ptr()


_ASSIGNMENTS = (torch.Tensor.__setitem__, torch.Tensor.data.__set__)  # type: ignore[attr-defined]
_NEED_STORAGE = (torch.Tensor.tolist, torch.Tensor.numpy)

# So that tied layers show the same object. A live view keeps its parameter, and so its id, alive.
_views: WeakValueDictionary[tuple[object, ...], WeightView] = WeakValueDictionary()


def weight_view(
    packed: nn.Parameter, format: str, dtype: torch.dtype, transposed: bool
) -> torch.Tensor:
    if torch.compiler.is_compiling():
        # The compiler drops this when only its dtype, shape or device is read.
        return _decode(packed, format, dtype, transposed)
    key = (id(packed), packed.device, format, dtype, transposed)
    view = _views.get(key)
    if view is None:
        view = _views[key] = WeightView(packed, format, dtype, transposed)
    return view
