"""Runs requests on the model: each prompt by itself, and then all the replies in one batch."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ..._base.text import first_line
from ..._device import device_for
from ..generation import cache_argument
from ..generation.batch import Member, UnwantedError, can_batch, decode_together
from ..generation.prompt import showing_progress
from ..prefixes.cache import SoleUsersPrefixCache
from .settings import USUAL_CONTEXT

STOPPING = "the server is stopping"
# Python runs a signal's handler only between waits, if another thread was given the signal.
_LONGEST_WAIT = 0.25
# Whatever the model's generation config asks for. Such a reply is never padded.
_ONE_REPLY = {"num_beams": 1, "num_return_sequences": 1, "max_length": None, "pad_token_id": 0}


class _Prefixes(SoleUsersPrefixCache):
    # Each request looks at all of them.
    _most_entries = 16
    # Every chat begins with some tokens of its template, which are not worth copying a cache for.
    _least_reused = 64


class Job(Member):
    """`write` gets each new token. `finish` is called once, with None or what went wrong."""

    def __init__(
        self,
        ids: list[int],
        settings: Mapping[str, Any],
        seed: int,
        write: Callable[[int], None],
        finish: Callable[[str | None], None],
    ) -> None:
        super().__init__(seed, write)
        self.ids, self.settings, self.finish = ids, settings, finish

    @property
    def final_length(self) -> int:
        return len(self.ids) + int(self.settings["max_new_tokens"])

    def check_wanted(self, *_: int) -> None:
        if not self.is_wanted:
            raise UnwantedError


class Scheduler:
    """`run` takes the calling thread, and the other methods are for any thread."""

    def __init__(
        self,
        model: Any,
        parallel: int,
        prefix_bytes: int | str = "2GB",
        make_cache: Callable[[], Any] | None = None,
        drafting: Mapping[str, Any] | None = None,
        most_positions: int = USUAL_CONTEXT,
    ) -> None:
        """Up to `parallel` replies share a batch, if its cache cannot pass `most_positions`.

        `drafting` holds arguments of `generate`.
        """
        self._most_positions = most_positions
        self._model, self._parallel, self._drafting = model, parallel, dict(drafting or {})
        self._prefixes = _Prefixes(model, prefix_bytes, make_cache=make_cache)
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self._is_stopped = False

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._is_stopped:
                job.finish(STOPPING)
            else:
                self._waiting.append(job)
                self._changed.notify()

    def cancel(self, job: Job) -> None:
        job.is_wanted = False
        with self._changed, suppress(ValueError):
            self._waiting.remove(job)
            job.finish(None)

    def stop(self) -> None:
        """Every job fails, and `run` returns."""
        with self._changed:
            self._is_stopped = True
            for job in list(self._running):
                job.failure, job.is_wanted = STOPPING, False
            while self._waiting:
                self._waiting.popleft().finish(STOPPING)
            self._changed.notify()

    def _can_admit(self) -> bool:
        with self._changed:
            if not (self._waiting and self._running):
                return bool(self._waiting)
            jobs = [*self._running, self._waiting[0]]
        # Every row of a batch's cache is as long as its longest.
        positions = len(jobs) * max(job.final_length for job in jobs)
        return len(jobs) <= self._parallel and positions <= self._most_positions

    def _admit(self) -> Job | None:
        with self._changed:
            if not self._can_admit():
                return None
            self._running.append(self._waiting.popleft())
            return self._running[-1]

    def _generate(self, ids: list[int], settings: Mapping[str, Any]) -> Any:
        """Gives the cache."""
        prompt = torch.tensor([ids], device=self._model.device)
        output, _ = self._prefixes._generate(prompt, {**_ONE_REPLY, **self._drafting, **settings})
        return output.get(cache_argument())

    def _begin(self, job: Job) -> None:
        """The prompt, and the reply for as long as it is the only one."""
        job.has_company = lambda: len(self._running) > 1 or self._can_admit()
        # For transformers' own loop. In ours a reply has a generator of its own.
        torch.manual_seed(job.seed)
        with suppress(UnwantedError), showing_progress(job.check_wanted):
            job.keep(self._generate(job.ids, {**job.settings, "streamer": job}))

    def _attempt(self, jobs: list[Job], work: Callable[[], None]) -> None:
        """An error ends only those jobs."""
        try:
            work()
        except Exception as error:
            for job in jobs:
                job.failure = f"{type(error).__name__}: {first_line(error)}"
            # Memory may have run out.
            self._prefixes.clear()
        for job in [job for job in self._running if job.failure or not job.goes_on]:
            self._end(job)

    def _end(self, job: Job) -> None:
        self._running.remove(job)
        job.close()
        job.finish(job.failure)

    def run_until_idle(self) -> None:
        while self._waiting or self._running:
            # No more, so that a flood of short requests cannot hold the batch up for good.
            for _ in range(self._parallel):
                if job := self._admit():
                    self._attempt([job], partial(self._begin, job))
            if jobs := list(self._running):
                self._attempt(jobs, partial(decode_together, self._model, jobs, self._can_admit))

    def warm_up(self, context: int) -> None:
        """Compiles kernels and records the step, and raises if the model cannot run as asked."""
        replayed = device_for(self._model.device).most_eager_tokens + 1
        sampling, greedy = {"do_sample": True, "temperature": 1.0}, {"do_sample": False}
        for length, choice in ((1, sampling), (replayed, greedy)):
            # Drafts begin once a few plain steps have been timed.
            count = min(12 if self._drafting else 2, context - length)
            if count > 0:
                settings = {"max_new_tokens": count, "min_new_tokens": count}
                self._generate([1] * length, settings | choice)
        self._prefixes.clear()
        if not can_batch(self._model):
            self._parallel = 1

    def run(self) -> None:
        """Until `stop`, or Ctrl-C."""
        try:
            while not self._is_stopped:
                self.run_until_idle()
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or self._is_stopped, _LONGEST_WAIT)
        finally:
            self.stop()
            for job in list(self._running):
                self._end(job)
