"""From a source and what is asked of it to a packed model on a device."""

import gc
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor

from .._base.amounts import parse_size
from .._base.text import dtype_name, first_line, note
from .._device import device_for, present_device
from .._ops.checks import check_float_dtype
from .._quantize import LayerReport, QuantizationReport, quantize_model
from .._quantize.patch import encode_calibrated
from .._quantize.plan import quiet_plan
from .._quantize.sensitivity import measure_damages
from .._quantize.sizing import Size
from .._quantize.survey import is_quantised, packed_formats, parameter_bytes
from .._stream import NOT_PACKED, Amount, advising_a_budget, parse_budget
from . import model_cache, mtp
from .adapters import SavedAdapter, merge_adapter, model_and_adapter
from .foreign import LOADS_WHOLE
from .outline import float_outline
from .packing import Calibration, Packing
from .quantizer import MetalQConfig
from .saving import writes_files
from .source import Source
from .unread_model import unread_model

_HOST = torch.device("cpu")
# Saving may copy one shard.
_SHARD_SIZE = "1GB"
_ALREADY_QUANTISED = (
    "{} is already quantised, and quantising it again would lose more. Leave out the format and "
    "the other settings for quantising to use it as it is, or give the float model."
)


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    # None for a model that came packed.
    report: QuantizationReport | None


def activation_dtype(device: torch.device, dtype: torch.dtype | None) -> torch.dtype | str:
    """By default, float32 on the CPU and the checkpoint's type on a GPU."""
    return dtype or ("auto" if device_for(device).is_gpu else torch.float32)


def as_float(model: Any, name: str) -> Any:
    """A file of 16-bit weights is a float model too."""
    if is_quantised(model):
        raise ValueError(_ALREADY_QUANTISED.format(name))
    return model.dequantize() if packed_formats(model) else model


def _pack_in_memory(model: Any, tokenizer: Any, packing: Packing) -> LoadedModel:
    windows = packing.windows_for(model, tokenizer)
    choices = (packing.recipe, packing.skip, packing.overrides, packing.importance)
    size: Any = None if packing.size is None else packing.choice
    report = quantize_model(model, *choices, size=size, calibration=windows, progress=True)
    return LoadedModel(model, tokenizer, report)


def _calibrate(
    config: MetalQConfig,
    source: Source,
    packing: Packing,
    dtype: torch.dtype | str,
    device: torch.device,
) -> None:
    """Gives the config the bytes of the matrices that the text reaches."""
    assert packing.calibration is not None
    model = unread_model(source, device, activation_dtype(device, None))
    windows = packing.calibration.token_windows(model, source.load_tokenizer())
    choice, rules = packing.choice, (packing.skip, packing.overrides)
    if isinstance(choice, Size):
        damages = measure_damages(model, *rules, windows, progress=True)
        outline = float_outline(source, dtype)
        formats = quiet_plan(outline, replace(choice, measured=damages), *rules).formats
        choice = config._size = Size.settled(formats)
    plan = quiet_plan(model, choice, *rules)
    plan.check_encoders()
    config._encoded = encode_calibrated(model, plan, windows, progress=True)


def _pack_as_it_loads(
    source: Source, packing: Packing, dtype: torch.dtype | str, calibration_device: torch.device
) -> LoadedModel:
    """The model is left on the host."""
    if source.is_foreign:
        note("Repacking the quantised weights as they load")
        return LoadedModel(*source.load(_HOST, dtype), None)
    rules = (packing.skip, packing.overrides)
    config = MetalQConfig(packing.recipe, *rules, packing.importance)
    if isinstance(packing.choice, Size):
        config._size = packing.choice
        # One that cannot be reached is refused before the weights are downloaded.
        quiet_plan(float_outline(source, dtype), packing.choice, *rules)
    if packing.calibration:
        _calibrate(config, source, packing, dtype, calibration_device)
    note(f"Quantising to {packing.title} as the weights load")
    model, tokenizer = source.load(_HOST, dtype, quantization_config=config)
    return LoadedModel(model, tokenizer, model.hf_quantizer.report)


