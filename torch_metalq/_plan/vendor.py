"""When a prompt is long enough to repay decoding a whole weight for the vendor's matmul."""

from collections.abc import Sequence

import torch

from .._formats import Format
from .bodies import tile_element
from .fragments import takes_fragments
from .profiles import Profile


def vendor_serves(
    profile: Profile, formats: Sequence[Format], dtype: torch.dtype, width: int, tokens: int
) -> bool:
    if profile.shader_tokens is None or tokens <= profile.shader_tokens:
        return False
    if any(tile_element(format, dtype) == torch.float32 for format in formats):
        return False
    if profile.warpgroup_tiles and takes_fragments(formats, dtype, [width]):
        return tokens > profile.warpgroup_tiles[-1].tokens
    return True
