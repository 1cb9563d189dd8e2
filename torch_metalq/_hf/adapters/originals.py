"""The matrices of the float checkpoint that a model was quantized from, one at a time.

A checkpoint may name, split or transpose them otherwise than the model. So transformers loads it,
through a quantizer that shows each matrix to a visitor and keeps none.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig
from transformers.quantizers import HfQuantizer, register_quantizer  # type: ignore[attr-defined]

from ..._base.text import first_line
from ..._quantize.plan import plan_packing
from ..._quantize.survey import find_matrices
from ..assembly import empty_packed_model
from ..checkpoints import tie_on_meta
from ..compat import QuantizationConfigMixin
from ..model_classes import auto_class

_METHOD = "metalq_visit"


class Original(NamedTuple):
    # Those of all the layers that share it.
    keys: list[str]
    # With K last.
    rows: Tensor
    importance: Tensor | None


class _Visit(QuantizationConfigMixin):
    """transformers takes it for a config, and calls it as a conversion op."""

    def __init__(self, visitor: Callable[[Original], None], importance: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.visitor, self.importance = visitor, importance
        self.matrices: dict[str, tuple[list[str], bool, Tensor | None]] = {}
        self.failure: Exception | None = None

    def __deepcopy__(self, _: Any) -> "_Visit":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def survey(self, outline: Any) -> None:
        tie_on_meta(outline)
        try:
            plan = plan_packing(outline, "f16", (), None, self.importance, values_to_come=True)
        except (OSError, ValueError) as error:
            # The importance is at fault, not the checkpoint.
            self.failure = error
            raise
        weights = {matrix.uses[0].key: values for matrix, values in plan.importance.items()}
        for matrix in find_matrices(outline):
            keys = [use.key for use in matrix.uses]
            self.matrices |= dict.fromkeys(keys, (keys, matrix.is_transposed, weights.get(keys[0])))

    def _show(self, key: str, weight: Tensor) -> None:
        keys, is_transposed, importance = self.matrices[key]
        self.visitor(Original(keys, weight.mT if is_transposed else weight, importance))

    def convert(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Tensor]:
        kept = {k: value[0] if isinstance(value, list) else value for k, value in tensors.items()}
        for key in kept.keys() & self.matrices:
            try:
                if self.failure is None:
                    self._show(key, kept[key])
            except Exception as error:
                # transformers would raise one of its own, without the cause.
                self.failure = error
            kept[key] = kept[key].new_zeros(()).expand(kept[key].shape)
        return kept


@register_quantizer(_METHOD)
class _Visiting(HfQuantizer):
    quantization_config: _Visit

    def preprocess_model(self, model: Any, *_: Any, **__: Any) -> None:
        self.quantization_config.survey(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.matrices

    def get_quantize_ops(self) -> Any:
        return self.quantization_config

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False


class UnusableOriginalError(ValueError):
    """Says why a checkpoint cannot be read as a model's original."""


def _loader(name: str, model: Any) -> Any:
    try:
        settings = PreTrainedConfig.get_config_dict(name)[0]
    except (OSError, ValueError) as error:
        raise UnusableOriginalError(f"{name} cannot be found") from error
    if "model_type" not in settings:
        raise UnusableOriginalError(f"{name} has no model")
    if settings.get("quantization_config"):
        raise UnusableOriginalError(f"{name} is quantized itself")
    if settings["model_type"] == model.config.model_type:
        return getattr(model, "_usual_class", type(model))
    return auto_class(AutoConfig.from_pretrained(name), with_vision=False)


def _visit_gguf(path: str, visit: _Visit) -> None:
    from ..gguf.loading import float_readers

    config, readers = float_readers(path)
    visit.survey(empty_packed_model(config, {}, torch.float32))
    for key in filter(readers.__contains__, visit.matrices):
        visit.convert({key: readers[key]()})


def visit_originals(
    name: str, model: Any, importance: Any, visitor: Callable[[Original], None]
) -> None:
    """`name` is a folder, a name on the Hub or a GGUF file. `importance` is `quantize_model`'s."""
    visit = _Visit(visitor, importance)
    try:
        if Path(name).is_file():
            _visit_gguf(name, visit)
        else:
            _loader(name, model).from_pretrained(name, dtype="auto", quantization_config=visit)
    except UnusableOriginalError:
        raise
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        if visit.failure is None:
            raise UnusableOriginalError(f"{name} cannot be read ({first_line(error)})") from error
    if visit.failure is not None:
        raise visit.failure
