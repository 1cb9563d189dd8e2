"""Replies that began in separate calls of `generate`, and go on in one batch.

Each keeps the chooser of its own call, and so its processors, limits and random numbers, and our
kernels give it the very logits that it would get alone. A batch has the same members from its first
step to its last. To change them, a caller starts another.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from .caches import cache_argument, rotary_switch
from .choosing import Chooser
from .finite import total_probability, unfit_logits
from .handover import CANNOT_SAMPLE, Handover
from .inputs import PLAINLY, Needs
from .recordings import recordings_for
from .report import explain
from .rows import Row, side_by_side
from .steps import Steps

# Gemma 3 replaces a picture's token with this.
_NEVER_ROUNDING = {"aten::index_put_"}


class UnwantedError(Exception):
    """Stops a call that cannot be paused."""


def can_batch(model: Any) -> bool:
    """By its last `generate`. PyTorch's operators may round a row otherwise in a batch."""
    report = explain(model)
    return report.recorded and _NEVER_ROUNDING.issuperset(report.leftovers)


class Member:
    """One reply. It is the streamer of the call that begins it, which it may pause."""

    def __init__(self, seed: int, write: Callable[[int], None]) -> None:
        self.seed, self._write = seed, write
        # Any thread may clear this.
        self.is_wanted = True
        # Is asked at each token of that call whether there are others to share a batch with.
        self.has_company: Callable[[], bool] = lambda: False
        # Why a batch could not go on with it.
        self.failure: str | None = None
        self._has_prompt = self._may_share = self._has_ended = False
        # None if transformers' own loop decodes.
        self._chooser: Chooser | None = None
        self._row: Row | None = None

    @property
    def goes_on(self) -> bool:
        """Whether it waits for a batch."""
        return self._row is not None and self.is_wanted and not self._has_ended

    def follow(self, model: Any, chooser: Chooser, arguments: Mapping[str, Any]) -> None:
        """Our loop calls this before the prompt."""
        self._chooser = chooser
        chooser.generator = torch.Generator(chooser.chosen.device).manual_seed(self.seed)
        # Padding moves a row's tokens, and a batch's longest row sets the rotary embedding of all.
        is_short = chooser.length + chooser.room <= (rotary_switch(model) or torch.inf)
        self._may_share = is_short and arguments.get("position_ids") is not None

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            for token in tokens.flatten().tolist():
                self._write(token)
        self._has_prompt = True
        if self._chooser is not None:
            self._chooser.is_paused = not self.is_wanted or (self._may_share and self.has_company())
        elif not self.is_wanted:
            raise UnwantedError

    def end(self) -> None:
        """`generate` calls this after a pause too."""

    def keep(self, cache: Any) -> None:
        """After that call. It copies the cache if it was paused before its end."""
        if (chooser := self._chooser) is None or not (chooser.is_paused and self.is_wanted):
            return
        chooser.is_paused = False
        if chooser.room and not chooser.chosen[1].item():
            length = chooser.length - 1
            self._row = Row(side_by_side([Row(cache, 0, length)]), 0, length)

    def close(self) -> None:
        """Frees its memory on the device."""
        self._chooser = self._row = None


def _take_steps(
    members: Sequence[Member],
    choosers: Sequence[Chooser],
    steps: Steps,
    whole: Chooser,
    should_stop: Callable[[], bool],
) -> Tensor:
    """Gives the last logits."""
    with Handover(whole.chosen) as handover:
        while True:
            logits = steps.next()
            for chooser, own in zip(choosers, logits.split(1), strict=True):
                chooser.choose(own)
            torch.cat([chooser.chosen for chooser in choosers], dim=1, out=whole.chosen)
            handover.send()
            whole.chosen.clamp_(min=0)
            whole.append()
            if handover.is_asynchronous and whole.room > 0:
                steps.run_ahead()
            for member, chooser, token, ended in zip(
                members, choosers, *handover.read(), strict=True
            ):
                member._has_ended = bool(ended) or chooser.room == 0
                if token < 0:
                    member.failure = CANNOT_SAMPLE
                else:
                    member._write(token)
            if not all(member.goes_on for member in members) or should_stop():
                return logits


def decode_together(model: Any, members: Sequence[Member], should_stop: Callable[[], bool]) -> None:
    """At least one step, and more until a member has ended or is unwanted, or `should_stop`."""
    choosers = [member._chooser for member in members if member._chooser]
    width, room = max(each.length for each in choosers), min(each.room for each in choosers)
    ids = choosers[0].chosen.new_zeros(len(members), width)
    mask = torch.zeros_like(ids)
    for place, chooser in enumerate(choosers):
        ids[place, -chooser.length :], mask[place, -chooser.length :] = chooser.sequences[0], 1
    cache = side_by_side([member._row for member in members if member._row])

    def note_rows() -> None:
        for place, (member, chooser) in enumerate(zip(members, choosers, strict=True)):
            member._row = Row(cache, place, chooser.length - 1)

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Tensor:
        """All but the last token are cached, so the arguments are those of a step."""
        if len(members) > 1:
            # `generate` drops a mask with no padding, and that would take another recording.
            arguments["attention_mask"] = mask
        whole = Chooser(input_ids, LogitsProcessorList(), (), generation_config)
        whole.chosen[0] = input_ids[:, -1]
        needs = Needs(width + room - 1, returns_cache=True, calls_back=False, apart=len(members))
        get_recordings = partial(recordings_for, model, generation_config)
        with closing(Steps(model, model, arguments, whole, get_recordings, needs)) as steps:
            return _take_steps(members, choosers, steps, whole, should_stop)

    # The earlier caches are freed before the steps copy this one.
    note_rows()
    given = {cache_argument(): cache, "cache_implementation": None, "pad_token_id": 0}
    logits = model.generate(
        input_ids=ids,
        attention_mask=mask,
        custom_generate=loop,
        **PLAINLY | given | {"max_new_tokens": room},
    )
    note_rows()
    # Greedy search takes a token from NaN in silence, but a NaN stays in the cache to the end.
    totals = torch.stack([total_probability(row) for row in logits])
    for member, is_unfit in zip(members, totals.isnan().tolist(), strict=True):
        if is_unfit:
            member.failure, member._has_ended = unfit_logits(model.dtype), True
