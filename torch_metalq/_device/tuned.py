"""A GPU's tuned profile: where it is kept, whether it is used, and which problems it serves."""

import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product as every
from pathlib import Path

import torch
from filelock import FileLock

from .._base.files import replacing_file
from .._base.settings import cache_dir, switch, warn_once
from .._formats import FORMATS
from .._ops.operator import TUNED, problem_of
from .._plan.launch import Plan
from .._plan.problem import Problem, Product, ProductProblem, plan_for
from .._plan.profiles import APPLE, APPLE_TENSOR, HOPPER, Geometry, Profile
from .._plan.source import files_behind
from .candidates import TOKEN_RANGES, own_geometry
from .tuned_file import Tuned, TunedTable, UnusableProfileError, format_profile, parse_profile

SETTING = "TORCH_METALQ_TUNING"


def is_turned_off() -> bool:
    return not switch(SETTING, default=True)


@cache
def kernels_digest() -> str:
    """Of the products' shaders, tile sizes and plans, since a change may change the winners."""
    digest, families = hashlib.sha256(repr((APPLE_TENSOR, APPLE, HOPPER)).encode()), set[str]()
    for kind, format, size in every(sorted(TUNED), ("q4_k", "bf16"), (512, 8192)):
        product = TUNED[kind].typical_product(FORMATS[format], torch.bfloat16, size)
        for tokens, profile in every((1, 4, 32, 512), (APPLE, HOPPER)):
            plan = problem_of(product, tokens).plan(profile, None)
            digest.update(str(plan).encode())
            families.update(kernel.family for kernel in plan.kernels)
    for path in files_behind(families):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _carries_on(product: Product, tokens: int, geometry: Geometry | None, profile: Profile) -> bool:
    """Whether the last range's winner serves a longer prompt, whose scratch a split would grow."""
    if max(getattr(geometry, "each_splits", None) or [getattr(geometry, "splits", 1)]) > 1:
        return False
    kinds = [own_geometry(product, count, profile) for count in (TOKEN_RANGES[-1].most, tokens)]
    return len({(type(kind), getattr(kind, "units", None)) for kind in kinds}) == 1


def find_tuned(table: TunedTable, problem: Problem, profile: Profile) -> Tuned | None:
    if not table or not isinstance(problem, ProductProblem) or not problem.is_wide():
        return None
    product, tokens = problem.product()
    span = next((span for span in TOKEN_RANGES if tokens <= span.most), TOKEN_RANGES[-1])
    tuned = table.get((product, span))
    if tuned is None or tuned.geometry is None or tokens < span.least:
        return None
    is_served = tokens <= span.most or _carries_on(product, tokens, tuned.geometry, profile)
    return tuned if is_served else None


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
        found = f"{self.path}, which changes {changed} of the {len(table)} cases that were timed"
        if older := sum(tuned.other_kernels is not None for tuned in table.values()):
            found += f"; `torch-metalq tune` would time {older} of them again, on today's kernels"
        return found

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
