"""What `torch-metalq quantize --dry-run` prints."""

from collections import Counter
from typing import Any

import torch

from .._base.text import format_bytes, format_table
from .._device import device_for
from .._quantize.sizing import Growth
from .._quantize.survey import count_weights, find_matrices, parameter_bytes

USUAL_CONTEXT = 4096


def _by_format(outline: Any) -> str:
    sizes, counts = Counter[str](), Counter[str]()
    for matrix in find_matrices(outline):
        if format := matrix.uses[0].format:
            sizes[format] += matrix.parameter.nbytes
            counts[format] += 1
    rows = [(name, str(counts[name]), format_bytes(size)) for name, size in sizes.most_common()]
    rest = ("float", "", format_bytes(parameter_bytes(outline) - sizes.total()))
    return format_table([("format", "matrices", "size"), *rows, rest], "<>>")


def _memory(outline: Any, context: int | None, device: torch.device) -> list[tuple[str, str]]:
    from .._hf.footprint import cache_bytes
    from .._hf.generation.caches import context_length

    longest = context_length(outline) or 0
    if context and 0 < longest < context:
        raise ValueError(f"--context {context} exceeds this model's context of {longest}")
    if not device_for(device).is_gpu:
        # As it would run there.
        outline = outline.to(torch.float32)
    tokens = context or min(USUAL_CONTEXT, longest or USUAL_CONTEXT)
    try:
        cache = cache_bytes(outline, tokens)
        rows = [("cache", f"{format_bytes(cache)} at {tokens:,} tokens")]
    except ValueError as error:
        cache, rows = 0, [("cache", f"not counted, because {error}")]
    needed, limit = parameter_bytes(outline) + cache, device_for(device).memory_limit()
    margin = format_bytes(abs(limit - needed))
    verdict = f"yes, with {margin} to spare" if needed <= limit else f"no, by {margin}"
    return [
        *rows,
        ("memory", f"{format_bytes(needed)}, without Python and a prompt's scratch"),
        ("fits", f"{verdict}: {device.type} may use {format_bytes(limit)} on this machine"),
    ]


def describe_plan(
    outline: Any, overhead: int, growth: Growth, context: int | None, device: torch.device
) -> str:
    """`overhead` is what the output would hold besides weights."""
    weights = parameter_bytes(outline)
    uses = (matrix.uses[0] for matrix in find_matrices(outline))
    overhead += sum(growth.get(use.key, {}).get(use.format or "", 0) for use in uses)
    bits = 8 * weights / count_weights(outline)
    rows = [
        ("weights", f"{format_bytes(weights)}, {bits:.2f} bits per weight"),
        ("output", f"up to {format_bytes(weights + overhead)}"),
    ]
    facts = format_table([*rows, *_memory(outline, context, device)], "<<")
    return f"{_by_format(outline)}\n\n{facts}"
