"""From a config to the layout of its weights, or to the reason that we cannot read them."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub

from ..._base.text import escaped
from ..contents import METHOD, read_json, weight_files_in
from .gptq import AutoRound, Awq, Gptq
from .layout import Layout, Settings
from .mlx import Mlx
from .scaled import CompressedTensors, Fp8, Mxfp4

_LAYOUTS: dict[str, type[Layout]] = {
    "mlx": Mlx,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
# MLX's comes first, since it may have been added to a config that had the other.
_SECTIONS = ("quantization", "quantization_config")
_WEIGHTS = "model*.safetensors"


def _method(settings: Settings) -> Any:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    is_mlx = "bits" in settings and "group_size" in settings
    return settings.get("quant_method") or ("mlx" if is_mlx else "a method that it does not name")


def _settings(stored: Mapping[str, Any]) -> Settings | None:
    """`stored` is what config.json holds."""
    for part in (stored, stored.get("text_config")):
        for section in _SECTIONS if isinstance(part, Mapping) else ():
            settings = part.get(section)  # type: ignore[union-attr]
            if not isinstance(settings, Mapping) or not settings:
                continue
            if section == "quantization_config" or "bits" in settings:
                return None if settings.get("quant_method") == METHOD else settings
    return None


def find_layout(
    stored: Mapping[str, Any], config: Any, source: object
) -> tuple[type[Layout], Settings] | None:
    """None for a float checkpoint, or one of ours. Raises ValueError if we cannot read it."""
    if (settings := _settings(stored)) is None:
        return None
    method = str(_method(settings)).lower()
    if method == "auto-round" and "awq" in AutoRound.packing(settings):
        method = "awq"
    layout = _LAYOUTS.get(method)
    obstacle = layout and layout.obstacle(settings, config)
    if layout is None or obstacle:
        what = f"{layout.title} and {obstacle}" if layout else method
        raise ValueError(
            f"{source} is quantised with {escaped(what)}, which torch-metalq cannot read; give "
            "the float model, or a GGUF file of it"
        )
    return layout, settings


def is_foreign(config: Any, name: str) -> bool:
    """Whether another library quantized it. Raises ValueError if we cannot read that."""
    return find_layout(config.to_dict(), config, name) is not None


def forget_method(config: Any) -> None:
    vars(config).pop("transformers_weights", None)
    for part in (config, config.get_text_config()):
        for section in _SECTIONS:
            if isinstance(vars(part).get(section), Mapping):
                delattr(part, section)


def weight_files(folder: Path) -> list[Path]:
    """MLX ignores the index, and mlx-vlm has often left that of the float model in its place."""
    files = weight_files_in(folder)
    return files if all(map(Path.exists, files)) else sorted(folder.glob(_WEIGHTS)) or files


def _without_tower(config: Any) -> Any:
    text = copy.deepcopy(config.get_text_config())
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "dtype"):
        if (value := getattr(config, name, None)) is not None:
            setattr(text, name, value)
    for section in _SECTIONS:
        if section in vars(config):
            setattr(text, section, getattr(config, section))
    return text


def as_stored(config: Any, folder: Path | None) -> Any:
    """mlx-lm drops a vision tower and its config, for which transformers would make one up."""
    settings = _settings(config.to_dict())
    if (
        settings
        and _method(settings) == "mlx"
        and folder
        and config.get_text_config() is not config
    ):
        stored = read_json(folder / "config.json")
        return config if stored.get("vision_config") else _without_tower(config)
    return config


def fetch_weights(name: str) -> list[Path]:
    """The files of a folder, or of a repository on the Hub."""
    if Path(name).is_dir():
        return weight_files(Path(name))
    patterns = [_WEIGHTS, f"{_WEIGHTS}.index.json"]
    # Given a commit, some releases would not make do with the cache when offline.
    folder = huggingface_hub.snapshot_download(name, allow_patterns=patterns)
    return weight_files(Path(str(folder)))


def config_to_load(config: Any, name: str) -> Any:
    """One with which `from_pretrained` leaves another library's checkpoint to `MetalQConfig`."""
    found = find_layout(config.to_dict(), config, name)
    config = copy.deepcopy(config)
    forget_method(config)
    if found and found[0] is Mlx:
        # So that transformers does not go by the index. The other files are found beside this one.
        config.transformers_weights = fetch_weights(name)[0].name
    return config
