"""What `from_pretrained` is told, and what a saved folder's config.json records."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

from torch import Tensor

from .._formats import find_format
from .._formats.checkpoint import FORMAT_VERSION, METHOD, check_format_version
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .._stream import Amount, parse_budget
from .compat import QuantizationConfigMixin


class MetalQConfig(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=...)`. The arguments are `quantize_model`'s.

    Each matrix is packed as it is read, so the float model is never in memory.

    `expert_budget`, such as `"4GB"` or `"50%"`, is for a folder that was saved packed. Its experts
    are then read as tokens choose them. The budget is never saved.
    """

    # Older pickles lack it.
    expert_budget: Amount | None = None

    def __init__(
        self,
        format: str = DEFAULT_RECIPE,
        skip: Iterable[str] = (),
        overrides: Mapping[str, str] | None = None,
        importance: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
        *,
        expert_budget: Amount | None = None,
    ) -> None:
        if expert_budget is not None:
            parse_budget(expert_budget)
        self.expert_budget = expert_budget
        self.quant_method = METHOD  # type: ignore[assignment]
        self.format = find_recipe(format).name
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.overrides = {glob: find_recipe(name).name for glob, name in (overrides or {}).items()}
        self.importance = importance
        # By state-dict key, once a model is packed. Loading goes by this alone.
        self._formats: dict[str, str] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "quant_method": METHOD,
            "format_version": FORMAT_VERSION,
            "format": self.format,
            "skip": list(self.skip),
            # As pairs, because their order matters and config.json's keys are sorted.
            "overrides": [list(pair) for pair in self.overrides.items()],
            "formats": None if self._formats is None else dict(self._formats),
        }

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        check_format_version(config_dict, "this checkpoint")
        config = cls(
            config_dict.get("format", DEFAULT_RECIPE),
            config_dict.get("skip", ()),
            dict(config_dict.get("overrides") or ()),
        )
        if (formats := config_dict.get("formats")) is not None:
            if not isinstance(formats, Mapping):
                raise ValueError("quantization_config's formats must give each weight's format")
            config._formats = {key: find_format(name).name for key, name in formats.items()}
        return (config, kwargs) if return_unused_kwargs else config

    def get_loading_attributes(self) -> dict[str, Any]:
        """What transformers carries over to the config of a checkpoint that is already packed."""
        if self.expert_budget is None:
            return {}
        if self.to_dict() == MetalQConfig().to_dict() and self.importance is None:
            # It would warn that the other settings are ignored, and none was given.
            warnings.filterwarnings("ignore", r".*loading attributes \(e\.g\. \['expert_budget")
        return {"expert_budget": self.expert_budget}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def _quantizer(self) -> Any:
        """Named in pickles, so it must stay."""
        from .quantizer import MetalQQuantizer

        return MetalQQuantizer(self)


# A pickle names a class by its module, and must not name a private one that may move.
MetalQConfig.__module__ = "torch_metalq"
