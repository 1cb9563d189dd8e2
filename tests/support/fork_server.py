"""Runs each program in a process of its own, forked from one that has already imported torch.

That import is most of what a short program costs. Each program imports torch_metalq for itself.
"""

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_PRELOADED = ("torch", "gguf", "pytest")


def run_forked(program: str, environment: dict[str, str]) -> subprocess.CompletedProcess:
    """As `python -W always::RuntimeWarning -c program` in the repository, with text captured."""
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        print(json.dumps([program, environment, [*map(str, outputs)]]), file=server.stdin)
        server.stdin.flush()
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(program, status, *(o.read_text() for o in outputs))


@cache
def _server() -> subprocess.Popen:
    """It ends with this process, when its input closes."""
    return subprocess.Popen(
        [sys.executable, "-W", "always::RuntimeWarning", "-m", __name__],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _serve() -> None:
    for module in _PRELOADED:
        importlib.import_module(module)
    # Or every fork's collector would visit, and so copy, all that they hold.
    gc.freeze()
    for request in sys.stdin:
        if (fork := os.fork()) == 0:
            # Returning shuts the interpreter down in the usual way, so a crash there shows too.
            _become(*json.loads(request))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]), flush=True)


def _become(program: str, environment: dict[str, str], outputs: list[str]) -> None:
    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "w+") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    _serve()
