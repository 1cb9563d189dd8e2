from typing import Self

import torch
from torch import nn

from .. import _ops
from .._formats import quantize
from .packed_module import PackedMatrixModule


class QuantLinear(PackedMatrixModule, nn.Linear):
    """An `nn.Linear` whose weight stays packed. A new one is all zeros, ready for a state dict."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str,
    ) -> None:
        # nn.Linear's own would allocate the float weight.
        nn.Module.__init__(self)
        self.in_features = in_features
        self.out_features = out_features
        self._hold_zeros("weight", (out_features, in_features), format, device, dtype)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_float(
        cls, linear: nn.Linear, format: str, importance: torch.Tensor | None = None
    ) -> Self:
        """A packed copy of `linear`, which is left as it was."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"expected an nn.Linear, got {type(linear).__name__}")
        weight, bias = linear.weight, linear.bias
        rows, width = weight.shape
        layer = cls(width, rows, False, "meta", weight.dtype, format=format)
        layer.weight = quantize(weight, format, importance)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias: torch.Tensor | None = self.bias
        # Under autocast, activations arrive in another float type than the layer's.
        if bias is not None and bias.dtype != input.dtype:
            bias = bias.to(input.dtype)
        y: torch.Tensor = _ops.linear(
            input, self._parameters["weight"], self._formats["weight"], bias
        )
        return y

    @classmethod
    def _blank(cls, conv1d_class: type) -> nn.Module:
        """Named in pickles, so it must stay."""
        from .conv1d import packed_conv1d_class

        return object.__new__(packed_conv1d_class(conv1d_class))
