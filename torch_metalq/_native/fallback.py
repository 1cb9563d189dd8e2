"""Nothing takes a slower path in silence."""

import os
import warnings
from functools import cache


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def fall_back(problem: str, instead: str) -> None:
    """Say that `instead` will be used because of `problem`, or raise in strict mode."""
    if os.environ.get("TORCH_METALQ_STRICT", "0") not in ("", "0"):
        raise RuntimeError(f"{problem}\nTORCH_METALQ_STRICT is set, so {instead} is not used.")
    warn_once(f"torch-metalq is using {instead}, because {problem}")
