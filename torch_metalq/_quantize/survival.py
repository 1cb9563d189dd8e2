"""How much of a small change to a weight is left after rounding.

Decoded weights lie exactly on their format's levels. A change of less than half a level, as an
adapter's usually is, is therefore rounded straight back if they are quantized again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from .._formats import Format, decode, encode
from .plan import PackingPlan
from .survey import Use

# A smaller share than this is worth a warning.
ENOUGH = 0.9
_SAMPLED_VALUES = 1 << 14

# By parameter name, a sample of what each layer was last decoded to.
_decoded: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


@dataclass
class Survival:
    """The part of what was stored that points along the intended change, as a share of that."""

    along: float = 0.0
    intended: float = 0.0

    def add(self, intended: Tensor, stored: Tensor) -> None:
        self.along += float((intended * stored).sum())
        self.intended += float(intended.square().sum())

    def __add__(self, other: "Survival") -> "Survival":
        return Survival(self.along + other.along, self.intended + other.intended)

    @property
    def share(self) -> float:
        return self.along / self.intended if self.intended else 1.0


def sampled_rows(rows: Tensor, values: int = _SAMPLED_VALUES) -> Tensor:
    """Evenly spaced ones, on the host. Of a stack, each matrix gives at least one."""
    count = max(1, values // rows[..., 0, :].numel())
    return rows.detach()[..., :: max(1, rows.shape[-2] // count), :].to("cpu", copy=True)


def decoded(packed: Tensor, format: Format) -> Tensor:
    """A matrix or a stack."""
    return decode(packed.flatten(0, -2), format).view(*packed.shape[:-1], -1)


def rounded(rows: Tensor, format: Format, importance: Tensor | None = None) -> Tensor:
    return decoded(encode(rows, format, importance), format)


def note_decoded(use: Use, rows: Tensor) -> None:
    if rows.numel() and not rows.is_meta:
        _decoded.setdefault(use.module, {})[use.parameter_name] = sampled_rows(rows)


def lost_changes(plan: PackingPlan) -> Iterator[str]:
    """A caution, if weights were decoded and then changed by less than the plan can keep."""
    survival = Survival()
    for decision in plan.to_pack:
        matrix, first = decision.matrix, decision.matrix.uses[0]
        before = _decoded.get(first.module, {}).get(first.parameter_name)
        if before is None or (now := sampled_rows(matrix.rows)).shape != before.shape:
            continue
        if (change := now.float() - before.to(now.dtype).float()).any():
            survival.add(change, rounded(now, decision.format) - before.float())
    if survival.share < ENOUGH:
        yield (
            "these weights were decoded and then changed slightly, as by merging an adapter. "
            f"Quantizing them again keeps only about {max(0, survival.share):.0%} of that change. "
            "To keep an adapter, call torch_metalq.merge_adapter on the quantized model instead."
        )
