"""`torch-metalq doctor`."""

import argparse
import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from itertools import product
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import __version__
from .._backends import device_name, present_device
from .._backends.families import FamilyCase, family_cases, weightless_cases
from .._backends.interface import Backend
from .._backends.matrix_units import WORKS, MatrixUnits
from .._backends.probes import run_probe
from .._backends.selection import profile_store, selection_for
from .._backends.self_test import forget_verdicts
from .._backends.shader import ShaderBackend
from .._base.settings import cache_dir
from .._base.text import format_table
from .._formats import FORMATS
from .._ops import FLOAT_DTYPES
from .._plan import APPLE
from . import options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check every kernel on this machine",
        description="Compile and check each kernel family for every format and dtype, and print "
        "a report fit for a bug report. The exit status is 1 if anything fails.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("--device", nargs="+", help="default: the CPU and every GPU")
    parser.add_argument(
        "--format", type=options.format_name, nargs="+", default=list(FORMATS), help="default: all"
    )


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _facts() -> str:
    settings = (f"{k}={v}" for k, v in os.environ.items() if k.startswith("TORCH_METALQ_"))
    facts = [
        ("torch-metalq", __version__),
        ("torch", str(torch.__version__)),
        ("transformers", _installed("transformers")),
        ("Python", platform.python_version()),
        ("system", platform.platform()),
        ("cache", str(cache_dir())),
        ("settings", " ".join(sorted(settings)) or "none"),
    ]
    return format_table(facts, "<<")


def _every_device() -> list[str]:
    gpus = ["mps"] if torch.backends.mps.is_available() else []
    return ["cpu", *gpus, *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def _check(case: FamilyCase, backend: Backend, device: torch.device) -> tuple[str, str | None]:
    """The table's cell, and what went wrong."""
    if isinstance(backend, ShaderBackend):
        backend = replace(backend, geometry=case.geometry)
    try:
        outcome = run_probe(case.probe, backend, device)
    except RuntimeError as error:
        return "FAILED", str(error)
    if not outcome.passed:
        return "FAILED", str(outcome)
    return f"{outcome.error:.1e}" if outcome.error else "exact", None


def _check_table(
    backend: Backend,
    device: torch.device,
    header: tuple[str, ...],
    cases: dict[tuple[str, ...], Iterator[FamilyCase]],
) -> list[str]:
    """Print a row for each key, and return the failures."""
    rows, failures = [], []
    for labels, row_cases in tqdm(cases.items(), "Checking", disable=None, leave=False):
        cells = {}
        for case in row_cases:
            cells[case.family], fault = _check(case, backend, device)
            if fault:
                failures.append(f"{device}, {case.family}, {', '.join(labels)}: {fault}")
        rows.append((*labels, *cells.values()))
    print(format_table([(*header, *cells), *rows], "<" * len(header) + ">" * len(cells)))
    return failures


def _check_kernels(backend: Backend, device: torch.device, formats: list[str]) -> list[str]:
    profile = backend.profile if isinstance(backend, ShaderBackend) else APPLE
    dtypes = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}
    failures = _check_table(
        *(backend, device, ("format", "dtype")),
        {
            (format, name): family_cases(profile, FORMATS[format], dtype)
            for format in formats
            for name, dtype in dtypes.items()
        },
    )
    print()
    return failures + _check_table(
        *(backend, device, ("dtype",)),
        {(name,): weightless_cases(dtype) for name, dtype in dtypes.items()},
    )


def _describe_matrix_units(runtime: Any) -> str:
    units = MatrixUnits(runtime)
    if units.why_unavailable:
        return f"Metal 4 matmul2d: not used, because {units.why_unavailable}"
    lines = ["Metal 4 matmul2d:"]
    for work, dtype in product(WORKS, FLOAT_DTYPES):
        verdict = units.verdict(work, dtype)
        chosen = f"{verdict.mode} is used" if verdict.mode else "not used"
        lines.append(f"  {work}, {str(dtype).removeprefix('torch.')}: {chosen}")
        lines += [f"    {mode}: {finding}" for mode, finding in verdict.findings.items()]
    return "\n".join(lines)


def _run(arguments: argparse.Namespace) -> int:
    devices = [present_device(name) for name in arguments.device or _every_device()]
    print(_facts())
    failures = []
    for device in devices:
        print(f"\n{device}: {device_name(device)}", flush=True)
        try:
            backend, reason, is_fallback = selection_for(device)
        except (RuntimeError, ValueError) as error:
            failures.append(f"{device}: {error}")
            continue
        print(f"backend: {backend.name} ({reason})")
        if isinstance(backend, ShaderBackend):
            print(f"tuned profile: {profile_store(device, backend).describe()}")
        print(flush=True)
        if is_fallback:
            failures.append(f"{device}: {reason}")
        if device.type == "mps":
            # So that a kernel which once failed is given another chance.
            forget_verdicts()
        failures += _check_kernels(backend, device, arguments.format)
        if device.type == "mps" and isinstance(backend, ShaderBackend):
            print(f"\n{_describe_matrix_units(backend.runtime)}")

    print("\nFigures are relative errors against float64.")
    print("\n".join(["Failures:", *failures]) if failures else "Every check passed.")
    return 1 if failures else 0
