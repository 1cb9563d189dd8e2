"""Gives a packed model our methods and decoding loop, through a subclass of the same name."""

import copy
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor
from transformers.generation import GenerationMode  # type: ignore[attr-defined]

from ..._device import device_for
from ..._nn.packed_module import change_class
from ..._step.recorder import UnrecordableError
from .. import compat, mtp
from ..cache import QuantKVCache
from ..packed_model import PackedModel
from .caches import find_cache, held_tokens
from .drafting import check_usual_loop_drafts, drafter_for, why_not_drafted_here
from .loop import run_loop, unsupported_feature
from .recordings import forget_recordings, recordings_for
from .report import keeping_report, note_drafts, note_eager


class _Generating(PackedModel, compat.OwnLoop):
    def _before_any_loop(self: Any, mode: GenerationMode, cache: Any, final_length: int) -> None:
        note_eager(self, f"{mode.value.replace('_', ' ')} runs in transformers' own loop")
        if isinstance(cache, QuantKVCache):
            cache._expect(final_length)

    def _own_loop(
        self: Any,
        input_ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        synced_gpus: bool,
        streamer: Any,
        arguments: dict[str, Any],
        assistance: compat.Assistance | None = None,
    ) -> Any:
        try:
            feature = unsupported_feature(self, config, synced_gpus)
            if assistance and len(input_ids) > 1:
                raise UnrecordableError("drafts are checked for one sequence, and not for a batch")
            if assistance:
                feature = feature or why_not_drafted_here(self, config, assistance)
            if feature or config.is_assistant:
                raise UnrecordableError(f"only transformers' own loop serves {feature or 'drafts'}")
            recordings = recordings_for(self, config)
        except UnrecordableError as error:
            reason = str(error)
        else:
            settings = (processors, criteria, config, streamer)
            drafter = assistance and drafter_for(self, config, assistance.model, recordings)
            return run_loop(self, input_ids, *settings, arguments, recordings, self, drafter)
        note_eager(self, reason)
        if assistance is None:
            return None
        check_usual_loop_drafts(self, config, reason)
        if len(input_ids) > 1 or not held_tokens(find_cache(arguments), 0):
            # With an early exit, the model's own `generate` makes the drafts.
            with keeping_report(self):
                return assistance.in_usual_loop()
        # That loop would run the cached tokens a second time, and so give wrong ones.
        result = assistance.without_drafts()
        note_drafts(self, 0, 0, f"{reason}, and transformers drafts only from an empty cache")
        return result

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        forget_recordings(self)
        mtp.apply_to_head(self, *args, **kwargs)
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


def _confirming_generate(usual: Any) -> Callable[..., Any]:
    """Whichever loop ran, no tokens are returned from work that the GPU dropped."""

    @wraps(usual.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = usual.generate(self, *args, **kwargs)
        device = device_for(self.device)
        device.confirm_work(device.watch_work())
        return result

    return generate


@cache
def generating_class(usual: Any, unpickled: Callable[[type], Any]) -> type:
    # transformers looks a model up by its class's name and module, and its config's class too.
    names = ("__module__", "__qualname__", "__doc__", "config_class")
    fields = {name: getattr(usual, name) for name in names}
    fields |= {"_usual_class": usual, "_unpickled": unpickled}
    if hasattr(usual, "generate"):
        fields["generate"] = _confirming_generate(usual)
    ours = _Generating if compat.has_usual_loop(usual) else PackedModel
    return type(usual.__name__, (ours, usual), fields)


def has_own_loop(model: Any) -> bool:
    """A wrapper, such as PEFT's, holds the model that generates."""
    return any(isinstance(module, _Generating) for module in model.modules())


def takes_own_loop(model: Any) -> bool:
    """Whether a plain `generate` would run it, and not transformers'."""
    config = copy.copy(model.generation_config)
    # `generate` fills in the defaults, which a stored config leaves as None.
    config.use_cache = config.use_cache is not False
    if not has_own_loop(model) or unsupported_feature(model, config, synced_gpus=False):
        return False
    try:
        recordings_for(model, config)
    except UnrecordableError:
        return False
    return True


def give_own_loop(model: Any, unpickled: Callable[[type], Any]) -> None:
    forget_recordings(model)
    if not isinstance(model, PackedModel):
        change_class(model, generating_class(model.__class__, unpickled))


def give_usual_loop(model: Any) -> None:
    forget_recordings(model)
    if usual := vars(type(model)).get("_usual_class"):
        change_class(model, usual)
