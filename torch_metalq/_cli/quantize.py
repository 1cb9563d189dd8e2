"""`torch-metalq quantize`."""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError

from .._base.files import check_not_an_input, replacing_folder
from .._base.text import format_bytes, note
from .._device import present_device
from .._hf.packing import Packing
from .._quantize.sizing import Growth, SizeError
from . import options
from .dry_run import USUAL_CONTEXT, describe_plan
from .notes import describe_layers, describe_matrices, describe_memory

if TYPE_CHECKING:
    from .._hf.source import Source


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "quantize",
        help="quantise a model, and save it as a folder or a GGUF file",
        description="Quantise a causal language model or an image-text model, and save it. "
        "Without --format, one that is already packed is converted between the two kinds of "
        "output with its weights unchanged.",
    )
    parser.set_defaults(run=_run)
    options.add_model(parser, "source")
    parser.add_argument("output", type=Path, help="a new folder, or a name that ends in .gguf")
    options.add_packing(parser)
    options.add_adapter(parser, "to merge into the weights")
    parser.add_argument(
        "--original",
        metavar="MODEL",
        help="the float model that a quantised one was made from, with which --adapter keeps its "
        "size (default: the one that it records)",
    )
    parser.add_argument("--report", action="store_true", help="print what became of each layer")
    tower = parser.add_mutually_exclusive_group()
    options.add_mmproj(tower, "none")
    tower.add_argument(
        "--no-mmproj", action="store_true", help="write a GGUF file without a projector beside it"
    )
    parser.add_argument(
        "--device",
        help="where --calibrate runs, and what --dry-run checks (default: the best one here)",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the sizes and whether the model fits this machine, with no weight read",
    )
    parser.add_argument(
        "--context",
        type=options.positive_int,
        metavar="TOKENS",
        help=f"the length whose cache --dry-run counts (default: {USUAL_CONTEXT})",
    )


def _check_file(output: Path) -> None:
    if output.is_dir():
        raise ValueError(f"{output} is a folder")
    if not output.parent.is_dir():
        raise ValueError(f"there is no folder {output.parent} to write {output.name} in")


def _save_folder(model: Any, tokenizer: Any, folder: Path, output: Path) -> None:
    """`folder` will become `output`, which is the name that errors should have."""
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(str(error).replace(str(folder), str(output))) from error
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:
            raise
        raise OSError(f"cannot write {output / 'tokenizer.json'}: {error}") from error


def _processor_for_gguf(source: "Source") -> Any:
    try:
        return source.load_processor()
    except ValueError as error:
        warnings.warn(f"{error}, so the projector gets the usual settings", stacklevel=1)
        return None


def _is_gguf(output: Path) -> bool:
    return output.suffix.lower() == ".gguf"


def _find_source(arguments: argparse.Namespace) -> tuple["Source", Any]:
    """And the adapter to merge into it, if there is one."""
    note(f"Loading {arguments.source}")
    from .._hf.adapters import model_and_adapter
    from .._hf.source import Source

    name, adapter = model_and_adapter(arguments.source, arguments.adapter)
    if arguments.original and not adapter:
        raise ValueError("--original goes with --adapter")
    source = Source.named(name)
    if arguments.mmproj or not (source.is_gguf or arguments.no_mmproj):
        source = source.with_vision(arguments.mmproj)
    return source, adapter


def _overhead(source: "Source", arguments: argparse.Namespace) -> tuple[int, Growth]:
    """What the output holds besides weights, at most, and what its matrices gain."""
    from .._hf.footprint import saving_overhead
    from .._hf.gguf import growth_in_gguf
    from .._hf.outline import model_outline

    outline, to_gguf = model_outline(source, Packing(), None), _is_gguf(arguments.output)
    growth = growth_in_gguf(outline, not arguments.no_mmproj) if to_gguf else {}
    return saving_overhead(outline, source, to_gguf), growth


@contextmanager
def _leaving_room(packing: Packing, overhead: int, growth: Growth) -> Iterator[Packing]:
    """--size is that of the whole output, and a packing's is that of the weights."""
    try:
        yield (
            packing
            if packing.size is None
            else replace(packing, size=max(0, packing.size - overhead), growth=growth)
        )
    except SizeError as error:
        raise SizeError(packing.size or 0, error.least + overhead) from None


