"""Float weights to packed bytes, in bounded memory.

The encoders of csrc/encoders/ search for each block's best scales. They can be guided by
importance: the mean squared activation that each column of the weight meets.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from .._base.native_build import NativeBuildError
from .._base.settings import fall_back
from .native import load_encoders
from .table import Format, codebook, find_format

# A chunk's temporaries stay in the CPU's cache; a GPU wants fewer, larger launches.
_CPU_CHUNK_VALUES = 1 << 18
_GPU_CHUNK_VALUES = 1 << 24
# Enough to occupy many threads, and little enough that Ctrl-C does not wait long.
_NATIVE_CHUNK_VALUES = 1 << 20

# float32 [blocks, block_size] to uint8 [blocks, block_bytes], on any device.
_BlockEncoder = Callable[[Tensor], Tensor]
# Fills uint8 [rows, row_bytes] from float [rows, K], given the importance of each column or None.
_RowEncoder = Callable[[Tensor, Tensor, Tensor | None], None]


def row_chunks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Runs of rows small enough to hold in float."""
    values = _CPU_CHUNK_VALUES if device.type == "cpu" else _GPU_CHUNK_VALUES
    step = max(1, values // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def _largest_magnitude(weight: Tensor) -> Tensor:
    if weight.element_size() > 1:
        # Both reductions pass a NaN on, and neither needs a temporary of the weight's size.
        return torch.maximum(weight.amax(), -weight.amin())
    # The float8 types have no reductions.
    if weight.dim() > 2:
        return torch.stack([_largest_magnitude(part) for part in weight]).amax()
    rows = torch.atleast_2d(weight)
    chunks = row_chunks(len(rows), rows.shape[1], rows.device)
    return torch.stack([_largest_magnitude(rows[chunk].float()) for chunk in chunks]).amax()


def check_has_encoder(format: Format, name: str) -> None:
    if format._largest is None:
        raise ValueError(
            f"{format.name} can be read but has no encoder, so {name} cannot be quantized to it. "
            "Choose another format, or load a GGUF file that is in this one."
        )


def check_encodable(weight: Tensor, format: Format, name: str = "the weight") -> None:
    """Raise unless `format` can hold every value of `weight`."""
    check_has_encoder(format, name)
    assert format._largest is not None
    if not weight.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {weight.dtype}")
    if weight.dim() == 0:
        raise ValueError(f"{name} must have shape [..., rows, K], got a scalar")
    format.row_bytes(weight.shape[-1])
    if weight.numel() == 0 or weight.is_meta:
        return
    largest = _largest_magnitude(weight.detach())
    if not largest.isfinite():
        raise ValueError(f"{name} holds NaN or infinite values, which cannot be quantised")
    if largest.item() > format._largest:
        raise ValueError(
            f"{name} holds a value of magnitude {largest.item():.4g}, "
            f"but {format.name} reaches only {format._largest:.4g}"
        )


def check_importance(importance: Tensor, weight: Tensor, name: str = "the weight") -> None:
    """Raise unless `importance` describes the columns of `weight`."""
    subject = f"the importance of {name}"
    if not isinstance(importance, Tensor) or not importance.is_floating_point():
        kind = importance.dtype if isinstance(importance, Tensor) else type(importance).__name__
        raise TypeError(f"{subject} must be a float tensor, got {kind}")
    shared, each = [weight.shape[-1]], [*weight.shape[:-2], weight.shape[-1]]
    if list(importance.shape) not in (shared, each):
        shapes = f"{shared}" if shared == each else f"{shared} or {each}"
        raise ValueError(f"{subject} must have shape {shapes}, got {list(importance.shape)}")
    if importance.is_meta:
        if not weight.is_meta:
            raise ValueError(f"{subject} is a meta tensor, which holds no values")
        return
    values = importance.detach().cpu().double()
    if not values.isfinite().all():
        raise ValueError(f"{subject} holds NaN or infinite values")
    if (values < 0).any():
        raise ValueError(f"{subject} holds negative values, but it is a mean of squares")


def wants_importance(format: Format) -> bool:
    return format._wants_importance


def _relative_importance(importance: Tensor) -> Tensor:
    """Contiguous float32 on the host, with each row's peak at 1. Only ratios matter."""
    values = importance.detach().cpu().double()
    peaks = values.amax(dim=-1, keepdim=True)
    return torch.where(peaks > 0, values / peaks, 1.0).float().contiguous()


def _scaled_block(scale: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return torch.cat([scale.to(torch.float16).view(torch.uint8), codes], dim=1)


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    # A scale whose inverse overflows is stored as zero, so its codes are free.
    return scale.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)


def _round_q4_0(values: torch.Tensor) -> torch.Tensor:
    # The codes reach -8 but only +7, so the scale's sign puts the extreme value at -8.
    scale = values.gather(1, values.abs().max(dim=1, keepdim=True).indices) / -8
    codes = (values * _inverse(scale)).add_(8.5).clamp_(max=15).to(torch.uint8)
    return _scaled_block(scale, codes[:, :16] | (codes[:, 16:] << 4))


def _round_q8_0(values: torch.Tensor) -> torch.Tensor:
    # A tensor divisor: CUDA would multiply by a scalar's rounded inverse instead.
    scale = values.abs().amax(dim=1, keepdim=True) / values.new_full((1,), 127)
    scaled = values * _inverse(scale)
    # ggml rounds halves away from zero, where torch.round goes to even.
    codes = (2 * scaled).trunc_().sub_(scaled.trunc_())
    return _scaled_block(scale, codes.to(torch.int8).view(torch.uint8))


# ggml's own rounding, which serves where there is no compiler.
ROUND_TO_NEAREST: dict[str, _BlockEncoder] = {"q4_0": _round_q4_0, "q8_0": _round_q8_0}


def _encode_in_torch(
    encoder: _BlockEncoder, format: Format, out: Tensor, rows: Tensor, _: Tensor | None
) -> None:
    for chunk in row_chunks(len(rows), rows.shape[1], rows.device):
        values = rows[chunk].float().contiguous().view(-1, format.block_size)
        out[chunk] = encoder(values).view(-1, out.shape[1])


def run_encoder(
    encoder: Callable[..., bool],
    format: Format,
    values: Tensor,
    importance: Tensor | None,
    packed: Tensor,
    feedback: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """Every tensor is a plain, contiguous one on the host."""
    table = codebook(format._codebook) if format._codebook else None
    if not encoder(
        format.name.encode(),
        *(values.data_ptr(), len(packed), format.row_width(packed.shape[1])),
        None if importance is None else importance.data_ptr(),
        *((None, 0) if table is None else (table.data_ptr(), table.numel())),
        *(packed.data_ptr(), packed.numel()),
        *([None] * 3 if feedback is None else [tensor.data_ptr() for tensor in feedback]),
    ):
        raise RuntimeError(f"the native encoders do not know {format.name} with these sizes")


def _encode_natively(
    encoder: Callable[..., bool],
    format: Format,
    out: Tensor,
    rows: Tensor,
    importance: Tensor | None,
) -> None:
    width, row_bytes = rows.shape[1], out.shape[1]
    step = min(len(rows), max(1, _NATIVE_CHUNK_VALUES // width))
    # The library sees only these buffers, whatever kind of tensor the caller has.
    values = torch.empty(step, width, dtype=torch.float32, device="cpu")
    packed = torch.empty(step, row_bytes, dtype=torch.uint8, device="cpu")
    for start in range(0, len(rows), step):
        count = min(step, len(rows) - start)
        # Moved before it is cast: a cast on MPS from a loader's thread can crash.
        values[:count].copy_(rows[start : start + count].cpu())
        run_encoder(encoder, format, values, importance, packed[:count])
        out[start : start + count].copy_(packed[:count])


@cache
def _entry_point() -> Callable[..., bool] | str:
    """The library's function, or why there is none: a failed build is too slow to repeat."""
    try:
        return load_encoders()
    except NativeBuildError as error:
        return str(error)


def native_encoder(format: Format) -> Callable[..., bool] | None:
    """None if `encode` would not use one."""
    native = None if format._dtype else _entry_point()
    return None if isinstance(native, str) else native


def _row_encoder(format: Format) -> _RowEncoder:
    if (dtype := format._dtype) is not None:
        return partial(_encode_in_torch, lambda values: values.to(dtype).view(torch.uint8), format)
    native = _entry_point()
    if not isinstance(native, str):
        return partial(_encode_natively, native, format)
    if format.name not in ROUND_TO_NEAREST:
        raise NativeBuildError(f"encoding {format.name} needs native code: {native}")
    fall_back(
        f"its native encoders are unavailable: {native}",
        "plain rounding to encode q4_0 and q8_0 (less accurate, and blind to importance)",
    )
    return partial(_encode_in_torch, ROUND_TO_NEAREST[format.name], format)


def _encode_into(
    packed: Tensor, weight: Tensor, importance: Tensor | None, encoder: _RowEncoder
) -> None:
    if importance is not None and importance.dim() > 1:
        for target, part, its_importance in zip(packed, weight, importance, strict=True):
            _encode_into(target, part, its_importance, encoder)
    elif weight.dim() > 2 and not weight.is_contiguous():
        # Flattening it would copy the whole stack.
        for target, part in zip(packed, weight, strict=True):
            _encode_into(target, part, importance, encoder)
    else:
        encoder(packed.view(-1, packed.shape[-1]), weight.reshape(-1, weight.shape[-1]), importance)


def encode(weight: Tensor, format: Format, importance: Tensor | None = None) -> Tensor:
    """Pack a weight that has passed `check_encodable`."""
    row_bytes = format.row_bytes(weight.shape[-1])
    if importance is not None:
        check_importance(importance, weight)
    packed = torch.empty(*weight.shape[:-1], row_bytes, dtype=torch.uint8, device=weight.device)
    if not weight.is_meta and weight.numel() > 0:
        relative = None if importance is None else _relative_importance(importance)
        _encode_into(packed, weight.detach(), relative, _row_encoder(format))
    return packed


def quantize(weight: Tensor, format: str, importance: Tensor | None = None) -> Tensor:
    """Pack a float `[..., rows, K]` weight into GGML blocks: uint8 `[..., rows, row_bytes]`.

    `importance` is the mean squared activation of each column, as `[K]`, or as `[..., K]` with a
    row for each matrix of a stack. The encoder spends its precision where that is large.
    """
    found = find_format(format)
    check_encodable(weight, found)
    if importance is None and wants_importance(found) and not weight.is_meta:
        warnings.warn(
            f"{found.name} loses much of a model's quality without importance; pass the mean "
            "squared activation of each column as `importance`",
            stacklevel=2,
        )
    return encode(weight, found, importance)
