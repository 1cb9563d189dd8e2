"""A checksum of a model's weights. An edit through `.data` leaves no other trace."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

_WORD = 8
# A large tensor is first cut into this many parts, which are added. A prime, unlike its sizes.
_PARTS, _MOST_UNSUMMED = 61, 1 << 14
_WORDS_AT_ONCE = 1 << 20
# Odd, with no pattern in their bits.
_SPREAD, _MIX = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def _bytes_of(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor.detach().view(-1).view(torch.uint8)
    # A copy could be far larger, as it would for what stands in for streamed experts.
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _words(tensor: Tensor) -> Iterator[Tensor]:
    data = _bytes_of(tensor)
    start = min(len(data), -int(data.storage_offset()) % _WORD)
    end = len(data) - (len(data) - start) % _WORD
    yield from (odd.long() for odd in (data[:start], data[end:]) if len(odd))
    if start == end:
        return
    words = data[start:end].view(torch.int64)
    summed = len(words) // _PARTS * _PARTS if len(words) > _MOST_UNSUMMED else 0
    if summed:
        yield words[:summed].view(_PARTS, -1).sum(0)
    yield words[summed:]


def _mixed(parts: list[Tensor]) -> Tensor:
    """It depends on where each word is, and no simple edit cancels out."""
    words = torch.cat(parts)
    words += torch.arange(len(words), device=words.device) * _SPREAD
    for shift in (32, 29):
        words = (words ^ (words >> shift)) * _MIX
    return words.sum()


def checksum(model: nn.Module) -> list[int]:
    """It reads every parameter and buffer once, and waits for each device once."""
    by_device = defaultdict[torch.device, list[Tensor]](list)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.numel() and tensor.layout == torch.strided and not tensor.is_meta:
            by_device[tensor.device].append(tensor)
    found = []
    for tensors in by_device.values():
        sums, parts, count = list[Tensor](), list[Tensor](), 0
        for tensor in tensors:
            parts += (new := list(_words(tensor)))
            count += sum(map(len, new))
            if count >= _WORDS_AT_ONCE or tensor is tensors[-1]:
                sums.append(_mixed(parts))
                parts, count = [], 0
        found += torch.stack(sums).tolist()
    return found
