"""Reads a request's settings, and refuses whatever would be ignored or would reach too far."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from transformers import LogitsProcessorList, PreTrainedTokenizerBase

from ..conversation import Sampling
from .penalties import Penalties

# With any other value, these ask for what the handlers would leave out in silence.
_UNSUPPORTED: dict[str, list[Any]] = {
    **{name: [1] for name in ("n", "best_of")},
    **{name: [False] for name in ("logprobs", "top_logprobs", "echo", "background")},
    **{name: [] for name in ("functions", "function_call", "audio", "web_search_options")},
    **{name: [] for name in ("previous_response_id", "conversation", "generation_config")},
    "suffix": [""],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
}
_TEXT_KINDS = (
    *(None, "text", "input_text", "output_text", "reasoning_text"),
    *("message", "reasoning", "function_call", "function_call_output"),
)
# These would change how the template is applied, or replace it.
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}

_Count = Annotated[int | None, Field(ge=1)]
_Share = Annotated[float | None, Field(ge=0, le=1)]
_Penalty = Annotated[float | None, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Options(BaseModel):
    """The fields that we act on, in place of the handlers."""

    model_config = ConfigDict(allow_inf_nan=False)

    max_completion_tokens: _Count = None
    max_output_tokens: _Count = None
    max_tokens: _Count = None
    temperature: Annotated[float | None, Field(ge=0, le=100)] = None
    top_k: Annotated[int | None, Field(ge=0, lt=2**31)] = None
    top_p: _Share = None
    min_p: _Share = None
    repetition_penalty: Annotated[float | None, Field(ge=0.01, le=100)] = None
    frequency_penalty: _Penalty = None
    presence_penalty: _Penalty = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**64)] = None
    stop: Annotated[list[_Stop] | None, Field(max_length=16)] = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens

    def generate_arguments(self, prompt_length: int, room: int) -> dict[str, Any]:
        given = self.model_dump(include={field.name for field in fields(Sampling)})
        settings = Sampling(room, **given).generate_arguments()
        penalties = self.frequency_penalty or 0, self.presence_penalty or 0
        if any(penalties) or self.logit_bias:
            processor = Penalties(prompt_length, *penalties, self.logit_bias or {})
            settings["logits_processor"] = LogitsProcessorList([processor])
        return settings


class _Shape(BaseModel):
    """Enough of the other fields for a clear message. The handlers find the rest."""

    model_config = ConfigDict(strict=True)

    model: str | None = None
    messages: Annotated[list[dict[str, Any]] | None, Field(min_length=1)] = None
    tools: list[dict[str, Any]] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, bool | int | str | None] | None = None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


def _check_supported(body: Mapping[str, Any]) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) not in (None, *harmless):
            raise ValueError(f"this server does not support that value of {name}; leave it out")
    text = body.get("text")
    if isinstance(text, dict) and text.get("format") not in (None, {"type": "text"}):
        raise ValueError("this server does not support that value of text.format; leave it out")
    if names := _NOT_VARIABLES.intersection(body.get("chat_template_kwargs") or ()):
        raise ValueError(f"chat_template_kwargs may not set {min(names)}")
    if any(tool.get("type") != "function" for tool in body.get("tools") or ()):
        raise ValueError("this server supports only tools whose type is function")


def read_request(body: dict[str, Any], required: str) -> tuple[Options, dict[str, Any]]:
    """Gives what is left for the handler too. Raises ValueError."""
    if body.get(required) is None:
        raise ValueError(f"the request has no {required}")
    try:
        _Shape.model_validate(body)
        options = Options.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    _check_supported(body)
    for item in _objects(body[required]):
        for part in (item, *_objects(item.get("content")), *_objects(item.get("output"))):
            if part.get("type") not in _TEXT_KINDS:
                raise ValueError(f"this server takes only text, and not {part['type']!r:.40}")
        # Templates know it only by its older name.
        if item.get("role") == "developer":
            item["role"] = "system"
    taken = {*Options.model_fields, *_UNSUPPORTED}
    if body.get("tool_choice") == "none":
        taken.add("tools")
    return options, {name: value for name, value in body.items() if name not in taken}
