"""The processor of an image-text model, which turns pictures and messages into its inputs.

transformers can prepare pictures with Pillow alone, but videos only with torchvision, and it will
not make a processor without its part for videos. Here that part may be a stand-in.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

import transformers
from transformers import (
    AutoFeatureExtractor,
    AutoProcessor,
    AutoTokenizer,
    ImageProcessingMixin,
    ProcessorMixin,
)

from .._base.text import first_line
from . import compat
from .compat import PushToHubMixin, cached_file, is_torchvision_available

_VIDEO = "video_processor"
_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",
)
_OTHER_PARTS: dict[str, Any] = {
    "tokenizer": AutoTokenizer,
    "image_processor": compat.auto_image_processor(),
    "feature_extractor": AutoFeatureExtractor,
    "audio_processor": AutoFeatureExtractor,
}


class _AbsentVideoProcessor(PushToHubMixin):
    """Keeps the real one's settings, so that a saved folder has them."""

    _auto_class = None
    model_input_names = ()

    def __init__(self, settings: Mapping[str, Any]) -> None:
        vars(self).update(settings)

    def __getattr__(self, name: str) -> None:
        """A processor may ask for a setting that was left at its default, even with no video."""
        if name.startswith("_"):
            raise AttributeError(name)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise ImportError("videos need torchvision; install it, and load the processor again")


def _video_processor(settings: Mapping[str, Any]) -> Any:
    if not is_torchvision_available():
        return _AbsentVideoProcessor(settings)
    return getattr(transformers, settings["video_processor_type"]).from_dict(dict(settings))


def assemble_processor(kind: Any, video: Mapping[str, Any], **arguments: Any) -> Any:
    """One of class `kind`, from its part for videos as settings, and its other arguments."""

    def check(self: Any, name: str, part: Any) -> Any:
        return None if name == _VIDEO else kind.check_argument_for_proper_class(self, name, part)

    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
    processor = lenient(**arguments, video_processor=_video_processor(video))
    processor.__class__ = kind
    return processor


def _load(name: str, config: Any) -> Any:
    if is_torchvision_available():
        return AutoProcessor.from_pretrained(name)
    stated, _ = ProcessorMixin.get_processor_dict(name)
    of_images, _ = ImageProcessingMixin.get_image_processor_dict(name)
    title = stated.get("processor_class") or of_images.get("processor_class") or ""
    kind: Any = getattr(transformers, title, None) or transformers.PROCESSOR_MAPPING.get(
        type(config), None
    )
    parts = set(kind.get_attributes()) if kind else set()
    if _VIDEO not in parts or not parts <= {_VIDEO, *_OTHER_PARTS}:
        return AutoProcessor.from_pretrained(name)
    taken = signature(kind).parameters.keys() - parts
    arguments = {key: value for key, value in stated.items() if key in taken}
    arguments |= {p: _OTHER_PARTS[p].from_pretrained(name) for p in parts & _OTHER_PARTS.keys()}
    video = compat.video_processor_settings(name)
    return assemble_processor(kind, video, **arguments)


@contextmanager
def naming_the_cause(name: str) -> Iterator[None]:
    """Whatever keeps the processor of `name` from loading becomes a ValueError of one line."""
    try:
        yield
    except (ImportError, OSError, ValueError) as error:
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        if isinstance(root, ModuleNotFoundError) and root.name:
            cause = (
                f"with transformers {transformers.__version__} it needs {root.name}; install that"
            )
        elif str(error).startswith("Can't load image processor"):
            cause = "it has no settings for pictures, such as a preprocessor_config.json"
        else:
            cause = first_line(error)
        raise ValueError(f"cannot load the processor of {name}: {cause}") from error


def load_processor(name: str, config: Any) -> Any:
    """That of a folder or a Hub repository."""
    with naming_the_cause(name):
        processor = _load(name, config)
    if not isinstance(processor, ProcessorMixin) or not hasattr(processor, "image_processor"):
        raise ValueError(f"{name} has no processor for pictures")
    return processor


def processor_files(name: str) -> list[Path]:
    """Those that a folder or a Hub repository has beside its tokenizer's."""
    found = []
    for file in _FILES:
        with suppress(OSError):
            found.append(cached_file(name, file))
    return [Path(path) for path in found if path]
