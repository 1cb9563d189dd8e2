"""Results that are slow to make, kept between processes. Losing one costs only time."""

import hashlib
from contextlib import suppress
from pathlib import Path

from .files import replacing_file
from .settings import cache_dir, warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size
_NAME_DIGITS = 32


def _path(section: str, key: str) -> Path:
    return cache_dir() / section / hashlib.sha256(key.encode()).hexdigest()[:_NAME_DIGITS]


def load(section: str, key: str) -> bytes | None:
    """What `store` kept, or None if it is absent or damaged."""
    try:
        stored = _path(section, key).read_bytes()
    except OSError:
        return None
    digest, value = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return value if hashlib.sha256(value).digest() == digest else None


def clear(section: str) -> None:
    """Only what `store` wrote: the cache may have been pointed at a folder with other uses."""
    for path in (cache_dir() / section).glob("[0-9a-f]" * _NAME_DIGITS):
        with suppress(OSError):
            path.unlink()


def store(section: str, key: str, value: bytes) -> None:
    path = _path(section, key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(path) as partial:
            partial.write_bytes(hashlib.sha256(value).digest() + value)
    except OSError as error:
        warn_once(
            f"torch-metalq cannot write to its cache, {cache_dir()} ({error.strerror}), so each "
            "run will prepare its kernels again. Set TORCH_METALQ_CACHE to a writable folder."
        )
