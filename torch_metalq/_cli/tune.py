"""`torch-metalq tune`."""

import argparse
import time
import warnings
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from .._base.text import dtype_name
from .._device import Device, device_for, present_device
from .._device.backends import ShaderBackend
from .._device.candidates import TokenRange
from .._device.tuned import SETTING, ProfileStore, is_turned_off
from .._device.tuned_file import Tuned, TunedTable, UnusableProfileError
from .._measure.tune.agenda import Case, Demand, agenda, common_models, model_demands
from .._measure.tune.report import describe_model, describe_product, describe_winners
from .._measure.tune.tuner import Tuner
from .._plan.problem import Product
from . import options

_BAR = "Tuning: {percentage:3.0f}%|{bar:20}| {n:.0f}/{total:.0f} s{postfix}"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "tune",
        help="find the fastest kernels for a model on this GPU",
        description="Time the planner's candidates for a model's shapes on this GPU, and store "
        "those that are right and clearly faster. Later runs use them. No weights are loaded.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("model", nargs="?", help=f"{options.MODEL_HELP} (default: common shapes)")
    parser.add_argument("--format", type=options.recipe_name, help=options.RECIPE_HELP)
    parser.add_argument(
        "--dtype",
        type=options.float_dtype,
        help="of activations: float32, float16 or bfloat16 "
        "(default: the checkpoint's; bfloat16 for a GGUF file or without a model)",
    )
    options.add_device(parser)
    parser.add_argument(
        "--seconds",
        type=options.positive_float,
        default=60,
        help="start no new case after this long (default: %(default)s)",
    )
    parser.add_argument(
        "--reset",
        action="store_true",
        help="remove this GPU's profile; then tune afresh if a model is named",
    )


def _demands(arguments: argparse.Namespace) -> dict[str, list[Demand]]:
    from .._hf.outline import model_outline
    from .._hf.packing import Packing
    from .._hf.source import Source

    if arguments.model is None:
        return common_models(arguments.format, arguments.dtype)
    demands = model_demands(
        model_outline(Source.named(arguments.model), Packing(arguments.format), arguments.dtype)
    )
    if not demands:
        raise ValueError(f"{arguments.model} has no packed matrix to tune")
    return {arguments.model: demands}


def _reset(store: ProfileStore) -> None:
    try:
        store.path.unlink()
    except FileNotFoundError:
        print("There is no profile to remove.")
    else:
        print(f"Removed {store.path}")


def _stored(store: ProfileStore, products: set[Product], device: Device) -> TunedTable:
    """The results for these products that still hold."""
    try:
        table = store.read()
    except UnusableProfileError as error:
        print(f"{store.path} will be replaced, because {error}.")
        return {}
    return {
        (product, tokens): tuned
        for (product, tokens), tuned in table.items()
        if product in products
        and tuned.other_kernels is None
        and tuned.metal4 == device.metal4_mode(product)
    }


def _within_memory(cases: list[Case], tuner: Tuner) -> list[Case]:
    obstacles = {case.product: tuner.obstacle(case.product) for case in cases}
    for product, obstacle in obstacles.items():
        if obstacle:
            print(f"Leaving out {describe_product(product)}: {obstacle}.")
    return [case for case in cases if not obstacles[case.product]]


def _work_through(
    cases: Sequence[Case], tuner: Tuner, store: ProfileStore, seconds: float
) -> tuple[TunedTable, int]:
    """The results, and how many cases were not reached. An interruption loses only one case."""
    results: dict[tuple[Product, TokenRange], Tuned] = {}
    start, left = time.monotonic(), list(cases)
    try:
        with tqdm(total=seconds, bar_format=_BAR, leave=False, disable=None) as bar:
            while left and bar.n < seconds:
                case = left.pop(0)
                title = f"{describe_product(case.product)}, tokens {case.tokens}"
                bar.set_postfix_str(title)
                if tuned := tuner.tune(case, left):
                    results[case] = tuned
                bar.n = min(seconds, time.monotonic() - start)
    finally:
        if results:
            store.add(results)
    return results, len(left)


def _run(arguments: argparse.Namespace) -> int:
    device, is_off = device_for(present_device(arguments.device)), is_turned_off()
    if not device.is_gpu:
        print("There is nothing to tune on the CPU: only the GPU kernels have sizes to choose.")
        return 0
    backend, reason, _, store = device.selection
    if store is None or not isinstance(backend, ShaderBackend):
        raise RuntimeError(f"there is nothing to tune on {device.torch}, because {reason}")
    if arguments.reset and arguments.model is None:
        _reset(store)
        return 0
    models = _demands(arguments)
    if arguments.reset:
        _reset(store)

    products = {demand.product for demands in models.values() for demand in demands}
    shown = ", ".join(sorted({dtype_name(product.dtype) for product in products}))
    print(f"Tuning {', '.join(models)} in {shown} on {device.name}", flush=True)
    tuner = Tuner(backend, device)
    stored = _stored(store, products, device)
    untimed = agenda(models.values(), backend.profile, stored)
    cases = _within_memory(untimed, tuner)
    if cases:
        # A folder that cannot be written should not cost a minute to find.
        store.add({})
    with device.current():
        results, left = _work_through(cases, tuner, store, arguments.seconds)

    if winners := describe_winners(results):
        print(f"\n{winners}")
    for name, demands in models.items():
        totals = describe_model(demands, backend.profile, {**stored, **results})
        print(f"\n{name}, the products of one pass:\n{totals}")
    faster = sum(tuned.geometry is not None for tuned in results.values())
    print(f"\nCases timed: {len(results)}. Made faster: {faster}. Profile: {store.path}")
    if left:
        print(f"Cases left, which matter less: {left}. Run this again to go on with them.")
    elif not untimed:
        print("Every case was timed before. To start afresh, use --reset.")
    for fault in tuner.faults:
        warnings.warn(f"a kernel was left out: {fault}", RuntimeWarning, stacklevel=1)
    if is_off:
        warnings.warn(f"no profile is used while {SETTING} is 0", RuntimeWarning, stacklevel=1)
    return 1 if cases and not results else 0
