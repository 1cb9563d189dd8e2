"""The layers that hold one packed matrix: linear layers and embedding tables."""

from functools import cache
from typing import Any, Self

import torch
from torch import nn

from .._formats import quantize
from .._ops.dense import linear, through_transposed
from .._ops.rows import embedding
from .packed_module import PackedMatrixModule
from .subclasses import spells_out_the_product
from .tiling import Tiling


class _FrozenProduct(torch.autograd.Function):
    """`linear` where only the input needs a gradient, with much less Python than the operator's.

    A training step spends more time there than on a fast GPU. The weight is not among the saved
    tensors, which checkpointing and offloading would each handle.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, packed: torch.Tensor, format: str, bias: Any) -> Any:
        ctx.weight = packed, format
        # On CUDA the operator's own autograd kernel is Python too.
        with torch._C._AutoDispatchBelowAutograd():
            return linear(x, packed, format, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return through_transposed(grad, *ctx.weight), None, None, None


def _is_transformed() -> bool:
    """Tracers and `torch.func` know the operator, and not our shortcut round it."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_traced or torch._C._are_functorch_transforms_active()


class QuantLinear(PackedMatrixModule, nn.Linear):
    """An `nn.Linear` whose weight stays packed. A new one is all zeros, ready for a state dict."""

    # The subclass of nn.Linear that this class was made from, if any.
    _float_class: type[nn.Linear] | None = None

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
        if self._tiled_as:
            input = Tiling(*self._tiled_as).tile(input)
        is_frozen = input.requires_grad and (bias is None or not bias.requires_grad)
        product = _FrozenProduct.apply if is_frozen and not _is_transformed() else linear
        y: torch.Tensor = product(input, self._parameters["weight"], self._formats["weight"], bias)
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._float_class is None:
            return super().__reduce_ex__(protocol)
        # Pickle cannot import a class that was made at run time.
        return QuantLinear._blank, (self._float_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    @classmethod
    def _blank(cls, float_class: type) -> nn.Module:
        """Named in pickles, so it must stay."""
        return object.__new__(packed_linear_class(float_class))


def is_conv1d(float_class: type) -> bool:
    return float_class.__name__ == "Conv1D" and float_class.__module__.startswith("transformers.")


class _PackedConv1D(PackedMatrixModule):
    """transformers' Conv1D, as in GPT-2: a linear layer that stores its weight as [K, rows].

    Not an nn.Linear, because PEFT goes by the class to tell which way round the weight is.
    """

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
def packed_linear_class(float_class: type) -> type[PackedMatrixModule]:
    """A subclass keeps its forward method, unless that would multiply by a decoded weight."""
    if float_class is nn.Linear:
        return QuantLinear
    bases: tuple[type, ...] = (float_class, QuantLinear)
    if is_conv1d(float_class):
        bases = (_PackedConv1D, float_class)
    elif spells_out_the_product(float_class):
        bases = (QuantLinear, float_class)
    return type(f"Quant{float_class.__name__}", bases, {"_float_class": float_class})


def _check_max_norm(max_norm: float | None) -> None:
    if max_norm is not None:
        raise ValueError("an embedding with max_norm rewrites its rows, so cannot be packed")


class QuantEmbedding(PackedMatrixModule, nn.Embedding):
    """An `nn.Embedding` whose table stays packed. A new one is all zeros.

    An id out of range raises IndexError on the CPU, and gives a row of NaN on a GPU.
    """

    # The subclass of nn.Embedding whose forward method this class keeps, if any.
    _float_class: type[nn.Embedding] | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        format: str,
    ) -> None:
        # nn.Embedding's own would allocate the float table.
        nn.Module.__init__(self)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.max_norm, self.norm_type = None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        self._hold_zeros("weight", (num_embeddings, embedding_dim), format, device, dtype)

    @classmethod
    def from_float(
        cls, embedding: nn.Embedding, format: str, importance: torch.Tensor | None = None
    ) -> Self:
        """A packed copy of `embedding`, which is left as it was."""
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(f"expected an nn.Embedding, got {type(embedding).__name__}")
        if type(embedding).forward not in (nn.Embedding.forward, QuantEmbedding.forward):
            raise TypeError(
                f"{type(embedding).__name__} has a forward method of its own, which a copy would "
                "lose; quantize_model keeps it"
            )
        _check_max_norm(embedding.max_norm)
        weight = embedding.weight
        rows, width = weight.shape
        layer = cls(
            rows, width, embedding.padding_idx, device="meta", dtype=weight.dtype, format=format
        )
        layer.weight = quantize(weight, format, importance)
        return layer.train(embedding.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        packed = self._parameters["weight"]
        rows: torch.Tensor = embedding(input, packed, self._formats["weight"], self._dtype)
        return rows

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "max_norm":
            _check_max_norm(value)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._float_class is None:
            return super().__reduce_ex__(protocol)
        # Pickle cannot import a class that was made at run time.
        return QuantEmbedding._blank, (self._float_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    @classmethod
    def _blank(cls, float_class: type) -> "QuantEmbedding":
        """Named in pickles, so it must stay."""
        return object.__new__(packed_embedding_class(float_class))


@cache
def packed_embedding_class(float_class: type) -> type[QuantEmbedding]:
    """A class in which `float_class`'s own `super().forward` reaches the packed table."""
    if float_class is nn.Embedding:
        return QuantEmbedding
    name = f"Quant{float_class.__name__}"
    return type(name, (float_class, QuantEmbedding), {"_float_class": float_class})
