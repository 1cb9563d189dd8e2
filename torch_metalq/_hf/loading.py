"""From what a user names on the command line to a model on a device."""

import gc
import re
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import AutoConfig, AutoTokenizer

from .._base.text import note
from .._device import device_for
from .._formats import check_has_encoder
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .._gguf import shard_names
from .._quantize import QuantizationReport, quantize_model
from .._quantize.survey import packed_formats
from .._stream import NOT_PACKED, Amount, advising_a_budget
from .contents import METHOD, naming_damaged_file
from .model_classes import auto_class, has_vision, needs_vision
from .processors import load_processor, processor_files
from .quantizer import MetalQConfig
from .stored_tokenizers import as_saved

# From a float model and its tokenizer.
ImportanceSource = Callable[[Any, Any], Mapping[str, torch.Tensor]]

_HUB_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+)[/:](.+\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    # None for a model that came packed.
    report: QuantizationReport | None


@dataclass(frozen=True)
class Source:
    """A folder or a Hub name, in float or saved packed; or a GGUF file, here or on the Hub."""

    name: str
    is_gguf: bool = False
    hub_file: str | None = None
    # Whether to load a vision tower even if the model can answer text without it.
    wants_vision: bool = False
    # A GGUF's projector, if it is not to be found beside the file.
    mmproj: str | None = None

    @classmethod
    def named(cls, name: str) -> "Source":
        path = Path(name).expanduser()
        if path.exists():
            return cls(str(path), is_gguf=not path.is_dir())
        is_local = (
            path.is_absolute()
            or name.startswith((".", "~"))
            or (path.parent.is_dir() and path.suffix.lower() == ".gguf")
        )
        if is_local:
            raise ValueError(f"there is no file or folder {name}")
        if match := _HUB_FILE.fullmatch(name):
            return cls(match[1], is_gguf=True, hub_file=match[2])
        return cls(name)

    def with_vision(self, mmproj: str | None = None) -> "Source":
        if mmproj is not None and not self.is_gguf:
            raise ValueError(f"--mmproj goes with a GGUF file, which {self.name} is not")
        return replace(self, wants_vision=True, mmproj=mmproj)

    def _on_disk(self, name: str) -> Path | None:
        """A file of the folder, or of the repository if it has been downloaded."""
        if Path(self.name).is_dir():
            return Path(self.name, name)
        found = huggingface_hub.try_to_load_from_cache(self.name, name)
        return Path(found) if isinstance(found, str) else None

    def _folder(self) -> Path | None:
        config = self._on_disk("config.json")
        return config.parent if config else None

    def gguf_files(self) -> list[Path]:
        """Every shard that is on this machine."""
        if self.hub_file:
            return list(filter(None, map(self._on_disk, shard_names(self.hub_file))))
        path = Path(self.name)
        return list(map(path.with_name, shard_names(path.name))) if self.is_gguf else []

    @cached_property
    def config(self) -> Any:
        return AutoConfig.from_pretrained(self.name)

    @property
    def comes_packed(self) -> bool:
        if self.is_gguf:
            return True
        method = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        if method not in (None, METHOD):
            raise ValueError(f"{self.name} is quantised with {method}; give the float model")
        return method is not None

    @property
    def loads_vision(self) -> bool:
        """A packed folder is loaded whole, as it was saved."""
        if self.is_gguf:
            return self.wants_vision
        is_whole = self.wants_vision or self.comes_packed or needs_vision(self.config)
        return is_whole and has_vision(self.config)

    @cached_property
    def projector(self) -> Path | None:
        """The file with a GGUF's vision tower, if that is to be loaded."""
        if not (self.is_gguf and self.wants_vision):
            return None
        from .gguf import locate_projector

        return locate_projector(self.name, self.hub_file, self.mmproj or True)

    def load_processor(self) -> Any:
        """Raises ValueError, with the reason, if the model cannot be given pictures."""
        if self.projector:
            from .gguf import load_gguf_processor

            return load_gguf_processor(self.name, self.hub_file, mmproj=self.projector)
        if self.is_gguf:
            raise ValueError(
                "without --image or --mmproj, a GGUF file takes only text, not pictures"
            )
        if not self.loads_vision:
            kind = self.config.model_type
            raise ValueError(f"{self.name} is a {kind} model that takes only text, not pictures")
        with naming_damaged_file(self._folder):
            processor = load_processor(self.name, self.config)
        if folder := self._folder():
            processor.tokenizer = as_saved(processor.tokenizer, folder)
        return processor

    def save_processor(self, folder: Path) -> None:
        try:
            processor = self.load_processor()
        except ValueError as error:
            if self.is_gguf:
                raise
            # It may lack only a package, which whoever opens the folder can install.
            if not [
                shutil.copyfile(file, folder / file.name) for file in processor_files(self.name)
            ]:
                warnings.warn(f"{error}, so the output will take only text", stacklevel=1)
        else:
            processor.save_pretrained(folder)

    def load(
        self, device: torch.device, dtype: Any, expert_budget: Amount | None = None, **settings: Any
    ) -> tuple[Any, Any]:
        """The model as it is stored, unless `settings` pack it, and its tokenizer."""
        if self.is_gguf:
            from .gguf import load_gguf, load_gguf_tokenizer

            dtype = None if dtype == "auto" else dtype
            settings = {"expert_budget": expert_budget, "mmproj": self.projector or False}
            model = load_gguf(self.name, self.hub_file, device=device, dtype=dtype, **settings)
            return model, load_gguf_tokenizer(self.name, self.hub_file)
        if expert_budget is not None:
            settings["quantization_config"] = MetalQConfig(expert_budget=expert_budget)
        with naming_damaged_file(self._folder):
            kind = auto_class(self.config, self.loads_vision)
            model = kind.from_pretrained(self.name, dtype=dtype, **settings)
            tokenizer = AutoTokenizer.from_pretrained(self.name)
        if folder := self._folder():
            tokenizer = as_saved(tokenizer, folder)
        with advising_a_budget(model, device):
            model.to(device)
        return model, tokenizer


def activation_dtype(device: torch.device, dtype: torch.dtype | None) -> torch.dtype | str:
    """By default, float32 on the CPU and the checkpoint's type on a GPU."""
    return dtype or ("auto" if device_for(device).is_gpu else torch.float32)


def is_quantised(model: Any) -> bool:
    return not set(packed_formats(model).values()) <= {"f16", "bf16"}


def as_float(model: Any, name: str) -> Any:
    """A file of 16-bit weights is a float model too."""
    if is_quantised(model):
        raise ValueError(
            f"{name} is already quantised, and quantising it again would lose more. Leave out "
            "--format, --calibrate and --imatrix to use it as it is, or give the float model."
        )
    return model.dequantize() if packed_formats(model) else model


def load_quantized(
    source: Source,
    format: str | None,
    device: torch.device,
    dtype: torch.dtype | str,
    importance: Path | ImportanceSource | None = None,
    calibration_device: torch.device | None = None,
    expert_budget: Amount | None = None,
    keeps_float_gguf: bool = True,
) -> LoadedModel:
    """Without a format, a packed model stays as it is, and a float one gets the default recipe.

    A GGUF file of 16 or 32 bits can run as it is, so `keeps_float_gguf` says which it counts as.
    """
    if format is not None:
        # Before anything is downloaded or calibrated.
        check_has_encoder(find_recipe(format).base, "a model")
    if expert_budget is not None and not source.comes_packed:
        raise ValueError(NOT_PACKED)
    if expert_budget is not None and (format is not None or importance is not None):
        raise ValueError(
            "streamed experts are used as they are stored, so --expert-budget cannot go with "
            "--format, --calibrate or --imatrix"
        )
    if source.comes_packed:
        model, tokenizer = source.load(device, dtype, expert_budget)
        is_float = source.is_gguf and not keeps_float_gguf and not is_quantised(model)
        if format is None and importance is None and not is_float:
            return LoadedModel(model, tokenizer, None)
        model = as_float(model, source.hub_file or source.name)
        collected = importance(model, tokenizer) if callable(importance) else importance
        settings: dict[str, Any] = {"importance": collected, "progress": True}
        return LoadedModel(
            model, tokenizer, quantize_model(model, format or DEFAULT_RECIPE, **settings)
        )

    if callable(importance):
        place = calibration_device or device
        collected = importance(*source.load(place, activation_dtype(place, None)))
        gc.collect()
    else:
        collected = importance
    config = MetalQConfig(format or DEFAULT_RECIPE, importance=collected)
    note(f"Quantising to {config.format} as the weights load")
    model, tokenizer = source.load(device, dtype, quantization_config=config)
    return LoadedModel(model, tokenizer, model.hf_quantizer.report)
