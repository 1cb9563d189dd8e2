"""What a model's last `generate` did."""

from dataclasses import dataclass, replace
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
        return format_table(rows + self._prompt_rows(), "<<")


# A pickle names a class by its module, and must not name a private one that may move.
GenerationReport.__module__ = "torch_metalq"

_last: WeakKeyDictionary[nn.Module, GenerationReport] = WeakKeyDictionary()


def note_eager(model: nn.Module, reason: str) -> None:
    """Starts a call's report."""
    _last[model] = GenerationReport(False, reason=reason, prompt_reason=reason)


def note_prompt(model: nn.Module, cached: int, replayed: int, reason: str | None) -> None:
    _last[model] = replace(
        _last[model], cached_tokens=cached, replayed_tokens=replayed, prompt_reason=reason
    )


def note_step(
    model: nn.Module, launches: int = 0, leftovers: tuple[str, ...] = (), reason: str | None = None
) -> None:
    """With a `reason`, it is not replayed."""
    _last[model] = replace(
        _last[model], recorded=reason is None, launches=launches, leftovers=leftovers, reason=reason
    )


def note_reuse(model: nn.Module, cached: int, replayed_before: int) -> None:
    """For a prompt that several calls took, of which the last is reported."""
    if (owner := _owner(model)) is not None:
        last = _last[owner]
        note_prompt(owner, cached, last.replayed_tokens + replayed_before, last.prompt_reason)


def _owner(model: nn.Module) -> nn.Module | None:
    """A wrapper, such as PEFT's, holds the model that generates."""
    return next((module for module in model.modules() if module in _last), None)


def explain(model: nn.Module) -> GenerationReport:
    """Whether the model's last `generate` replayed a recorded step, at what cost, or why not."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if (owner := _owner(model)) is not None:
        return _last[owner]
    if any(isinstance(module, PackedModule) for module in model.modules()):
        return GenerationReport(False, reason="it has not generated through torch-metalq yet")
    return GenerationReport(False, reason="it has no packed layers")
