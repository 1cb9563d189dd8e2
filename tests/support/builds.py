"""What the tests build or download, kept between runs under a hash of all that went into it.

No path enters a hash, so checkouts share the results. The folder may be deleted between runs.
"""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import filelock


def kept(name: str, inputs: Sequence, build: Callable[[Path], None]) -> Path:
    """The file or folder that `build(path)` makes of `inputs`, built unless some process has.

    `path` has the result's final name, in an empty folder that `build` may litter. All results lie
    side by side, so one library finds another at $ORIGIN.
    """
    key = digest(*inputs)
    # Not under TORCH_METALQ_CACHE, which tests point at empty folders.
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    result = root / "torch_metalq" / "tests" / f"{key}-{name}"
    if result.exists():
        return result
    result.parent.mkdir(parents=True, exist_ok=True)
    # The lock dies with its holder, and the result appears whole or not at all.
    with filelock.FileLock(f"{result}.lock"):
        if not result.exists():
            with tempfile.TemporaryDirectory(suffix=".partial", dir=result.parent) as folder:
                partial = Path(folder, result.name)
                build(partial)
                if digest(*inputs) != key:
                    raise RuntimeError(f"the sources of {name} changed while it was built")
                partial.rename(result)
    return result


def digest(*inputs) -> str:
    """A Path stands for what the file or folder holds, and anything else for its repr."""
    facts = [_contents(item) if isinstance(item, Path) else item for item in inputs]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@cache
def version_of(program: str) -> str:
    return subprocess.check_output([program, "--version"], text=True)


def _contents(path: Path):
    if not path.is_dir():
        return hashlib.sha256(path.read_bytes()).hexdigest()
    entries = sorted(entry for entry in path.iterdir() if entry.name != "__pycache__")
    return [(entry.name, _contents(entry)) for entry in entries]
