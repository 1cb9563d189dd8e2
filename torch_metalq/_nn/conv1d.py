"""transformers' Conv1D, as in GPT-2: a linear layer that stores its weight as [K, rows]."""

from functools import cache
from typing import Any

import torch

from .linear import QuantLinear
from .packed_module import PackedMatrixModule


def is_conv1d(float_class: type) -> bool:
    return float_class.__name__ == "Conv1D" and float_class.__module__.startswith("transformers.")


class _PackedConv1D(PackedMatrixModule):
    """Not an nn.Linear, because PEFT goes by the class to tell which way round the weight is."""

    is_transposed = True
    _float_class: type

    forward = QuantLinear.forward

    @property
    def weight(self) -> torch.Tensor:
        return self._view("weight", transposed=True)

    @weight.setter
    def weight(self, value: torch.Tensor) -> None:
        self.__setattr__("weight", value)

    def __repr__(self) -> str:
        return f"QuantConv1D(nf={self.nf}, nx={self.nx}, format={self.format})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot import a class that was made at run time.
        return QuantLinear._blank, (self._float_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def packed_conv1d_class(float_class: type) -> type[_PackedConv1D]:
    return type("QuantConv1D", (_PackedConv1D, float_class), {"_float_class": float_class})
