"""A head among a checkpoint's safetensors files, which transformers passes over when it loads."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..._gguf.disk import Identity, identify
from ..weight_files import opened
from .head import LAYER, Weights

# Qwen's names, which our folders use for every family. By how a key in a `Head` starts.
SAVED_PREFIX = "mtp."
_APART = {
    LAYER: "mtp.layers.0.",
    "model.norm.": "mtp.norm.",
    "eh_proj.": "mtp.fc.",
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
}
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.eh_proj\.weight")
_FURTHER_LAYER = re.compile(r"mtp\.layers\.[1-9]")
# A checkpoint repeats the model's two tables under these.
_REPEATED = (f"{LAYER}embed_tokens.", f"{LAYER}shared_head.head.")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def _as_layer(layer: int) -> dict[str, str]:
    """DeepSeek's and GLM's names. The last has the others' start, so their order matters."""
    start = f"model.layers.{layer}."
    own = {part: start + part for part in ("eh_proj.", "enorm.", "hnorm.")}
    return {**own, "model.norm.": f"{start}shared_head.norm.", LAYER: start}


def _renamed(name: str, starts: Mapping[str, str]) -> str | None:
    found = (new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old))
    return next(found, None)


def as_saved(weights: Weights) -> Weights:
    """By their names in a folder of ours."""
    return {str(_renamed(key, _APART)): weight for key, weight in weights.items()}


def _identity(path: Path) -> Identity | None:
    try:
        with path.open("rb") as file:
            return identify(file.fileno())
    except OSError:
        return None


def _with_experts_stacked(weights: Weights) -> Weights:
    """The model holds all gate and up projections in one tensor, and the down ones in another."""
    experts: dict[str, dict[str, dict[int, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for key in list(weights):
        if found := _ONE_EXPERT.fullmatch(key):
            experts[found[1]][found[3]][int(found[2])] = weights.pop(key)[0]
    for module, parts in experts.items():
        order = range(max(map(len, parts.values())))
        try:
            joined = [torch.cat([parts["gate"].pop(n), parts["up"].pop(n)]) for n in order]
            weights[f"{module}.gate_up_proj"] = torch.stack(joined), None
            weights[f"{module}.down_proj"] = torch.stack([parts["down"][n] for n in order]), None
        except (KeyError, RuntimeError) as error:
            raise ValueError("the MTP head's experts are not all there, or not alike") from error
    return weights


@dataclass(frozen=True)
class InCheckpoint:
    """Where a head lies. Calling this reads it."""

    # By file: each tensor's name there, by its key in a `Head`.
    names: dict[Path, dict[str, str]]
    identities: dict[Path, Identity | None]
    # By name, as a folder of ours lists them.
    formats: dict[str, str]
    has_further_layers: bool

    def __call__(self) -> Weights:
        weights: Weights = {}
        for path, names in self.names.items():
            if _identity(path) != self.identities[path]:
                raise ValueError(
                    f"{path}, which has the MTP head, was changed or removed after the model was "
                    "loaded"
                )
            with safe_open(path, "pt") as file:
                for key, name in names.items():
                    # A copy, because the file's mapped pages would change with the file.
                    tensor, format = file.get_tensor(name).clone(), self.formats.get(name)
                    if tensor.itemsize == 1 and not format:
                        raise ValueError(f"{name} is {tensor.dtype} in {path}, and has no format")
                    weights[key] = tensor, format
        return _with_experts_stacked(weights)


def find_head(paths: Sequence[Path], formats: Mapping[str, str]) -> InCheckpoint | None:
    """From the files' headers."""
    stored: dict[str, Path] = {}
    for path in paths:
        with opened(path) as file:
            stored |= dict.fromkeys(file.keys(), path)
    layers = [int(found[1]) for found in map(_IN_A_LAYER.fullmatch, stored) if found]
    if not layers and not any(name.startswith(SAVED_PREFIX) for name in stored):
        return None
    layout = _as_layer(min(layers)) if layers else _APART
    keys = {start: key for key, start in layout.items()}
    names: dict[Path, dict[str, str]] = {}
    for name, path in stored.items():
        if (key := _renamed(name, keys)) and not key.startswith(_REPEATED):
            names.setdefault(path.absolute(), {})[key] = name
    has_more = len(layers) > 1 or any(map(_FURTHER_LAYER.match, stored))
    return InCheckpoint(names, {path: _identity(path) for path in names}, dict(formats), has_more)
