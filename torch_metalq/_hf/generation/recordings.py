"""Which calls may replay a recorded step, and the recordings that are kept for each model."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..._base.collector import collector_paused
from ..._base.settings import switch, word
from ..._device import device_for
from ..._step.recorder import UnrecordableError
from ..._step.step import Step
from ..._step.watch import RECORDINGS, Watch
from ..._stream import find_store
from .. import compat
from .continuing import continues_from_cache
from .priming import LayerShapes, cache_shapes
from .rehearsal import rehearse_prompt
from .state import MOST_IDLE_BYTES, Inputs, State
from .trial import ChunkTrial, Trial, config_of

_SETTING = "TORCH_METALQ_RECORD"
_REMOTE_TOO = "all"
# Up to three for each batch size and kind of cache that a caller alternates between.
_MOST_KEPT = 24
# Recording changes a model and its config for a while, which no other thread should act on.
_lock = threading.RLock()


def changing_models() -> AbstractContextManager[Any]:
    """Within this, no other thread acts on a change to a model."""
    return _lock


def _why_module_is_called(module: nn.Module) -> str | None:
    state = vars(module)
    hooks = (*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values())
    if not all(map(compat.only_captures_outputs, hooks)):
        return "has a hook"
    # Removing accelerate's hooks leaves the module's own method behind as an attribute.
    if (
        "forward" in state
        and getattr(state["forward"], "__func__", None) is not type(module).forward
    ):
        return "has had its forward method replaced"
    return "is compiled" if state.get("_compiled_call_impl") else None


def _why_model_is_eager(model: Any) -> str | None:
    for name, module in model.named_modules():
        if reason := _why_module_is_called(module):
            return f"{name or 'the model'} {reason}"
        if any(type(p) is not nn.Parameter for p in module._parameters.values() if p is not None):
            return f"{name or 'the model'} has a parameter that is not a plain tensor"
    return None


def _has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def may_hide_changes(model: Any) -> bool:
    """Whether it runs code, such as a hook, that could change with no trace on the model."""
    return bool(_has_global_hooks() or _why_model_is_eager(model))


class Recordings:
    """Those of one model, for as long as it does not change."""

    def __init__(self, model: Any) -> None:
        self.obstacle = _why_model_is_eager(model)
        self._watch = None if self.obstacle else Watch(model, config_of)
        # By kind of state: a step for each branch that guards tell apart, or why there is none.
        self._kept: dict[tuple[object, object], list[Step] | UnrecordableError] = {}
        self._has_had_prompt = False
        self.streams_experts = find_store(model) is not None
        self._shapes: list[LayerShapes] | str | None = None
        self._takes_pieces: bool | None = None
        self._idle: list[State] = []
        # What drafters keep between calls, by its class.
        self.for_drafters: dict[type, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model starts with none."""
        return type(None), ()

    def are_current(self, model: Any) -> bool:
        if self._watch is None or _has_global_hooks():
            return False
        if self._watch.is_unchanged(model):
            return True
        with _lock:
            return self._watch.is_unchanged(model)

    def _steps(self) -> list[Step]:
        return [step for kept in self._kept.values() if isinstance(kept, list) for step in kept]

    @property
    def idle_bytes(self) -> int:
        """The memory that stays in use between calls."""
        states = sum(state.nbytes + state.workspace_bytes for state in self._idle)
        return states + sum(step.idle_bytes for step in self._steps())

    def carry_over(self, model: Any) -> bool:
        """Whether they still serve, as when each prompt leaves a tensor that no step reads."""
        replaced = self._watch and self._watch.replaced_tensors(model)
        if not replaced:
            return replaced is not None
        if any(step.reads(old) for step in self._steps() for old in replaced):
            return False
        self._watch = Watch(model, config_of)
        return True

    def before_prompt(self, model: Any, rows: int, length: int, arguments: dict[str, Any]) -> None:
        """Compile the first one's kernels at once, on a device that gains by that."""
        is_first, self._has_had_prompt = not self._has_had_prompt, True
        if is_first and device_for(model.device).prepares_prompts:
            with _lock:
                rehearse_prompt(model, rows, length, arguments)

    def cache_shapes(self, model: Any, inputs: Inputs) -> list[LayerShapes]:
        """Raises UnrecordableError."""
        with _lock:
            try:
                self._shapes = self._shapes or cache_shapes(model, inputs)
            except UnrecordableError as reason:
                self._shapes = str(reason)
        if isinstance(self._shapes, str):
            raise UnrecordableError(self._shapes)
        return self._shapes

    def takes_pieces(self, model: Any) -> bool:
        with _lock:
            if self._takes_pieces is None:
                self._takes_pieces = continues_from_cache(model)
            return self._takes_pieces

    def keep_idle_state(self, state: State) -> None:
        """Binding steps to a new one takes a fast GPU longer than a prompt does."""
        if state.nbytes <= MOST_IDLE_BYTES:
            self._idle[:] = [state]
        else:
            state.release()

    def take_idle_state(self) -> State | None:
        """The caller restarts or releases it."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def find(
        self,
        kind: tuple[object, object],
        counts: Callable[[], list[int]],
        make: Callable[[], Step] | None,
    ) -> Step | None:
        """One whose guards hold. Without `make`, None if that would take a recording."""
        with _lock:
            steps = self._kept[kind] = self._kept.pop(kind, [])
            while len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            if isinstance(steps, UnrecordableError):
                raise type(steps)(*steps.args)
            for step in steps:
                if step.guards is None or step.guards.hold(counts()):
                    return step
            if make is None:
                return None
            try:
                with collector_paused():
                    step = make()
                if step.guards is not None and not step.guards.hold(counts()):
                    raise UnrecordableError("it reads the cache's length on the host")
            except UnrecordableError as error:
                if not steps:
                    # Anew, since its traceback leads to the model.
                    self._kept[kind] = type(error)(*error.args)
                raise
            steps[:] = [step, *steps[:1]]
            return step

    def token_step(self, model: Any, state: State) -> Step:
        """For a state on which our attention serves. Raises UnrecordableError."""
        step = self.find((state.kind, None), state.counts, Trial(model, state.inputs, None).run)
        assert step is not None
        return step

    def chunk_step(self, model: Any, state: State, every_token: bool = False) -> Step:
        """One for several tokens. Raises UnrecordableError."""

        def make() -> Step:
            token_step = partial(self.token_step, model, state)
            return ChunkTrial(model, state.inputs, every_token, token_step).run()

        step = self.find((state.kind, "every" if every_token else "last"), state.counts, make)
        assert step is not None
        return step


def idle_bytes(model: Any) -> int:
    kept: Recordings | None = vars(model).get(RECORDINGS)
    return kept.idle_bytes if kept else 0


def forget_recordings(model: Any) -> None:
    """They hold its weights."""
    vars(model).pop(RECORDINGS, None)


def _why_call_is_eager(model: Any, config: Any) -> str | None:
    setting = word(_SETTING)
    if setting != _REMOTE_TOO and not switch(_SETTING, default=True):
        return f"{_SETTING} is 0"
    reasons = {
        f"its code is remote, and {_SETTING} is not {_REMOTE_TOO}": (
            setting != _REMOTE_TOO and model.is_remote_code()
        ),
        "it has its own way to prepare each step": compat.has_foreign_preparation(model),
        "a compile_config was given": config.compile_config and not config.disable_compile,
        "use_cache is false": not config.use_cache,
        "autocast is on": torch.is_autocast_enabled(model.device.type),
        "there is a hook on every module": _has_global_hooks(),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def recordings_for(model: Any, config: Any) -> Recordings:
    """Raises UnrecordableError if this call has to be eager, whatever its inputs."""
    if reason := _why_call_is_eager(model, config):
        raise UnrecordableError(reason)
    with _lock:
        # On the model, so that the collector can free one that its own hooks or layers refer to.
        kept: Recordings | None = vars(model).get(RECORDINGS)
        if kept is None or not kept.carry_over(model):
            kept = vars(model)[RECORDINGS] = Recordings(model)
    if kept.obstacle:
        raise UnrecordableError(kept.obstacle)
    return kept
