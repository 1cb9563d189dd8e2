"""What the layers with packed weights share."""

import copy
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self

import torch
from torch import nn

from .._formats import Format, find_format
from .._ops.checks import check_float_dtype
from .tiling import Tiling
from .weight_view import READ_ONLY, WeightView, decode_weight, weight_view

_OF_PACKED_LAYERS = (
    *("_formats", "_dtype", "_tiled_as", "_is_lone_copy"),
    *("_fused_activation", "_fused_state"),
)


class PackedModule(nn.Module):
    """Its packed parameters are uint8 GGML blocks; their attributes are float views of them."""

    # By parameter name.
    _formats: dict[str, str]
    # The dtype that the float layer would have now.
    _dtype: torch.dtype
    # For a linear layer, the fields of its `Tiling`: plain numbers, which any pickle can hold.
    _tiled_as: tuple[int, int] | None = None

    @property
    def _tiling(self) -> Tiling | None:
        return None if self._tiled_as is None else Tiling(*self._tiled_as)

    @property
    def _is_transposed(self) -> bool:
        """Whether the float layer has K second to last."""
        return bool(getattr(self, "is_transposed", False))

    def _hold(self, name: str, packed: nn.Parameter, format: Format, dtype: torch.dtype) -> None:
        check_float_dtype(dtype, "a packed layer's dtype")
        self._parameters[name] = packed
        self._formats = {**self.__dict__.get("_formats", {}), name: format.name}
        self._dtype = dtype

    def _hold_zeros(
        self, name: str, shape: tuple[int, ...], format: str, device: Any, dtype: Any
    ) -> None:
        found = find_format(format)
        zeros = torch.zeros(
            *shape[:-1], found.row_bytes(shape[-1]), dtype=torch.uint8, device=device
        )
        self._hold(name, frozen(zeros), found, dtype or torch.get_default_dtype())

    def _packed(self, name: str) -> nn.Parameter:
        return self._parameters[name]  # type: ignore[return-value]

    def _view(self, name: str, transposed: bool = False) -> torch.Tensor:
        return weight_view(
            self._packed(name), self._formats[name], self._dtype, transposed, self._tiling
        )

    def _decoded(self, name: str) -> torch.Tensor:
        layout = self._is_transposed, self._tiling
        return decode_weight(self._packed(name), self._formats[name], self._dtype, *layout)

    def reset_parameters(self) -> None:
        raise RuntimeError(READ_ONLY)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self.__dict__.get("_formats", ()):
            setattr(self, name, param)
        elif isinstance(param, WeightView):
            # Pruning begins so, and would go on to remove the packed parameter.
            raise RuntimeError(READ_ONLY)
        else:
            super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name in self._formats:
            raise RuntimeError(READ_ONLY)
        super().__delattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__.get("_formats", ()):
            super().__setattr__(name, value)
            return
        layout = (self._formats[name], self._is_transposed, self._tiled_as)
        if (
            isinstance(value, WeightView)
            and (value.format, value.transposed, value.tiling) == layout
        ):
            value = value.packed
        if problem := self._misfit(name, value):
            raise ValueError(problem)
        self._parameters[name] = value if isinstance(value, nn.Parameter) else frozen(value)

    def _misfit(self, name: str, value: Any) -> str | None:
        shape = self._packed(name).shape
        if not isinstance(value, torch.Tensor):
            found = repr(value)
        elif value.dtype != torch.uint8 or value.shape != shape:
            found = f"{value.dtype} {list(value.shape)}"
        else:
            return None
        return (
            f"this layer's {name} is {self._formats[name]} blocks, torch.uint8 {list(shape)}, "
            f"and cannot take {found}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        packed = [self._packed(name) for name in self._formats]
        moved = fn(packed[0].new_empty(0, dtype=self._dtype))
        # `Module.type` casts integer parameters too, which would scramble the blocks.
        spared = packed if fn(packed[0].new_empty(0)).dtype != torch.uint8 else []
        super()._apply(  # type: ignore[no-untyped-call]
            lambda t: t.to(moved.device) if any(t is p for p in spared) else fn(t), recurse
        )
        self._dtype = moved.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Two formats can have rows of the same length.
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["formats"] = dict(self._formats)
            if self._tiled_as:
                destination._metadata[prefix[:-1]]["tiling"] = self._tiled_as

    def _overwrites(self, name: str, value: torch.Tensor) -> bool:
        packed = self._packed(name)
        if packed.is_meta or value.is_meta or not packed.any():
            return False
        return not torch.equal(packed, value.to(packed.device))

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, *lists: list[str]
    ) -> None:
        problems = []
        for name, format in self._formats.items():
            key, saved = prefix + name, metadata.get("formats", {}).get(name, format)
            if saved != format:
                problems.append(f"{key}: saved as {saved}, but this layer is {format}")
            elif "formats" in metadata and metadata.get("tiling") != self._tiled_as:
                problems.append(
                    f"{key}: saved with its columns in another order than this layer's; only one "
                    "of the two has that of a GGUF file"
                )
            elif key in state and (problem := self._misfit(name, state[key])):
                problems.append(f"{key}: {problem}")
            elif key in state and "formats" not in metadata and self._overwrites(name, state[key]):
                warnings.warn(
                    f"{key} is being replaced by other packed bytes whose format was not recorded. "
                    f"Unless they are {format}, this layer will be wrong. Save a PEFT adapter with "
                    "save_embedding_layers=False to leave such bytes out.",
                    stacklevel=2,
                )
        if problems:
            lists[-1].extend(problems)
        else:
            super()._load_from_state_dict(state, prefix, metadata, strict, *lists)


