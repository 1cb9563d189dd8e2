"""Long prompts on CUDA: a shader decodes the weight, and cuBLAS multiplies."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeGuard

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._ops.dense import DenseOperator, Projection
from .._ops.operator import Operator
from .._ops.rows import Dequantize
from .._plan.bodies import shared_type, takes_fragments
from .._plan.problem import Problem
from .._plan.profiles import Profile
from .backends import ShaderBackend
from .program import Call, Instruction

_MOST_DECODED_BYTES = 128 << 20
# Chunks that start at a multiple of this keep cuBLAS on its aligned kernels.
_CHUNK_ROWS = 256
# Warpgroups should do this many multiply-adds in about the time that the host spends on a call of
# cuBLAS with its decoding, 0.2 ms.
_MOST_WARPGROUP_WORK = 1 << 35
_NARROW_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_settings_lock = threading.Lock()


def vendor_serves(
    profile: Profile,
    formats: Sequence[Format],
    dtype: torch.dtype,
    width: int,
    tokens: int,
    rows: int,
) -> bool:
    """Whether a prompt is long enough to repay decoding the whole weight, of `rows` in all."""
    if profile.shader_tokens is None or tokens <= profile.shader_tokens:
        return False
    if any(shared_type(format, dtype) == torch.float32 for format in formats):
        return False
    if profile.warpgroup_tiles and takes_fragments(formats, dtype, [width]):
        is_brief = tokens * rows * width <= _MOST_WARPGROUP_WORK
        return tokens > profile.warpgroup_tiles[-1].tokens and not is_brief
    return True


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
    def _is_vendors(self, call: Operator) -> TypeGuard[DenseOperator]:
        if not isinstance(call, DenseOperator) or self.geometry is not None or not call.x.numel():
            return False
        x, formats = call.x, [find_format(part.format) for part in call.parts]
        width, rows = x.shape[-1], sum(part.packed.shape[0] for part in call.parts)
        return vendor_serves(self.profile, formats, x.dtype, width, x.numel() // width, rows)

    def _run(self, call: Operator) -> Tensor:
        if self._is_vendors(call):
            return call.unfused(call.x, self._multiply, self.run)
        return super()._run(call)

    def _in_place(self, call: Operator) -> tuple[Problem, list[Tensor]] | None:
        return None if self._is_vendors(call) else super()._in_place(call)

    def _resolve(self, call: Call, ours: Operator) -> Instruction | None:
        if self._is_vendors(ours):
            # It stays a call, which a graph captures. A first call loads kernels, and that may wait
            # for the device, which would spoil the capture.
            self._run(ours)
        return super()._resolve(call, ours)

    def _multiply(self, x: Tensor, parts: Sequence[Projection]) -> Tensor:
        tokens, counts = x.reshape(-1, x.shape[-1]), [part.packed.shape[0] for part in parts]
        y = x.new_empty(*x.shape[:-1], sum(counts))
        chunks = _MOST_DECODED_BYTES // (_CHUNK_ROWS * x.shape[-1] * x.element_size())
        step = _CHUNK_ROWS * max(1, chunks)
        whole = y.view(tokens.shape[0], sum(counts))
        # Needless views are left out, since the host limits a training step.
        outputs = whole.split(counts, dim=1) if len(parts) > 1 else [whole]
        with _float32_sums():
            for part, count, output in zip(parts, counts, outputs, strict=True):
                if 0 < count <= step:
                    self._multiply_rows(tokens, part, output)
                    continue
                for start in range(0, count, step):
                    rows = slice(start, start + step)
                    bias = None if part.bias is None else part.bias[rows]
                    chunk = Projection(part.packed[rows], part.format, bias)
                    self._multiply_rows(tokens, chunk, output[:, rows])
        return y

    def _multiply_rows(self, tokens: Tensor, part: Projection, output: Tensor) -> None:
        weight = self.run(Dequantize(part.packed, part.format, tokens.dtype)).T
        if part.bias is None:
            torch.mm(tokens, weight, out=output)
        else:
            torch.addmm(part.bias, tokens, weight, out=output)
