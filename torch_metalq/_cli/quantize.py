"""`torch-metalq quantize`."""

import argparse
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError

from .._base.files import check_not_an_input, replacing_folder
from .._base.text import note
from .._device import present_device
from . import options
from .notes import describe_layers, describe_memory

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
    parser.add_argument("--device", help="where --calibrate runs (default: the best one here)")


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


def _run(arguments: argparse.Namespace) -> None:
    output = arguments.output.expanduser()
    to_gguf = output.suffix.lower() == ".gguf"
    if to_gguf:
        _check_file(output)
    elif arguments.no_mmproj:
        raise ValueError("--no-mmproj is for an output that ends in .gguf")
    device = present_device(arguments.device)
    packing = options.read_packing(arguments)
    with nullcontext(output) if to_gguf else replacing_folder(output) as target:
        note(f"Loading {arguments.source}")
        from .._hf.adapters import model_and_adapter
        from .._hf.gguf import check_exportable, projector_beside, projector_to_save, save_gguf
        from .._hf.loading import load_merged, load_quantized
        from .._hf.source import Source
        from .._hf.stored_tokenizers import check_in_folder, check_in_gguf

        name, adapter = model_and_adapter(arguments.source, arguments.adapter)
        if arguments.original and not adapter:
            raise ValueError("--original goes with --adapter")
        source = Source.named(name)
        if arguments.mmproj or not (source.is_gguf or arguments.no_mmproj):
            source = source.with_vision(arguments.mmproj)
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
        if adapter:
            loaded = load_merged(source, packing, adapter, arguments.original, device)
        else:
            loaded = load_quantized(
                source, packing, host, "auto", calibration_device=device, keeps_float_gguf=False
            )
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
    if arguments.report:
        print(describe_layers(loaded))
    outcome = loaded.model.merge_report if adapter else describe_memory(loaded)
    print(f"Wrote {' and '.join(map(str, written))}: {outcome}")