class _Trainable(nn.Parameter):
    """Shows a layer's packed parameter. Asking it for gradients turns that layer into float."""

    layer: "PackedMatrixModule"

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return self.layer._turn_float().requires_grad_() if requires_grad else self


class PackedMatrixModule(PackedModule):
    """A layer whose one packed parameter is `weight`."""

    # PEFT copies each layer of `modules_to_save` by itself, and then trains or loads the copy.
    _is_lone_copy = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        is_alone = not memo
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        if is_alone:
            twin._is_lone_copy = True
        return twin

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        is_lone_copy = self._is_lone_copy
        for parameter in list(super().parameters(recurse)):
            if is_lone_copy and parameter.dtype == torch.uint8:
                shown = _Trainable(parameter.data, requires_grad=False)
                shown.layer, parameter = self, shown
            yield parameter

    def _turn_float(self) -> nn.Parameter:
        weight = self._parameters["weight"] = frozen(self._decoded("weight"))
        make_float(self, float_class_of(self))
        return weight

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        value = state.get(f"{prefix}weight")
        if self._is_lone_copy and isinstance(value, torch.Tensor) and value.is_floating_point():
            self._turn_float()
            self._load_from_state_dict(state, prefix, *others)
        else:
            super()._load_from_state_dict(state, prefix, *others)

    @property
    def format(self) -> str:
        return self._formats["weight"]

    @property
    def packed(self) -> torch.Tensor:
        """The weight's bytes: uint8 `[rows, row_bytes]`."""
        return self._packed("weight")

    @property
    def weight(self) -> torch.Tensor:
        return self._view("weight")

    @weight.setter
    def weight(self, value: torch.Tensor) -> None:
        self.__setattr__("weight", value)

    def extra_repr(self) -> str:
        tiling = f", tiling={self._tiled_as}" if self._tiled_as else ""
        return f"{super().extra_repr()}, format={self.format}{tiling}"


def frozen(packed: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(packed, requires_grad=False)


def plain_settings(module: nn.Module) -> tuple[tuple[str, object], ...]:
    """Its public numbers and strings, such as an activation's `approximate`."""
    return tuple(
        (name, value)
        for name, value in module.__dict__.items()
        if name[0] != "_" and name != "training" and isinstance(value, (int, float, str))
    )


def change_class(module: nn.Module, new_class: type) -> None:
    """In place of replacing the module, so that hooks and references to it hold."""
    module.__class__ = new_class
    # accelerate's hooks keep the method that they wrap.
    if "_old_forward" in module.__dict__:
        module.__dict__["_old_forward"] = MethodType(new_class.forward, module)  # type: ignore[attr-defined]


def float_class_of(module: PackedModule, name: str = "this layer") -> type:
    known: type | None = getattr(module, "_float_class", None)
    plain = (kind for kind in (nn.Linear, nn.Embedding) if isinstance(module, kind))
    if found := known or next(plain, None):
        return found
    raise TypeError(f"{name} is a QuantMoE that was made directly, so it has no float class")


def make_float(module: nn.Module, float_class: type) -> None:
    """For a packed layer whose parameters have been replaced by float ones."""
    for attribute in _OF_PACKED_LAYERS:
        module.__dict__.pop(attribute, None)
    change_class(module, float_class)
