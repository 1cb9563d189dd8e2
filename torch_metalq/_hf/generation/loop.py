"""The decoding loop for greedy search and sampling, and the two ways into it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode  # type: ignore[attr-defined]

from ..._step.recorder import UnrecordableError
from .. import compat
from ..cache import QuantKVCache
from . import caches
from .batch import Member
from .choosing import Chooser
from .drafting import Drafter, DraftingSteps
from .finite import require_finite, total_probability
from .handover import Handover
from .inputs import Needs
from .prompt import Prompt
from .recordings import Recordings, recordings_for
from .report import note_eager
from .steps import Steps

# `generate` hands these to its own loops alone. A streamer would get the prompt, and wait for ever.
_WITHHELD = ("streamer", "assistant_model", "synced_gpus")
_OURS = ("transformers", "torch_metalq")


def unsupported_feature(model: Any, config: Any, synced_gpus: bool) -> str | None:
    """What only transformers' own loop can do."""
    features = {
        "encoder-decoder models": model.config.is_encoder_decoder,
        "output_attentions": config.output_attentions,
        "output_hidden_states": config.output_hidden_states,
        "synced_gpus": synced_gpus,
    }
    return next((feature for feature, is_asked in features.items() if is_asked), None)


def may_change_the_model(callback: Any) -> bool:
    is_known = type(callback).__module__.partition(".")[0] in _OURS
    # One of transformers' own that wraps a function of the caller's.
    return not is_known or type(callback).__name__ == "PrefixConstrainedLogitsProcessor"


def _decode(
    steps: Steps, chooser: Chooser, logits: Tensor, streamer: Any, checked: torch.dtype | None
) -> None:
    """With the model's dtype as `checked`, the first logits and the last must be numbers.

    A NaN in between stays in the cache, so it shows in the last, at no cost for each token.
    """
    first = None
    with Handover(chooser.chosen) as handover:
        if checked is not None:
            # It reaches the host with the first token.
            first = total_probability(logits).to(chooser.chosen.device)
            first = first.to("cpu", non_blocking=handover.is_asynchronous)
        while True:
            with steps.calling_back():
                chooser.choose(logits)
            handover.send()
            if handover.is_asynchronous and chooser.room > 0:
                steps.run_ahead()
            tokens, has_ended = handover.receive()
            steps.note_tokens(tokens)
            if checked is not None and first is not None:
                require_finite(first, checked)
                first = None
            if streamer is not None:
                with steps.calling_back():
                    streamer.put(torch.tensor(tokens, device="cpu").view(steps.streamed_shape))
            if has_ended or chooser.room == 0:
                break
            logits = steps.next()
        if checked is not None:
            require_finite(total_probability(logits), checked)


