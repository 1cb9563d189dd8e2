"""Memory, decoding speed and hit rate of a MoE model that streams its experts.

python -m torch_metalq._measure.streaming MODEL.gguf [--budget 50%] [--device cpu] [--json FILE]
"""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import backend, fuse, load_gguf, load_gguf_tokenizer, streaming_report
from .._base.text import format_table
from .._gguf import open_gguf
from .._hf.generation import cache_argument
from .._hf.gguf.families import architecture_of
from .._hf.random_models import import_model_class
from .._quantize.survey import parameter_bytes
from .._stream import find_store
from .memory import in_new_process, library_bytes, peak_bytes
from .report import write_study
from .tables import verdict
from .timing import medians, seconds_each

_PROMPT = "Explain how a prism splits light, and what Newton concluded from it."
_SHARES = ("12.5%", "25%", "50%", "75%", "100%")
# The models take turns of this many tokens, so that both meet the same noise.
_TURN = 16
_MEMORY_TARGET, _SPEED_TARGET = 1.1, 0.6


class _Decoder:
    """Decodes greedily. It starts with the prompt and a first turn behind it."""

    def __init__(self, path: str, device: str, prompt: list[int], budget: str | None) -> None:
        self.model: Any = load_gguf(path, device=device, expert_budget=budget)
        fuse(self.model)
        self._ids, self._cache = torch.tensor([prompt], device=self.model.device), None
        self.speed(1 + _TURN)
        if budget:
            streaming_report(self.model, reset=True)

    @torch.inference_mode()
    def _step(self) -> int:
        cache = {cache_argument(): self._cache}
        output = self.model(self._ids, use_cache=True, logits_to_keep=1, **cache)
        self._ids, self._cache = output.logits.argmax(-1), output[cache_argument()]
        return int(self._ids)

    def speed(self, tokens: int) -> float:
        return 1 / seconds_each([self._step] * tokens, self.model.device)


class _Memory(NamedTuple):
    imports: int
    # Beyond the imports. The libraries' code is paged in as it first runs.
    peak: int
    code: int
    parameters: int


def _memory(path: str, prompt: list[int], budget: str | None) -> _Memory:
    import_model_class(architecture_of(open_gguf(path)).model_type)
    backend("cpu")
    before, code = peak_bytes(), library_bytes()
    decoder = _Decoder(path, "cpu", prompt, budget)
    decoder.speed(_TURN - 1)
    parameters = parameter_bytes(decoder.model)
    return _Memory(before, peak_bytes() - before, library_bytes() - code, parameters)


def _encoded_prompt(path: str) -> Any:
    tokenizer: Any = load_gguf_tokenizer(path)
    if tokenizer.chat_template is None:
        return tokenizer(_PROMPT).input_ids
    chat = [{"role": "user", "content": _PROMPT}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids


def _cold_speed(decoder: _Decoder, path: str) -> float | None:
    """With the file dropped from the system's cache at each token, where that can be done."""
    if not hasattr(os, "posix_fadvise"):
        return None
    shards, tokens, seconds = open_gguf(path).paths, 2 * _TURN, 0.0
    for _ in range(tokens):
        for shard in shards:
            with shard.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        seconds += 1 / decoder.speed(1)
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--device", default="cpu", help="for speed; memory is measured on the CPU")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    path, device, rounds = arguments.path, arguments.device, arguments.rounds
    prompt, budgets = _encoded_prompt(path), (None, arguments.budget)

    whole, memory = (in_new_process(partial(_memory, path, prompt, b)) for b in budgets)
    resident, streamed = (_Decoder(path, device, prompt, budget) for budget in budgets)
    store = find_store(streamed.model)
    assert store is not None
    allowed = store.budget
    limit, data = memory.parameters + _MEMORY_TARGET * allowed, memory.peak - memory.code
    print(
        f"{path} on {device}; a prompt of {len(prompt)} tokens; budget {allowed / 1e6:.0f} MB\n"
        f"peak memory  {memory.peak / 1e6:.0f} MB beyond {memory.imports / 1e6:.0f} MB of imports; "
        f"resident {whole.peak / 1e6:.0f} MB\n"
        f"             target {memory.parameters / 1e6:.0f} MB of other weights + "
        f"{_MEMORY_TARGET}x the budget = {limit / 1e6:.0f} MB: {verdict(memory.peak <= limit)}\n"
        f"             without libraries' code {data / 1e6:.0f} MB: {verdict(data <= limit)}"
    )
    turns = [(resident.speed(_TURN), streamed.speed(_TURN)) for _ in range(rounds)]
    fastest, warm, ratio = medians([(theirs, ours, ours / theirs) for theirs, ours in turns])
    cold = _cold_speed(streamed, path)
    figures = {
        "model": Path(path).stem,
        "budget": arguments.budget,
        "tokens_per_s": {"resident": fastest, "warm": warm, "cold": cold},
        "peak_bytes": {"resident": whole.peak, "warm": memory.peak},
    }
    write_study(arguments.json, resident.model.device, figures)
    print(
        f"warm cache   {warm:.1f} tokens/s; resident {fastest:.1f}; {ratio:.2f}x, target "
        f"{_SPEED_TARGET}x: {verdict(ratio >= _SPEED_TARGET)}\n"
        f"cold cache   {f'{cold:.1f} tokens/s' if cold else 'not measured on this system'}\n"
    )
    lines, tokens = [["budget", "hit rate", "MB read a token", "tokens/s"]], rounds * _TURN
    for share in _SHARES:
        streamed = _Decoder(path, device, prompt, share)
        speed, report = streamed.speed(tokens), streaming_report(streamed.model)
        read = report.bytes_read / tokens / 1e6
        lines.append([share, f"{report.hit_rate:.1%}", f"{read:.1f}", f"{speed:.1f}"])
    print(format_table(lines, ">>>>"))


if __name__ == "__main__":
    main()
