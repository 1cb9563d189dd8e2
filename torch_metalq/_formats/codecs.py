"""Encoders in plain PyTorch, on any device: the casts, and what serves without a compiler."""

from collections.abc import Callable

import torch


def _scaled_block(scale: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return torch.cat([scale.to(torch.float16).view(torch.uint8), codes], dim=1)


def _inverse(scale: torch.Tensor) -> torch.Tensor:
    # A scale whose inverse overflows is stored as zero, so its codes are free.
    return scale.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)


def encode_q4_0(values: torch.Tensor) -> torch.Tensor:
    # The codes reach -8 but only +7, so the scale's sign puts the extreme value at -8.
    scale = values.gather(1, values.abs().max(dim=1, keepdim=True).indices) / -8
    codes = (values * _inverse(scale)).add_(8.5).clamp_(max=15).to(torch.uint8)
    return _scaled_block(scale, codes[:, :16] | (codes[:, 16:] << 4))


def encode_q8_0(values: torch.Tensor) -> torch.Tensor:
    # A tensor divisor: CUDA would multiply by a scalar's rounded inverse instead.
    scale = values.abs().amax(dim=1, keepdim=True) / values.new_full((1,), 127)
    scaled = values * _inverse(scale)
    # ggml rounds halves away from zero, where torch.round goes to even.
    codes = (2 * scaled).trunc_().sub_(scaled.trunc_())
    return _scaled_block(scale, codes.to(torch.int8).view(torch.uint8))


# float32 [blocks, block_size] -> uint8 [blocks, block_bytes]
Codec = Callable[[torch.Tensor], torch.Tensor]

CASTS: dict[str, Codec] = {
    "f16": lambda values: values.to(torch.float16).view(torch.uint8),
    "bf16": lambda values: values.to(torch.bfloat16).view(torch.uint8),
}
ROUND_TO_NEAREST: dict[str, Codec] = {"q4_0": encode_q4_0, "q8_0": encode_q8_0}
