"""What `fuse` did to each module."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from .._base.text import format_table


@dataclass(frozen=True, repr=False)
class FusionReport:
    """Both tables go by module name, and describe the model as it was when it was fused."""

    # The steps that now share a launch, such as "norm + qkv".
    fused: dict[str, tuple[str, ...]]
    # Why a module keeps its ordinary path.
    left: dict[str, str]

    # Named in the pickles of fused modules, so it must stay. model.py supplies it.
    _blank: ClassVar[Any]

    def summary(self) -> str:
        return f"{len(self.fused)} modules fused, {len(self.left)} left alone"

    def __repr__(self) -> str:
        outcomes = [(name, f"fused: {', '.join(steps)}") for name, steps in self.fused.items()]
        outcomes += [(name, f"left: {reason}") for name, reason in self.left.items()]
        alike: dict[tuple[str, str], list[str]] = {}
        for name, outcome in outcomes:
            alike.setdefault((re.sub(r"\b\d+\b", "*", name), outcome), []).append(name)
        table = [("module", "count", "outcome")]
        for (glob, outcome), names in alike.items():
            shown = glob if len(names) > 1 else names[0] or "(the model)"
            table.append((shown, str(len(names)), outcome))
        return f"{format_table(table, '<><')}\n{self.summary()}"
