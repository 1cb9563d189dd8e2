"""An adapter that PEFT saved, in a folder or on the Hub."""

import copy
import os
import re
import warnings
from importlib import util
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer

from ..._base.text import first_line, format_names
from ..._quantize.patch import unpack_model
from ..packed_model import token_tables
from ..quantizer import recorded_original

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER = "tokenizer_config.json"
_FILES = ("adapter_*", "tokenizer*", "chat_template*", "*tokens*.json", "vocab.*", "merges.txt")
_REPEATED = re.compile(r"\.(modules_to_save|original_module)\.")
_PREFIX = "base_model.model."


def _is_adapter(name: str | os.PathLike[str]) -> bool:
    """Whether this is a folder with an adapter, and no model of its own."""
    folder = Path(name).expanduser()
    return (folder / _CONFIG).is_file() and not (folder / "config.json").exists()


def _is_on_hub(name: str | None) -> bool:
    return (
        name is not None and name.count("/") == 1 and name[0].isalnum() and not Path(name).exists()
    )


def _locate(name: str) -> Path:
    folder = Path(name).expanduser()
    if _is_on_hub(name):
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_FILES)))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"there is no folder {name}, and no such adapter can be had from the Hub"
            ) from error
    if not folder.is_dir():
        raise ValueError(f"an adapter is a folder that PEFT saved, and there is no folder {name}")
    for choices in ((_CONFIG,), _WEIGHTS):
        if not any((folder / file).is_file() for file in choices):
            raise ValueError(f"{name} is not an adapter that PEFT saved: it has no {choices[0]}")
    return folder


class SavedAdapter:
    """It is read at once, so that a bad one is reported before a model is loaded."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        if util.find_spec("peft") is None:
            raise ValueError("adapters need the peft package; run `pip install peft`")
        from peft import PeftConfig, load_peft_weights

        self._folder = _locate(self.name)
        try:
            self._config: Any = PeftConfig.from_pretrained(str(self._folder))
            weights = load_peft_weights(str(self._folder), device="cpu")
        except KeyError as error:
            raise ValueError(f"the adapter {name} has the unknown peft_type {error}") from error
        except (OSError, SafetensorError, ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"the adapter {name} cannot be read: {first_line(error)}") from error
        if self._config.peft_type != "LORA":
            raise ValueError(f"{name} has a {type(self._config).__name__}; only LoRA is supported")
        # PEFT may save a packed table too. That is the base model's, perhaps in another format.
        self._weights = {key: t for key, t in weights.items() if t.itemsize > 1}

    @property
    def base_name(self) -> str:
        if not (name := self._config.base_model_name_or_path):
            raise ValueError(f"{self.name} is an adapter that names no model; give that one too")
        return str(name)

    def tokenizer(self, usual: Any) -> Any:
        """Training may have added tokens, or changed the chat template."""
        has_own = (self._folder / _TOKENIZER).is_file()
        return AutoTokenizer.from_pretrained(self._folder) if has_own else usual

    def _make_room_for_tables(self, model: Any) -> None:
        """An adapter may bring its own embedding or head, in float and with more tokens."""
        tables: Any = token_tables(model)
        copied = self._config.modules_to_save or ()
        for name, table in [pair for pair in model.named_modules() if pair[1] in list(tables)]:
            keys = (f"{_PREFIX}{name}.weight", f"{_PREFIX}{name}.base_layer.weight")
            saved = next((self._weights[key] for key in keys if key in self._weights), None)
            if saved is None or saved.shape[1:] != table.weight.shape[1:]:
                continue
            if len(saved) != len(table.weight) or not name.endswith(tuple(copied)):
                unpack_model(tables)
                # Another model may share these.
                own = {id(p): nn.Parameter(p.detach().clone()) for p in tables.parameters()}
                for each in tables:
                    each.weight = own[id(each.weight)]
                model.resize_token_embeddings(len(saved), mean_resizing=False)
                return

    def _misfit(self, cause: str) -> ValueError:
        made_for = self._config.base_model_name_or_path
        origin = f" It was trained on {made_for}." if made_for else ""
        return ValueError(f"the adapter {self.name} does not fit this model: {cause}.{origin}")

    def _check_base(self, model: Any) -> None:
        """Models of one shape differ only in name, and a path says nothing."""
        ours, theirs = (
            recorded_original(model) or model.name_or_path,
            self._config.base_model_name_or_path,
        )
        if not (_is_on_hub(ours) and _is_on_hub(theirs)) or theirs in (ours, model.name_or_path):
            return
        # A mirror, a quantized copy or a further fine-tune keeps the name within its own.
        shorter, longer = sorted(
            (str(n).partition("/")[2].lower() for n in (ours, theirs)), key=len
        )
        if shorter not in longer:
            raise self._misfit(
                f"that is {ours}; if the two are the same, change base_model_name_or_path in the "
                "adapter's adapter_config.json"
            )
        warnings.warn(f"{self.name} was trained on {theirs}, not on {ours}", stacklevel=2)

    def attach(self, model: Any) -> Any:
        """A PeftModel in eval mode. After an error the model is of no further use."""
        from peft import get_peft_model, set_peft_model_state_dict

        self._check_base(model)
        config = copy.deepcopy(self._config)
        config.inference_mode, config.base_model_name_or_path = True, None
        self._make_room_for_tables(model)
        try:
            adapted = get_peft_model(model, config)
            outcome: Any = set_peft_model_state_dict(adapted, self._weights)
        except KeyError as error:
            raise self._misfit(f"it lacks {error}") from error
        except (RuntimeError, ValueError) as error:
            lines = str(error).strip().splitlines()
            cause = next((line for line in lines if "size mismatch" in line), lines[0])
            raise self._misfit(cause.strip().rstrip(".")) from error
        # PEFT saves a table of `modules_to_save` under further names, which it never reads.
        unread = (key for key in outcome.unexpected_keys if not _REPEATED.search(key))
        if strays := [key.removeprefix(_PREFIX) for key in unread]:
            raise self._misfit(f"the model has no place for {format_names(strays)}")
        if lacking := [k.removeprefix(_PREFIX) for k in outcome.missing_keys if ".lora_" in k]:
            raise self._misfit(f"it lacks {format_names(lacking)}")
        return adapted.eval()


def model_and_adapter(
    name: str | os.PathLike[str], adapter: str | os.PathLike[str] | None
) -> tuple[str | os.PathLike[str], SavedAdapter | None]:
    """An adapter's folder may stand in for the model that it was trained on."""
    if adapter is None and isinstance(name, str | os.PathLike) and _is_adapter(name):
        saved = SavedAdapter(name)
        return saved.base_name, saved
    return name, None if adapter is None else SavedAdapter(adapter)
