"""Memory, decoding speed and hit rate of a MoE model that streams its experts.

python benchmarks/streaming.py MODEL.gguf [--budget 50%] [--device cpu] [--rounds 8]
"""

import argparse
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

PROMPT = "Explain how a prism splits light, and what Newton concluded from it."
SHARES = ("12.5%", "25%", "50%", "75%", "100%")
# The models take turns of this many tokens, so that both meet the same noise.
TURN = 16
MEMORY_TARGET, SPEED_TARGET = 1.1, 0.6


def load(path: str, device: str, budget: str | None) -> Any:
    import torch_metalq as mq

    model = mq.load_gguf(path, device=device, expert_budget=budget)
    mq.fuse(model)
    return model


def decoding(model: Any, prompt: list[int]) -> Iterator[int]:
    """Greedy, a token at a time. The first takes the prompt."""
    import torch

    from torch_metalq._hf.generation import cache_argument

    ids, cache = torch.tensor([prompt], device=model.device), None
    while True:
        with torch.inference_mode():
            output = model(ids, use_cache=True, logits_to_keep=1, **{cache_argument(): cache})
            ids, cache = output.logits.argmax(-1), output[cache_argument()]
        yield int(ids)


def speed(
    tokens: Iterator[int], count: int, before_each: Callable[[], None] | None = None
) -> float:
    seconds = 0.0
    for _ in range(count):
        if before_each:
            before_each()
        start = time.perf_counter()
        next(tokens)
        seconds += time.perf_counter() - start
    return count / seconds


def peak_bytes() -> int:
    """Of resident pages, those mapped from files included."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def library_bytes() -> int:
    """Resident pages of shared libraries' files, where the system tells."""
    maps, total, is_library = Path("/proc/self/smaps"), 0, False
    for line in maps.read_text().splitlines() if maps.exists() else ():
        name, *fields = line.split()
        if not name.endswith(":"):
            is_library = ".so" in Path(fields[-1]).suffixes
        elif is_library and name == "Rss:":
            total += 1024 * int(fields[0])
    return total


class Memory(NamedTuple):
    imports: int
    # Beyond the imports. The libraries' code is paged in as it first runs.
    peak: int
    code: int
    parameters: int


def measure_memory(path: str, budget: str | None, prompt: list[int]) -> Memory:
    """In a process of its own, since a process has one peak."""
    import transformers

    import torch_metalq as mq
    from torch_metalq._gguf import open_gguf
    from torch_metalq._hf.gguf.families import architecture_of

    # This imports the model's module.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        transformers.CONFIG_MAPPING[architecture_of(open_gguf(path)).model_type]
    ]
    mq.backend("cpu")
    before, code = peak_bytes(), library_bytes()
    model = load(path, "cpu", budget)
    speed(decoding(model, prompt), 2 * TURN)
    parameters = sum(parameter.nbytes for parameter in model.parameters())
    return Memory(before, peak_bytes() - before, library_bytes() - code, parameters)


def encode_prompt(path: str) -> list[int]:
    import torch_metalq as mq

    tokenizer, chat = mq.load_gguf_tokenizer(path), [{"role": "user", "content": PROMPT}]
    if tokenizer.chat_template is None:
        return tokenizer(PROMPT).input_ids
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids


def drop_from_cache(paths: list[Any]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def started(path: str, device: str, budget: str | None, prompt: list[int]) -> tuple[Any, Any]:
    """A model, and its tokens, once the prompt and a first turn are behind it."""
    import torch_metalq as mq

    model = load(path, device, budget)
    speed(tokens := decoding(model, prompt), 1 + TURN)
    if budget:
        mq.streaming_report(model, reset=True)
    return model, tokens


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--device", default="cpu", help="for speed; memory is measured on the CPU")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    path, budget, device, rounds = (
        vars(arguments)[n] for n in ("path", "budget", "device", "rounds")
    )

    # Before this process imports torch, because a child starts with its parent's peak.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        prompt = pool.submit(encode_prompt, path).result()
        memory = pool.submit(measure_memory, path, budget, prompt).result()
        whole_memory = pool.submit(measure_memory, path, None, prompt).result()
    import torch_metalq as mq
    from torch_metalq._gguf import open_gguf
    from torch_metalq._stream import find_store

    _, resident = started(path, device, None, prompt)
    model, streamed = started(path, device, budget, prompt)
    allowed = find_store(model).budget
    limit, data = memory.parameters + MEMORY_TARGET * allowed, memory.peak - memory.code
    print(f"{path} on {device}; a prompt of {len(prompt)} tokens; budget {allowed / 1e6:.0f} MB")
    print(
        f"peak memory  {memory.peak / 1e6:.0f} MB beyond {memory.imports / 1e6:.0f} MB of imports; "
        f"resident {whole_memory.peak / 1e6:.0f} MB\n"
        f"             target {memory.parameters / 1e6:.0f} MB of other weights + {MEMORY_TARGET}x "
        f"the budget = {limit / 1e6:.0f} MB: {verdict(memory.peak <= limit)}\n"
        f"             without libraries' code {data / 1e6:.0f} MB: {verdict(data <= limit)}"
    )
    turns = [(speed(resident, TURN), speed(streamed, TURN)) for _ in range(rounds)]
    whole, warm = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in turns)
    print(
        f"warm cache   {warm:.1f} tokens/s; resident {whole:.1f}; {ratio:.2f}x, target "
        f"{SPEED_TARGET}x: {verdict(ratio >= SPEED_TARGET)}"
    )
    if hasattr(os, "posix_fadvise"):
        files = open_gguf(path).paths
        mq.streaming_report(model, reset=True)
        cold = speed(streamed, 2 * TURN, lambda: drop_from_cache(files))
        rate = mq.streaming_report(model).bytes_read * cold / (2 * TURN)
        print(
            f"cold cache   {cold:.1f} tokens/s, reading {rate / 1e9:.2f} GB/s (dropped each token)"
        )
    else:
        print("cold cache   not measured: this system has no posix_fadvise")

    print("\nbudget  hit rate  MB read a token  tokens/s")
    for share in SHARES:
        model, streamed = started(path, device, share, prompt)
        rate = speed(streamed, count := rounds * TURN)
        report = mq.streaming_report(model)
        read = report.bytes_read / count / 1e6
        print(f"{share:>6}  {report.hit_rate:8.1%}  {read:15.1f}  {rate:8.1f}")


if __name__ == "__main__":
    main()
