"""`torch-metalq generate`. The reply goes to standard output, and all else to standard error."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from .._base.text import note
from .._stream import find_store, streaming_report
from . import opening, options
from .chat import chat
from .prompts import decoded, keep_undecodable_input, piped_prompt

if TYPE_CHECKING:
    from .._hf.conversation import Conversation, Reply
    from .._hf.source import Source


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "generate",
        help="quantise a model, and answer a prompt or chat",
        description="Load a causal language model or an image-text model, quantise it, and stream "
        "its answer.",
    )
    parser.set_defaults(run=_run, last="prompt")
    options.add_model(parser)
    parser.add_argument(
        "prompt", nargs="?", help="leave it out to chat, or give - to read it from standard input"
    )
    opening.add_arguments(parser)
    parser.add_argument("--system", help="a system prompt")
    options.add_count(parser, "max_new_tokens", 256)
    parser.add_argument(
        "--compile",
        action="store_true",
        help="has no effect, since every step is replayed from a recording",
    )

    pictures = parser.add_argument_group("pictures (for an image-text model)")
    pictures.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture for the prompt, or for a chat's first message; may be repeated",
    )
    options.add_mmproj(pictures, "with --image, the one beside the model")
    pictures.add_argument(
        "--max-megapixels",
        type=options.positive_float,
        default=2.5,
        metavar="N",
        help="a larger picture is shrunk to this size first (default: %(default)s)",
    )

    sampling = parser.add_argument_group("sampling (default: the model's generation config)")
    fraction = options.number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
    sampling.add_argument(
        "--temperature",
        type=options.number(float, "a number from 0 up", lambda value: value >= 0),
        help="0 always takes the likeliest token",
    )
    sampling.add_argument(
        "--top-k",
        type=options.non_negative_int,
        help="0 keeps every token",
    )
    sampling.add_argument("--top-p", type=fraction)
    sampling.add_argument("--min-p", type=fraction)
    sampling.add_argument("--repetition-penalty", type=options.positive_float)
    sampling.add_argument(
        "--seed",
        type=options.number(int, "a whole number of 64 bits", lambda v: -(2**63) <= v < 2**64),
        help="makes a sampled answer repeatable",
    )


def _answer(
    conversation: "Conversation", prompt: str, images: Sequence[Any], is_alone: bool = False
) -> "Reply":
    reply = conversation.reply(
        prompt, lambda text: print(text, end="", flush=True), images, is_alone
    )
    print(flush=True)
    if reply.was_cut:
        note(f"[cut after {reply.new_tokens} tokens; see --max-new-tokens]")
    return reply


def _statistics(reply: "Reply", is_warm: bool) -> list[str]:
    steps = reply.timed_tokens
    decode = f"{steps / reply.decode_seconds:.1f} tokens/s" if steps else "not measured"
    return [
        f"prefill: {reply.prompt_tokens / reply.prefill_seconds:.1f} tokens/s "
        f"({reply.prompt_tokens} tokens){'' if is_warm else ', with the set-up of a first call'}",
        f"decode:  {decode} ({steps} tokens)",
        *([f"drafts:  {reply.drafts}"] if reply.drafts else []),
    ]


def _streaming(model: Any) -> list[str]:
    """Since the last time."""
    return [f"experts: {streaming_report(model, reset=True)}"] if find_store(model) else []


def _read_image(name: str, arguments: argparse.Namespace) -> Any:
    # Not at the top, since most commands have no use for Pillow.
    from .image_files import read_image

    return read_image(name, arguments.max_megapixels)


def _find_processor(source: "Source", is_needed: bool) -> tuple[Any, str]:
    """The model's processor, or else None and the reason. Text is answered without one."""
    try:
        return source.load_processor(), ""
    except ValueError as error:
        if is_needed:
            raise
        return None, str(error)


def _run(arguments: argparse.Namespace) -> None:
    is_piped = arguments.prompt == "-"
    prompt = (
        piped_prompt() if is_piped else arguments.prompt and decoded(arguments.prompt, "the prompt")
    )
    system = arguments.system and decoded(arguments.system, "the system prompt")
    if prompt is None:
        keep_undecodable_input()
    elif not prompt.strip():
        raise ValueError("the prompt is empty; leave it out to chat")
    launch = opening.Opening(arguments)
    images = [_read_image(name, arguments) for name in arguments.image]
    source = launch.source()
    from .._hf.conversation import Conversation, Sampling
    from .._hf.generation import explain

    is_asked = bool(images or arguments.mmproj)
    # A chat may come to be given a picture.
    if is_asked or (prompt is None and not source.is_gguf):
        source = source.with_vision(arguments.mmproj)
    if source.projector:
        note(f"Loading {source.projector}")
    processor, why_no_images = _find_processor(source, is_needed=is_asked)
    loaded = launch.open(source, is_for_one_text=prompt is not None and not images)
    sampling = Sampling(**{f.name: getattr(arguments, f.name) for f in fields(Sampling)})
    conversation = Conversation(
        *(loaded.model, loaded.tokenizer, sampling, system),
        *(arguments.kv_bits, processor, loaded.drafting),
    )
    if not conversation.has_template:
        note("This model has no chat template, so it will continue your text.")
    # For one answer, a warm-up would only put off its first token. Drafts need some timings.
    is_warm = prompt is None or bool(loaded.drafting)
    if is_warm:
        conversation.warm_up(prompt, images)
        # The warm-up's reads are no part of an answer.
        _streaming(loaded.model)
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)

    def step_facts() -> list[str]:
        step = explain(loaded.model)
        if arguments.report:
            return [f"\n{step}\n"]
        return [] if step.recorded else [f"step:    not recorded, because {step.reason}"]

    def read_another(name: str) -> Any:
        if processor is None:
            raise ValueError(why_no_images)
        return _read_image(name, arguments)

    def answer_turn(message: str, pictures: list[Any]) -> None:
        speeds = "   ".join(_statistics(_answer(conversation, message, pictures), is_warm))
        note("\n".join([speeds, *_streaming(loaded.model)]))

    note("")
    if prompt is None:
        note("\n".join([*loaded.facts, *step_facts()]))
        chat(conversation, answer_turn, images, read_another)
    else:
        reply = _answer(conversation, prompt, images, is_alone=True)
        facts = [*loaded.facts, *(step_facts() if reply.new_tokens > 1 or arguments.report else [])]
        note("\n".join(["", *facts, *_statistics(reply, is_warm), *_streaming(loaded.model)]))
