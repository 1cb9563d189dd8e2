"""Importance: the mean square of the activations that meet each column of a matrix."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._base.text import format_names
from .._formats import check_importance
from .survey import Matrix

# What an expert is assumed to be like counts as much as this many of its own tokens.
_PRIOR_TOKENS = 8


def expert_means(sums: Tensor, counts: Tensor, shares_input: bool) -> Tensor:
    """From sums of squares `[E, K]` over `counts` `[E]` tokens, however few an expert had.

    Experts that share an input lean on the layer's mean for each column. A down projection's
    columns mean something else in each expert, so those lean on one value for all columns.
    """
    prior = sums.sum(0) / counts.sum()
    if not shares_input:
        prior = prior.mean()
    return (sums + _PRIOR_TOKENS * prior) / (counts[:, None] + _PRIOR_TOKENS)


def _of_matrix(matrix: Matrix, importance: Mapping[str, Tensor]) -> Tensor | None:
    keys = [use.key for use in matrix.uses if use.key in importance]
    if not keys:
        return None
    for key in keys:
        check_importance(importance[key], matrix.rows, key)
    each = torch.broadcast_tensors(*(importance[key].detach().cpu().float() for key in keys))
    values = torch.stack(each).mean(0)
    if matrix.is_table and len(matrix.uses) > 1:
        # A tied head is also looked up, and then every column counts the same.
        return values + values.mean()
    return values


def match_importance(
    matrices: Sequence[Matrix], importance: Mapping[str, Tensor] | None
) -> dict[Matrix, Tensor]:
    if importance is None:
        return {}
    if not isinstance(importance, Mapping):
        raise TypeError(
            "importance must map parameter names to tensors, or be the path of an imatrix file, "
            f"got {type(importance).__name__}"
        )
    known = [use.key for matrix in matrices for use in matrix.uses]
    keys = set(known)
    strays = [str(name) for name in importance if name not in keys]
    if len(strays) == len(importance):
        raise ValueError(
            f"the importance has {format_names(strays) or 'no entries'}, and so nothing for this "
            f"model, whose matrices are {format_names(known)}"
        )
    floats = (matrix for matrix in matrices if matrix.uses[0].format is None)
    found = {m: values for m in floats if (values := _of_matrix(m, importance)) is not None}
    if strays:
        message = f"the importance of {format_names(strays)} matches no matrix of this model"
        warnings.warn(message, stacklevel=3)
    return found


def takes_activations(matrix: Matrix) -> bool:
    """A table that is only looked up multiplies nothing, so it has no importance."""
    return matrix.experts is not None or any(use.is_linear for use in matrix.uses)
