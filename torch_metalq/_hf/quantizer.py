"""The config and the hooks through which transformers loads, saves and dequantises a packed model.

While weights load, modules keep their float classes and hold packed bytes as plain parameters, so
that transformers' own merging, tying and initialisation work. They change class at the end.
"""

import copy
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer  # type: ignore[attr-defined]

from .._formats import find_format
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .._fuse.model import fuse_delta_nets, unfuse_delta_nets
from .._nn.float_experts import TRIAL_IMPLEMENTATION, trial_experts
from .._quantize import QuantizationReport
from .._quantize.patch import (
    AFTER_ENCODING,
    AFTER_PACKING,
    Encoded,
    adopt_packed,
    adopt_tilings,
    completely,
    unpack_model,
)
from .._quantize.sizing import Size, recipe_or_size
from .._quantize.survey import packed_formats, packed_tilings
from .._stream import (
    NOT_PACKED,
    Amount,
    StreamedCheckpoint,
    advising_a_budget,
    check_fit,
    is_distributed,
    parse_budget,
    refuse_if_streamed,
)
from . import compat, mtp
from .checkpoints import FloatWeights, PackedWeights, align_floats, only_renamings
from .compat import QuantizationConfigMixin
from .contents import FORMAT_VERSION, METHOD, check_format_version
from .foreign import LOADS_WHOLE, ForeignWeights, hold_foreign_codes, refuse_mlx_floats
from .parallel import SharedExperts, refuse_if_shared
from .weight_files import SAMPLE_DIGEST, as_metadata, check_readable, sample_digest

_CPU = torch.device("cpu")


def _read_tilings(stored: Any) -> dict[str, tuple[int, int]]:
    def is_pair(value: Any) -> bool:
        is_sized = isinstance(value, list | tuple) and len(value) == 2
        return is_sized and all(type(count) is int and count > 0 for count in value)

    if not isinstance(stored, Mapping) or not all(map(is_pair, stored.values())):
        raise ValueError("quantization_config's tilings must give each weight two positive counts")
    return {key: tuple(pair) for key, pair in stored.items()}


def _commonest(formats: Iterable[str]) -> str:
    counts = Counter(formats)
    return max(counts, key=counts.__getitem__, default=DEFAULT_RECIPE)


