"""From a Hub name or a folder to a model on a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .._nn import QuantizationReport, quantize_model

# From a float model and its tokenizer.
ImportanceSource = Callable[[Any, Any], Mapping[str, torch.Tensor]]


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    report: QuantizationReport


def _activation_dtype(device: torch.device, dtype: torch.dtype | None) -> torch.dtype | None:
    return torch.float32 if dtype is None and device.type == "cpu" else dtype


def _from_pretrained(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    path = Path(name).expanduser()
    if path.is_file():
        raise ValueError(f"{name} is a file; give a model's folder or its name on the Hub")
    if path.is_dir():
        name = str(path)
    elif path.is_absolute() or name.startswith((".", "~")):
        raise ValueError(f"there is no folder {name}")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto")
    return model, AutoTokenizer.from_pretrained(name)


def load_float(name: str, device: torch.device, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """A model and its tokenizer. The default dtype is as in `load_quantized`."""
    model, tokenizer = _from_pretrained(name, _activation_dtype(device, dtype))
    return model.to(device).eval(), tokenizer


def load_quantized(
    name: str,
    format: str,
    device: torch.device,
    dtype: torch.dtype | None,
    importance: Path | ImportanceSource | None = None,
) -> LoadedModel:
    """Without a dtype, activations are float32 on the CPU and the checkpoint's type on a GPU."""
    if callable(importance):
        model, tokenizer = load_float(name, device, dtype)
        collected = importance(model, tokenizer)
        report = quantize_model(model, format, importance=collected, progress=True)
        return LoadedModel(model, tokenizer, report)

    # Widening to float32 waits until the matrices are packed, which halves the peak. Narrowing
    # cannot wait: only from_pretrained knows which buffers must stay in float32.
    dtype = _activation_dtype(device, dtype)
    widen_later = dtype == torch.float32
    model, tokenizer = _from_pretrained(name, None if widen_later else dtype)
    report = quantize_model(model, format, importance=importance, progress=True)
    if widen_later:
        model.float()
        model.config.dtype = dtype
    return LoadedModel(model.to(device).eval(), tokenizer, report)
