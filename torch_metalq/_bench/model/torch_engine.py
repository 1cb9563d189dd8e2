"""A transformers model, packed or not, in the lean loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import metrics

from ..._hf.generation import cache_argument, lean_generate, replayable_cache
from ..._quantize.survey import parameter_bytes
from ..._stream import find_store, streaming_report
from .census import count_launches, peak_growth
from .engine import Footprint
from .subject import bytes_per_token

_COUNTED_STEPS = 2


class _Streamer:
    def __init__(self, on_token: Callable[[], None]) -> None:
        self._on_token = on_token

    def put(self, ids: torch.Tensor) -> None:
        # The prompt comes first, as a matrix.
        if ids.dim() == 1:
            self._on_token()

    def end(self) -> None:
        pass


class TorchEngine:
    def __init__(self, model: Any, weights: str, static_tokens: int | None) -> None:
        """With `static_tokens` it is compiled, over a static cache that holds as many."""
        self.weights, self.bytes_per_token = weights, bytes_per_token(model)
        self._model, self._store = model, find_store(model)
        # Greedy, with an end token that is looked for as usual and never comes.
        unreachable = model.config.get_text_config().vocab_size
        model.generation_config = type(model.generation_config)(
            eos_token_id=unreachable, pad_token_id=0
        )
        self._cache = replayable_cache(model.config, static_tokens) if static_tokens else None
        self._compiled_kernels = 0

    def generate(self, prompt: list[int], count: int, on_token: Callable[[], None]) -> None:
        kernels_before = metrics.generated_kernel_count
        with torch.inference_mode() if self._cache is None else torch.no_grad():
            if self._cache is not None:
                self._cache.reset()
            ids = torch.tensor([prompt], device=self._model.device)
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                streamer=_Streamer(on_token),
                custom_generate=lean_generate,
                **({} if self._cache is None else {cache_argument(): self._cache}),
            )
        self._compiled_kernels = (
            metrics.generated_kernel_count - kernels_before or self._compiled_kernels
        )

    def _held_bytes(self) -> int:
        layers = [] if self._cache is None else self._cache.layers
        held = [value for layer in layers for value in vars(layer).values()]
        cached = sum(value.nbytes for value in held if isinstance(value, torch.Tensor))
        return (
            parameter_bytes(self._model) + cached + (self._store.arena_bytes if self._store else 0)
        )

    def footprint(self, prompt: list[int], count: int) -> Footprint:
        device, run = self._model.device, partial(self.generate, on_token=lambda: None)
        if self._store:
            streaming_report(self._model, reset=True)
        peak = self._held_bytes() + peak_growth(partial(run, prompt, count), device)
        report = streaming_report(self._model) if self._store else None
        traffic = (report.hit_rate, report.bytes_read) if report else (None, None)
        # The difference leaves the prefill out.
        few, more = (
            count_launches(partial(run, prompt[:2], 1 + steps), device)
            for steps in (0, _COUNTED_STEPS)
        )
        unseen = 0 if device.type == "cuda" else self._compiled_kernels
        # A profiler that may not watch the GPU sees nothing.
        return Footprint((more - few) / _COUNTED_STEPS + unseen if more else None, peak, *traffic)
