"""The time from a new process's start to its first token, beyond the imports that any user pays.

python -m torch_metalq._measure.start MODEL [--rounds 5]
"""

import argparse
import subprocess
import sys
import time

from .. import load
from .timing import medians

_PROMPT = "Why is the sky blue?"
_IMPORTS = "import torch; from transformers import {}; print(flush=True)"
_PROGRAM = """
import sys, torch_metalq as mq
model, tokenizer = mq.load(sys.argv[1])
chat = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs.to(model.device), max_new_tokens=1)[0]), flush=True)
"""


def _seconds_to_output(arguments: list[str]) -> float:
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:  # type: ignore[call-overload]
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} ended with status {process.returncode}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    name = arguments.model
    commands = {
        "imports alone": ["-c", _IMPORTS.format(type(load(name)[0]).__name__)],
        "mq.load and generate": ["-c", _PROGRAM, name, _PROMPT],
        "torch-metalq generate": [
            *("-m", "torch_metalq", "generate", name, _PROMPT, "--max-new-tokens", "8")
        ],
    }
    # The first fills the caches.
    _, *rounds = (
        tuple(map(_seconds_to_output, commands.values())) for _ in range(1 + arguments.rounds)
    )
    imports, *_ = seconds = medians(rounds)
    for title, each in zip(commands, seconds, strict=True):
        print(f"{title:22} {each:5.2f} s  {each - imports:+.2f} s")


if __name__ == "__main__":
    main()
