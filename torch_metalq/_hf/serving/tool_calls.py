"""Finds the response template, with which transformers parses reasoning and calls of tools."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from . import compat

_GRANITE_ROLE = "<|start_of_role|>assistant"
# Granite 3's chat template would leave a conversation's earlier calls out. This goes before it.
_CALLS_AS_CONTENT = """{%- set written = namespace(all=[]) %}
{%- for m in messages %}
{%- set calls = m.tool_calls | default([]) | map(attribute="function") | list %}
{%- set m = dict(m, content="<|tool_call|>" + calls | tojson) if calls else m %}
{%- set written.all = written.all + [m] %}
{%- endfor %}
{%- set messages = written.all -%}
"""


def _known(model_type: str) -> dict[str, Any] | None:
    config: Any = SimpleNamespace(model_type=model_type)
    return compat.get_response_template(None, config)


def _granite(chat_template: str, ends: Sequence[str]) -> dict[str, Any]:
    """Granite 3 writes one JSON list of calls, and Granite 4 writes each as Qwen3 does."""
    calls = {
        "open": ["<|tool_call|>", "<tool_call>"],
        "close": list(ends),
        "content": "json",
        "transform_each": True,
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
    }
    if "</tool_call>" in chat_template and (qwen := _known("qwen3")):
        calls = qwen["fields"]["tool_calls"]
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": f"{_GRANITE_ROLE}<|end_of_role|>",
        "fields": {"tool_calls": calls, "content": {"close": list(ends), "content": "text"}},
    }


def _response_template(tokenizer: Any, model_type: str, ends: Sequence[str]) -> Any:
    if own := getattr(tokenizer, "response_template", None):
        return own
    chat_template = str(tokenizer.chat_template)
    if _GRANITE_ROLE in chat_template and ends:
        return _granite(chat_template, ends)
    # A fine-tuned model has the form of its template, whatever its architecture.
    if "<|im_start|>" in chat_template and "<tool_call>" in chat_template:
        return _known("qwen3_5" if "<function=" in chat_template else "qwen3")
    return _known(model_type.removesuffix("_text"))


def prepare_for_tools(tokenizer: Any, model_type: str, ends: Sequence[str]) -> None:
    """Its `response_template` stays None if none is known. `ends` are a reply's last tokens."""
    tokenizer.response_template = _response_template(tokenizer, model_type, ends)
    chat_template = tokenizer.chat_template
    if _GRANITE_ROLE in (chat_template or "") and "tool_calls" not in chat_template:
        tokenizer.chat_template = _CALLS_AS_CONTENT + chat_template


class OneCallAtATime:
    """Wraps a response parser, since a stream takes no event with a list of calls."""

    def __init__(self, parser: Any) -> None:
        self._parser, self.initial_events = parser, parser.initial_events

    @staticmethod
    def _split(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        split = []
        for event in events:
            is_list = isinstance(event.get("value"), list)
            split += [event | {"value": call} for call in event["value"]] if is_list else [event]
        return split

    def feed(self, tokens: list[int]) -> list[dict[str, Any]]:
        return self._split(self._parser.feed(tokens))

    def finalize(self) -> tuple[Any, list[dict[str, Any]]]:
        message, events = self._parser.finalize()
        return message, self._split(events)
