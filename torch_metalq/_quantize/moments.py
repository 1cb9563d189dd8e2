"""What a matrix's inputs on the calibration text say about those that it will meet in use."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .calibration import check_finite

# Correlations are trusted only in part, and less where there are few tokens for each column. The
# diagonal grows by this much of itself, so that with next to no tokens only importance is left.
_DAMPING = 0.1
_DAMPING_BY_WIDTH = 1.0
# Other text excites other columns. So each is taken to have met this many tokens of the average
# size as well, and gets this share of the median column's importance.
_EVEN_TOKENS = 32
_EVEN_SHARE = 0.3
# An expert's inner values depend most on the subject of the text.
EVEN_INNER_TOKENS = 256
# An expert is taken to have met this many of its layer's tokens as well.
_POOLED_TOKENS = 512
# Part of the drift from the float model only seems predictable, and correcting that adds noise.
_TRUSTED_DRIFT = 0.5
# In medians. A first token can be thousands of times longer than others, and would drown them.
_LONGEST_TOKEN = 2.0


@dataclass(frozen=True)
class Moments:
    """Means over tokens, float32 `[K, K]`, as `FeedbackEncoder` takes them."""

    hessian: Tensor
    drift: Tensor | None
    # The factor by which caution has raised the diagonal's mean, look-ups aside.
    inflation: float
    # What the diagonal has gained because the matrix is also a table that is looked up.
    for_lookups: float = 0.0


class Tally:
    """Sums over the tokens that reach one matrix."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._products = torch.zeros(width, width, dtype=torch.float32, device=device)
        self._drift: Tensor | None = None
        self._tokens = 0

    def add(self, x: Tensor, exact: Tensor | None = None, weights: Tensor | None = None) -> None:
        """`exact` is what the float model has in place of `x`. Tokens count by `weights`."""
        if not x.numel():
            return
        rows = x.reshape(-1, x.shape[-1]).float()
        lengths = rows.norm(dim=1, keepdim=True)
        longest = _LONGEST_TOKEN * lengths.median()
        scales = torch.where(lengths > longest, longest / lengths, 1.0)
        weighted = (rows * (scales**2 if weights is None else scales**2 * weights)).T
        self._products.addmm_(weighted, rows)
        self._tokens += len(rows)
        if exact is not None and exact.shape == x.shape:
            drift = exact.reshape(rows.shape).float() - rows
            if self._drift is None:
                self._drift = torch.zeros_like(self._products)
            self._drift.addmm_(weighted, drift)

    def lean_on(self, pool: "Tally") -> None:
        """Add some of the tokens of all a layer's experts."""
        tokens = min(_POOLED_TOKENS, pool._tokens)
        self._products.add_(pool._products, alpha=tokens / max(1, pool._tokens))
        self._tokens += tokens

    def finish(self, name: str, is_table: bool = False, even_tokens: int = _EVEN_TOKENS) -> Moments:
        """Uses up the sums.

        A head that `is_table` is also looked up, where all columns count and nothing has drifted.
        """
        tokens = max(1, self._tokens)
        hessian = self._products.div_(tokens)
        diagonal = hessian.diagonal()
        check_finite(diagonal, name)
        damping = _DAMPING + _DAMPING_BY_WIDTH * len(hessian) / tokens
        for_lookups = (1 + damping) * float(diagonal.mean()) if is_table else 0.0
        mean = diagonal.mean()
        evenly = even_tokens / tokens * mean + _EVEN_SHARE * diagonal.median()
        inflation = (1 + damping) * (1 + float((evenly / mean).nan_to_num(0)))
        diagonal.copy_((1 + damping) * (diagonal + evenly) + for_lookups)
        if self._drift is None or is_table:
            return Moments(hessian, None, inflation, for_lookups)
        return Moments(hessian, self._drift.mul_(_TRUSTED_DRIFT / tokens), inflation)