def run_loop(
    model: Any,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
    recordings: Recordings | None,
    forward: Callable[..., Any],
    drafter: Drafter | None = None,
) -> Any:
    """`forward` takes the steps that are not replayed, which without `recordings` are all."""
    may_replay = recordings is not None
    chooser, cache = Chooser(input_ids, processors, criteria, config), caches.find_cache(arguments)
    callbacks = (*processors, *criteria, *([] if streamer is None else [streamer]))
    length = compat.prompt_length(config, arguments, input_ids.shape[1])
    tokens: list[int] = input_ids[0].tolist() if drafter else []
    needs = Needs(
        length + chooser.room - 1,
        returns_cache=bool(config.return_dict_in_generate or compat.is_callers_cache(cache)),
        calls_back=any(map(may_change_the_model, callbacks)),
        listener=drafter.listen(tokens, length - len(tokens)) if drafter else None,
    )
    if isinstance(streamer, Member):
        streamer.follow(model, chooser, arguments)
    if recordings is not None:
        note_eager(model, "it ended at its first token, which comes with the prompt")
        if (
            cache is not None
            and config.cache_implementation == "static"
            and not needs.returns_cache
        ):
            # Steps are replayed in any case, and a prompt is quicker on a cache of its own size.
            arguments[caches.cache_name(arguments)] = DynamicCache(config=model.config)
    del cache

    prompt = Prompt(model, input_ids, config, arguments, needs)
    with ExitStack() as stack:
        # So that Ctrl-C at any line leaves the cache with one of the two.
        stack.callback(prompt.hand_back)
        logits, arguments, replaying = prompt.run(recordings)
        get_recordings = partial(recordings_for, model, config) if may_replay else None
        given = (model, forward, arguments, chooser, get_recordings, needs)
        steps = Steps(*given) if drafter is None else DraftingSteps(drafter, tokens, *given)
        stack.callback(steps.close)
        if recordings and replaying:
            steps.go_on(recordings, replaying)
        prompt.hand_on()
        del replaying
        if not may_replay:
            # That changes the config, which would put every recording out of date.
            stack.enter_context(compat.decoding(model))
        # Sampling finds a bad row by itself.
        is_checked = not (config.do_sample or config.remove_invalid_values)
        _decode(steps, chooser, logits, streamer, model.dtype if is_checked else None)

    if streamer is not None:
        streamer.end()
    sequences = chooser.finish()
    if not config.return_dict_in_generate:
        return sequences
    results = {"scores": chooser.scores, "logits": chooser.logits}
    results[caches.cache_argument()] = steps.cache
    return GenerateDecoderOnlyOutput(sequences=sequences, **results)  # type: ignore[arg-type]


@contextmanager
def _explaining_failure(device: torch.device) -> Iterator[None]:
    try:
        yield
    except TorchDynamoException as error:
        cause = getattr(error, "inner_exception", error)
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise RuntimeError(
            f"torch.compile failed on this model's step on {device.type}: {reason}\n"
            "Pass disable_compile=True to generate without it."
        ) from error


def lean_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Greedy search and sampling, as `model.generate(..., custom_generate=lean_generate)`.

    A packed model's plain `generate` runs the same loop, so this is needed only for other models.
    With a static cache and a `compile_config`, the step is compiled on any device.
    """
    config, arguments = generation_config, model_kwargs
    if (withheld := compat.withheld_arguments(_WITHHELD)) is None:
        raise TypeError("use this as model.generate(..., custom_generate=lean_generate)")
    mode = config.get_generation_mode(withheld["assistant_model"])
    is_plain = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
    feature = unsupported_feature(model, config, withheld["synced_gpus"])
    if feature or not is_plain:
        feature = feature if is_plain else mode.value.replace("_", " ")
        raise ValueError(
            f"lean_generate does not support {feature}; leave out custom_generate to use "
            "transformers' own loop"
        )

    cache, forward = caches.find_cache(arguments), model
    length = compat.prompt_length(config, arguments, input_ids.shape[1])
    most = stopping_criteria.max_length or config.max_length
    final_length = length + max(most - input_ids.shape[1], 1) - 1
    if config.compile_config and not config.disable_compile and caches.is_fixed_size(cache):
        # By default, a graph is reused even after a module has gained its first hook.
        minding_hooks = torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
        forward = minding_hooks(model.get_compiled_call(config.compile_config))
        if config.cache_implementation == "static":
            # The one that `generate` made fits this call alone, and has no memory yet.
            tokens = max(final_length, getattr(config, "max_cache_len", None) or 0)
            cache = caches.cache_to_compile_for(model.config, tokens)
            arguments[caches.cache_name(arguments)] = cache
    if isinstance(cache, QuantKVCache):
        cache._expect(final_length)
    elif cache is not None:
        caches.check_room(cache, final_length, length)
    try:
        recordings = recordings_for(model, config)
    except UnrecordableError as reason:
        recordings = None
        note_eager(model, str(reason))
    with _explaining_failure(model.device):
        settings = (logits_processor, stopping_criteria, config, withheld["streamer"])
        return run_loop(model, input_ids, *settings, arguments, recordings, forward)
