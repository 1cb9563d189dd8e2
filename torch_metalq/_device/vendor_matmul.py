"""Long prompts on CUDA: a shader decodes the weight, and cuBLAS multiplies."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeGuard

import torch
from torch import Tensor

from .._formats import Format, find_format
from .._ops.dense import DenseOperator, Linear, Projection
from .._ops.operator import Operator
from .._ops.rows import Dequantize
from .._plan.bodies import shared_type, takes_fragments
from .._plan.problem import Problem
from .._plan.profiles import Profile
from .backends import ShaderBackend
from .cuda_runtime import note_shortcut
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


def _chunk_rows(x: Tensor) -> int:
    chunks = _MOST_DECODED_BYTES // (_CHUNK_ROWS * x.shape[-1] * x.element_size())
    return _CHUNK_ROWS * max(1, chunks)


def _product(tokens: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(tokens, weight.T, out=out)
    else:
        torch.addmm(bias, tokens, weight.T, out=out)


class VendorMatmulBackend(ShaderBackend):
    def _is_vendors(self, call: Operator) -> TypeGuard[DenseOperator]:
        if not isinstance(call, DenseOperator) or self.geometry is not None or not call.x.numel():
            return False
        x, formats = call.x, [find_format(part.format) for part in call.parts]
        width, rows = x.shape[-1], sum(part.packed.shape[0] for part in call.parts)
        return vendor_serves(self.profile, formats, x.dtype, width, x.numel() // width, rows)

    def _run(self, call: Operator) -> Tensor:
        if self._is_vendors(call):
            if isinstance(call, Linear):
                self._offer_shortcut(call)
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
        step = _chunk_rows(x)
        outputs = y.view(len(tokens), sum(counts)).split(counts, dim=1)
        with _float32_sums():
            for (packed, format, bias), output in zip(parts, outputs, strict=True):
                for start in range(0, len(packed), step):
                    rows = slice(start, start + step)
                    weight = self.run(Dequantize(packed[rows], format, x.dtype))
                    _product(tokens, weight, None if bias is None else bias[rows], output[:, rows])
                    # So that the next chunk takes its memory.
                    del weight
        return y

    def _offer_shortcut(self, call: Linear) -> None:
        """For a matrix of one chunk. A training step has hundreds, and Python limits it."""
        decoding, result = Dequantize(call.packed, call.format, call.x.dtype), call.check()
        if not 0 < result.shape[-1] <= _chunk_rows(call.x):
            return
        prepared = self._in_place(decoding)
        if prepared is None or (plan := self._plan(decoding, prepared[0])) is None:
            return
        launch, (rows, width) = self.runtime.launch, plan.allocations[0].shape

        def multiply(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Tensor:
            weight, y = x.new_empty(rows, width), x.new_empty(result.shape)
            launch(plan, [packed, weight])
            with _float32_sums():
                _product(x.reshape(-1, width), weight, bias, y.view(-1, rows))
            return y

        note_shortcut(multiply)