def _dry_run(arguments: argparse.Namespace) -> None:
    device, packing = present_device(arguments.device), options.read_packing(arguments)
    source, _ = _find_source(arguments)
    from .._hf.gguf import check_exportable
    from .._hf.outline import model_outline

    if source.hub_file or (source.is_foreign and not Path(source.name).is_dir()):
        raise ValueError(
            f"{arguments.source} is quantised already, and --dry-run would have to download it; "
            "give its float model, or a copy on this machine"
        )
    if _is_gguf(arguments.output) and not source.is_gguf:
        check_exportable(source.config)
    overhead = _overhead(source, arguments)
    with _leaving_room(packing, *overhead) as of_weights:
        outline = model_outline(source, of_weights, None, keeps_float_gguf=False)
    if arguments.report:
        print(describe_matrices(outline), end="\n\n")
    print(describe_plan(outline, *overhead, arguments.context, device))
    if packing.size is not None and packing.calibration:
        note("The text will change which matrix gets which format, and not the size.")


def _check_size(written: list[Path], size: int) -> None:
    files = (file for path in written for file in (path, *path.rglob("*")) if file.is_file())
    if (excess := sum(file.stat().st_size for file in files) - size) > 0:
        warnings.warn(f"the output passes --size by {format_bytes(excess)}", stacklevel=1)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.dry_run:
        _dry_run(arguments)
    elif arguments.context:
        raise ValueError("--context goes with --dry-run")
    else:
        _write(arguments)


def _write(arguments: argparse.Namespace) -> None:
    output = arguments.output.expanduser()
    to_gguf = _is_gguf(output)
    if to_gguf:
        _check_file(output)
    elif arguments.no_mmproj:
        raise ValueError("--no-mmproj is for an output that ends in .gguf")
    device = present_device(arguments.device)
    packing = options.read_packing(arguments)
    with nullcontext(output) if to_gguf else replacing_folder(output) as target:
        source, adapter = _find_source(arguments)
        from .._hf.gguf import check_exportable, projector_beside, projector_to_save, save_gguf
        from .._hf.loading import load_merged, load_quantized
        from .._hf.source import Source
        from .._hf.stored_tokenizers import check_in_folder, check_in_gguf

        writes_projector = (
            to_gguf
            and not arguments.no_mmproj
            and source.loads_vision
            and (source.is_gguf or projector_to_save(source.config) is not None)
        )
        inputs = [*source.gguf_files(), source.projector, arguments.imatrix, arguments.calibrate]
        inputs += Source.named(arguments.original).gguf_files() if arguments.original else []
        check_not_an_input(output, inputs)
        if writes_projector:
            check_not_an_input(projector_beside(output), inputs)
        if to_gguf and not source.is_gguf:
            check_exportable(source.config)
        host = torch.device("cpu")
        overhead = _overhead(source, arguments) if packing.size else (0, {})
        with _leaving_room(packing, *overhead) as of_weights:
            if adapter:
                loaded = load_merged(source, of_weights, adapter, arguments.original, device)
            else:
                settings: dict[str, Any] = {"calibration_device": device, "keeps_float_gguf": False}
                loaded = load_quantized(source, of_weights, host, "auto", **settings)
        if to_gguf:
            processor = _processor_for_gguf(source) if writes_projector else None
            encoder = processor or loaded.tokenizer
            written = save_gguf(loaded.model, encoder, target, mmproj=not arguments.no_mmproj)
            check_in_gguf(loaded.tokenizer, target)
        else:
            _save_folder(loaded.model, loaded.tokenizer, target, output)
            if source.loads_vision:
                source.save_processor(target)
            check_in_folder(loaded.tokenizer, target, output)
            written = [output]
    if packing.size:
        _check_size(written, packing.size)
    if arguments.report:
        print(describe_layers(loaded))
    outcome = loaded.model.merge_report if adapter else describe_memory(loaded)
    print(f"Wrote {' and '.join(map(str, written))}: {outcome}")
