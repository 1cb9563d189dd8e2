"""Run Hugging Face models on packed GGML weights inside PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._device import backend
from ._formats import FORMATS, Format, from_ggml, quantize
from ._fuse import FusionReport, fuse
from ._hf import register_with_transformers as _register_with_transformers
from ._nn import QuantEmbedding, QuantLinear, QuantMoE
from ._ops.rows import dequantize
from ._quantize import LayerReport, QuantizationReport, calibrate, quantize_model, read_imatrix
from ._stream import StreamingReport, streaming_report

if TYPE_CHECKING:
    from ._hf.adapters import MergeReport, merge_adapter
    from ._hf.cache import QuantKVCache
    from ._hf.generation import GenerationReport, explain, lean_generate
    from ._hf.gguf import load_gguf, load_gguf_processor, load_gguf_tokenizer, save_gguf
    from ._hf.loading import load
    from ._hf.prefixes import PrefixCache
    from ._hf.quantizer import MetalQConfig

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Format",
    "FusionReport",
    "GenerationReport",
    "LayerReport",
    "MergeReport",
    "MetalQConfig",
    "PrefixCache",
    "QuantEmbedding",
    "QuantKVCache",
    "QuantLinear",
    "QuantMoE",
    "QuantizationReport",
    "StreamingReport",
    "backend",
    "calibrate",
    "dequantize",
    "explain",
    "from_ggml",
    "fuse",
    "lean_generate",
    "load",
    "load_gguf",
    "load_gguf_processor",
    "load_gguf_tokenizer",
    "merge_adapter",
    "quantize",
    "quantize_model",
    "read_imatrix",
    "save_gguf",
    "streaming_report",
]

# A pickle names a class by its module, and must not name a private one that may move.
for _class in (
    FusionReport,
    LayerReport,
    QuantEmbedding,
    QuantizationReport,
    QuantLinear,
    QuantMoE,
    StreamingReport,
):
    _class.__module__ = __name__

# These import transformers, which takes seconds.
_ON_DEMAND = {
    "load": "._hf.loading",
    "MetalQConfig": "._hf.quantizer",
    "PrefixCache": "._hf.prefixes",
    "QuantKVCache": "._hf.cache",
    **dict.fromkeys(("MergeReport", "merge_adapter"), "._hf.adapters"),
    **dict.fromkeys(("GenerationReport", "explain", "lean_generate"), "._hf.generation"),
    **dict.fromkeys(
        ("load_gguf", "load_gguf_processor", "load_gguf_tokenizer", "save_gguf"), "._hf.gguf"
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_ON_DEMAND[name], __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *_ON_DEMAND]


_register_with_transformers()
