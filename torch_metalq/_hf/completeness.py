"""Refuses a checkpoint that leaves some of a model's weights to chance, as transformers lets it."""

import warnings
from collections.abc import Mapping
from typing import Any

from .._base.text import format_names
from .._formats.recipes import Role, find_roles


def check_complete(model: Any, loading_info: Mapping[str, Any], name: str) -> None:
    """`loading_info` is what `from_pretrained` gives with `output_loading_info`."""
    for key, stored, needed in sorted(loading_info["mismatched_keys"]):
        raise ValueError(
            f"{key} is {list(stored)} in {name}, but by its config.json it should be {list(needed)}"
        )
    if not (missing := sorted(loading_info["missing_keys"])):
        return
    parameters = model.named_parameters(remove_duplicate=False)
    roles = find_roles(key for key, parameter in parameters if parameter.dim() > 1)
    # Text needs no tower, and an old checkpoint may lack a bias that starts at zero.
    if needed := [key for key in missing if key in roles and Role.TOWER not in roles[key]]:
        others = sorted(loading_info["unexpected_keys"])
        instead = f"; it has {format_names(others)}, which nothing takes" if others else ""
        raise ValueError(
            f"{name} lacks {format_names(needed)}, without which {type(model).__name__} would "
            f"answer at random{instead}"
        )
    warnings.warn(f"{name} lacks {format_names(missing)}, so those are untrained", stacklevel=2)