@contextmanager
def _overhearing_cautions() -> Iterator[list[str]]:
    """They hold for the cached copy too, so its user must hear them again."""
    heard: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def hear(message: Any, category: type[Warning], *rest: Any) -> None:
            if category is UserWarning:
                heard.append(str(message))
            show(message, category, *rest)

        warnings.showwarning = hear  # type: ignore[assignment]
        yield heard


def _stored_report(stored: dict[str, Any]) -> QuantizationReport:
    layers = tuple(
        LayerReport(**row | {"shape": tuple(row["shape"]), "tied": tuple(row["tied"])})
        for row in stored["layers"]
    )
    return QuantizationReport(layers, stored["bytes_before"], stored["bytes_after"])


def _from_cache(folder: Path, source: Source, dtype: torch.dtype | str) -> LoadedModel | None:
    if (record := model_cache.read_record(folder)) is None:
        return None
    try:
        model = source.load_copy(folder, dtype)
        report = record["report"] and _stored_report(record["report"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        note(f"The cached copy of {source.name} is damaged ({first_line(error)}); making another")
        # In a cache that cannot be written, it stays.
        with suppress(OSError):
            model_cache.remove(folder)
        return None
    model_cache.mark_used(folder)
    for caution in record["cautions"]:
        warnings.warn(caution, stacklevel=4)
    is_downloaded = source.small_files().issuperset(record["small_files"])
    return LoadedModel(model, source.load_tokenizer(is_downloaded), report)


def _write_copy(model: Any, folder: Path) -> None:
    note("Keeping a copy for the next launch; `torch-metalq cache` lists such copies")
    # Older transformers refuse to save some generation configs that they load.
    settings, model.generation_config = model.generation_config, type(model.generation_config)()
    try:
        # The user asked for no save, so what one leaves out of an MTP head is no news.
        with mtp.forgetting_head(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*MTP head")
            model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    finally:
        model.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")


def _keep(folder: Path, loaded: LoadedModel, record: dict[str, Any]) -> None:
    if not writes_files():
        return
    write = partial(_write_copy, loaded.model)
    record = record | {"report": loaded.report and asdict(loaded.report)}
    try:
        model_cache.store(folder, parameter_bytes(loaded.model), write, record)
    # Not every model that transformers loads can be saved, and it runs all the same.
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        warnings.warn(
            f"{record['name']} will be quantized again at the next launch, because it cannot be "
            f"kept in {folder.parent}: {first_line(error)}",
            stacklevel=4,
        )


def _pack_once(
    source: Source, packing: Packing, dtype: torch.dtype | str, calibration_device: torch.device
) -> LoadedModel:
    key = [source.version(), source.loads_vision, str(dtype), packing.key()]
    # A copy has the config and the layout that one release made of the checkpoint.
    folder = model_cache.folder_for(json.dumps([*key, transformers.__version__]))
    if loaded := _from_cache(folder, source, dtype):
        return loaded
    with _overhearing_cautions() as cautions:
        loaded = _pack_as_it_loads(source, packing, dtype, calibration_device)
    settings = [
        "repacked" if source.is_foreign else packing.describe(),
        dtype_name(loaded.model.dtype),
    ]
    settings += ["with its vision tower"] if source.loads_vision else []
    name = os.path.abspath(source.name) if Path(source.name).is_dir() else source.name
    record = {"name": name, "settings": ", ".join(settings), "cautions": cautions}
    _keep(folder, loaded, record | {"small_files": sorted(source.small_files())})
    return loaded


def load_quantized(
    source: Source,
    packing: Packing,
    device: torch.device,
    dtype: torch.dtype | str,
    *,
    calibration_device: torch.device | None = None,
    expert_budget: Amount | None = None,
    keeps_float_gguf: bool = True,
    cache: bool = False,
) -> LoadedModel:
    """With `keeps_float_gguf`, a GGUF file of 16 or 32 bits counts as packed, since it can run."""
    if expert_budget is not None and not source.comes_packed:
        raise ValueError(NOT_PACKED)
    if expert_budget is not None and packing.asks_anything:
        raise ValueError(
            "streamed experts are used as they are stored, so --expert-budget cannot go with "
            "--format, --calibrate, --imatrix or another setting for quantising"
        )
    if source.is_foreign and packing.asks_anything:
        raise ValueError(_ALREADY_QUANTISED.format(source.name))
    if source.is_foreign and expert_budget is not None:
        raise ValueError(LOADS_WHOLE)
    if source.comes_packed and not source.is_foreign:
        model, tokenizer = source.load(device, dtype, expert_budget)
        is_float = source.is_gguf and not keeps_float_gguf and not is_quantised(model)
        if not (packing.asks_anything or is_float):
            return LoadedModel(model, tokenizer, None)
        return _pack_in_memory(as_float(model, source.hub_file or source.name), tokenizer, packing)
    pack = _pack_once if cache and model_cache.cache_limit() else _pack_as_it_loads
    loaded = pack(source, packing, dtype, calibration_device or device)
    with advising_a_budget(loaded.model, device):
        return replace(loaded, model=loaded.model.to(device))


def load_merged(
    source: Source,
    packing: Packing,
    adapter: SavedAdapter,
    original: str | None,
    calibration_device: torch.device,
) -> LoadedModel:
    """On the host, with the adapter in its weights."""
    if packing.calibration:
        # A changed matrix is encoded again by itself, which only importance can guide.
        model, tokenizer = source.load(
            calibration_device, activation_dtype(calibration_device, None)
        )
        importance = packing.calibration.importance(as_float(model, source.name), tokenizer)
        packing = replace(packing, calibration=None, importance=importance)
        del model
        gc.collect()
    loaded = load_quantized(source, packing, _HOST, "auto", keeps_float_gguf=False)
    model = merge_adapter(adapter.attach(loaded.model), original, packing.importance)
    return LoadedModel(model, adapter.tokenizer(loaded.tokenizer), None)


def load(
    name: str | os.PathLike[str],
    format: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    *,
    size: Amount | None = None,
    skip: Iterable[str] = (),
    overrides: Mapping[str, str] | None = None,
    importance: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
    calibration: str | Tensor | None = None,
    expert_budget: Amount | None = None,
    vision: bool = False,
    cache: bool = True,
    adapter: str | os.PathLike[str] | None = None,
) -> tuple[Any, Any]:
    """A quantized model, in eval mode and on its device, and its tokenizer.

    `name` is a model on the Hub, a folder, a GGUF file, `OWNER/REPO/FILE.gguf`, or
    `OWNER/REPO:Q4_K_M`. A model that is already quantized stays as it is. A float one is quantized
    as it loads, to `format` or else to the default recipe, and with `cache` it is kept for the next
    time. `size`, `skip`, `overrides`, `importance` and `calibration` are as for `quantize_model`.

    `device` defaults to the best one present, and `dtype`, that of the activations, to float32 on
    the CPU and the checkpoint's on a GPU. With an `expert_budget`, such as `"4GB"`, a quantized
    model's experts are read as tokens choose them. With `vision`, the results are the image-text
    model and its processor.

    With `adapter`, the folder or Hub name of a LoRA adapter, the model is a PeftModel. Such a
    folder can also be the `name`, and then stands for the model that it was trained on.
    """
    device = present_device(device)
    if dtype is not None:
        check_float_dtype(dtype, "dtype")
    if expert_budget is not None:
        parse_budget(expert_budget)
    if isinstance(importance, str | os.PathLike):
        importance = Path(importance).expanduser()
    skipped = (skip,) if isinstance(skip, str) else tuple(skip)
    text = None if calibration is None else Calibration(calibration)
    most = None if size is None else parse_size(size, "size")
    packing = Packing(format, skipped, dict(overrides or {}), importance, text, most)
    name, saved = model_and_adapter(name, adapter)
    source = Source.named(name)
    source = source.with_vision() if vision else source
    processor = source.load_processor() if vision else None
    dtypes = activation_dtype(device, dtype)
    loaded = load_quantized(
        source, packing, device, dtypes, expert_budget=expert_budget, cache=cache
    )
    if saved:
        # Only now, so that the cache holds the model alone.
        return saved.attach(loaded.model), processor or saved.tokenizer(loaded.tokenizer)
    return loaded.model, processor or loaded.tokenizer
