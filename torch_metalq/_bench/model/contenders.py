"""Who can take part, and how each is made."""

from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from .engine import Engine
from .subject import Subject, sharing_weights

FLOAT_CONTENDERS = ("float", "float-compiled")
CONTENDERS = ("eager", "fused", "compiled", *FLOAT_CONTENDERS, "llama.cpp", "mlx")
_PACKAGES = {"llama.cpp": ("llama_cpp", "llama-cpp-python"), "mlx": ("mlx_lm", "mlx-lm")}


def absence(contender: str, device: torch.device) -> str | None:
    """Why it cannot run on this device, if it cannot."""
    if contender not in _PACKAGES:
        return None
    module, package = _PACKAGES[contender]
    if find_spec(module) is None:
        return f"{package} is not installed"
    if device.type == "cpu":
        return None
    if contender == "llama.cpp":
        has_gpu = import_module(module).llama_supports_gpu_offload()
    else:
        has_gpu = getattr(
            import_module("mlx.core"), device.type.replace("mps", "metal")
        ).is_available()
    return None if has_gpu else f"{package} was built without support for this GPU"


class Weights:
    """One set of weights, loaded when the first contender needs it, and shared by the others."""

    def __init__(self, subject: Subject, format: str | None, tokens: int) -> None:
        self._subject, self._format, self._tokens = subject, format, tokens

    @cached_property
    def _packed(self) -> tuple[Any, Any, str]:
        return self._subject.packed(self._format)

    @cached_property
    def _float(self) -> Any:
        return self._subject.in_float()

    def engine(self, contender: str) -> Engine:
        # These import transformers, which takes seconds.
        from ... import fuse
        from .llama_cpp_engine import LlamaCppEngine
        from .mlx_engine import MlxEngine
        from .torch_engine import TorchEngine

        static_tokens = self._tokens if contender.endswith("compiled") else None
        if contender in FLOAT_CONTENDERS:
            label = str(self._subject.dtype).removeprefix("torch.")
            return TorchEngine(sharing_weights(self._float), label, static_tokens)
        model, tokenizer, label = self._packed
        if contender == "llama.cpp":
            return LlamaCppEngine(model, tokenizer, label, self._tokens)
        if contender == "mlx":
            return MlxEngine(model, self._subject.outline())
        model = sharing_weights(model)
        if contender != "eager":
            fuse(model)
        return TorchEngine(model, label, static_tokens)
