"""Runs the bodies of tests in a child process that has the fake device, one child a module."""

import functools
import importlib
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback

import pytest

from tests.support.tools import missing

from .build import missing_tools
from .installation import install

_TIMEOUT_SECONDS = 600

_children = {}


def on_fake_device(test):
    """Decorates a module's test function. Its arguments must pickle, and asserts are plain."""

    @functools.wraps(test)
    def run_in_child(**arguments):
        if sys.platform != "linux":
            pytest.skip("the fake MPS device needs Linux")
        if tools := missing_tools():
            missing(", ".join(tools))
        if failure := _ask_child(test.__module__, test.__name__, arguments):
            pytest.fail(failure, pytrace=False)

    return run_in_child


def abort_message(action) -> str | None:
    """What a fork of this process printed if `action()` aborted it; None if `action` returned."""
    with tempfile.TemporaryFile("w+") as output:
        if (fork := os.fork()) == 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(output.fileno(), 2)
            try:
                action()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        output.seek(0)
        printed = output.read()
    assert status in (0, -signal.SIGABRT), f"the fork ended with status {status}:\n{printed}"
    return printed if status else None


def _start_child(module: str):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(module, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _ask_child(module: str, name: str, arguments: dict) -> str | None:
    if module not in _children:
        _children[module] = _start_child(module)
    process, connection = _children[module]
    try:
        connection.send((name, arguments))
        if not connection.poll(_TIMEOUT_SECONDS):
            raise TimeoutError(f"the test did not finish in {_TIMEOUT_SECONDS} s")
        return connection.recv()
    except BaseException as error:
        # The next test gets a new child, and never this one's late answer.
        del _children[module]
        process.kill()
        process.join()
        if isinstance(error, EOFError | ConnectionError):
            return f"the child died with status {process.exitcode}; see the captured stderr"
        raise


def _serve(module: str, connection) -> None:
    install()
    while True:
        name, arguments = connection.recv()
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except (Exception, pytest.fail.Exception):
            connection.send(traceback.format_exc())
        else:
            connection.send(None)
