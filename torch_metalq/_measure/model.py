"""Whole models: prefill and decoding speed, beside the float model and other engines.

The contenders take turns, so that a slow spell of the machine meets them all.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import torch

from .._base.text import dtype_name, format_bytes, note
from .._device import device_for
from .._formats.recipes import DEFAULT_RECIPE, find_recipe
from .._quantize.survey import parameter_bytes
from .subject import Subject
from .tables import Row
from .timing import medians, seconds_each, token_rates

if TYPE_CHECKING:
    from .engines import Engine

_OURS, _FLOATS = ("plain", "sampled", "eager", "fused", "compiled"), ("float", "float-compiled")
# Each one's module, and the package that has it.
_OTHERS = {"llama.cpp": ("llama_cpp", "llama-cpp-python"), "mlx": ("mlx_lm", "mlx-lm")}
CONTENDERS = (*_OURS, *_FLOATS, *_OTHERS)
# Those that go through inductor take minutes to start.
USUAL_CONTENDERS = tuple(name for name in CONTENDERS if not name.endswith("compiled"))

# A CUDA graph is warmed up in one step, recorded in the next, and replayed from the third.
_WARM_UP_TOKENS = 5
# The rest is for caches, activations, the compiler and the system.
_SHARE_FOR_WEIGHTS = 0.7

# A format, and the contenders that are made from one set of weights in it.
_Team = tuple[str | None, list[str]]


def _absence(contender: str, subject: Subject) -> str | None:
    """Why it cannot take part, if it cannot."""
    if subject.expert_budget is not None and contender not in _OURS:
        return "it cannot keep to an expert budget"
    if contender not in _OTHERS:
        return None
    module, package = _OTHERS[contender]
    if find_spec(module) is None:
        return f"{package} is not installed"
    if not device_for(subject.device).is_gpu:
        return None
    if contender == "llama.cpp":
        has_gpu = import_module(module).llama_supports_gpu_offload()
    else:
        kind = subject.device.type.replace("mps", "metal")
        has_gpu = getattr(import_module("mlx.core"), kind).is_available()
    return None if has_gpu else f"{package} was built without support for this GPU"


def present_contenders(
    asked: Sequence[str] | None, subject: Subject, usual: Sequence[str] = USUAL_CONTENDERS
) -> list[str]:
    """By default, all the usual ones that can take part."""
    present = []
    for name in dict.fromkeys(asked or usual):
        if (reason := _absence(name, subject)) is None:
            present.append(name)
        elif asked:
            raise ValueError(f"{name} cannot take part: {reason}")
        else:
            note(f"{name} is left out: {reason}.")
    return present


def room_for_weights(device: torch.device) -> int:
    return int(_SHARE_FOR_WEIGHTS * device_for(device).usable_memory())


class Workload(NamedTuple):
    prompt_tokens: int = 256
    # Those after the first, which comes with the prefill.
    new_tokens: int = 64
    rounds: int = 5


@dataclass
class _Runner:
    contender: str
    engine: "Engine"
    # Compiling is most of this.
    warm_up_seconds: float
    # Each round's tokens a second, of prefill and of decoding.
    rounds: list[tuple[float, float]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.contender} ({self.engine.weights})"

    def result(self) -> Row:
        """None stands for what only its footprint can show."""
        prefill, decode = medians(self.rounds)
        return {
            "contender": self.contender,
            "weights": self.engine.weights,
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
            "gb_per_s": decode * self.engine.bytes_per_token / 1e9,
            **dict.fromkeys(("launches_per_token", "peak_bytes")),
            "warm_up_seconds": self.warm_up_seconds,
            "decode_rounds": [rate for _, rate in self.rounds],
            **dict.fromkeys(("hit_rate", "bytes_read")),
        }


@dataclass
class Contest:
    subject: Subject
    formats: Sequence[str | None]
    contenders: Sequence[str]
    workload: Workload
    # After a run, the errors of the contenders that lack figures.
    failures: list[Exception] = field(default_factory=list)

    def describe(self) -> str:
        subject, workload = self.subject, self.workload
        depth = f", {subject.layers} layers" if subject.layers else ""
        return (
            f"{subject.name}{', random weights' if subject.is_shape else ''}{depth}; "
            f"{dtype_name(subject.dtype)}; {workload.prompt_tokens} + {workload.new_tokens} "
            f"tokens; medians of {workload.rounds} rounds"
        )

    def run(self) -> list[Row]:
        outline, device = self.subject.outline(), device_for(self.subject.device)
        config, length = outline.config.get_text_config(), self.workload.prompt_tokens
        tokens = length + self.workload.new_tokens + 1
        if tokens > (most := getattr(config, "max_position_embeddings", None) or tokens):
            raise ValueError(f"a round takes {tokens} tokens, but this model's context is {most}")
        generator = torch.Generator().manual_seed(0)
        prompt = torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        results = []
        with device.current():
            for heat in self._heats(parameter_bytes(outline)):
                results += self._run_heat(heat, prompt)
                device.release()
        if not results and not self.failures:
            self.failures.append(ValueError("no contender could take part"))
        return results

    def _heats(self, float_bytes: int) -> list[list[_Team]]:
        """The teams in order, as many to a heat as fit in memory together."""
        room = room_for_weights(self.subject.device)
        sized: list[tuple[_Team, float]] = []
        if packed := [name for name in self.contenders if name not in _FLOATS]:
            copies = 1 + sum(name in _OTHERS for name in packed)
            for format in self.formats:
                bits = find_recipe(format or DEFAULT_RECIPE).base.bits_per_weight
                size = float_bytes * bits / torch.finfo(self.subject.dtype).bits
                sized.append(((format, packed), copies * size))
        if floats := [name for name in self.contenders if name in _FLOATS]:
            if float_bytes <= room:
                sized.append(((None, floats), float_bytes))
            else:
                note(f"The float model is left out: its {format_bytes(float_bytes)} would not fit.")
        heats: list[list[_Team]] = []
        used = 0.0
        for team, size in sized:
            if not heats or used + size > room:
                heats.append([])
                used = 0
            heats[-1].append(team)
            used += size
        return heats

    @contextmanager
    def _surviving(self, title: str) -> Iterator[None]:
        """A failed compile, or a model that an engine lacks, should not cost the others."""
        try:
            yield
        except (RuntimeError, ValueError, MemoryError) as error:
            note(f"{title} failed: {error}")
            self.failures.append(error)

    def _warmed_up(self, team: _Team, prompt: list[int]) -> Iterator[_Runner]:
        # This imports transformers, which takes seconds.
        from .engines import Engines

        format, contenders = team
        count = max(_WARM_UP_TOKENS, 1 + self.workload.new_tokens)
        engines = Engines(self.subject, format, len(prompt) + count)
        for contender in contenders:
            with self._surviving(contender):
                note(f"Preparing {contender}")
                engine = engines.make(contender)
                warm_up = partial(engine.generate, prompt, _WARM_UP_TOKENS)
                runner = _Runner(contender, engine, seconds_each([warm_up], self.subject.device))
                note(f"{runner} warmed up in {runner.warm_up_seconds:.1f} s")
                yield runner

    def _run_heat(self, teams: list[_Team], prompt: list[int]) -> list[Row]:
        runners = [runner for team in teams for runner in self._warmed_up(team, prompt)]
        count = 1 + self.workload.new_tokens
        for turn in range(1, 1 + self.workload.rounds):
            for runner in runners:
                generate = partial(runner.engine.generate, prompt, count)
                prefill, decode = token_rates(generate, len(prompt))
                runner.rounds.append((prefill, decode))
                note(f"round {turn}: {runner}: prefill {prefill:.1f}, decode {decode:.1f} tokens/s")
        note("Counting launches and memory")
        results = [runner.result() for runner in runners]
        for runner, result in zip(runners, results, strict=True):
            with self._surviving(f"counting for {runner}"):
                result.update(runner.engine.footprint(prompt, count))
        return results
