"""What a request must pass before transformers' routes see it."""

import asyncio
import json
from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .settings import Settings, is_loopback

# transformers' server has others, which load models or read sound files.
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")
_BODY_SECONDS = 30


def error_response(status: int, message: str) -> Response:
    """In the form that OpenAI's clients read."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = json.dumps({"error": {"message": message, "type": kind}})
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return Response(body, status, headers, "application/json")


def _names_this_machine(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, most_bytes: int) -> None:
        self._app, self._settings, self._most_bytes = app, settings, most_bytes
        # The requests with a body, from their first byte to the end of their answer.
        self._open = 0

    def _check_caller(self, headers: Headers) -> None:
        key, origin = self._settings.api_key, headers.get("origin")
        if origin is not None and origin not in self._settings.origins:
            raise HTTPException(403, "a web page may use this server only with --allow-origin")
        if key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = compare_digest(given.strip().encode("latin-1"), key.encode())
            if not is_right or scheme.lower() != "bearer":
                raise HTTPException(401, "the API key is missing or wrong")
        # A web page whose own name has been pointed at this machine may send no origin.
        elif not _names_this_machine(headers.get("host", "")):
            raise HTTPException(403, "with no --api-key, the Host header must be a loopback one")

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise HTTPException(413, f"a request's body may have at most {self._most_bytes} bytes")

    async def _read_body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._check_size(len(body))
        except TimeoutError:
            raise HTTPException(408, f"the body took over {_BODY_SECONDS} seconds") from None
        return bytes(body)

    async def _pass_on(self, request: Request, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": await self._read_body(request)}]

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        await self._app(request.scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, most = Request(scope, receive), self._settings.parallel + self._settings.queue
        is_counted = request.method == "POST"
        self._open += is_counted
        try:
            self._check_caller(request.headers)
            if scope["path"] not in _PATHS:
                raise HTTPException(404, f"there is no such route; these are: {', '.join(_PATHS)}")
            if is_counted and self._open > most:
                raise HTTPException(503, f"the queue is full, with {most} requests; try again")
            await self._pass_on(request, send)
        except HTTPException as refusal:
            await error_response(refusal.status_code, refusal.detail)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._open -= is_counted
