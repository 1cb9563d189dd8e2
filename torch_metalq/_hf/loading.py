"""From a Hub name or a folder to a packed model on a device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .._nn import QuantizationReport, quantize_model


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    tokenizer: Any
    report: QuantizationReport


def load_quantized(
    name: str, format: str, device: torch.device, dtype: torch.dtype | None
) -> LoadedModel:
    """Without a dtype, activations are float32 on the CPU and the checkpoint's type on a GPU."""
    path = Path(name).expanduser()
    if path.is_file():
        raise ValueError(f"{name} is a file; give a model's folder or its name on the Hub")
    if path.is_dir():
        name = str(path)
    elif path.is_absolute() or name.startswith((".", "~")):
        raise ValueError(f"there is no folder {name}")
    if dtype is None and device.type == "cpu":
        dtype = torch.float32

    # Widening to float32 waits until the matrices are packed, which halves the peak. Narrowing
    # cannot wait: only from_pretrained knows which buffers must stay in float32.
    widen_later = dtype == torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype="auto" if dtype is None or widen_later else dtype
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    report = quantize_model(model, format, progress=True)
    if widen_later:
        model.float()
        model.config.dtype = dtype
    return LoadedModel(model.to(device).eval(), tokenizer, report)
