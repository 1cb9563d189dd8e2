"""`torch-metalq generate`. The reply goes to standard output, and all else to standard error."""

import argparse
import sys
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from .. import backend
from .._base.text import dtype_name, note
from .._device import present_device
from .._fuse import fuse
from .._stream import find_store, streaming_report
from . import options
from .notes import describe_layers, describe_memory, describe_weights
from .prompts import decoded, keep_undecodable_input

if TYPE_CHECKING:
    from .._hf.conversation import Conversation, Reply


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "generate",
        help="quantise a model, and answer a prompt or chat",
        description="Load a causal language model, quantise it, and stream its answer.",
    )
    parser.set_defaults(run=_run)
    options.add_model(parser)
    parser.add_argument("prompt", nargs="?", help="leave it out to chat")
    parser.add_argument("--format", type=options.recipe_name, help=options.RECIPE_HELP)
    options.add_device(parser)
    options.add_dtype(parser)
    options.add_expert_budget(parser)
    parser.add_argument("--system", help="a system prompt")
    parser.add_argument(
        "--report", action="store_true", help="print what became of each layer and of the step"
    )
    options.add_count(parser, "max_new_tokens", 256)
    parser.add_argument("--no-fuse", action="store_true", help="run a prompt's layers part by part")
    parser.add_argument(
        "--compile",
        action="store_true",
        help="has no effect, since every step is replayed from a recording",
    )
    parser.add_argument(
        "--kv-bits",
        type=options.kv_bits,
        metavar="K,V",
        help="pack the key-value cache, with 4 or 8 bits for keys and for values; 8,4 is "
        "advised (default: a float cache)",
    )
    options.add_importance(parser)

    sampling = parser.add_argument_group("sampling (default: the model's generation config)")
    fraction = options.number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
    sampling.add_argument(
        "--temperature",
        type=options.number(float, "a number from 0 up", lambda value: value >= 0),
        help="0 always takes the likeliest token",
    )
    sampling.add_argument(
        "--top-k",
        type=options.number(int, "a whole number from 0 up", lambda value: value >= 0),
        help="0 keeps every token",
    )
    sampling.add_argument("--top-p", type=fraction)
    sampling.add_argument("--min-p", type=fraction)
    sampling.add_argument(
        "--repetition-penalty", type=options.number(float, "a number above 0", lambda v: v > 0)
    )
    sampling.add_argument(
        "--seed",
        type=options.number(int, "a whole number of 64 bits", lambda v: -(2**63) <= v < 2**64),
        help="makes a sampled answer repeatable",
    )


def _answer(conversation: "Conversation", prompt: str) -> "Reply":
    reply = conversation.reply(prompt, lambda text: print(text, end="", flush=True))
    print(flush=True)
    if reply.was_cut:
        note(f"[cut after {reply.new_tokens} tokens; see --max-new-tokens]")
    return reply


def _speeds(reply: "Reply") -> list[str]:
    steps = reply.new_tokens - 1
    decode = f"{steps / reply.decode_seconds:.1f} tokens/s" if steps else "not measured"
    return [
        f"prefill: {reply.prompt_tokens / reply.prefill_seconds:.1f} tokens/s "
        f"({reply.prompt_tokens} tokens)",
        f"decode:  {decode} ({steps} tokens)",
    ]


def _streaming(model: Any) -> list[str]:
    """Since the last time."""
    return [f"experts: {streaming_report(model, reset=True)}"] if find_store(model) else []


def _chat(conversation: "Conversation", model: Any) -> None:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
    note("Type a message. /clear forgets the conversation; /exit or Ctrl-D ends it.")
    while True:
        try:
            line = input("\n> " if at_terminal else "")
        except EOFError:
            return
        try:
            prompt = decoded(line, "the message").strip()
        except ValueError as error:
            note(str(error))
            continue
        if prompt in ("/exit", "/quit"):
            return
        if prompt == "/clear":
            conversation.clear()
        elif prompt:
            try:
                speeds = "   ".join(_speeds(_answer(conversation, prompt)))
                note("\n".join([speeds, *_streaming(model)]))
            except KeyboardInterrupt:
                note("\n[stopped]")
            except ValueError as error:
                note(f"{error}; /clear starts again")


def _run(arguments: argparse.Namespace) -> None:
    prompt = arguments.prompt and decoded(arguments.prompt, "the prompt")
    system = arguments.system and decoded(arguments.system, "the system prompt")
    if prompt is None:
        keep_undecodable_input()
    elif not prompt.strip():
        raise ValueError("the prompt is empty; leave it out to chat")
    device = present_device(arguments.device)
    source = options.read_importance(arguments)
    note(f"Loading {arguments.model}")
    from .._hf.conversation import Conversation, Sampling
    from .._hf.generation import explain
    from .._hf.loading import activation_dtype, load_quantized

    activations = activation_dtype(device, arguments.dtype)
    loaded = load_quantized(
        arguments.model,
        arguments.format,
        device,
        activations,
        source,
        expert_budget=arguments.expert_budget,
    )
    if arguments.report:
        note(describe_layers(loaded))
    if not arguments.no_fuse:
        fusion = fuse(loaded.model)
        if arguments.report:
            note(f"\n{fusion}")
    sampling = Sampling(**{f.name: getattr(arguments, f.name) for f in fields(Sampling)})
    conversation = Conversation(loaded.model, loaded.tokenizer, sampling, system, arguments.kv_bits)
    if not conversation.has_template:
        note("This model has no chat template, so it will continue your text.")
    dtype = dtype_name(loaded.model.dtype)
    weights = describe_weights(loaded, arguments.format)
    facts = [
        f"backend: {backend(device)} ({device}, {weights} weights, {dtype} activations)",
        f"memory:  {describe_memory(loaded)}",
    ]
    if arguments.kv_bits:
        facts.append("cache:   {}-bit keys, {}-bit values".format(*arguments.kv_bits))
    conversation.warm_up(prompt)
    step = explain(loaded.model)
    if arguments.report:
        note(f"\n{step}")
    elif not step.recorded:
        facts.append(f"step:    not recorded, because {step.reason}")
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    # The warm-up's reads are no part of an answer.
    _streaming(loaded.model)

    note("")
    if prompt is None:
        note("\n".join(facts))
        _chat(conversation, loaded.model)
    else:
        reply = _answer(conversation, prompt)
        note("\n".join(["", *facts, *_speeds(reply), *_streaming(loaded.model)]))
