"""A model as a user names it: where its files are, and how its parts are read."""

import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import AutoConfig, AutoTokenizer, logging

from .._gguf import open_gguf, shard_names
from .._stream import Amount, advising_a_budget
from .completeness import check_complete
from .contents import (
    INDEX,
    SINGLE_FILE,
    naming_damaged_file,
    read_headers,
    read_json,
    weight_files_in,
)
from .foreign import as_stored, config_to_load, is_foreign
from .gguf_names import choose_gguf, files_in, files_on_hub, holds_only_gguf
from .model_classes import auto_class, has_vision, needs_vision
from .processors import load_processor, processor_files
from .quantizer import MetalQConfig
from .stored_tokenizers import as_saved

_REPOSITORY = r"\w[\w.-]*/[\w.-]+"
_HUB_FILE = re.compile(rf"({_REPOSITORY})[/:](.+\.gguf)", re.IGNORECASE)
_GGUF_REPOSITORY = re.compile(rf"{_REPOSITORY}gguf[\w.-]*", re.IGNORECASE)
_TAGGED = re.compile(r"(.+):([\w.-]+)")
# As a browser shows a repository or a file, and as Ollama names one.
_ADDRESS = re.compile(
    rf"(?:https?://)?(?:hf|huggingface)\.co/({_REPOSITORY})"
    r"(?:/(?:blob|resolve|tree)/main(?![\w.-]))?([^?]*).*"
)


