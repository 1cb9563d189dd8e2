"""Counts what our kernels would cost on an M1's GPU, as Mesa compiles them. Nothing runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from pathlib import Path

import torch
from tqdm import tqdm

from torch_metalq import FORMATS
from torch_metalq._base.settings import source_dir
from torch_metalq._plan.launch import Kernel
from torch_metalq._plan.profiles import APPLE

from ..write_shaders import kernels_of_cases
from .every_plan import SWEEPS
from .products import LAYERS, TOKENS, PlannedProduct, plan_product
from .report import Compiled, describe, kernel_row, product_row, to_json
from .toolchain import DEFAULT_FOLDER, Toolchain

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
# For the kernels whose cycles are not counted, unless formats are named.
_TYPICAL_FORMAT = "q4_k"
# The kernels that share one start of Mesa.
_BATCH = 24


def _token_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number of tokens, got {text!r}")
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    families = sorted(path.stem for path in source_dir("shaders").glob("*.metal"))
    parser = argparse.ArgumentParser("python -m scripts.apple_cost", description=__doc__)
    add = parser.add_argument
    add("--format", nargs="+", choices=list(FORMATS), metavar="NAME", help="default: all")
    add("--kernel", nargs="+", choices=families, default=families, metavar="FAMILY", help="as qmv")
    add("--tokens", nargs="+", type=_token_count, default=TOKENS, help="default: %(default)s")
    add("--dtype", nargs="+", choices=_DTYPES, default=["float16"], help="of the activations")
    add("--spills", choices=SWEEPS, help="only look for spills, in all such kernels of products")
    add("--assembly", type=Path, metavar="FOLDER", help="keep each kernel's longest inner loop")
    add("--json", type=Path, metavar="FILE", help="write the report here too")
    add("--toolchain", type=Path, default=DEFAULT_FOLDER, metavar="FOLDER", help="%(default)s")
    return parser.parse_args(arguments)


def select(
    options: argparse.Namespace,
) -> tuple[list[PlannedProduct], list[tuple[Kernel, torch.dtype]]]:
    """The products, and the other kernels of the operators' cases, each with its dtype."""
    dtypes = [_DTYPES[name] for name in options.dtype]
    products = [
        plan_product(layer, FORMATS[name], dtype, tokens)
        for dtype, name in product(dtypes, options.format or FORMATS)
        for layer, tokens in product(LAYERS, options.tokens)
    ]
    counted = {each.kernel for each in products}
    others = dict.fromkeys(
        (kernel, dtype)
        for dtype, name in product(dtypes, options.format or [_TYPICAL_FORMAT])
        for kernel in sorted(kernels_of_cases(APPLE, FORMATS[name], dtype), key=lambda k: k.name)
        if kernel not in counted and kernel.family in options.kernel
    )
    return [each for each in products if each.kernel.family in options.kernel], list(others)


def compile_all(toolchain: Toolchain, kernels: Sequence[Kernel]) -> dict[Kernel, Compiled]:
    batches = [kernels[first : first + _BATCH] for first in range(0, len(kernels), _BATCH)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        listings = chain.from_iterable(pool.map(toolchain.listings, batches))
        compiled = map(Compiled.from_listing, tqdm(listings, total=len(kernels), disable=None))
        return dict(zip(kernels, compiled, strict=True))


def find_spills(options: argparse.Namespace) -> None:
    cases = product(options.format or FORMATS, options.dtype)
    found = (SWEEPS[options.spills](FORMATS[name], _DTYPES[dtype]) for name, dtype in cases)
    kernels = [k for k in dict.fromkeys(chain.from_iterable(found)) if k.family in options.kernel]
    compiled = compile_all(Toolchain(options.toolchain), kernels)
    spills = {kernel: totals.spills for kernel, (totals, _) in compiled.items() if totals.spills}
    if spills:
        lines = (f"{count:4} {kernel.instance}" for kernel, count in spills.items())
        raise ValueError("\n".join([f"{len(spills)} of {len(kernels)} kernels spill:", *lines]))
    print(f"None of {len(kernels)} kernels spills.")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if options.spills:
        find_spills(options)
        return
    products, others = select(options)
    toolchain = Toolchain(options.toolchain)
    kernels = [*(each.kernel for each in products), *(kernel for kernel, _ in others)]
    compiled = compile_all(toolchain, list(dict.fromkeys(kernels)))
    if options.assembly:
        options.assembly.mkdir(parents=True, exist_ok=True)
        for kernel, (_, loop) in compiled.items():
            text = "".join(f"{instruction}\n" for instruction in loop)
            (options.assembly / f"{kernel.name}.s").write_text(text or "; It has no loop.\n")
    product_rows = [product_row(each, compiled[each.kernel]) for each in products]
    kernel_rows = [kernel_row(kernel, dtype, compiled[kernel]) for kernel, dtype in others]
    print(describe(product_rows, kernel_rows))
    if options.json:
        report = {**toolchain.versions(), "products": product_rows, "kernels": kernel_rows}
        options.json.write_text(to_json(report))


if __name__ == "__main__":
    try:
        main()
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
