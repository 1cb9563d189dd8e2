"""Runs the contenders in turns, so that a slow spell of the machine meets them all."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..._base.text import format_bytes
from ..._formats.recipes import DEFAULT_RECIPE, find_recipe
from ..._quantize.survey import parameter_bytes
from .contenders import FLOAT_CONTENDERS, Weights
from .engine import Engine, Footprint
from .memory import into_heats, release, room_for_weights
from .subject import Subject

# A CUDA graph is warmed up in one step, recorded in the next, and replayed from the third.
_WARM_UP_TOKENS = 5


class Workload(NamedTuple):
    prompt_tokens: int
    # Those after the first, which comes with the prefill.
    new_tokens: int
    rounds: int


@dataclass(frozen=True)
class ModelResult:
    contender: str
    weights: str
    # Medians.
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    gb_per_s: float
    launches_per_token: float | None
    peak_bytes: int | None
    # Compiling is most of this.
    warm_up_seconds: float
    decode_rounds: list[float]
    # Of streamed experts, over a round.
    hit_rate: float | None = None
    bytes_read: int | None = None


@dataclass
class _Runner:
    contender: str
    engine: Engine
    warm_up_seconds: float
    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.contender} ({self.engine.weights})"

    def run(self, prompt: list[int], new_tokens: int) -> None:
        times = [time.perf_counter()]
        self.engine.generate(prompt, 1 + new_tokens, lambda: times.append(time.perf_counter()))
        self.prefill.append(len(prompt) / (times[1] - times[0]))
        self.decode.append((len(times) - 2) / (times[-1] - times[1]))

    def result(self, footprint: Footprint) -> ModelResult:
        decode = statistics.median(self.decode)
        return ModelResult(
            *(self.contender, self.engine.weights, statistics.median(self.prefill), decode),
            gb_per_s=decode * self.engine.bytes_per_token / 1e9,
            launches_per_token=footprint.launches_per_token,
            peak_bytes=footprint.peak_bytes,
            warm_up_seconds=self.warm_up_seconds,
            decode_rounds=self.decode,
            hit_rate=footprint.hit_rate,
            bytes_read=footprint.bytes_read,
        )


class _Team(NamedTuple):
    """Contenders that are made from one set of weights."""

    format: str | None
    contenders: list[str]


@dataclass
class _Race:
    subject: Subject
    workload: Workload
    prompt: list[int]
    note: Callable[[str], None]
    failures: list[Exception] = field(default_factory=list)

    @contextmanager
    def _surviving(self, title: str) -> Iterator[None]:
        """A failed compile, or a model that an engine lacks, should not cost the others."""
        try:
            yield
        except (RuntimeError, ValueError, MemoryError) as error:
            self.note(f"{title} failed: {error}")
            self.failures.append(error)

    def _warmed_up(self, team: _Team) -> Iterator[_Runner]:
        count = max(_WARM_UP_TOKENS, 1 + self.workload.new_tokens)
        weights = Weights(self.subject, team.format, len(self.prompt) + count)
        for contender in team.contenders:
            with self._surviving(contender):
                self.note(f"Preparing {contender}")
                engine = weights.engine(contender)
                start = time.perf_counter()
                engine.generate(self.prompt, _WARM_UP_TOKENS, lambda: None)
                runner = _Runner(contender, engine, time.perf_counter() - start)
                self.note(f"{runner.title} warmed up in {runner.warm_up_seconds:.1f} s")
                yield runner

    def heat(self, teams: list[_Team]) -> list[ModelResult]:
        runners = [runner for team in teams for runner in self._warmed_up(team)]
        for index in range(self.workload.rounds):
            for runner in runners:
                runner.run(self.prompt, self.workload.new_tokens)
                self.note(
                    f"round {index + 1}: {runner.title}: prefill {runner.prefill[-1]:.1f}, "
                    f"decode {runner.decode[-1]:.1f} tokens/s"
                )
        self.note("Counting launches and memory")
        results = []
        for runner in runners:
            footprint = Footprint()
            with self._surviving(f"counting for {runner.title}"):
                footprint = runner.engine.footprint(self.prompt, 1 + self.workload.new_tokens)
            results.append(runner.result(footprint))
        return results


def bench_model(
    subject: Subject,
    formats: Sequence[str | None],
    contenders: Sequence[str],
    workload: Workload,
    note: Callable[[str], None],
) -> tuple[list[ModelResult], list[Exception]]:
    """The results, and the errors of the contenders that have none."""
    outline = subject.outline()
    config = outline.config.get_text_config()
    tokens = workload.prompt_tokens + workload.new_tokens + 1
    if tokens > (context := getattr(config, "max_position_embeddings", None) or tokens):
        raise ValueError(f"a round takes {tokens} tokens, but this model's context is {context}")
    room, float_bytes = room_for_weights(subject.device), parameter_bytes(outline)

    teams: list[tuple[_Team, float]] = []
    if packed := [name for name in contenders if name not in FLOAT_CONTENDERS]:
        copies = 1 + len({"llama.cpp", "mlx"} & set(packed))
        for format in formats:
            bits = find_recipe(format or DEFAULT_RECIPE).base.bits_per_weight
            size = float_bytes * bits / torch.finfo(subject.dtype).bits
            teams.append((_Team(format, packed), copies * size))
    if floats := [name for name in contenders if name in FLOAT_CONTENDERS]:
        if float_bytes <= room:
            teams.append((_Team(None, floats), float_bytes))
        else:
            note(f"The float model is left out: its {format_bytes(float_bytes)} would not fit.")

    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(config.vocab_size, (workload.prompt_tokens,), generator=generator)
    race, results = _Race(subject, workload, prompt.tolist(), note), []
    for heat in into_heats(teams, room):
        results += race.heat(heat)
        release(subject.device)
    return results, race.failures
