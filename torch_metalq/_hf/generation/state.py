"""All that changes from one recorded step to the next. It lies on the device."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._step.recorder import UnrecordableError
from ..._step.step import MOST_SIZES, Replay, Step, Workspace
from .. import compat
from ..attention import HeldAttention
from ..cache import QuantKVCache
from ..recurrent_state import recurrent_tensors
from .float_cache import FloatStepping
from .hidden import Listener, catching_hidden

# Of each sequence, in one step.
MOST_TOKENS = 512
# The most memory that stays in use after a call, for each of a prompt's workspace and a state.
MOST_IDLE_BYTES = 256 << 20


class _Unread(Tensor):
    """Stands for a tensor that `generate` passes to every step, though only a prompt needs it."""

    argument: str

    @classmethod
    def named(cls, argument: str) -> Self:
        made = torch.empty(0, device="cpu").as_subclass(cls)
        made.argument = argument
        return made

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        used = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        raise UnrecordableError(f"each step is given {used.argument}")


class Inputs(NamedTuple):
    """What the model's next step would be given."""

    # int64 [2, batch]: the tokens, and a row that is the chooser's own.
    chosen: Tensor
    cache: Any
    # How many positions that holds.
    held: int
    # And the most that it will come to hold.
    final_length: int
    # The tokens' position ids, if the model takes any.
    positions: Tensor | None
    # [batch, held + 1 or more], if the model is given one.
    mask: Tensor | None
    cache_name: str
    # Those of its arguments that are not tensors.
    constants: tuple[tuple[str, Any], ...]
    # The names of any further tensors. A step that so much as looks at one is not recorded.
    unread: tuple[str, ...] = ()
    # The size and the dtype of the last hidden states, if its steps are to keep those.
    hidden: tuple[int, torch.dtype] | None = None
    # As in `Call`. The sequences' padding must then all come first.
    apart: int = 1

    @property
    def kind(self) -> object:
        """All that a step depends on but the cache."""
        shapes = (self.chosen.shape, getattr(self.positions, "shape", None))
        others = self.constants, self.unread, self.hidden, self.apart
        return self.chosen.device, shapes, self.mask is None, others

    def arguments(self, ids: Tensor | None = None) -> dict[str, Any]:
        """With `ids`, for those tokens and not the chosen ones."""
        tensors = {"position_ids": self.positions, "attention_mask": self.mask}
        return {
            **dict(self.constants),
            **{name: _Unread.named(name) for name in self.unread},
            **{name: tensor for name, tensor in tensors.items() if tensor is not None},
            "input_ids": self.chosen[0, :, None] if ids is None else ids,
            self.cache_name: self.cache,
        }


class Stepping(Protocol):
    """A cache in the form that recorded steps need, with its length on the device."""

    @property
    def kind(self) -> object:
        """Equal for two exactly when one recording can serve both."""

    @property
    def can_go_back(self) -> bool:
        """Whether `finish` can leave out tokens of the last step."""

    @property
    def wants_mask(self) -> bool:
        """Whether the model should be given one even if it hides nothing."""

    def tensors(self) -> list[Tensor]:
        """All that a step reads or writes but the length. `reserve` may replace some."""

    def reserve(self, positions: int, coming: int = 1, widest: int = 1) -> int:
        """Makes room for so many positions, and says how many there is now room for.

        The last `coming` are not yet written, and a step will write up to `widest` at once.
        """

    def step(
        self, keep: Tensor, given_mask: Tensor | None, tokens: int = 1
    ) -> AbstractContextManager[Any]:
        """Gives the cache for one call of the model. `keep` is False at padding."""

    def held_attention(self, keep: Tensor) -> HeldAttention:
        """For another model's recorded step, whose token attends here but adds no keys."""

    def finish(self, positions: int, written: int = 0) -> None:
        """The caller's cache now holds so many positions, though steps may have written more."""


