"""How a fault in a file is reported."""

from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_QUOTE = 100


class GgufError(ValueError):
    """A file that cannot be read as GGUF, or contents that cannot be written as it."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put `subject` before the cause, so that inner code need not know the file or the key."""
    try:
        yield
    except GgufError as error:
        raise GgufError(f"{subject}: {error}") from error.__cause__


def quote(value: object) -> str:
    """What a file holds may be of any length, and may have control characters."""
    text = repr(value[:_LONGEST_QUOTE] if isinstance(value, str | list) else value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
