"""A packed model's layers and formats, with no weight loaded."""

from typing import Any

import torch

from .._formats.recipes import DEFAULT_RECIPE
from .._gguf import about
from .._nn.patch import plan_packing
from .assembly import empty_packed_model
from .config import MetalQConfig
from .gguf.architectures import architecture_of
from .gguf.config_loading import read_config
from .gguf.layout import find_placements
from .gguf.source import open_source
from .gguf.weights import check_tensors, choose_formats
from .loading import Source, is_quantised


def packed_outline(config: Any, format: str | None, dtype: torch.dtype) -> Any:
    """As a format or a recipe would pack it."""
    model = empty_packed_model(config, {}, dtype)
    plan = plan_packing(model, format or DEFAULT_RECIPE, (), None, None, values_to_come=True)
    formats = {use.key: d.format.name for d in plan.to_pack for use in d.matrix.uses}
    return empty_packed_model(config, formats, dtype)


def _stored(source: Source) -> tuple[Any, dict[str, str]]:
    """The config, and the format of each packed matrix."""
    if not source.is_gguf:
        if not source.comes_packed:
            return source.config, {}
        settings: Any = MetalQConfig.from_dict(source.config.quantization_config)
        return source.config, settings._formats or {}
    file = open_source(source.name, source.hub_file)
    with about(file.path):
        architecture = architecture_of(file)
        config = read_config(file, architecture)
        placements = find_placements(architecture, config, file.tensors)
        check_tensors(file, placements)
        return config, {key: f.name for key, f in choose_formats(file, placements).items()}


def model_outline(name: str, format: str | None, dtype: torch.dtype | None) -> Any:
    """What `generate` would load onto a GPU with the same arguments, on the meta device."""
    source = Source.named(name)
    config, formats = _stored(source)
    if dtype is None:
        dtype = torch.bfloat16 if source.is_gguf else config.dtype or torch.float32
    if formats:
        model = empty_packed_model(config, formats, dtype)
        if format is None:
            return model
        if is_quantised(model):
            raise ValueError(f"{name} is already quantised; leave out --format")
    return packed_outline(config, format, dtype)
