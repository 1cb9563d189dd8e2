"""`torch-metalq serve`."""

import argparse
import gc
import os
import signal
from contextlib import suppress
from dataclasses import fields
from typing import Any

from .._base.text import note
from .._hf.serving import require_extra
from .._hf.serving.settings import KEY_VARIABLE, Settings, listen, url_of
from . import opening, options


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="answer OpenAI's API with a model",
        description="Serve one model on OpenAI's chat, completions and responses routes.",
    )
    parser.set_defaults(run=_run)
    options.add_model(parser)
    opening.add_arguments(parser)
    parser.add_argument("--name", help="what requests call the model (default: MODEL, as given)")

    access = parser.add_argument_group("access")
    access.add_argument(
        "--host",
        default="127.0.0.1",
        help="any but a loopback address needs --api-key (default: %(default)s)",
    )
    access.add_argument(
        "--port",
        type=options.number(int, "a port from 0 to 65535", lambda value: 0 <= value < 2**16),
        default=8000,
        help="0 takes any that is free (default: %(default)s)",
    )
    access.add_argument(
        "--api-key", metavar="KEY", help=f"that every request must bear (default: ${KEY_VARIABLE})"
    )
    access.add_argument(
        "--allow-origin",
        dest="origins",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from there, such as http://localhost:3000, use it; may be repeated",
    )

    limits: Any = parser.add_argument_group("limits")
    limits.add_argument(
        "--context",
        type=options.positive_int,
        help="the most tokens of a prompt and its reply (default: the model's context length)",
    )
    help = "for a request that sets no limit"
    options.add_count(limits, "max_new_tokens", Settings.max_new_tokens, help)
    options.add_count(limits, "parallel", Settings.parallel, "the most replies in a batch")
    limits.add_argument(
        "--queue",
        type=options.non_negative_int,
        default=Settings.queue,
        help="the most requests that wait beyond those (default: %(default)s)",
    )
    limits.add_argument(
        "--prefix-cache",
        type=options.size,
        default=Settings.prefix_cache,
        metavar="SIZE",
        help="the memory for earlier prompts' keys and values (default: %(default)s)",
    )


def _settings(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name) for field in fields(Settings)}
    given["name"] = arguments.name or arguments.model
    if arguments.api_key is None:
        given["api_key"] = os.environ.get(KEY_VARIABLE) or None
    return Settings(**given)


def _run(arguments: argparse.Namespace) -> None:
    settings, opener = _settings(arguments), opening.Opening(arguments)
    # First, so that a port in use does not wait for the model to load.
    with listen(arguments.host, arguments.port, settings.api_key) as listener:
        require_extra()
        opened = opener.open(opener.source())
        from .._hf.generation import explain
        from .._hf.serving.server import Server

        server = Server(opened.model, opened.tokenizer, settings, opened.drafting)
        note("\n".join(opened.facts))
        if arguments.report or not explain(opened.model).recorded:
            note(f"\n{explain(opened.model)}\n")
        # A full collection would otherwise hold every reply up, to visit all that was imported.
        gc.freeze()
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            note(f"Serving {settings.name} at {url_of(listener)}; Ctrl-C stops it.")
            server.run(listener)
