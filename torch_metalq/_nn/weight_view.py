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
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from .._base.settings import warn_once
from .._formats import find_format
from .._ops.dense import linear
from .._ops.rows import dequantize, embedding
from .tiling import Tiling

READ_ONLY = (
    "a packed weight cannot be changed in place, trained or parametrised. To merge an adapter, "
    "call torch_metalq.merge_adapter(model). To change weights, call model.dequantize() first, and "
    "quantize_model(model) afterwards. If the model does this as it runs, name the layer in "
    "`skip`. For a copy to change, use .clone()."
)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not isinstance(weight, WeightView) or weight.dim() != 2 or weight.transposed:
        return NotImplemented
    if weight.requires_grad:
        return NotImplemented
    if weight.tiling:
        input = weight.tiling.tile(input)
    return linear(input, weight.packed, weight.format, bias)


def _embedding(input: Any, weight: Any, max_norm: Any = None, **_: Any) -> Any:
    if not isinstance(weight, WeightView) or weight.dim() != 2 or weight.transposed:
        return NotImplemented
    if weight.requires_grad or weight.tiling or max_norm is not None:
        return NotImplemented
    return embedding(input, weight.packed, weight.format, weight.dtype)


# These need no decoded copy of the weight.
ON_PACKED: dict[Any, Callable[..., Any]] = {F.linear: _linear, F.embedding: _embedding}


def decode_weight(
    packed: torch.Tensor, format: str, dtype: torch.dtype, transposed: bool, tiling: Tiling | None
) -> torch.Tensor:
    """As the float layer would hold it."""
    values = dequantize(packed, format, dtype)
    if tiling:
        values = tiling.untile(values)
    return values.mT.contiguous() if transposed else values


class ReadOnlyWeight(torch.Tensor):
    """A write to it, or to any view of it, would reach only a copy of the weight, so it raises."""

    def _decoded(self) -> torch.Tensor:
        raise NotImplementedError

    def _detached(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in ON_PACKED and (y := ON_PACKED[func](*args, **kwargs)) is not NotImplemented:
            return y
        if args and isinstance(args[0], ReadOnlyWeight):
            # Its layer would never give it a gradient.
            trains = func in _TRAINING and (*args[1:], *kwargs.values(), True)[0]
            if func in _ASSIGNMENTS or (trains and id(args[0]) in map(id, _views.values())):
                raise RuntimeError(READ_ONLY)
            if func is torch.Tensor.tolist:
                return args[0]._decoded().tolist()
            if func in _ARRAYS:
                values = args[0]._decoded()
                array = func(values, *args[1:], **kwargs)
                array.flags.writeable = array.ctypes.data != values.data_ptr()
                return array
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            return args[0]._detached()
        if func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:
            # A parametrization begins so.
            return args[0]
        for i, argument in enumerate(func._schema.arguments):
            value = args[i] if i < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(t, ReadOnlyWeight) for t in tree_leaves(value)):
                raise RuntimeError(READ_ONLY)
        source = args[0] if func.is_view else None
        is_rows = func in _PARTS and args[1:2] == (0,)
        if is_rows and isinstance(source, WeightView) and not (source.transposed or source.tiling):
            # As when a model wants one token's embedding, or a loss takes the head in chunks.
            rows = dequantize(func(source.packed, *args[1:]), source.format, source.dtype)
            return _WeightPart(rows, source.is_inference())
        args, kwargs = tree_map_only(ReadOnlyWeight, lambda t: t._decoded(), (args, kwargs))
        result = func(*args, **kwargs)
        if not isinstance(source, ReadOnlyWeight):
            return result

        def guarded(values: torch.Tensor) -> torch.Tensor:
            # Some, such as `to` and `reshape`, may give a copy instead.
            is_view = values.untyped_storage() is args[0].untyped_storage()
            return _WeightPart(values, source.is_inference()) if is_view else values

        return tree_map_only(torch.Tensor, guarded, result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()


class _WeightPart(ReadOnlyWeight):
    """A slice, transpose or other view of a weight, over a decoded copy."""

    _plain: torch.Tensor

    def __new__(cls, values: torch.Tensor, is_inference: bool) -> "_WeightPart":
        # torch requires that a view be an inference tensor only if its base is.
        # A recorder need not see this, since it is only ever shown `_plain`.
        with torch.inference_mode(is_inference), _disable_current_modes():
            layout = (values.storage_offset(), values.shape, values.stride())
            own = torch.empty(0, dtype=values.dtype, device=values.device)
            part = cls._make_subclass(cls, own.set_(values.untyped_storage(), *layout))
        part._plain = values
        return part

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain)

    def _decoded(self) -> torch.Tensor:
        return self._plain

    def _detached(self) -> torch.Tensor:
        return _WeightPart(self._plain, self.is_inference())


class WeightView(ReadOnlyWeight):
    """A read-only `[..., rows, K]` float tensor, or its transpose, that holds no values."""

    packed: nn.Parameter
    format: str
    transposed: bool
    tiling: Tiling | None
    # Whether an `AdaptedWeight` has been made from it.
    is_adapted = False
    # Passes for a Parameter, so `get_parameter` finds it and transformers can tie it.
    _is_param = True

    def __new__(
        cls,
        packed: nn.Parameter,
        format: str,
        dtype: torch.dtype,
        transposed: bool,
        tiling: Tiling | None,
    ) -> "WeightView":
        shape = (*packed.shape[:-1], find_format(format).row_width(packed.shape[-1]))
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        view = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        view.packed, view.format, view.transposed, view.tiling = packed, format, transposed, tiling
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.format} weight of shape {list(self.shape)} on {self.device}>"

    def _decoded(self) -> torch.Tensor:
        warn_once(
            "a packed layer's .weight was used as a tensor, so each such use decodes a float copy "
            "of it. If that is slow, name the layer in quantize_model's `skip`."
        )
        return decode_weight(self.packed, self.format, self.dtype, self.transposed, self.tiling)

    def _detached(self) -> torch.Tensor:
        with torch.inference_mode(self.is_inference()):
            return WeightView(self.packed, self.format, self.dtype, self.transposed, self.tiling)

    def data_ptr(self) -> int:
        return self.packed.data_ptr()


# The dispatcher sees none of these, or sees them too late.
_ASSIGNMENTS = (
    *(torch.Tensor.__setitem__, torch.Tensor.data.__set__),  # type: ignore[attr-defined]
    *(torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_),
)
_TRAINING = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_PARTS = (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor)
_ARRAYS = (torch.Tensor.numpy, torch.Tensor.__array__)

# So that tied layers show the same object. A live view keeps its parameter, and so its id, alive.
_views: WeakValueDictionary[tuple[object, ...], WeightView] = WeakValueDictionary()


def weight_view(
    packed: nn.Parameter, format: str, dtype: torch.dtype, transposed: bool, tiling: Tiling | None
) -> torch.Tensor:
    if torch.compiler.is_compiling():
        # The compiler drops this when only its dtype, shape or device is read.
        return decode_weight(packed, format, dtype, transposed, tiling)
    key = (id(packed), packed.device, format, dtype, transposed, tiling)
    view = _views.get(key)
    if view is None:
        view = _views[key] = WeightView(packed, format, dtype, transposed, tiling)
    return view