class MetalQConfig(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=...)`. The arguments are `quantize_model`'s.

    Each matrix is packed as it is read, so the float model is never in memory.

    `expert_budget`, such as `"4GB"` or `"50%"`, is for a folder that was saved packed. Its experts
    are then read as tokens choose them. The budget is never saved.
    """

    # Older pickles lack it.
    expert_budget: Amount | None = None
    # Of the weights that this was read with, or last saved with.
    _sample_digest: str | None = None
    # By state-dict key, for the matrices whose columns are in a GGUF file's order.
    _tilings: Mapping[str, tuple[int, int]] = MappingProxyType({})
    # The name or the path of the float checkpoint that the model was quantized from.
    _original: str | None = None
    # What takes the place of `format`, until the model is loaded.
    _size: Size | None = None
    # What calibration has packed already, until it is loaded.
    _encoded: Encoded | None = None

    def __init__(
        self,
        format: str = DEFAULT_RECIPE,
        skip: Iterable[str] = (),
        overrides: Mapping[str, str] | None = None,
        importance: Mapping[str, Tensor] | str | os.PathLike[str] | None = None,
        *,
        size: Amount | None = None,
        expert_budget: Amount | None = None,
    ) -> None:
        if isinstance(choice := recipe_or_size(format, size), Size):
            self._size = choice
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
        tilings = {key: list(pair) for key, pair in self._tilings.items()}
        return {
            "quant_method": METHOD,
            # A release that knows nothing of tilings must refuse them, and can read all else.
            "format_version": FORMAT_VERSION if tilings else 1,
            "format": self.format,
            "skip": list(self.skip),
            # As pairs, because their order matters and config.json's keys are sorted.
            "overrides": [list(pair) for pair in self.overrides.items()],
            "formats": None if self._formats is None else dict(self._formats),
            **({"tilings": tilings} if tilings else {}),
            **({SAMPLE_DIGEST: self._sample_digest} if self._sample_digest else {}),
            **({"original": self._original} if self._original else {}),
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
        config._tilings = _read_tilings(config_dict.get("tilings", {}))
        config._sample_digest = config_dict.get(SAMPLE_DIGEST)
        config._original = str(config_dict.get("original") or "") or None
        return (config, kwargs) if return_unused_kwargs else config

    def _asks_anything(self) -> bool:
        is_usual = self.to_dict() == MetalQConfig().to_dict()
        return not is_usual or self.importance is not None or self._size is not None

    def get_loading_attributes(self) -> dict[str, Any]:
        """What transformers carries over to the config of a checkpoint that is already packed."""
        if self.expert_budget is None:
            return {}
        if not self._asks_anything():
            # It would warn that the other settings are ignored, and none was given.
            warnings.filterwarnings("ignore", r".*loading attributes \(e\.g\. \['expert_budget")
        return {"expert_budget": self.expert_budget}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def _quantizer(self) -> "MetalQQuantizer":
        """Named in pickles, so it must stay."""
        return MetalQQuantizer(self)

    @classmethod
    def _blank(cls, model_class: type) -> Any:
        """Named in the pickles of packed models, so it must stay."""
        from .generation.model import generating_class

        return object.__new__(generating_class(model_class, MetalQConfig._blank))


# A pickle names a class by its module, and must not name a private one that may move.
MetalQConfig.__module__ = "torch_metalq"


class MetalQQuantizer(HfQuantizer):
    quantization_config: MetalQConfig

    def __init__(self, quantization_config: MetalQConfig, **settings: Any) -> None:
        # A copy, because the caller's may go on to load another model.
        super().__init__(copy.copy(quantization_config), **settings)
        self._device = _CPU
        self._incoming: FloatWeights | PackedWeights | ForeignWeights | None = None
        self._dtypes: dict[str, torch.dtype] = {}
        self._streamed: StreamedCheckpoint | None = None
        self._shared: SharedExperts | None = None
        # Of what was packed while loading.
        self.report: QuantizationReport | None = None

    def __reduce__(self) -> Any:
        return self.quantization_config._quantizer, ()

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "packed layers cannot be offloaded, but this device_map puts some of the model on "
                "the disk or the CPU. Choose a smaller format, or one device; or, for a "
                "model with experts that was saved packed, MetalQConfig(expert_budget=...)."
            )

    def update_device_map(self, device_map: Any) -> Any:
        """A model for one GPU is put together on the host, and then moved.

        The encoders run there, and torch 2.13 crashes if a loader thread casts on MPS.
        """
        if isinstance(device_map, str) and torch.backends.mps.is_available():
            device_map = {"": "mps"}
        if isinstance(device_map, dict) and len(places := set(device_map.values())) == 1:
            self._device = torch.device(places.pop())
            return {"": _CPU}
        return device_map

    def preprocess_model(self, model: Any, dtype: Any = None, **settings: Any) -> None:
        super().preprocess_model(model, dtype, **settings)
        self._dtypes = compat.loading_dtypes(model, dtype)
        config = self.quantization_config
        budget = config.expert_budget
        files = settings.get("checkpoint_files") or ()
        paths = [Path(file) for file in files if file.endswith(".safetensors")]
        check_readable(paths)
        if not self.pre_quantized and hold_foreign_codes(paths):
            self._incoming = self._repack(model, paths, settings.get("device_map"))
            return
        mtp.note_checkpoint(model, paths, config._formats if self.pre_quantized else None)
        if self.pre_quantized:
            self._incoming = PackedWeights(model, config._formats, config._sample_digest, paths)
            if budget is not None:
                rename = self._incoming.key_in_model
                self._streamed = StreamedCheckpoint(model, files, rename, budget, self._device)
                compat.leave_unloaded(model, self._streamed.outlines)
            elif settings.get("device_map") in (None, {"": _CPU}):
                check_fit(model, self._device)
        elif budget is not None:
            raise ValueError(NOT_PACKED)
        else:
            refuse_mlx_floats(model, paths)
            format = vars(config).pop("_size", None) or config.format
            choices = (format, config.skip, config.overrides, config.importance)
            self._incoming = FloatWeights(model, *choices, vars(config).pop("_encoded", None))
        if is_distributed(model):
            self._shared = SharedExperts(model, self._incoming.formats)

    def _repack(self, model: Any, paths: list[Path], device_map: Any) -> ForeignWeights:
        config, source = self.quantization_config, paths[0].parent
        if config._asks_anything():
            raise ValueError(
                f"{source} is already quantised, and quantising it again would lose more. Give "
                "MetalQConfig() no settings to use it as it is, or give the float model."
            )
        is_spread = is_distributed(model) or device_map not in (None, {"": _CPU})
        if is_spread or config.expert_budget is not None:
            raise ValueError(LOADS_WHOLE)
        weights = ForeignWeights(model, paths)
        check_fit(model, self._device)
        weights.load(self._dtypes)
        config.format = _commonest(format.name for format in weights.formats.values())
        return weights

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        return only_renamings(weight_conversions) if self.pre_quantized else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return isinstance(self._incoming, FloatWeights) and param_name in self._incoming.formats

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._incoming and self.param_needs_quantization(model, param_name):
            return self._incoming.formats[param_name].bits_per_weight / 8
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._incoming

    def postprocess_model(self, model: Any, **settings: Any) -> Any:
        super().postprocess_model(model, **settings)
        assert self._incoming is not None
        if self._streamed:
            self._streamed.restore_shapes()
        if self._shared:
            self._shared.finish()
        if isinstance(self._incoming, ForeignWeights):
            self._incoming.finish()
        adopt_packed(model, self._incoming.formats, self._dtypes)
        if isinstance(self._incoming, PackedWeights):
            rename, tilings = self._incoming.key_in_model, self.quantization_config._tilings
            adopt_tilings(model, {rename(key): pair for key, pair in tilings.items()})
        if self._streamed:
            self._streamed.finish(model)
        align_floats(model)
        if isinstance(self._incoming, FloatWeights):
            self._incoming.finish()
            if not self._shared:
                self._incoming.check_floats(model)
            self.report = self._incoming.plan.report(model)
        self._incoming, self._streamed, self._shared, self._dtypes = None, None, None, {}
        self.quantization_config.importance = self.quantization_config.expert_budget = None
        self.quantization_config._formats = packed_formats(model)
        self.quantization_config._tilings = packed_tilings(model)
        attach_quantizer(model)
        if not self.pre_quantized:
            self.quantization_config._original = _source_of(model)
        if self._device == _CPU:
            return model
        with advising_a_budget(model, self._device):
            return model.to(self._device)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        """Runs before the config is written, so that it describes the layers as they are now."""
        refuse_if_streamed(model, "saving")
        config = self.quantization_config
        config._formats = formats = packed_formats(model)
        config._tilings = packed_tilings(model)
        state, head = model.state_dict(), mtp.as_saved(mtp.head_to_save(model))
        state |= {key: tensor for key, (tensor, _) in head.items()}
        formats |= {key: name for key, (_, name) in head.items() if name}
        config._sample_digest = digest = sample_digest(state[k] for k in formats if k in state)
        model.config.quantization_config = config
        compat.save_as_held(model)
        return state if head else None, as_metadata(formats, digest)

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """Without a dtype, each layer keeps the one that it computes in now."""
        refuse_if_streamed(model, "dequantising")
        refuse_if_shared(model, "dequantising")
        from .generation.model import give_usual_loop

        def detach() -> None:
            unfuse_delta_nets(model)
            for part in _transformers_models(model):
                give_usual_loop(part)
                vars(part).pop("_is_inner", None)
                self.remove_quantization_config(part)  # type: ignore[no-untyped-call]
                compat.save_as_usual(part)

        unpack_model(model, dtype)
        completely(detach)
        return model

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _transformers_models(model: nn.Module) -> list[Any]:
    """By their class, because a wrapper such as PEFT's passes other attributes through."""
    return [module for module in model.modules() if hasattr(type(module), "dequantize")]


def attach_quantizer(model: nn.Module) -> None:
    """Give each transformers model in `model` our loop, and a way to save its packed layers."""
    # Not at the top: this file is imported while transformers is still importing its models' base.
    from .generation.model import give_own_loop

    for part in _transformers_models(model):
        formats = packed_formats(part)
        if not formats and not compat.has_usual_loop(type(part)):
            continue
        give_own_loop(part, MetalQConfig._blank)
        if not formats:
            continue
        # As from_pretrained does. By this, Trainer refuses a model that has no adapter.
        part.is_quantized = True
        fuse_delta_nets(part)
        for inner in _transformers_models(part)[1:]:
            inner._is_inner = True
        if getattr(part, "hf_quantizer", None) is None:
            part.hf_quantizer = MetalQQuantizer(MetalQConfig(_commonest(formats.values())))


def _source_of(model: Any) -> str | None:
    name = str(model.name_or_path or model.config.name_or_path or "")
    return os.path.abspath(name) if name and os.path.exists(name) else name or None


def recorded_original(model: Any) -> str | None:
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    return getattr(config, "_original", None)


def _note_originals(model: nn.Module) -> None:
    for part in _transformers_models(model):
        if isinstance(quantizer := getattr(part, "hf_quantizer", None), MetalQQuantizer):
            config = quantizer.quantization_config
            config._original = config._original or _source_of(part)


def _pack_heads_too(model: nn.Module) -> None:
    for part in _transformers_models(model):
        mtp.pack_head_too(part)


register_quantization_config(METHOD)(MetalQConfig)
register_quantizer(METHOD)(MetalQQuantizer)
compat.carry_loading_attributes(MetalQConfig)
compat.register_experts(TRIAL_IMPLEMENTATION, trial_experts)
AFTER_PACKING.append(attach_quantizer)
AFTER_ENCODING.extend([_note_originals, _pack_heads_too])
