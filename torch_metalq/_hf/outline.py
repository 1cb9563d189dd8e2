"""A packed model's layers and formats, with no weight loaded."""

import copy
from typing import Any

import torch

from .._formats.recipes import DEFAULT_RECIPE
from .._quantize.plan import plan_packing
from .assembly import empty_packed_model
from .foreign import ForeignWeights, fetch_weights
from .gguf import read_outline
from .loading import is_quantised
from .mtp import SAVED_PREFIX
from .quantizer import MetalQConfig
from .source import Source


def packed_outline(config: Any, format: str | None, dtype: torch.dtype) -> Any:
    """As a format or a recipe would pack it."""
    model = empty_packed_model(config, {}, dtype)
    plan = plan_packing(model, format or DEFAULT_RECIPE, (), None, None, values_to_come=True)
    formats = {key: chosen.name for key, chosen in plan.formats.items()}
    return empty_packed_model(config, formats, dtype)


def _stored(source: Source) -> tuple[Any, dict[str, str]]:
    """The config, and the format of each packed matrix."""
    if source.is_gguf:
        return read_outline(source.name, source.hub_file)
    if not source.comes_packed:
        return source.config, {}
    if source.is_foreign:
        model = empty_packed_model(
            copy.deepcopy(source.config), {}, torch.float32, source.loads_vision
        )
        found = ForeignWeights(model, fetch_weights(source.name)).formats
        return model.config, {key: format.name for key, format in found.items()}
    settings: Any = MetalQConfig.from_dict(source.config.quantization_config)
    formats = (settings._formats or {}).items()
    return source.config, {key: name for key, name in formats if not key.startswith(SAVED_PREFIX)}


def model_outline(name: str, format: str | None, dtype: torch.dtype | None) -> Any:
    """What `generate` would load onto a GPU with the same arguments, on the meta device."""
    source = Source.named(name)
    config, formats = _stored(source)
    if dtype is None:
        dtype = torch.bfloat16 if source.is_gguf else config.dtype or torch.float32
    if formats:
        model = empty_packed_model(config, formats, dtype, source.loads_vision)
        if format is None:
            return model
        if is_quantised(model):
            raise ValueError(f"{name} is already quantised; leave out --format")
    return packed_outline(config, format, dtype)
