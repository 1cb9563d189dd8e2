"""Float and saved packed checkpoints, as `from_pretrained` reads them. `foreign` has the others."""

import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._formats import Format, check_encodable, encode
from .._quantize.patch import Encoded, reserve_packed
from .._quantize.plan import is_ternary, plan_packing, q2_0_caution
from .._quantize.sizing import Size
from .._quantize.survey import find_matrices
from . import compat
from .parallel import own_experts
from .weight_files import check_saved_together, opened

# That of torch's own allocations.
_ALIGNMENT = 64


def tie_on_meta(model: Any, stored_apart: Container[str] = ()) -> None:
    """transformers ties only after loading, but a tied pair needs one format."""
    for target, source in model.all_tied_weights_keys.items():
        module_name, _, name = target.rpartition(".")
        parameters = model.get_submodule(module_name)._parameters
        if name in parameters and not (target in stored_apart and source in stored_apart):
            parameters[name] = model.get_parameter(source)


def untie(model: Any, target: str) -> None:
    """So that neither transformers nor a saved config ties it to its source again."""
    del model.all_tied_weights_keys[target]
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


class ModelKeys:
    """The keys of a model's state dict, by the names that a checkpoint may have for them."""

    def __init__(self, model: Any) -> None:
        self._keys = model.state_dict().keys()
        self._prefix = f"{model.base_model_prefix}."
        self._renamings = only_renamings(compat.weight_conversions(model))

    def find(self, key: str) -> str | None:
        """It may have been saved under another head, or before transformers renamed a module."""
        renamed = key
        for rule in self._renamings:
            renamed = rule.rename_source_key(renamed)[0]
        for name in (key, renamed):
            for known in (name, name.removeprefix(self._prefix), self._prefix + name):
                if known in self._keys:
                    return known
        return None


class FloatWeights:
    """Packs each matrix as it arrives. transformers calls it as a conversion op."""

    def __init__(
        self,
        model: Any,
        format: str | Size,
        skip: Iterable[str],
        overrides: Mapping[str, str],
        importance: Any,
        encoded: Encoded | None = None,
    ) -> None:
        """`encoded` holds what calibration has packed already. It is emptied at the end."""
        self._encoded = encoded or Encoded()
        tie_on_meta(model)
        self.plan = plan = plan_packing(
            model, format, skip, overrides, importance, values_to_come=True
        )
        plan.check_encoders()
        self._decisions = {use.key: d for d in plan.to_pack for use in d.matrix.uses}
        # Read now, since a matrix cannot tell its layout once it holds packed bytes.
        self._layouts = {
            key: (d.matrix.parameter.shape, d.matrix.is_transposed)
            for key, d in self._decisions.items()
        }
        self.formats = plan.formats
        # Older transformers check no shape once a quantizer is at work.
        floats = (item for item in model.named_parameters() if item[0] not in self.formats)
        self._float_shapes = {key: parameter.shape for key, parameter in floats}
        self._not_ternary: list[str] = []
        self._failure: Exception | None = None
        for caution in plan.cautions(is_calibrated=encoded is not None):
            warnings.warn(caution, stacklevel=2)

    def _pack(self, key: str, weight: Tensor) -> Tensor:
        decision, (shape, is_transposed) = self._decisions[key], self._layouts[key]
        importance = self.plan.importance.get(decision.matrix)
        if share := own_experts(next(use for use in decision.matrix.uses if use.key == key)):
            shape = torch.Size((share.stop - share.start, *shape[1:]))
            if importance is not None and importance.dim() > 1:
                importance = importance[share]
        if weight.shape != shape:
            raise ValueError(
                f"{key} is {list(weight.shape)} in the checkpoint, but {list(shape)} in the model. "
                "To replace that layer, name it in MetalQConfig's `skip`."
            )
        rows = weight.mT if is_transposed else weight
        format, blocks = self._encoded.get(key, (None, weight))
        if format is not decision.format:
            check_encodable(rows, decision.format, key)
        if decision.format.name == "q2_0" and not is_ternary(rows):
            self._not_ternary.append(key)
        return blocks if format is decision.format else encode(rows, decision.format, importance)

    def convert(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Tensor]:
        converted = {}
        for key, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            converted[key] = (
                self._pack_unless_failed(key, weight) if key in self.formats else weight
            )
        return converted

    def _pack_unless_failed(self, key: str, weight: Tensor) -> Tensor:
        if self._failure is None:
            try:
                return self._pack(key, weight)
            except (RuntimeError, TypeError, ValueError) as error:
                # Kept for `finish`: transformers would raise one of its own, without the cause.
                self._failure = error
        return torch.zeros((), dtype=torch.uint8).expand(self._layouts[key][0])

    def check_floats(self, model: Any) -> None:
        for key, parameter in model.named_parameters():
            if parameter.shape != (shape := self._float_shapes.get(key, parameter.shape)):
                raise ValueError(
                    f"{key} is {list(parameter.shape)} in the checkpoint, but should be "
                    f"{list(shape)} by its config"
                )

    def finish(self) -> None:
        self._encoded.clear()
        if self._failure is not None:
            raise self._failure
        if self._not_ternary:
            warnings.warn(q2_0_caution(self._not_ternary), stacklevel=2)


