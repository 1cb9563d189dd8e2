"""The tables that some formats' codes index, read from the gguf package."""

from functools import cache
from typing import Any

import torch
from gguf import quants

_LEVELS = {"iq4_nl": quants.IQ4_NL.kvalues, "mxfp4": quants.MXFP4.kvalues}
_GRIDS: dict[str, Any] = {
    "iq3_xxs": quants.IQ3_XXS,
    "iq3_s": quants.IQ3_S,
    "iq2_xxs": quants.IQ2_XXS,
    "iq2_xs": quants.IQ2_XS,
    "iq2_s": quants.IQ2_S,
}

# IQ4_XS shares IQ4_NL's.
CODEBOOK_NAMES = (*_LEVELS, *_GRIDS)


@cache
def codebook(name: str) -> torch.Tensor:
    """int8 [entries, values]: 16 single levels, or a grid of 4 or 8 magnitudes an entry."""
    if name in _LEVELS:
        entries = [[level] for level in _LEVELS[name]]
    else:
        source = _GRIDS[name]
        source.init_grid()
        entries = source.grid.reshape(source.grid_shape).astype("int8").tolist()
    return torch.tensor(entries, dtype=torch.int8, device="cpu")
