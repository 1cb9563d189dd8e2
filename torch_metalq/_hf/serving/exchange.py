"""One request, between a handler of transformers' and our scheduler."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from starlette.exceptions import HTTPException

from ..._base.text import first_line, note
from . import compat
from .requests import Options
from .scheduler import STOPPING, Job, Scheduler
from .settings import Settings
from .stops import Stops
from .tool_calls import OneCallAtATime

# A fast model's tokens are sent several at once, or sending them would slow it down.
_SECONDS_BETWEEN_PIECES = 0.01


@dataclass(frozen=True)
class Served:
    """What all requests share."""

    model: Any
    tokenizer: Any
    scheduler: Scheduler
    settings: Settings
    context: int
    # Whether the chat template reads a message only as a list of parts.
    needs_parts: bool


def unparsed(error: Exception) -> str:
    return f"the model's reply could not be parsed: {first_line(error)}"


class Exchange:
    """To the handler, it is both the manager of models and the engine that runs one."""

    # Has the handler give ids as a list.
    use_cb = True

    def __init__(
        self, served: Served, options: Options, stream_error: Callable[[str], Any]
    ) -> None:
        """`stream_error` gives what a stream's last event says of a failure."""
        self._stream_error = stream_error
        self._served, self._options, self._loop = served, options, asyncio.get_running_loop()
        self.processor, self.model_id = served.tokenizer, served.settings.name
        self.model_config, self.generation_config = (
            served.model.config,
            served.model.generation_config,
        )
        self.modality = compat.Modality.VLM if served.needs_parts else compat.Modality.LLM
        self.has_replied = False
        # The scheduler's thread adds to these, and wakes the event loop unless it already has.
        self._arrived: deque[int] = deque()
        self._is_announced = False
        self._news = asyncio.Event()
        self._outcome: asyncio.Future[str | None] = self._loop.create_future()

    def get_engine(self, _: object) -> Self:
        return self

    def _in_loop(self, function: Callable[..., object], *arguments: object) -> None:
        # The loop has closed, if the server is stopping.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def _write(self, token: int) -> None:
        self._arrived.append(token)
        if not self._is_announced:
            self._is_announced = True
            self._in_loop(self._news.set)

    def _finish(self, failure: str | None) -> None:
        self._in_loop(self._outcome.set_result, failure)
        self._in_loop(self._news.set)

    def _job(self, ids: list[int], handlers_settings: dict[str, Any]) -> Job:
        served, options = self._served, self._options
        vocabulary = self.model_config.get_text_config().vocab_size
        if not ids:
            raise ValueError("the prompt has no tokens")
        if len(ids) >= served.context:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, which leaves no room for a reply in the "
                f"context length of {served.context}"
            )
        for what, tokens in (("the prompt", ids), ("logit_bias", options.logit_bias or ())):
            if not all(0 <= token < vocabulary for token in tokens):
                raise ValueError(f"{what} has a token that is not among the model's {vocabulary}")
        room = min(options.most_tokens or served.settings.max_new_tokens, served.context - len(ids))
        # By this the handler tells a reply that was cut.
        handlers_settings["max_new_tokens"] = room
        seed = secrets.randbits(63) if options.seed is None else options.seed
        settings = options.generate_arguments(len(ids), room)
        return Job(ids, settings, seed, self._write, self._finish)

    async def _run(self, job: Job, take: Callable[[int], None]) -> None:
        """The job ends when this does, for whatever reason."""
        scheduler = self._served.scheduler
        stops = Stops(self.processor.backend_tokenizer, self._options.stop or ())
        scheduler.submit(job)
        try:
            while True:
                await self._news.wait()
                self._news.clear()
                self._is_announced = False
                while self._arrived and not stops.is_met:
                    for token in stops.take(self._arrived.popleft()):
                        take(token)
                if stops.is_met or self._outcome.done():
                    break
                await asyncio.wait([self._outcome], timeout=_SECONDS_BETWEEN_PIECES)
        finally:
            scheduler.cancel(job)
        if not stops.is_met and (failure := self._outcome.result()):
            if failure != STOPPING:
                note(f"A request failed: {failure}")
            raise HTTPException(503 if failure == STOPPING else 500, failure)
        for token in stops.rest():
            take(token)

    async def generate_non_streaming(
        self, inputs: Any, settings: dict[str, Any]
    ) -> tuple[str, int, list[int]]:
        job, tokens = self._job(inputs["input_ids"], settings), list[int]()
        await self._run(job, tokens.append)
        self.has_replied = True
        return self.processor.backend_tokenizer.decode(tokens), len(job.ids), tokens

    def generate_streaming(
        self, inputs: Any, settings: dict[str, Any], response_parser: Any = None
    ) -> tuple[asyncio.Queue[Any], Any]:
        job, pieces = self._job(inputs["input_ids"], settings), asyncio.Queue[Any]()
        parser: Any = response_parser and OneCallAtATime(response_parser)
        detokenizer = compat.Detokenizer(self.processor.backend_tokenizer, pieces, parser)

        async def stream() -> None:
            try:
                await self._run(job, detokenizer.put_token)
                detokenizer.end()
            except HTTPException as error:
                pieces.put_nowait(compat.StreamError(self._stream_error(error.detail)))
            except Exception as error:
                pieces.put_nowait(compat.StreamError(self._stream_error(unparsed(error))))

        detokenizer.task = asyncio.create_task(stream())
        # The handler cancels it too, but not if the client left before its stream had begun.
        if request := asyncio.current_task():
            request.add_done_callback(lambda _: detokenizer.cancel())
        return pieces, detokenizer
