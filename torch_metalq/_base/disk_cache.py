"""Results that are slow to make, kept between processes. Losing one costs only time."""

import hashlib
import shutil
from pathlib import Path

from .files import replacing_file
from .settings import cache_dir, warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size


def _path(section: str, key: str) -> Path:
    return cache_dir() / section / hashlib.sha256(key.encode()).hexdigest()[:32]


def load(section: str, key: str) -> bytes | None:
    """What `store` kept, or None if it is absent or damaged."""
    try:
        stored = _path(section, key).read_bytes()
    except OSError:
        return None
    digest, value = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return value if hashlib.sha256(value).digest() == digest else None


def clear(section: str) -> None:
    shutil.rmtree(cache_dir() / section, ignore_errors=True)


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
