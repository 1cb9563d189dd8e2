"""The description of a native library, and the key under which its binary is kept."""

import hashlib
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

_SOURCE_SUFFIXES = {".cpp", ".h", ".mm"}


class NativeBuildError(RuntimeError):
    """Native code could not be built or loaded."""


@dataclass(frozen=True)
class NativeLibrary:
    """A shared library that registers its kernels with torch when it is loaded."""

    name: str
    root: Path
    # Relative to root. Every source and header in `folders` counts towards the key.
    sources: tuple[str, ...]
    folders: tuple[str, ...]
    compile_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    def file_name(self) -> str:
        """A name that changes with anything the binary depends on, and not with where it is."""
        facts = (
            (str(torch.__version__), torch.version.git_version, sys.platform, platform.machine()),
            (self.sources, self.compile_flags, self.link_flags),
            self._source_hashes(),
        )
        return f"{self.name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:20]}.so"

    def _source_hashes(self) -> list[tuple[str, str]]:
        return sorted(
            (path.relative_to(self.root).as_posix(), hashlib.sha256(path.read_bytes()).hexdigest())
            for folder in self.folders
            for path in (self.root / folder).rglob("*")
            if path.suffix in _SOURCE_SUFFIXES
        )
