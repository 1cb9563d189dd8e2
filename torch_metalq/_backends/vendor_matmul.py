"""Long prompts on CUDA: a shader decodes the weight, and cuBLAS multiplies."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .._formats import Format
from .._plan import vendor_serves
from .interface import Norm, Projection
from .reference import ACTIVATIONS
from .shader import ShaderBackend

_MOST_DECODED_BYTES = 128 << 20
# Chunks that start at a multiple of this keep cuBLAS on its aligned kernels.
_CHUNK_ROWS = 256
_NARROW_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_settings_lock = threading.Lock()


@contextmanager
def _float32_sums() -> Iterator[None]:
    """The numeric contract asks for them, and torch's settings belong to the whole process."""
    settings = torch.backends.cuda.matmul
    with _settings_lock:
        allowed = [name for name in _NARROW_SUMS if getattr(settings, name)]
        try:
            for name in allowed:
                setattr(settings, name, False)
            yield
        finally:
            for name in allowed:
                setattr(settings, name, True)


class VendorMatmulBackend(ShaderBackend):
    def _is_long(self, x: Tensor, parts: Sequence[Projection]) -> bool:
        if self.geometry is not None or x.numel() == 0:
            return False
        formats, width = [part.format for part in parts], x.shape[-1]
        return vendor_serves(self.profile, formats, x.dtype, width, x.numel() // width)

    def _side_by_side(self, x: Tensor, parts: Sequence[Projection]) -> Tensor:
        tokens, counts = x.reshape(-1, x.shape[-1]), [len(part.packed) for part in parts]
        y = x.new_empty(*x.shape[:-1], sum(counts))
        chunks = _MOST_DECODED_BYTES // (_CHUNK_ROWS * x.shape[-1] * x.element_size())
        step = _CHUNK_ROWS * max(1, chunks)
        outputs = y.view(len(tokens), sum(counts)).split(counts, dim=1)
        with _float32_sums():
            for (packed, format, bias), output in zip(parts, outputs, strict=True):
                for start in range(0, len(packed), step):
                    rows = slice(start, start + step)
                    weight = self.dequantize(packed[rows], format, x.dtype).T
                    if bias is None:
                        torch.mm(tokens, weight, out=output[:, rows])
                    else:
                        torch.addmm(bias[rows], tokens, weight, out=output[:, rows])
                    # So that the next chunk takes its memory.
                    del weight
        return y

    def linear(self, x: Tensor, packed: Tensor, format: Format, bias: Tensor | None) -> Tensor:
        parts = [Projection(packed, format, bias)]
        if not self._is_long(x, parts):
            return super().linear(x, packed, format, bias)
        return self._side_by_side(x, parts)

    def residual_linear(
        self, x: Tensor, part: Projection, residual: Tensor, scale: float
    ) -> Tensor:
        if not self._is_long(x, [part]):
            return super().residual_linear(x, part, residual, scale)
        y = self._side_by_side(x, [part])
        return torch.add(residual, y, alpha=scale, out=y)

    def qkv_linear(self, x: Tensor, parts: Sequence[Projection], norm: Norm | None) -> Tensor:
        if not self._is_long(x, parts):
            return super().qkv_linear(x, parts, norm)
        return self._side_by_side(self.rms_norm(x, norm) if norm else x, parts)

    def gated_linear(
        self, x: Tensor, parts: Sequence[Projection], activation: str, norm: Norm | None
    ) -> Tensor:
        if not self._is_long(x, parts):
            return super().gated_linear(x, parts, activation, norm)
        x = self.rms_norm(x, norm) if norm else x
        gate = ACTIVATIONS[activation](self._side_by_side(x, parts[:1]))
        return gate.mul_(self._side_by_side(x, parts[1:]))
