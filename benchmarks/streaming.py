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
from typing import Any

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
            ids, cache = output.logits.argmax(-1), output.past_key_values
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


def measure_memory(path: str, budget: str | None, prompt: list[int]) -> tuple[int, int, int]:
    """In a process of its own: the peak after the imports, the final peak, and the parameters."""
    import transformers

    import torch_metalq as mq
    from torch_metalq._gguf import open_gguf
    from torch_metalq._hf.gguf.architectures import architecture_of

    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        transformers.CONFIG_MAPPING[architecture_of(open_gguf(path)).model_type]
    ]
    mq.backend("cpu")
    before = peak_bytes()
    model = load(path, "cpu", budget)
    speed(decoding(model, prompt), 2 * TURN)
    return before, peak_bytes(), sum(parameter.nbytes for parameter in model.parameters())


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
        imports, peak, others = pool.submit(measure_memory, path, budget, prompt).result()
        whole_imports, whole_peak, _ = pool.submit(measure_memory, path, None, prompt).result()
    import torch_metalq as mq
    from torch_metalq._gguf import open_gguf
    from torch_metalq._stream import find_store

    _, resident = started(path, device, None, prompt)
    model, streamed = started(path, device, budget, prompt)
    allowed = find_store(model).budget
    limit, used = others + MEMORY_TARGET * allowed, peak - imports
    print(f"{path} on {device}; a prompt of {len(prompt)} tokens; budget {allowed / 1e6:.0f} MB")
    print(
        f"peak memory  {used / 1e6:.0f} MB beyond {imports / 1e6:.0f} MB of imports; resident "
        f"{(whole_peak - whole_imports) / 1e6:.0f} MB; target {others / 1e6:.0f} MB of other "
        f"weights + {MEMORY_TARGET}x the budget = {limit / 1e6:.0f} MB: {verdict(used <= limit)}"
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
