"""Records a model's step on a miniature of the caller's cache, and checks the recording.

Nothing that the caller holds is touched, so a model that cannot be recorded just goes on eagerly.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.settings import fall_back
from ..._base.text import first_line
from ..._device import device_for
from ..._device.device import GPU_FAILURES
from ..._step.absorbing import with_latents_absorbed
from ..._step.commits import with_commit, with_count
from ..._step.comparing import first_difference
from ..._step.elastic import ElasticStep
from ..._step.recorder import UnrecordableError, record
from ..._step.step import Lowered, Step, compile_as_recorded, lowered
from ..._step.tape import Tape
from ..._step.watch import Watch
from .. import compat
from ..attention import own_attention
from ..cache import QuantKVCache
from .float_cache import ForeignAttentionError, float_miniature
from .state import Inputs, State

_HELD, _USUAL_CAPACITY = 3, 256
# Far above rounding, and far below what a wrong operator or a stale tensor gives.
_MOST_ERROR = 0.1
# A router may send a token elsewhere over a near tie, but not each of several tokens.
_TOKENS_TRIED = 3
# About what a replay's other order of roundings does to a product, in bfloat16.
_ROUNDING, _SENSITIVITY_MARGIN = 2**-7, 1.5
# Primes, which no model has as a size. The rules treat float products of few tokens otherwise.
_FEW_TOKENS, _MANY_TOKENS = (5, 11), (17, 23)
# Short, so that the logits depend much on what the first has left; alike, to share their kernels.
_CHECKED_CHUNKS = (2, 2)


def config_of(module: Any) -> Any:
    return vars(module).get("config")


def _replayed(step: Step, state: State, tokens: int = 1) -> Tensor:
    return state.run(step, tokens).to("cpu", torch.float32, copy=True)


def distance(found: Tensor, expected: Tensor) -> float:
    # A model may rule tokens out, and one that gives NaN is not ours to judge.
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    difference = (found - expected).masked_fill(is_same, 0).norm(dim=-1)
    size = expected.nan_to_num(0, 0, 0).norm(dim=-1).clamp(min=torch.finfo().tiny)
    return float((difference / size).median())


class _RoundedOtherwise(TorchDispatchMode):
    """Moves each result of our operators by a rounding error."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = op(*args, **kwargs or {})
        if op.namespace == "metalq" and isinstance(y, Tensor) and y.is_floating_point():
            noise = torch.randn(y.shape, generator=self._generator, device="cpu").to(y.device)
            return (y * (1 + _ROUNDING * noise)).to(y.dtype)
        return y