class PackedWeights:
    """Gives the model the packed shapes that a saved folder records."""

    def __init__(
        self,
        model: Any,
        formats: Mapping[str, str] | None,
        digest: str | None,
        files: Sequence[Path],
    ) -> None:
        if formats is None:
            raise ValueError("this checkpoint's quantization_config does not list its formats")
        self._keys = ModelKeys(model)
        saved = {self.key_in_model(key): name for key, name in formats.items()}
        stored = self._read_headers(files)
        # A config may tie two matrices that the checkpoint keeps apart, as Flan-T5's does.
        tie_on_meta(model, stored or saved)
        self.formats: dict[str, Format] = reserve_packed(model, saved)
        if stored:
            self._check_headers(model, stored)
            check_saved_together(files, formats, digest, self.key_in_model)

    def key_in_model(self, key: str) -> str:
        return self._keys.find(key) or key

    def _read_headers(self, files: Sequence[Path]) -> dict[str, tuple[str, list[int]]]:
        stored = {}
        for file in files:
            with opened(file) as tensors:
                for key in tensors.keys():  # noqa: SIM118 (not a dict)
                    header = tensors.get_slice(key)
                    stored[self.key_in_model(key)] = (header.get_dtype(), header.get_shape())
        return stored

    def _check_headers(self, model: Any, stored: Mapping[str, tuple[str, list[int]]]) -> None:
        """transformers would try to fill a missing or misshapen matrix with random numbers."""
        if self.formats and all(dtype != "U8" for dtype, _ in stored.values()):
            raise ValueError(
                "this checkpoint is in float, but was saved with a packed model's config; "
                "remove quantization_config from its config.json"
            )
        for matrix in find_matrices(model):
            key, shape = matrix.uses[0].key, list(matrix.parameter.shape)
            found = [stored[use.key] for use in matrix.uses if use.key in stored]
            if key in self.formats and not found:
                raise ValueError(f"the checkpoint lacks the packed weight {key}")
            for dtype, stored_shape in found:
                fact = f"{key} is {dtype} {stored_shape} in the checkpoint, but config.json"
                if key not in self.formats and dtype == "U8":
                    raise ValueError(f"{fact} gives it no format")
                if key in self.formats and (dtype, stored_shape) != ("U8", shape):
                    raise ValueError(f"{fact} makes it {self.formats[key].name} blocks, U8 {shape}")


def only_renamings(rules: Iterable[Any]) -> list[Any]:
    """Packed tensors are saved as the model holds them, and would not survive a transpose."""
    return [rule for rule in rules if not compat.changes_tensors(rule)]


def align_floats(model: nn.Module) -> None:
    """transformers leaves a checkpoint's tensors wherever they lie in its mapped file.

    A BLAS product's last bits depend on its matrix's address, and routers go through BLAS.
    """
    for p in model.parameters():
        is_plain_float = type(p) is nn.Parameter and p.is_floating_point()
        if is_plain_float and p.is_cpu and p.data_ptr() % _ALIGNMENT:
            p.data = p.data.clone()
