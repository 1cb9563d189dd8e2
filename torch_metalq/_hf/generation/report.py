"""What a model's last `generate` did."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from ..._base.text import format_table
from ..._nn.packed_module import PackedModule


@dataclass(frozen=True, repr=False)
class GenerationReport:
    # Whether its last token came from a replay of the recorded step.
    recorded: bool
    # The model's kernel launches and operator calls for each token; 0 if it was not recorded.
    launches: int = 0
    # The operators of other libraries that remain in the step, by name.
    leftovers: tuple[str, ...] = ()
    # Why it was not recorded.
    reason: str | None = None
    # Of each sequence's prompt: the tokens that were in the cache, and those that were replayed.
    cached_tokens: int = 0
    replayed_tokens: int = 0
    # Why the others ran eagerly, if there were any.
    prompt_reason: str | None = None
    # In assisted generation: the guesses that were checked, and those of them that were right.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # Why no drafts, or no more, could be checked.
    draft_reason: str | None = None

    @property
    def acceptance_rate(self) -> float | None:
        """None if nothing was drafted."""
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None

    def _drafts(self) -> str:
        parts = [f"stopped, because {self.draft_reason}"] if self.draft_reason else []
        if (rate := self.acceptance_rate) is not None:
            counts = f"{self.accepted_tokens} of {self.drafted_tokens}"
            parts.insert(0, f"{counts} accepted ({rate:.0%})")
        return "; ".join(parts)

    def _prompt_rows(self) -> list[tuple[str, str]]:
        counts = {"cached": self.cached_tokens, "replayed": self.replayed_tokens}
        parts = [f"{count} tokens {how}" for how, count in counts.items() if count]
        if self.prompt_reason and (parts or self.prompt_reason != self.reason):
            parts.append(f"{'the others ' if parts else ''}eager, because {self.prompt_reason}")
        return [("prompt", "; ".join(parts))] if parts else []

    def __repr__(self) -> str:
        rows = [("recorded", "no"), ("reason", str(self.reason))]
        if self.recorded:
            rows = [("recorded", "yes"), ("launches a token", str(self.launches))]
            rows.append(("leftovers", ", ".join(self.leftovers) or "none"))
        drafts = [("drafts", self._drafts())] if self._drafts() else []
        return format_table(rows + self._prompt_rows() + drafts, "<<")


# A pickle names a class by its module, and must not name a private one that may move.
GenerationReport.__module__ = "torch_metalq"

_last: WeakKeyDictionary[nn.Module, GenerationReport] = WeakKeyDictionary()


def note_eager(model: nn.Module, reason: str) -> None:
    """Starts a call's report."""
    _last[model] = GenerationReport(False, reason=reason, prompt_reason=reason)


def _amend(model: nn.Module, **fields: Any) -> None:
    # Another thread that drafts with this model may have just dropped its report.
    _last[model] = replace(_last.get(model) or GenerationReport(False), **fields)


def note_prompt(model: nn.Module, cached: int, replayed: int, reason: str | None) -> None:
    _amend(model, cached_tokens=cached, replayed_tokens=replayed, prompt_reason=reason)


def note_step(
    model: nn.Module, launches: int = 0, leftovers: tuple[str, ...] = (), reason: str | None = None
) -> None:
    """With a `reason`, it is not replayed."""
    _amend(model, recorded=reason is None, launches=launches, leftovers=leftovers, reason=reason)


def note_drafts(model: nn.Module, drafted: int, accepted: int, reason: str | None) -> None:
    _amend(model, drafted_tokens=drafted, accepted_tokens=accepted, draft_reason=reason)


@contextmanager
def keeping_report(model: nn.Module) -> Iterator[None]:
    """Around a call that the user did not make."""
    before = {part: _last.get(part) for part in model.modules() if hasattr(part, "generate")}
    try:
        yield
    finally:
        for module, report in before.items():
            if report is None:
                _last.pop(module, None)
            else:
                _last[module] = report


def note_reuse(model: nn.Module, cached: int, replayed_before: int) -> None:
    """For a prompt that several calls took, of which the last is reported."""
    if found := _find(model):
        owner, last = found
        note_prompt(owner, cached, last.replayed_tokens + replayed_before, last.prompt_reason)


def _find(model: nn.Module) -> tuple[nn.Module, GenerationReport] | None:
    """A wrapper, such as PEFT's, holds the model that generates."""
    return next(((part, last) for part in model.modules() if (last := _last.get(part))), None)


def explain(model: nn.Module) -> GenerationReport:
    """Whether the model's last `generate` replayed a recorded step, at what cost, or why not."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if found := _find(model):
        return found[1]
    if any(isinstance(module, PackedModule) for module in model.modules()):
        return GenerationReport(False, reason="it has not generated through torch-metalq yet")
    return GenerationReport(False, reason="it has no packed layers")