def _masks_for_text(model: Any, ids: Tensor, *others: Any) -> Any:
    """None if the model's own will do. Gemma 4 Unified's always allow for a picture's block."""
    config = model.config.get_text_config(decoder=True)
    if config is model.config or getattr(config, "use_bidirectional_attention", None) != "vision":
        return None
    no_embeddings = ids.new_empty(*ids.shape, 0, dtype=model.dtype)
    return compat.create_masks_for_generate(config, no_embeddings, *others)


class State:
    """Making one changes nothing. From `reserve` until `finish`, it has the cache.

    Any steps that were recorded for its kind can run on it, in any order.
    """

    def __init__(
        self, inputs: Inputs, own_attention: bool, capacity_for: Callable[[int], int]
    ) -> None:
        self.inputs, self.held = inputs, inputs.held
        device, positions = inputs.chosen.device, inputs.positions
        rows = inputs.chosen.shape[1], 0 if positions is None else positions.numel()
        with torch.inference_mode(False):
            # The length and then the position ids, so that one launch advances them all.
            self._counters = torch.empty(1 + rows[1], dtype=torch.int64, device=device)
            # For a step of several tokens: their ids, and then their position ids.
            self._chunk = self._counters.new_zeros(sum(rows) * MOST_TOKENS)
            # Zero, how many tokens a commit lets into the recurrent state, and how many are loaded.
            self._committed = self._counters.new_zeros(3)
            size, dtype = inputs.hidden or (0, None)
            self._hidden = torch.zeros(MOST_TOKENS, size, dtype=dtype, device=device)
        # Is told of those after each run.
        self.listener: Listener | None = None
        # The commit that the latest step has left to be run, and that step's tokens.
        self._commit: tuple[Callable[[], object], int] | None = None
        self._counters[:1].fill_(inputs.held)
        self.set_positions(positions)
        self._widest, self._written = 1, 0
        self._replays: dict[tuple[Step, int, bool], Replay] = {}
        self._workspaces: dict[Step, Workspace] = {}
        self._first_counts: list[int] | None = None
        length = self._counters[:1]
        self.stepping: Stepping = (
            inputs.cache._stepping(length, capacity_for)
            if isinstance(inputs.cache, QuantKVCache)
            else FloatStepping(
                inputs.cache, length, inputs.held, inputs.final_length, own_attention, capacity_for
            )
        )
        self._keep = torch.empty(inputs.chosen.shape[1], 0, dtype=torch.bool, device=device)

    @property
    def kind(self) -> tuple[object, object]:
        """Equal for two states exactly when one recording can serve both."""
        return self.stepping.kind, self.inputs.kind

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def workspace_bytes(self) -> int:
        return sum(workspace.nbytes for workspace in self._workspaces.values())

    @property
    def capacity(self) -> int:
        return self._keep.shape[1]

    @property
    def floats(self) -> FloatStepping:
        """For when the model's own attention runs, which only a float cache allows."""
        assert isinstance(self.stepping, FloatStepping)
        return self.stepping

    def counts(self) -> list[int]:
        """The counters, on the host. Only the first call waits for the device."""
        if self._first_counts is None:
            now = self._counters.tolist()
            self._first_counts = [count - now[0] for count in now]
        return [count + self.held for count in self._first_counts]

    def tensors(self) -> list[Tensor]:
        own = self._counters, self.inputs.chosen, self._keep, self._chunk, self._committed
        return [*own, *([self._hidden] if self.inputs.hidden else []), *self.stepping.tensors()]

    def recurrent_tensors(self) -> list[Tensor]:
        held = set(map(id, recurrent_tensors(self.inputs.cache.layers)))
        return [tensor for tensor in self.stepping.tensors() if id(tensor) in held]

    def commit_slots(self) -> tuple[list[int], int]:
        """The places among `tensors` that `with_commit` asks for."""
        slots = {id(tensor): slot for slot, tensor in enumerate(self.tensors())}
        recurrent = [slots[id(tensor)] for tensor in self.recurrent_tensors()]
        return recurrent, slots[id(self._committed)]

    def _run_commit(self, without: int = 0) -> None:
        if self._commit is not None:
            (commit, tokens), self._commit = self._commit, None
            self._committed[1:2].fill_(tokens - without)
            commit()

    def _fill_keep(self) -> None:
        self._keep.fill_(True)
        if (mask := self.inputs.mask) is not None:
            self._keep[:, : mask.shape[1]] = mask

    def set_positions(self, positions: Tensor | None) -> None:
        """Those of the next token."""
        self._first_counts = None
        if positions is not None:
            self._counters[1:].copy_(positions.flatten())

    def could_serve(self, inputs: Inputs, capacity: int) -> bool:
        """Whether `restart` would make it like a new one, for an empty cache of its own kind."""
        return (self.inputs.kind, self.capacity) == (inputs.kind, capacity)

    def restart(self, inputs: Inputs, capacity_for: Callable[[int], int]) -> None:
        """Empties it for those inputs. It keeps its own cache, and its steps stay bound."""
        self.inputs = inputs._replace(chosen=self.inputs.chosen.zero_(), cache=self.inputs.cache)
        self.held, self._written, self._commit = 0, 0, None
        self._counters.zero_()
        self.set_positions(inputs.positions)
        if inputs.mask is not None:
            self._fill_keep()
        self.floats.restart(capacity_for)

    def reserve(self, coming: int = 1, widest: int = 1) -> None:
        """Room for so many more tokens, in steps of up to `widest`, and for many after those."""
        needed = self.held + coming
        if needed <= self.capacity and widest <= self._widest:
            return
        before, widest = self.tensors(), max(widest, self._widest)
        # Tensors made in inference mode could not be written in a later turn outside it.
        with torch.inference_mode(False), torch.no_grad():
            capacity = self.stepping.reserve(needed, coming, widest)
            if capacity != self.capacity:
                self._keep = self._keep.new_empty(len(self._keep), capacity)
                self._fill_keep()
        self._widest = widest
        if list(map(id, before)) != list(map(id, self.tensors())):
            self._replays.clear()

    def _chunk_of(self, tokens: int) -> tuple[Tensor, Tensor | None]:
        batch, positions = self.inputs.chosen.shape[1], self.inputs.positions
        ids = self._chunk[: batch * tokens].view(batch, tokens)
        if positions is None:
            return ids, None
        rest = self._chunk[batch * MOST_TOKENS :]
        return ids, rest[: positions.numel() * tokens].view(*positions.shape[:-1], tokens)

    def load(self, ids: Tensor, positions: Tensor | None = None, tokens: int = 0) -> None:
        """Gives the next step of several tokens its `[batch, count]` ids.

        Their positions follow on from the state's, unless given. If the step takes more `tokens`,
        the others are any that are valid, and the caller goes back over them afterwards.
        """
        count = ids.shape[1]
        own_ids, own_positions = self._chunk_of(tokens or count)
        own_ids[:, :count] = ids
        if not self.stepping.can_go_back:
            self._committed[2:].fill_(count)
        if own_positions is not None:
            if positions is None:
                following = torch.arange(count, device=self._counters.device)
                positions = self._counters[1:].view(*own_positions.shape[:-1], 1) + following
            if tokens > count:
                # LongRoPE looks at the largest.
                own_positions.zero_()
            own_positions[..., :count] = positions

    def replay(self, step: Step, tokens: int = 1, gives_logits: bool = True) -> Replay:
        """With room for its tokens. It is bound anew only when the cache has moved."""
        self.reserve(tokens, tokens)
        key, workspace = (step, tokens, gives_logits), self._workspaces.get(step)
        replay = self._replays.pop(key, None)
        replay = replay or step.bind(self.tensors(), tokens, workspace, gives_logits)
        self._replays[key], self._workspaces[step] = replay, replay.workspace
        if len(self._replays) > MOST_SIZES:
            del self._replays[next(iter(self._replays))]
        return replay

    def run(self, step: Step, tokens: int = 1) -> Tensor:
        """The logits, which last until that step runs again. One token is the chosen one."""
        return self._run(step, tokens, gives_logits=True).output

    def advance(self, step: Step, tokens: int) -> None:
        """The same, less all the work that only the logits need."""
        self._run(step, tokens, gives_logits=False)

    def _run(self, step: Step, tokens: int, gives_logits: bool) -> Replay:
        self._run_commit()
        replay = self.replay(step, tokens, gives_logits)
        # First, because Ctrl-C during a replay is raised once that has finished.
        self.held += tokens
        self._written = max(self._written, self.held)
        self._commit = replay.commit and (replay.commit, tokens)
        replay.run()
        if self.listener:
            self.listener(self.held, self._hidden[:tokens])
        return replay

    def go_back(self, tokens: int) -> None:
        """Forgets the latest step's last tokens. Recurrent state does only if that has a commit."""
        self._run_commit(without=tokens)
        if tokens:
            self._counters.sub_(tokens)
            self.held -= tokens

    @contextmanager
    def as_before(self, tokens: int) -> Iterator[None]:
        """For steps that only read the cache, which they see without its last tokens."""
        if not tokens:
            yield
            return
        self._counters.sub_(tokens)
        try:
            yield
        finally:
            self._counters.add_(tokens)

    def drop_if_large(self, step: Step) -> None:
        """Frees the workspace of a step that has done its work, unless that is small."""
        if step in self._workspaces and self._workspaces[step].nbytes > MOST_IDLE_BYTES:
            del self._workspaces[step]
            self._replays = {key: x for key, x in self._replays.items() if key[0] is not step}

    def release(self) -> None:
        """Other states may have its workspaces, so none of its steps may still be running."""
        for step, workspace in self._workspaces.items():
            step.release(workspace)
        self._replays, self._workspaces = {}, {}

    def finish(self, held: int) -> None:
        """Hands the cache back, with so many positions."""
        self._run_commit()
        self.stepping.finish(held, self._written)

    def _gives_mask(self, model: Any, tokens: int) -> bool:
        if not self.stepping.wants_mask:
            # With several tokens, transformers would read it on the host for recurrent layers.
            # Their product with it would also keep a norm from fusing as a lone sequence's does.
            return self.inputs.mask is not None and tokens == self.inputs.apart == 1
        takes_one = "attention_mask" in inspect.signature(model.forward).parameters
        return self.inputs.mask is not None or takes_one

    def next_positions(self) -> Tensor | None:
        """Those of the next token, as the model takes them."""
        positions = self.inputs.positions
        return None if positions is None else self._counters[1:].view(positions.shape)

    def held_attention(self) -> HeldAttention:
        return self.stepping.held_attention(self._keep)

    def _forward(self, model: Any, tokens: int, given: dict[str, Any]) -> Tensor:
        with ExitStack() as stack:
            caught = stack.enter_context(catching_hidden(model)) if self.inputs.hidden else []
            logits: Tensor = model(**given, return_dict=True).logits
        for states in caught:
            self._hidden[tokens - len(states) : tokens] = states
        return logits

    def step(self, model: Any, tokens: int = 1, every_token: bool = False) -> Tensor:
        """The model's own code on this state, which is what gets recorded. Gives the logits."""
        ids, positions = self._chunk_of(tokens) if tokens > 1 else (None, self.next_positions())
        mask = self._keep if self._gives_mask(model, tokens) else None
        with self.stepping.step(self._keep, mask, tokens) as cache:
            given = self.inputs._replace(cache=cache, positions=positions, mask=mask).arguments(ids)
            if every_token:
                given.pop("logits_to_keep", None)
            masks = _masks_for_text(model, given["input_ids"], mask, cache, positions)
            if masks is not None:
                given["attention_mask"] = masks
            logits = self._forward(model, tokens, given)
        self._counters.add_(tokens)
        return logits if every_token else logits[:, -1]
