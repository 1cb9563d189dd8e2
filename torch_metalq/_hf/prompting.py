"""From a conversation's messages, and their pictures, to what the model is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

_PROBE = "Is this text kept?"


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    # Pillow's, in RGB. They come before the text.
    images: Sequence[Any] = ()


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    # What else a processor gave: pixels, their sizes, and which tokens stand for them.
    for_images: dict[str, Any] = field(default_factory=dict)

    def is_plain_from(self, start: int) -> bool:
        """Whether the tokens from here on need no input but their ids."""
        shape = (1, len(self.ids))
        tensors = (value for value in self.for_images.values() if isinstance(value, Tensor))
        return not any(each[:, start:].any() for each in tensors if each.shape[:2] == shape)


class Prompter:
    """`processor` is that of an image-text model, or None."""

    def __init__(self, tokenizer: Any, processor: Any) -> None:
        self._tokenizer, self._processor = tokenizer, processor
        own = getattr(processor, "chat_template", None) or tokenizer.chat_template
        self.has_template = own is not None
        self._template = own.get("default") if isinstance(own, dict) else own
        self.needs_parts = self.has_template and processor is not None and self._drops_strings()

    def _drops_strings(self) -> bool:
        """Some templates for pictures read a message only as a list of parts."""
        messages = [{"role": "user", "content": _PROBE}]
        try:
            return _PROBE not in self._apply_template(self._tokenizer, messages, tokenize=False)
        except (TemplateError, TypeError):
            return True

    def _apply_template(self, encoder: Any, messages: list[Any], **settings: Any) -> Any:
        return encoder.apply_chat_template(
            messages, chat_template=self._template, add_generation_prompt=True, **settings
        )

    def _as_dict(self, message: Message) -> dict[str, Any]:
        if not (message.images or self.needs_parts):
            return {"role": message.role, "content": message.text}
        parts = [{"type": "image", "image": image} for image in message.images]
        return {"role": message.role, "content": [*parts, {"type": "text", "text": message.text}]}

    def _without_template(self, message: Message) -> Any:
        """Some processors add the marks that stand for pictures, and some look for them."""
        processor, images = self._processor, list(message.images)
        mark = str(getattr(processor, "image_token", ""))
        try:
            encoded = processor(images=images, text=message.text, return_tensors="pt")
            if not mark or self._tokenizer.convert_tokens_to_ids(mark) in encoded["input_ids"]:
                return encoded
        except ValueError:
            if not mark or mark in message.text:
                raise
        return processor(images=images, text=mark * len(images) + message.text, return_tensors="pt")

    def _with_images(self, messages: Sequence[Message]) -> Prompt:
        if self.has_template:
            settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
            listed = list(map(self._as_dict, messages))
            encoded = self._apply_template(self._processor, listed, **settings)
        else:
            encoded = self._without_template(messages[-1])
        if "input_ids" not in encoded:
            raise ValueError("this model takes a picture but no prompt; use transformers' pipeline")
        others = {k: v for k, v in encoded.items() if k not in ("input_ids", "attention_mask")}
        return Prompt(encoded["input_ids"][0].tolist(), others)

    def encode(self, messages: Sequence[Message]) -> Prompt:
        """Without a chat template, there is only one message."""
        if any(message.images for message in messages):
            return self._with_images(messages)
        if self.has_template:
            encoded = self._apply_template(self._tokenizer, list(map(self._as_dict, messages)))
        else:
            encoded = self._tokenizer(messages[-1].text)
        return Prompt(list(encoded["input_ids"]))
