"""`torch-metalq doctor`."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from itertools import chain
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from .. import __version__
from .._base.settings import PREFIX, cache_dir
from .._base.text import dtype_name, format_table
from .._device import Device, device_for, every_device, present_device
from .._device.backends import Backend, ShaderBackend, try_example
from .._device.runtime import Compiler, Runtime
from .._formats import FORMATS
from .._ops.checks import FLOAT_DTYPES
from .._ops.operator import OPERATORS, Case, Operator
from .._plan.problem import plan_for
from .._plan.profiles import APPLE, Profile
from . import options

_EVERY_FORMAT = list(FORMATS)
# It makes every token of a reply, so a sample has it in each format.
_ALWAYS_CHECKED = "mat-vec"
# Most models' dtype, in which alone a sample tries optional hardware.
_USUAL_DTYPE = torch.bfloat16


class _Check(NamedTuple):
    operator: type[Operator]
    case: Case


# By a row's labels: its format, if its operators read weights, and its dtype.
_Table = dict[tuple[str, ...], list[_Check]]


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the kernels on this machine",
        description="Compile and check a sample of the kernels that has each family, format and "
        "dtype, and print a report fit for a bug report. The exit status is 1 if anything fails.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("--device", nargs="+", help="default: the CPU and every GPU")
    parser.add_argument(
        "--format",
        type=options.format_name,
        nargs="+",
        default=_EVERY_FORMAT,
        help="check each family in every dtype, for these formats",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="do so for all formats, which compiles hundreds of shaders",
    )


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _facts() -> str:
    settings = (f"{k}={v}" for k, v in os.environ.items() if k.startswith(PREFIX))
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


def _check(operator: type[Operator], case: Case, device: Device) -> tuple[str, str | None]:
    """The table's cell, and what went wrong."""
    try:
        outcome = try_example(operator, case.problem, case.geometry, device.backend, device.torch)
    except RuntimeError as error:
        return "FAILED", str(error)
    if not outcome.passed:
        return "FAILED", str(outcome)
    return f"{outcome.error:.1e}" if outcome.error else "exact", None


def _checks(format: str | None, dtype: torch.dtype, profile: Profile) -> list[_Check]:
    """Those that read weights of that format; with None, those that read none."""
    return [
        _Check(operator, case)
        for operator in OPERATORS.values()
        if operator.in_doctor and bool(operator.matrices) == bool(format)
        for case in operator.cases(FORMATS[format or "f16"], dtype, profile)
    ]


def _whole_tables(formats: list[str], profile: Profile) -> Iterator[_Table]:
    yield {(f, dtype_name(d)): _checks(f, d, profile) for f in formats for d in FLOAT_DTYPES}
    yield {(dtype_name(d),): _checks(None, d, profile) for d in FLOAT_DTYPES}


def _sampled_tables(profile: Profile) -> Iterator[_Table]:
    """The families are dealt out among the formats and the dtypes."""
    table: _Table = {}
    for i, format in enumerate(FORMATS):
        dtype = FLOAT_DTYPES[i * len(FLOAT_DTYPES) // len(FORMATS)]
        checks = _checks(format, dtype, profile)
        always = [check for check in checks if check.case.label == _ALWAYS_CHECKED]
        others = [check for check in checks if check.case.label != _ALWAYS_CHECKED]
        # From the end, so that bfloat16, which a GPU usually runs in, gets the dense products.
        table[format, dtype_name(dtype)] = [*always, others[(len(FORMATS) - 1 - i) % len(others)]]
    yield table
    yield {
        (dtype_name(dtype),): _checks(None, dtype, profile)[i :: len(FLOAT_DTYPES)]
        for i, dtype in enumerate(FLOAT_DTYPES)
    }


def _compiled_rows(
    table: _Table, backend: Backend
) -> Iterator[tuple[tuple[str, ...], list[_Check]]]:
    """Each once its kernels have been compiled, side by side."""
    if not (isinstance(backend, ShaderBackend) and isinstance(backend.runtime, Runtime)):
        yield from table.items()
        return
    compiler = Compiler(backend.runtime)
    plans = {
        labels: [plan_for(case.problem, backend.profile, case.geometry) for _, case in checks]
        for labels, checks in table.items()
    }
    for labels, checks in table.items():
        compiler.compile(plans[labels], later=chain.from_iterable(plans.values()))
        yield labels, checks


def _check_table(device: Device, header: tuple[str, ...], table: _Table) -> list[str]:
    """Print it, and return the failures."""
    results: dict[tuple[str, ...], dict[str, str]] = {labels: {} for labels in table}
    failures, compiled = [], _compiled_rows(table, device.backend)
    for labels, checks in tqdm(compiled, "Checking", len(table), disable=None, leave=False):
        for operator, case in checks:
            results[labels][case.label], fault = _check(operator, case, device)
            if fault:
                failures.append(f"{device.torch}, {case.label}, {', '.join(labels)}: {fault}")
    columns = list(dict.fromkeys(chain.from_iterable(results.values())))
    rows = [(*labels, *(cells.get(c, "-") for c in columns)) for labels, cells in results.items()]
    print(format_table([(*header, *columns), *rows], "<" * len(header) + ">" * len(columns)))
    return failures


def _check_kernels(device: Device, formats: list[str] | None) -> list[str]:
    """All for those formats, or else a sample."""
    backend = device.backend
    profile = backend.profile if isinstance(backend, ShaderBackend) else APPLE
    products, others = _whole_tables(formats, profile) if formats else _sampled_tables(profile)
    failures = _check_table(device, ("format", "dtype"), products)
    print()
    return failures + _check_table(device, ("dtype",), others)


def _run(arguments: argparse.Namespace) -> int:
    devices = [present_device(name) for name in arguments.device or every_device()]
    is_sample = arguments.format is _EVERY_FORMAT and not arguments.all
    return examine(devices, None if is_sample else arguments.format)


def examine(devices: list[torch.device], formats: list[str] | None = None) -> int:
    """Prints the findings for those formats, or else for a sample, and returns the exit status."""
    is_sample = formats is None
    print(_facts())
    failures = []
    for device in map(device_for, devices):
        print(f"\n{device.torch}: {device.name}", flush=True)
        try:
            backend, reason, is_fallback, store = device.selection
        except (RuntimeError, ValueError) as error:
            failures.append(f"{device.torch}: {error}")
            continue
        print(f"backend: {backend.name} ({reason})")
        if store:
            print(f"tuned profile: {store.describe()}")
        print(flush=True)
        if is_fallback:
            failures.append(f"{device.torch}: {reason}")
        failures += _check_kernels(device, formats)
        if findings := device.examine_afresh([_USUAL_DTYPE] if is_sample else FLOAT_DTYPES):
            print(f"\n{findings}")

    print("\nFigures are relative errors against float64.")
    if is_sample:
        print("This was a sample. `doctor --all` checks each family in every format and dtype.")
    print("\n".join(["Failures:", *failures]) if failures else "Every check passed.")
    return 1 if failures else 0