class Trial:
    """Of a step for one token."""

    _SUBJECT, _ALTERNATIVE = "step", "eager decoding"
    # Whether the first recording may set up something that the model then keeps.
    _MAY_SET_UP = True

    def __init__(self, model: Any, inputs: Inputs, capacity: int | None) -> None:
        """With a `capacity`, the model's own attention may run, and only that one is served."""
        self._model, self._inputs, self._capacity = model, inputs, capacity

    def _small_inputs(self, later: int = 0, token: int = 0) -> Inputs:
        """The first position of the first row is padding, if the model takes a mask."""
        inputs, held = self._inputs, _HELD + later
        cache, chosen, mask = inputs.cache, inputs.chosen.clamp(min=0), None
        if token:
            chosen.fill_(token)
        if isinstance(cache, QuantKVCache):
            cache = cache._miniature(held)
        else:
            cache = float_miniature(cache, held, inputs.final_length)
        if inputs.mask is not None:
            mask = inputs.mask.new_ones(len(inputs.mask), held + 1)
            mask[0, 0] = isinstance(cache, QuantKVCache)
        # A table of positions may end where the call does.
        ahead = min(later, inputs.final_length - inputs.held - 1)
        positions = None if inputs.positions is None else inputs.positions + ahead
        return inputs._replace(
            chosen=chosen, cache=cache, held=held, positions=positions, mask=mask
        )

    def _capacity_for(self, held: int, needed: int) -> int:
        """The second step gets less than even a ring has, so that a dependence on it shows."""
        return self._capacity or (_USUAL_CAPACITY if held == _HELD else needed)

    @contextmanager
    def _state(self, inputs: Inputs, tokens: int = 1) -> Iterator[State]:
        state = State(inputs, self._capacity is None, partial(self._capacity_for, inputs.held))
        state.reserve(tokens, tokens)
        yield state
        state.release()

    def _record_step(self, later: int, tokens: int = 1, every_token: bool = False) -> Tape:
        with self._state(self._small_inputs(later), tokens) as state:
            tensors = state.tensors()
            step = partial(state.step, self._model, tokens, every_token)
            tape = record(step, tensors, known=tensors[0])
        if any(a is not b for a, b in zip(tensors, state.tensors(), strict=True)):
            raise UnrecordableError("it replaces its cache's tensors, and does not write to them")
        if (absorbed := with_latents_absorbed(tape)) is None:
            raise ForeignAttentionError("it makes its keys and values in a way that we do not know")
        return absorbed

    def _record_twice(self, record_step: Callable[[int], Tape]) -> tuple[Tape, Tape]:
        model = self._model
        try:
            with ExitStack() as stack:
                if compat.uses_attention_interface(model):
                    stack.enter_context(own_attention(model.config.get_text_config(decoder=True)))
                stack.callback((settled := Watch(model, config_of)).restore)
                first = record_step(0)
                if self._MAY_SET_UP:
                    settled = Watch(model, config_of)
                second = record_step(1)
                if name := settled.restore():
                    raise UnrecordableError(f"it changes its own attributes at each step ({name})")
                return first, second
        except (UnrecordableError, MemoryError, *GPU_FAILURES):
            raise
        except Exception as error:
            # The model's code assumes something that a cache written in place does not give it.
            kind = ForeignAttentionError if self._capacity is None else UnrecordableError
            detail = first_line(error)
            raise kind(f"it raised {type(error).__name__} on a fixed cache: {detail}") from error

    def _eager_logits(self, token: int) -> Tensor:
        logits: Tensor = self._model(**self._small_inputs(0, token).arguments()).logits[:, -1]
        return logits.cpu().float()

    def _sensitivity(self, token: int) -> float:
        expected = self._eager_logits(token)
        with _RoundedOtherwise():
            return distance(self._eager_logits(token), expected)

    def _error(self, step: Step, token: int) -> float:
        with self._state(self._small_inputs(0, token)) as state:
            return distance(_replayed(step, state), self._eager_logits(token))

    def _unexplained_error(self, step: Step) -> float | None:
        errors = []
        for token in range(_TOKENS_TRIED):
            errors.append(self._error(step, token))
            if errors[-1] <= _MOST_ERROR:
                return None
        # Among dozens of routers some tie is always near, and one choice changes all that follow.
        own = max(map(self._sensitivity, range(_TOKENS_TRIED)))
        return None if any(error <= _SENSITIVITY_MARGIN * own for error in errors) else min(errors)

    def _check_masking(self, step: Step) -> None:
        """The model's own attention is shown every slot, where a cache that grows shows only some.

        Whether it hides the rest cannot be told from a few tokens, or by a loose bound.
        """
        floats = State(self._inputs, False, partial(self._capacity_for, _HELD)).floats
        window = floats.widest_window(floats.capacity_for(self._inputs.held + 1))
        results = []
        for is_littered in (False, True):
            inputs = self._small_inputs(max(0, window - _HELD))
            mask = None if inputs.mask is None else torch.ones_like(inputs.mask)
            with self._state(inputs._replace(positions=self._inputs.positions, mask=mask)) as state:
                if is_littered:
                    state.floats.litter(state.held)
                results.append(_replayed(step, state).nan_to_num())
        if not torch.equal(*results):
            raise UnrecordableError("its attention reads slots that its mask should hide")

    def _checked(self, make: Callable[[], Step]) -> Step:
        try:
            step = make()
            if self._capacity is not None:
                self._check_masking(step)
            if (miss := self._unexplained_error(step)) is None:
                return step
            problem = (
                f"a replay of its {self._SUBJECT} gave other logits than the model's own code "
                f"({miss:.0%} apart)"
            )
        except GPU_FAILURES:
            raise
        except RuntimeError as error:
            problem = f"a replay of its {self._SUBJECT} failed: {first_line(error)}"
        # Or the recording would be blamed for work that the GPU dropped.
        device_for(self._model.device).confirm_work()
        fall_back(f"{problem}. Please report this.", self._ALTERNATIVE)
        raise UnrecordableError(problem)

    def run(self) -> Step:
        """Raises UnrecordableError."""
        first, second = self._record_twice(self._record_step)
        if place := first_difference(first, second):
            error = ForeignAttentionError if self._capacity is None else UnrecordableError
            raise error(f"two of its steps differ, first at {place}")
        compile_as_recorded(first)
        return self._checked(partial(Step, first, self._inputs.apart))


