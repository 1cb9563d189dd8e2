"""transformers' routes and handlers, behind our guard and in front of our scheduler."""

import socket
import threading
import time
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

import torch
import uvicorn
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import StreamingResponse

from ..._base.text import first_line
from ..cache import QuantKVCache
from ..generation.caches import context_length
from ..prompting import Prompter
from . import compat
from .exchange import Exchange, Served, unparsed
from .guard import Guard, error_response
from .requests import read_request
from .scheduler import Scheduler
from .settings import USUAL_CONTEXT, Settings, most_body_bytes
from .tool_calls import prepare_for_tools

_SECONDS_TO_STOP = 2


async def _with_last_line(events: Any) -> AsyncIterator[str]:
    """Many clients wait for it, and transformers does not send it."""
    async for event in events:
        yield event
    yield "data: [DONE]\n\n"


def _as_error(message: str) -> dict[str, str]:
    return {"message": message}


class _NoLimit(compat.GenerationState):
    """The exchange refuses a prompt for its length, and the handler would name a flag we lack."""

    def context_length(self, config: Any) -> None:
        return None


class _Route:
    """Stands before one kind of handler. `required` is the field that holds the prompt."""

    def __init__(self, served: Served, handler: Any, required: str) -> None:
        self._served, self._handler, self._required = served, handler, required

    def _check_model(self, body: Mapping[str, Any]) -> None:
        name, tokenizer = self._served.settings.name, self._served.tokenizer
        if body.get("model") not in (None, name):
            raise HTTPException(404, f"this server has only the model {name!r}")
        if self._required != "prompt" and tokenizer.chat_template is None:
            raise ValueError("this model has no chat template, so use /v1/completions")
        fields = (tokenizer.response_template or {}).get("fields", ())
        if body.get("tools") and "tool_calls" not in fields:
            raise ValueError("this server does not know how this model calls tools")

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        options, rest = read_request(body, self._required)
        self._check_model(rest)
        # The responses route has events of its own for a stream's failure and for its end.
        has_events = self._handler is compat.ResponseHandler
        exchange = Exchange(self._served, options, str if has_events else _as_error)
        try:
            response = await self._handler(exchange, _NoLimit()).handle_request(rest, request_id)
        except HTTPException:
            raise
        except Exception as error:
            if exchange.has_replied:
                raise HTTPException(500, unparsed(error)) from None
            if isinstance(error, ValueError):
                raise
            # The handlers and the chat template read messages without checking them.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise ValueError(f"cannot read the request's {self._required}: {cause}") from None
        if isinstance(response, StreamingResponse) and not has_events:
            response.body_iterator = _with_last_line(response.body_iterator)
        return response


class _OnlyModel:
    """The manager of models, for the routes that run none."""

    is_dead = False

    def __init__(self, name: str) -> None:
        self._entry = {"id": name, "object": "model", "created": int(time.time())}

    def list_models(self) -> list[dict[str, Any]]:
        return [self._entry | {"owned_by": "local"}]


def _refuse(_: Any, error: Exception) -> Any:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, str(error.detail))
    if isinstance(error, RequestValidationError):
        return error_response(400, "the body must be a JSON object, sent as application/json")
    return error_response(400, str(error))


def _application(served: Served) -> Any:
    settings = served.settings
    parts: list[Any] = [
        _OnlyModel(settings.name),
        _Route(served, compat.ChatCompletionHandler, "messages"),
        _Route(served, compat.CompletionHandler, "prompt"),
        _Route(served, compat.ResponseHandler, "input"),
        # For the routes that the guard keeps shut.
        *(None, None),
    ]
    app = compat.build_server(*parts)
    for kind in (HTTPException, RequestValidationError, ValueError):
        app.add_exception_handler(kind, _refuse)
    guarded = Guard(app, settings, most_body_bytes(served.context))
    return CORSMiddleware(guarded, settings.origins, ("GET", "POST"), allow_headers=("*",))


def _context(model: Any, asked: int | None) -> int:
    own = context_length(model)
    if asked and own and asked > own:
        raise ValueError(f"--context is {asked}, but this model's context length is {own}")
    return asked or own or USUAL_CONTEXT


class Server:
    """It takes the model and the tokenizer for its own, and has run the model once it is made."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: Settings,
        drafting: Mapping[str, Any] | None = None,
    ) -> None:
        """`drafting` holds arguments of `generate`."""
        context, ends = _context(model, settings.context), model.generation_config.eos_token_id
        ends = [] if ends is None else torch.tensor(ends, device="cpu").flatten().tolist()
        names = [name for name in tokenizer.convert_ids_to_tokens(ends) if name]
        prepare_for_tools(tokenizer, model.config.model_type, names)
        make_cache = partial(QuantKVCache, model, *settings.kv_bits) if settings.kv_bits else None
        most_positions = max(context, USUAL_CONTEXT)
        self._scheduler = Scheduler(
            model, settings.parallel, settings.prefix_cache, make_cache, drafting, most_positions
        )
        self._scheduler.warm_up(context)
        needs_parts = Prompter(tokenizer, tokenizer).needs_parts
        served = Served(model, tokenizer, self._scheduler, settings, context, needs_parts)
        config = uvicorn.Config(
            _application(served),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=_SECONDS_TO_STOP,
        )
        self._http = uvicorn.Server(config)

    def _answer(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self.stop()

    def run(self, listener: socket.socket) -> None:
        """Until `stop`, or Ctrl-C. The model runs on this thread, and HTTP on another."""
        thread = threading.Thread(target=self._answer, args=(listener,), daemon=True)
        thread.start()
        try:
            self._scheduler.run()
        finally:
            self._http.should_exit = True
            thread.join()

    def stop(self) -> None:
        self._scheduler.stop()
