"""The loop that `generate` runs when it is given `custom_generate=lean_generate`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode  # type: ignore[attr-defined]

from .. import compat
from . import caches
from .attention import static_attention
from .choosing import Chooser
from .compilation import explaining_failure
from .frames import with_room_for_frames
from .handover import Handover
from .steps import DirectStep, PreparedStep, takes_only_tokens

# Without these, a streamer would get the prompt, and then wait for ever.
_WITHHELD = ("streamer", "assistant_model", "synced_gpus")


def _check_supported(model: Any, config: Any, withheld: dict[str, Any]) -> None:
    mode = config.get_generation_mode(withheld["assistant_model"])
    refused = {
        mode.value.replace("_", " "): mode
        not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        "encoder-decoder models": model.config.is_encoder_decoder,
        "output_attentions": config.output_attentions,
        "output_hidden_states": config.output_hidden_states,
        "synced_gpus": withheld["synced_gpus"],
    }
    for feature, is_asked in refused.items():
        if is_asked:
            raise ValueError(
                f"lean_generate does not support {feature}; leave out custom_generate to use "
                "transformers' own loop"
            )


def _check_cache(cache: Any, cached_tokens: int, prompt_length: int) -> None:
    if cache is None:
        return
    # Writing past the end would be a device-side assertion on a GPU, which ends the process.
    for layer in cache.layers:
        capacity = -1 if getattr(layer, "is_sliding", True) else layer.get_max_length()
        if 0 <= capacity < cached_tokens:
            raise ValueError(
                f"the cache holds {capacity} tokens, but this call may need {cached_tokens}; "
                "make a larger one, or lower max_new_tokens"
            )
    if caches.is_plain_static(cache) and (held := int(cache.get_seq_length())) >= prompt_length:
        raise ValueError(
            f"the cache already holds {held} tokens, and the prompt has only {prompt_length}; "
            "pass the whole conversation, or reset() the cache"
        )


def _decode(
    step: Any, chooser: Chooser, handover: Handover, logits: Tensor, streamer: Any, is_wanted: bool
) -> None:
    """`is_wanted` says that the caller will see the cache afterwards."""
    # The GPU starts on the next step while the host learns whether it is needed.
    can_run_ahead = handover.is_asynchronous and (
        not is_wanted or (isinstance(step, DirectStep) and caches.can_forget_a_token(step.cache))
    )
    is_first = True
    while True:
        handover.send(chooser.choose(logits), chooser.finished)
        # The first step may compile, and the first token should not wait for that.
        runs_ahead = can_run_ahead and chooser.room > 0 and not is_first
        if runs_ahead:
            logits = step(chooser.sequences)
        tokens, has_ended = handover.receive()
        if streamer is not None:
            streamer.put(tokens)
        if has_ended or chooser.room == 0:
            if runs_ahead and is_wanted:
                caches.forget_a_token(step.cache)
            return
        if not runs_ahead:
            logits = step(chooser.sequences)
        is_first = False


def lean_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    """Greedy search and sampling, as `model.generate(..., custom_generate=lean_generate)`.

    With a static cache, on any device, the step is compiled once and kept with the model, and on
    NVIDIA it replays as a CUDA graph. `disable_compile` and `compile_config` apply as usual.
    """
    config, arguments = generation_config, model_kwargs
    if (withheld := compat.withheld_arguments(_WITHHELD)) is None:
        raise TypeError("use this as model.generate(..., custom_generate=lean_generate)")
    _check_supported(model, config, withheld)
    chooser = Chooser(input_ids, logits_processor, stopping_criteria, config)
    batch, steps = len(input_ids), chooser.room - 1
    length = compat.prompt_length(config, arguments, input_ids.shape[1])
    is_direct = takes_only_tokens(model, arguments)
    cache, name = caches.find_cache(arguments), caches.cache_argument()
    is_wanted = bool(config.return_dict_in_generate or compat.is_callers_cache(cache))

    with ExitStack() as stack:
        if cache is not None and config.cache_implementation == "static":
            # The one that `generate` made fits this call alone, and has no memory yet.
            tokens = max(length + steps, getattr(config, "max_cache_len", None) or 0)
            if is_wanted:
                cache = caches.replayable_cache(model.config, tokens)
            else:
                _, cache = taken = caches.take_kept_cache(model, batch, tokens)
                stack.callback(caches.keep_cache, model, taken)
            arguments[name] = cache
        _check_cache(cache, length + steps, length)
        stack.enter_context(explaining_failure(model.device))
        trims = is_direct and stack.enter_context(static_attention(model, cache))
        if trims and arguments.get("attention_mask") is None:
            arguments["attention_mask"] = input_ids.new_ones(batch, length)

        outputs = compat.prefill(model, input_ids, config, arguments)
        stack.enter_context(compat.decoding(model))
        step = (
            DirectStep(model, arguments, config, batch, steps, trims)
            if is_direct
            else PreparedStep(model, arguments, config, outputs)
        )
        handover = stack.enter_context(Handover(batch, input_ids.device))
        with_room_for_frames(
            partial(
                _decode, step, chooser, handover, outputs.logits, withheld["streamer"], is_wanted
            )
        )

    if withheld["streamer"] is not None:
        withheld["streamer"].end()
    sequences = chooser.sequences.clone(memory_format=torch.contiguous_format)
    if not config.return_dict_in_generate:
        return sequences
    results: dict[str, Any] = {"scores": chooser.scores, "logits": chooser.logits, name: step.cache}
    return GenerateDecoderOnlyOutput(sequences=sequences, **results)  # type: ignore[arg-type]
