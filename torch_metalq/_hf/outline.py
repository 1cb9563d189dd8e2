"""A packed model's layers and formats, with no weight loaded."""

import copy
from typing import Any

import torch

from .._quantize.plan import plan_packing
from .._quantize.survey import is_quantised
from .assembly import empty_packed_model
from .foreign import ForeignWeights, fetch_weights
from .gguf import read_outline
from .mtp import SAVED_PREFIX
from .packing import Packing
from .quantizer import MetalQConfig
from .source import Source


def packed_outline(
    config: Any, packing: Packing, dtype: torch.dtype, with_vision: bool = False
) -> Any:
    """As it would be packed, though a size has only the recipes' priors to go by."""
    model = empty_packed_model(config, {}, dtype, with_vision)
    choices = (packing.choice, packing.skip, packing.overrides, None)
    plan = plan_packing(model, *choices, values_to_come=True)
    formats = {key: chosen.name for key, chosen in plan.formats.items()}
    return empty_packed_model(config, formats, dtype, with_vision)


def float_outline(source: Source, dtype: torch.dtype | str) -> Any:
    """Of a float checkpoint. `dtype` may be "auto"."""
    config = copy.deepcopy(source.config)
    own_dtype = dtype if isinstance(dtype, torch.dtype) else config.dtype or torch.float32
    return empty_packed_model(config, {}, own_dtype, source.loads_vision)


def _stored(source: Source) -> tuple[Any, dict[str, str]]:
    """The config, and the format of each packed matrix."""
    if source.is_gguf:
        return read_outline(source.name, source.hub_file)
    if not source.comes_packed:
        return source.config, {}
    if source.is_foreign:
        model = float_outline(source, torch.float32)
        found = ForeignWeights(model, fetch_weights(source.name)).formats
        return model.config, {key: format.name for key, format in found.items()}
    settings: Any = MetalQConfig.from_dict(source.config.quantization_config)
    formats = (settings._formats or {}).items()
    return source.config, {key: name for key, name in formats if not key.startswith(SAVED_PREFIX)}


def model_outline(
    source: Source, packing: Packing, dtype: torch.dtype | None, keeps_float_gguf: bool = True
) -> Any:
    """What `generate` would load onto a GPU with the same arguments, on the meta device."""
    config, formats = _stored(source)
    if dtype is None:
        dtype = torch.bfloat16 if source.is_gguf else config.dtype or torch.float32
    config, with_vision = copy.deepcopy(config), source.loads_vision and not source.is_gguf
    if formats:
        model = empty_packed_model(config, formats, dtype, with_vision)
        is_float = source.is_gguf and not keeps_float_gguf and not is_quantised(model)
        if not (packing.asks_anything or is_float):
            return model
        if is_quantised(model):
            raise ValueError(f"{source.name} is already quantised; leave out --format and --size")
    return packed_outline(config, packing, dtype, with_vision)
