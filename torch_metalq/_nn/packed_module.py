"""What the layers with one packed matrix share."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from .._formats import Format, find_format
from .._ops import check_float_dtype
from .weight_view import WeightView, weight_view


class PackedModule(nn.Module):
    """Its parameter `weight` is uint8 GGML blocks; the attribute is a float view of them."""

    format: str
    # The dtype that the float layer would have now.
    _dtype: torch.dtype

    def _hold(self, packed: nn.Parameter, format: Format, dtype: torch.dtype) -> None:
        check_float_dtype(dtype, "a packed layer's dtype")
        self._parameters["weight"] = packed
        self.format = format.name
        self._dtype = dtype

    def _hold_zeros(self, rows: int, width: int, format: str, device: Any, dtype: Any) -> None:
        found = find_format(format)
        zeros = torch.zeros(rows, found.row_bytes(width), dtype=torch.uint8, device=device)
        self._hold(frozen(zeros), found, dtype or torch.get_default_dtype())

    @property
    def packed(self) -> torch.Tensor:
        """The weight's bytes: uint8 `[rows, row_bytes]`."""
        return self._parameters["weight"]  # type: ignore[return-value]

    @property
    def weight(self) -> torch.Tensor:
        return weight_view(self._parameters["weight"], self.format, self._dtype)  # type: ignore[arg-type]

    @weight.setter
    def weight(self, value: torch.Tensor) -> None:
        if isinstance(value, WeightView) and value.format == self.format:
            value = value.packed
        if problem := self._misfit(value):
            raise ValueError(problem)
        self._parameters["weight"] = value if isinstance(value, nn.Parameter) else frozen(value)

    def reset_parameters(self) -> None:
        """A packed weight is not trained, so it has no initialisation."""

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module's own would register any Parameter without consulting the property.
        assign = object.__setattr__ if name == "weight" else nn.Module.__setattr__
        assign(self, name, value)

    def _misfit(self, value: Any) -> str | None:
        if not isinstance(value, torch.Tensor):
            found = repr(value)
        elif value.dtype != torch.uint8 or value.shape != self.packed.shape:
            found = f"{value.dtype} {list(value.shape)}"
        else:
            return None
        return (
            f"this layer's weight is {self.format} blocks, torch.uint8 "
            f"{list(self.packed.shape)}, and cannot take {found}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        packed = self.packed
        moved = fn(packed.new_empty(0, dtype=self._dtype))
        # `Module.type` casts integer parameters too, which would scramble the blocks.
        casts_bytes = fn(packed.new_empty(0)).dtype != torch.uint8
        super()._apply(  # type: ignore[no-untyped-call]
            lambda t: t.to(moved.device) if casts_bytes and t is packed else fn(t), recurse
        )
        self._dtype = moved.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Two formats can have rows of the same length.
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["format"] = self.format

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, *lists: list[str]
    ) -> None:
        key, errors = f"{prefix}weight", lists[-1]
        if metadata.get("format", self.format) != self.format:
            errors.append(f"{key}: saved as {metadata['format']}, but this layer is {self.format}")
        elif key in state and (problem := self._misfit(state[key])):
            errors.append(f"{key}: {problem}")
        else:
            super()._load_from_state_dict(state, prefix, metadata, strict, *lists)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}"


def frozen(packed: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(packed, requires_grad=False)
