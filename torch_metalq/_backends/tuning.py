"""A GPU's tuned profile: where it is kept, and whether it is used."""

import hashlib
import os
import platform
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from filelock import FileLock

from .. import _plan
from .._base.files import replacing_file
from .._base.settings import cache_dir, source_dir, warn_once
from .._plan import Plan, Problem, Profile, Tuned, TunedTable, find_tuned, plan_for
from .tuning_file import UnusableProfileError, format_profile, parse_profile

SETTING = "TORCH_METALQ_TUNING"


def is_turned_off() -> bool:
    setting = os.environ.get(SETTING, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SETTING} must be 0 or 1, got {setting!r}")
    return setting == "0"


@cache
def kernels_digest() -> str:
    """Of the shaders and the planner, since a change to either may change the winners."""
    shaders, digest = source_dir("shaders"), hashlib.sha256()
    files = [*shaders.rglob("[!.]*.h"), *shaders.rglob("[!.]*.metal")]
    for path in (*sorted(files), *sorted(Path(_plan.__file__).parent.glob("[!.]*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class ProfileStore:
    """One GPU's file."""

    name: str
    gpu: str
    system: str
    # The planner's own, which the file's geometries were timed against.
    profile: Profile

    @property
    def path(self) -> Path:
        return cache_dir() / "tuning" / f"{self.name}.json"

    @property
    def made_for(self) -> dict[str, str]:
        return {"gpu": self.gpu, "system": self.system, "kernels": kernels_digest()}

    def read(self) -> TunedTable:
        """Empty if there is no file. Raises UnusableProfileError."""
        try:
            text = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise UnusableProfileError(f"it cannot be read ({error.strerror})") from error
        return parse_profile(text, self.made_for, self.profile)

    def add(self, table: TunedTable) -> None:
        """An unusable file is replaced."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            try:
                kept = self.read()
            except UnusableProfileError:
                kept = {}
            with replacing_file(self.path) as partial:
                partial.write_text(format_profile(self.made_for, {**kept, **table}))

    def describe(self) -> str:
        if is_turned_off():
            return f"none is used, because {SETTING} is 0"
        try:
            table = self.read()
        except UnusableProfileError as error:
            return f"{self.path} is ignored, because {error}"
        if not table:
            return "none; `torch-metalq tune` makes one"
        changed = sum(tuned.geometry is not None for tuned in table.values())
        return f"{self.path}, which changes {changed} of the {len(table)} cases that were timed"

    @cached_property
    def _in_use(self) -> TunedTable:
        """Read once, because replays remember plans and an input must keep its bits."""
        if is_turned_off():
            return {}
        try:
            return self.read()
        except UnusableProfileError as error:
            warn_once(
                f"torch-metalq ignores its tuned profile, {self.path}, because {error}. Run "
                "`torch-metalq tune` again, or remove it with `torch-metalq tune --reset`."
            )
            return {}

    def find(self, problem: Problem) -> Tuned | None:
        return find_tuned(self._in_use, problem, self.profile)

    def plan(self, problem: Problem) -> Plan:
        tuned = self.find(problem)
        return plan_for(problem, self.profile, tuned.geometry if tuned else None)


def metal_store(chip: str, profile: Profile) -> ProfileStore:
    # The kernel's release, since a Python built with an older SDK is told a wrong macOS version.
    return ProfileStore("mps", chip, f"{platform.system()} {platform.release()}", profile)


def cuda_store(gpu: str, nvrtc_version: tuple[int, ...], profile: Profile) -> ProfileStore:
    """A machine may have several kinds of GPU, so each has its own file."""
    name = re.sub(r"[^a-z0-9]+", "-", f"cuda {gpu}".lower())
    system = f"{platform.system()} with NVRTC {'.'.join(map(str, nvrtc_version))}"
    return ProfileStore(name, gpu, system, profile)