class ChunkTrial(Trial):
    """Of a step for several tokens. It must give what the step for one gives, token by token."""

    _SUBJECT, _ALTERNATIVE = "step for several tokens", "the model's own code for those"
    # Later steps may need what a prompt leaves on the model, so that prompt has to run eagerly.
    _MAY_SET_UP = False

    def __init__(
        self, model: Any, inputs: Inputs, every_token: bool, token_step: Callable[[], Step]
    ) -> None:
        """The logits are `[batch, tokens, vocabulary]` with `every_token`, or else the last's."""
        positions = None if inputs.positions is None else torch.full_like(inputs.positions, _HELD)
        super().__init__(model, inputs._replace(positions=positions), None)
        self._every_token, self._token_step = every_token, token_step

    def _ids(self, token: int) -> Tensor:
        chosen = self._inputs.chosen
        ids = torch.arange(token, token + sum(_CHECKED_CHUNKS), device=chosen.device)
        return ids.repeat(chosen.shape[1], 1)

    def _eager_logits(self, token: int) -> Tensor:
        inputs, ids = self._small_inputs(), self._ids(token)
        positions, mask, count = inputs.positions, inputs.mask, ids.shape[1]
        if positions is not None:
            positions = positions + torch.arange(count, device=ids.device)
        if mask is not None:
            mask = torch.cat([mask, mask.new_ones(len(mask), count - 1)], dim=1)
        given = inputs._replace(positions=positions, mask=mask).arguments(ids)
        logits: Tensor = self._model(**given).logits[:, -1]
        return logits.cpu().float()

    def _error(self, step: Step, token: int) -> float:
        ids, inputs, single = self._ids(token), self._small_inputs(), self._token_step()
        with self._state(inputs, ids.shape[1]) as state:
            for column in ids.unbind(1):
                inputs.chosen[0] = column
                expected = _replayed(single, state)
        with self._state(self._small_inputs(), ids.shape[1]) as state:
            for chunk in ids.split(_CHECKED_CHUNKS, dim=1):
                state.load(chunk)
                found = _replayed(step, state, chunk.shape[1])
        return distance(found[:, -1] if self._every_token else found, expected)

    def run(self) -> Step:
        is_few = self._every_token and self._inputs.chosen.shape[1] == 1
        counts = _FEW_TOKENS if is_few else _MANY_TOKENS
        tapes = self._record_twice(lambda i: self._record_step(i, counts[i], self._every_token))
        by_count = dict(zip(counts, tapes, strict=True))
        return self._checked(partial(ElasticStep, by_count, self._lowered))

    def _lowered(self, tape: Tape) -> Lowered:
        """A step with every token's logits checks a draft, and may have to take some of it back."""
        counted = with_commit if self._every_token else with_count
        with self._state(self._small_inputs()) as state:
            return counted(lowered(tape), *state.commit_slots())
