"""`torch-metalq doctor`."""

import argparse
import os
import platform
from importlib import metadata
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import __version__
from .._base.settings import PREFIX, cache_dir
from .._base.text import dtype_name, format_table
from .._device import Device, device_for, every_device, present_device
from .._device.backends import ShaderBackend, try_example
from .._formats import FORMATS, Format
from .._ops.checks import FLOAT_DTYPES
from .._ops.operator import OPERATORS, Case, Operator
from .._plan.profiles import APPLE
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


def _check_table(
    device: Device, header: tuple[str, ...], rows: dict[tuple[str, ...], tuple[Format, torch.dtype]]
) -> list[str]:
    """Print a row for each key, and return the failures. With a format, these read weights."""
    backend, table, failures = device.backend, [], []
    profile = backend.profile if isinstance(backend, ShaderBackend) else APPLE
    operators = [
        operator
        for operator in OPERATORS.values()
        if operator.in_doctor and bool(operator.matrices) == ("format" in header)
    ]
    for labels, (format, dtype) in tqdm(rows.items(), "Checking", disable=None, leave=False):
        cells = {}
        for operator in operators:
            for case in operator.cases(format, dtype, profile):
                cells[case.label], fault = _check(operator, case, device)
                if fault:
                    failures.append(f"{device.torch}, {case.label}, {', '.join(labels)}: {fault}")
        table.append((*labels, *cells.values()))
    print(format_table([(*header, *cells), *table], "<" * len(header) + ">" * len(cells)))
    return failures


def _check_kernels(device: Device, formats: list[str]) -> list[str]:
    dtypes = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    failures = _check_table(
        *(device, ("format", "dtype")),
        {(f, name): (FORMATS[f], dtype) for f in formats for name, dtype in dtypes.items()},
    )
    print()
    return failures + _check_table(
        device, ("dtype",), {(name,): (FORMATS["f16"], dtype) for name, dtype in dtypes.items()}
    )


def _run(arguments: argparse.Namespace) -> int:
    devices = [device_for(present_device(name)) for name in arguments.device or every_device()]
    print(_facts())
    failures = []
    for device in devices:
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
        failures += _check_kernels(device, arguments.format)
        if findings := device.examine_afresh():
            print(f"\n{findings}")

    print("\nFigures are relative errors against float64.")
    print("\n".join(["Failures:", *failures]) if failures else "Every check passed.")
    return 1 if failures else 0
