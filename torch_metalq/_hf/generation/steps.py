"""From the sequences so far to the logits of their next tokens, once the prompt is in the cache."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import compat
from .attention import BLOCK
from .caches import cache_argument, find_cache, is_fixed_size
from .compilation import compiled_for
from .replay import has_hooks, record

_GPU_MASK_STEP = 256
_CONSTANTS = ("use_cache", "logits_to_keep")


def takes_only_tokens(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether a step needs nothing but a token, its position, the mask and the cache."""
    given = {name for name, value in arguments.items() if value is not None}
    return (
        compat.prepares_steps_as_usual(model)
        and given <= {*_CONSTANTS, "attention_mask", "position_ids", cache_argument()}
        and "position_ids" in given
        and arguments["position_ids"].dim() == 2
        and find_cache(arguments) is not None
        and arguments["use_cache"]
        and not model.is_remote_code()
    )


def _forward(model: Any, inputs: dict[str, Any]) -> Any:
    return model(**inputs, return_dict=True)


def _forward_by_blocks(model: Any, inputs: dict[str, Any]) -> Any:
    """The mask comes as `[batch, blocks, BLOCK]`, so the compiler knows that its length divides."""
    mask = inputs["attention_mask"].flatten(1)
    return model(**{**inputs, "attention_mask": mask}, return_dict=True)


def _blocks_for(positions: int) -> int:
    # A single block would be compiled for separately.
    return max(2, math.ceil(positions / BLOCK))


def _logits(forward: Any, model: Any, inputs: dict[str, Any]) -> Tensor:
    logits: Tensor = forward(model, inputs).logits
    return logits


class DirectStep:
    """Calls the model on buffers that are made once."""

    def __init__(
        self,
        model: Any,
        arguments: dict[str, Any],
        config: Any,
        batch: int,
        steps: int,
        trims: bool,
    ) -> None:
        """`trims` says that attention stops where the mask does, short of a static cache's end."""
        self._model, self.cache = model, find_cache(arguments)
        self._compiles = is_fixed_size(self.cache) and not config.disable_compile
        device, given = model.device, arguments.get("attention_mask")
        # A graph on a GPU is recorded for one shape. Causality hides the positions to come.
        self._by_blocks = self._compiles and trims and device.type == "cpu"
        self._mask_grows = self._by_blocks or not self._compiles
        self._forward = _forward_by_blocks if self._by_blocks else _forward
        if self._compiles:
            self._forward = compiled_for(model, self._forward, config.compile_config)
        self._can_replay = self._by_blocks and not has_hooks(model)
        self._replay: Callable[[], Tensor] | None = None

        self._length = int(self.cache.get_seq_length()) if given is None else given.shape[1]
        self._shown = 0
        # SDPA on a GPU may prepare a graph for each length.
        self._mask_step = _GPU_MASK_STEP if trims and device.type != "cpu" else 1
        self._mask = None
        if trims or (given is not None and not given.all()):
            width = max(self._length + steps, self.cache.get_max_length())
            width = _blocks_for(width) * BLOCK if self._by_blocks else width
            self._mask = torch.ones(batch, width, dtype=torch.bool, device=device)
            if given is not None:
                self._mask[:, : self._length] = given

        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self._positions = torch.zeros_like(self._tokens).copy_(arguments["position_ids"][:, -1:])
        self._inputs = {name: arguments[name] for name in _CONSTANTS if name in arguments} | {
            "input_ids": self._tokens,
            "position_ids": self._positions,
            "attention_mask": self._mask,
            cache_argument(): self.cache,
        }

    def _show_more(self, whole: Tensor) -> None:
        if self._by_blocks:
            self._shown = _blocks_for(self._length) * BLOCK
            # Dense and no view, or its strides and its base would be compiled in.
            mask = whole[:, : self._shown].view(len(whole), -1, BLOCK)
            mask = mask.clone(memory_format=torch.contiguous_format)
            torch._dynamo.maybe_mark_dynamic(mask, 1)
        else:
            self._shown = math.ceil(self._length / self._mask_step) * self._mask_step
            mask = whole[:, : self._shown]
        self._inputs["attention_mask"] = mask

    def __call__(self, sequences: Tensor) -> Tensor:
        self._tokens.copy_(sequences[:, -1:])
        self._positions.add_(1)
        self._length += 1
        if self._mask is not None and self._mask_grows and self._length > self._shown:
            self._show_more(self._mask)
            if self._can_replay:
                step = partial(_logits, self._forward, self._model, self._inputs)
                logits, self._replay = record(step, self._tokens)
                return logits
        if self._replay is not None:
            return self._replay()
        if self._compiles:
            torch.compiler.cudagraph_mark_step_begin()
        return _logits(self._forward, self._model, self._inputs)


class PreparedStep:
    """Lets the model prepare each step's inputs, for one that has its own way to."""

    def __init__(self, model: Any, arguments: dict[str, Any], config: Any, outputs: Any) -> None:
        self._model = model
        self._arguments = compat.next_arguments(model, outputs, arguments)
        compiles = is_fixed_size(self.cache) and not config.disable_compile
        self._forward = (
            compiled_for(model, _forward, config.compile_config) if compiles else _forward
        )

    @property
    def cache(self) -> Any:
        return self._arguments.get(cache_argument(), self._arguments.get("cache_params"))

    def __call__(self, sequences: Tensor) -> Tensor:
        model, arguments = self._model, self._arguments
        count = 1 if arguments["use_cache"] else None
        inputs = model.prepare_inputs_for_generation(
            sequences, next_sequence_length=count, **arguments
        )
        outputs = self._forward(model, inputs)
        self._arguments = compat.next_arguments(model, outputs, arguments)
        logits: Tensor = outputs.logits
        return logits
