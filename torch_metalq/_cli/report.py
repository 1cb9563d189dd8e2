"""`torch-metalq report`: what the developers need to know of a machine that they do not have."""

import argparse
from typing import Any

from .._device import present_device
from .._measure.model import Contest, Workload, present_contenders
from .._measure.subject import Subject, usual_dtype
from . import bench, doctor, options

# Large enough for memory to bound it, and small enough for three engines' copies on any Mac.
_USUAL_SHAPE = "llama-3.2-1b"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="check and time this machine, for sending to the developers",
        description="Print what `doctor` finds, and then the speed of a plain generate() beside "
        "llama.cpp and mlx-lm, if those are installed. Nothing is sent anywhere.",
    )
    parser.set_defaults(run=_run)
    bench.add_subject(parser, usual_shape=_USUAL_SHAPE)
    options.add_device(parser)


def _run(arguments: argparse.Namespace) -> int:
    device, name = present_device(arguments.device), arguments.model or arguments.shape
    subject = Subject(name or _USUAL_SHAPE, not arguments.model, device, usual_dtype(device))
    # So that a mistyped name shows now, and not after the checks.
    subject.outline()
    status = doctor.examine([device])
    # The system may end a benchmark that runs out of memory.
    print(flush=True)
    contenders = present_contenders(None, subject, usual=("plain", "llama.cpp", "mlx"))
    bench.time_model(Contest(subject, [None], contenders, Workload()), bench.ROTATED_MB)
    return status