@contextmanager
def _without_empty_bars() -> Iterator[None]:
    """transformers would show one for a repacked checkpoint, which leaves it nothing to load."""

    def make(usual: Any, arguments: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        if arguments and isinstance(arguments[0], Sized) and not arguments[0]:
            settings = settings | {"disable": True}
        return earlier(usual, arguments, settings) if earlier else usual(*arguments, **settings)

    earlier = logging.set_tqdm_hook(make)
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


@dataclass(frozen=True)
class Source:
    """A folder or a Hub name, in float or quantized; or a GGUF file, here or on the Hub."""

    name: str
    is_gguf: bool = False
    hub_file: str | None = None
    # Whether to load a vision tower even if the model can answer text without it.
    wants_vision: bool = False
    # A GGUF's projector, if it is not to be found beside the file.
    mmproj: str | None = None

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> "Source":
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"a model's name must be text or a path, got {type(name).__name__}")
        if not (text := os.fspath(name)):
            raise ValueError("the model's name is empty")
        path = Path(text).expanduser()
        if path.exists():
            return cls._in_folder(path) if path.is_dir() else cls(str(path), is_gguf=True)
        tagged = _TAGGED.fullmatch(text)
        if tagged and (folder := Path(tagged[1]).expanduser()).is_dir():
            return cls._in_folder(folder, tagged[2])
        is_local = (
            path.is_absolute()
            or text.startswith((".", "~"))
            or (path.parent.is_dir() and path.suffix.lower() == ".gguf")
        )
        if is_local or not isinstance(name, str):
            raise ValueError(f"there is no file or folder {text}")
        address = _ADDRESS.fullmatch(text)
        return cls._on_hub(address[1] + address[2].rstrip("/") if address else text)

    @classmethod
    def _in_folder(cls, folder: Path, tag: str | None = None) -> "Source":
        files = files_in(folder)
        if tag or holds_only_gguf(files):
            return cls(str(folder / choose_gguf(str(folder), files, tag)), is_gguf=True)
        return cls(str(folder))

    @classmethod
    def _on_hub(cls, name: str) -> "Source":
        if match := _HUB_FILE.fullmatch(name):
            return cls(match[1], is_gguf=True, hub_file=match[2])
        tagged = _TAGGED.fullmatch(name)
        repository, tag = tagged.groups() if tagged else (name, None)
        # Publishers say so in the name, which spares every other launch a request.
        if tag or _GGUF_REPOSITORY.fullmatch(name):
            files = files_on_hub(repository)
            if tag or holds_only_gguf(files):
                return cls(repository, is_gguf=True, hub_file=choose_gguf(repository, files, tag))
        return cls(name)

    def with_vision(self, mmproj: str | None = None) -> "Source":
        if mmproj is not None and not self.is_gguf:
            raise ValueError(f"--mmproj goes with a GGUF file, which {self.name} is not")
        return replace(self, wants_vision=True, mmproj=mmproj)

    def _on_disk(self, name: str) -> Path | None:
        """A file of the folder, or of the repository if it has been downloaded."""
        if Path(self.name).is_dir():
            return Path(self.name, name)
        found = huggingface_hub.try_to_load_from_cache(self.name, name)
        return Path(found) if isinstance(found, str) else None

    def _folder(self) -> Path | None:
        config = self._on_disk("config.json")
        return config.parent if config else None

    def gguf_files(self) -> list[Path]:
        """Every shard that is on this machine."""
        if self.hub_file:
            return list(filter(None, map(self._on_disk, shard_names(self.hub_file))))
        path = Path(self.name)
        return list(map(path.with_name, shard_names(path.name))) if self.is_gguf else []

    def safetensors_files(self) -> list[Path]:
        """Of a folder or a Hub name, downloaded if need be."""
        if self._commit:
            wanted = ["model.safetensors*", "model-*.safetensors"]
            huggingface_hub.snapshot_download(
                self.name, revision=self._commit, allow_patterns=wanted
            )
        folder = self._folder()
        return weight_files_in(folder) if folder and any(folder.glob("model*.safetensors")) else []

    def tensor_names(self) -> list[str] | None:
        """None if only a download of the weights would tell."""
        if self.is_gguf:
            return list(open_gguf(self.gguf_files()[0], compact=True).tensors)
        single, index = map(self._on_disk, (SINGLE_FILE, INDEX))
        if single and single.exists():
            return [tensor.name for tensor in read_headers([single])]
        if self._commit and not index:
            with suppress(OSError, huggingface_hub.errors.EntryNotFoundError):
                place = (self.name, INDEX)
                index = Path(huggingface_hub.hf_hub_download(*place, revision=self._commit))
        return list(read_json(index).get("weight_map", ())) if index and index.exists() else None

    @cached_property
    def config(self) -> Any:
        return as_stored(AutoConfig.from_pretrained(self.name), self._folder())

    @cached_property
    def _commit(self) -> str | None:
        """The Hub's, as of the config. Files are read from it, with no further requests."""
        self.config  # noqa: B018 (reading it brings the latest)
        folder = self._folder()
        return folder.name if folder and not Path(self.name).is_dir() else None

    def version(self) -> list[Any]:
        """Of a folder or a Hub name. It changes whenever one of the model's files does."""
        if self._commit:
            return [self.name, self._commit]
        folder = Path(self.name).resolve()
        files = sorted((path.name, path.stat()) for path in folder.glob("[!.]*") if path.is_file())
        # A copy may keep the time of its last change, but not that of its inode's.
        return [str(folder), *((n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in files)]

    @cached_property
    def is_foreign(self) -> bool:
        """Whether another library quantized it. Raises ValueError if we cannot read that."""
        return not self.is_gguf and is_foreign(self.config, self.name)

    @property
    def comes_packed(self) -> bool:
        if self.is_gguf or self.is_foreign:
            return True
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def loads_vision(self) -> bool:
        """A folder of ours is loaded whole, as it was saved."""
        if self.is_gguf:
            return self.wants_vision
        is_ours = self.comes_packed and not self.is_foreign
        is_whole = self.wants_vision or is_ours or needs_vision(self.config)
        return is_whole and has_vision(self.config)

    @cached_property
    def projector(self) -> Path | None:
        """The file with a GGUF's vision tower, if that is to be loaded."""
        if not (self.is_gguf and self.wants_vision):
            return None
        from .gguf import locate_projector

        return locate_projector(self.name, self.hub_file, self.mmproj or True)

    def load_processor(self) -> Any:
        """Raises ValueError, with the reason, if the model cannot be given pictures."""
        if self.projector:
            from .gguf import load_gguf_processor

            return load_gguf_processor(self.name, self.hub_file, mmproj=self.projector)
        if self.is_gguf:
            raise ValueError(
                "without --image or --mmproj, a GGUF file takes only text, not pictures"
            )
        if not self.loads_vision:
            kind = self.config.model_type
            raise ValueError(f"{self.name} is a {kind} model that takes only text, not pictures")
        with naming_damaged_file(self._folder):
            processor = load_processor(self.name, self.config)
        if folder := self._folder():
            processor.tokenizer = as_saved(processor.tokenizer, folder)
        return processor

    def save_processor(self, folder: Path) -> None:
        try:
            processor = self.load_processor()
        except ValueError as error:
            if self.is_gguf:
                raise
            # It may lack only a package, which whoever opens the folder can install.
            files = processor_files(self.name)
            for file in files:
                shutil.copyfile(file, folder / file.name)
            if not files:
                warnings.warn(f"{error}, so the output will take only text", stacklevel=1)
        else:
            processor.save_pretrained(folder)

    def load(
        self, device: torch.device, dtype: Any, expert_budget: Amount | None = None, **settings: Any
    ) -> tuple[Any, Any]:
        """The model as it is stored, unless `settings` pack it, and its tokenizer."""
        if self.is_gguf:
            from .gguf import load_gguf

            dtype = None if dtype == "auto" else dtype
            settings = {"expert_budget": expert_budget, "mmproj": self.projector or False}
            model = load_gguf(self.name, self.hub_file, device=device, dtype=dtype, **settings)
            return model, self.load_tokenizer()
        if self.is_foreign:
            settings["config"] = config_to_load(self.config, self.name)
        if self.is_foreign or expert_budget is not None:
            settings["quantization_config"] = MetalQConfig(expert_budget=expert_budget)
        with naming_damaged_file(self._folder):
            kind = auto_class(self.config, self.loads_vision)
            settings |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
            with _without_empty_bars() if self.is_foreign else nullcontext():
                model, loading_info = kind.from_pretrained(
                    self.name, dtype=dtype, revision=self._commit, **settings
                )
        check_complete(model, loading_info, self.name)
        if self.is_foreign and model.hf_quantizer.report:
            raise ValueError(
                f"{self.name} is in float, but its config.json says that it is quantised; remove "
                "its quantization_config"
            )
        tokenizer = self.load_tokenizer()
        with advising_a_budget(model, device):
            model.to(device)
        return model, tokenizer

    def small_files(self) -> set[str]:
        """Those on this machine, without the weights."""
        files = folder.iterdir() if (folder := self._folder()) else ()
        return {f.name for f in files if f.exists() and f.suffix not in (".safetensors", ".bin")}

    def load_tokenizer(self, is_downloaded: bool = False) -> Any:
        """Otherwise transformers asks the Hub, several times, for files that it may have."""
        if self.is_gguf:
            from .gguf import load_gguf_tokenizer

            return load_gguf_tokenizer(self.name, self.hub_file)
        with naming_damaged_file(self._folder):
            place = {"revision": self._commit, "local_files_only": is_downloaded}
            tokenizer = AutoTokenizer.from_pretrained(self.name, **place)
        return as_saved(tokenizer, folder) if (folder := self._folder()) else tokenizer

    def load_copy(self, folder: Path, dtype: Any) -> Any:
        """The model from `folder`, where it was saved packed; on the host, under its own name."""
        with naming_damaged_file(lambda: folder):
            kind = auto_class(AutoConfig.from_pretrained(folder), self.loads_vision)
            model = kind.from_pretrained(folder, dtype=dtype)
        # An adapter records this, and must outlive the copy.
        for part in model.modules():
            if getattr(part, "name_or_path", None) == str(folder):
                part.name_or_path = part.config.name_or_path = self.name
        return model
