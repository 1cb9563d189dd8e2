"""The hit rate of eviction policies while a model decodes, on its recorded routing.

python -m torch_metalq._measure.eviction MODEL.gguf [--trace FILE]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import QuantMoE, load_gguf, load_gguf_tokenizer
from .tables import Column, table

PROMPTS = [
    "Explain how a prism splits light, and what Newton concluded from it.",
    "Write a Python class for a priority queue, with tests.",
    "Raconte l'histoire d'un gardien de phare qui trouve une lettre.",
    "A train leaves at 9:40 at 84 km/h, and another at 10:05 at 112 km/h. When do they meet?",
]
NEW_TOKENS = 128
SHARES = (0.125, 0.25, 0.5, 0.75)

# Each call of a layer, in order: its number, and the ids `[tokens, k]`.
Trace = list[tuple[int, torch.Tensor]]
# From a call's number, its layer, and the share of its tokens that chose each expert, to the worth
# of every expert `[layers, experts]`. The least worthy goes first.
Policy = Callable[[int, int, np.ndarray], np.ndarray]


def record(path: str) -> Trace:
    model: Any = load_gguf(path, device="cpu")
    tokenizer = load_gguf_tokenizer(path)
    trace: Trace = []
    for number, layer in enumerate(m for m in model.modules() if isinstance(m, QuantMoE)):
        layer.register_forward_pre_hook(lambda _, args, n=number: trace.append((n, args[1])))
    torch.manual_seed(0)
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        model.generate(**text, do_sample=True, temperature=0.7, max_new_tokens=NEW_TOKENS)
    return trace


def at_random(shape: tuple[int, int]) -> Policy:
    random = np.random.default_rng(0)
    return lambda *_: random.random(shape)


def recency(shape: tuple[int, int]) -> Policy:
    last = np.zeros(shape)

    def worth(call: int, layer: int, chosen: np.ndarray) -> np.ndarray:
        last[layer, chosen > 0] = call
        return last

    return worth


def frequency(shape: tuple[int, int], half_life: float, lean: float = 0.0) -> Policy:
    """`lean` discounts a layer by how long it is until its turn."""
    scores, layers = np.zeros(shape), np.arange(shape[0])

    def worth(call: int, layer: int, chosen: np.ndarray) -> np.ndarray:
        scores[layer] = scores[layer] * 0.5 ** (1 / half_life) + chosen
        wait = (layers - layer - 1) % len(layers) / len(layers)
        return scores / (1 + lean * wait[:, None])

    return worth


def belady(shape: tuple[int, int], trace: Trace) -> Policy:
    """Evicts what is needed last, which takes knowing the future and cannot be beaten."""
    upcoming, after = np.full(shape, np.inf), []
    for call, (layer, ids) in reversed(list(enumerate(trace))):
        after.append(upcoming[layer].copy())
        upcoming[layer, ids.numpy()] = call

    def worth(call: int, layer: int, chosen: np.ndarray) -> np.ndarray:
        upcoming[layer] = after[-1 - call]
        return -upcoming

    return worth


def hit_rate(trace: Trace, shape: tuple[int, int], policy: Policy, slots: int) -> float:
    """Prompts pass through the cache too, but only decoding is scored."""
    held, hits, uses = np.zeros(shape, dtype=bool), 0, 0
    for call, (layer, ids) in enumerate(trace):
        chosen = np.bincount(ids.numpy().ravel(), minlength=shape[1]) / len(ids)
        worth, needed = policy(call, layer, chosen), chosen > 0
        if len(ids) == 1:
            hits, uses = hits + held[layer, needed].sum(), uses + needed.sum()
        held[layer, needed] = False
        if (excess := held.sum() + needed.sum() - slots) > 0:
            others = np.flatnonzero(held)
            held.flat[others[np.argsort(worth.flat[others], kind="stable")[:excess]]] = False
        held[layer, needed] = True
    return hits / uses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--trace", type=Path, help="keeps the routing for the next run")
    arguments = parser.parse_args()
    if arguments.trace and arguments.trace.exists():
        trace = torch.load(arguments.trace)
    else:
        trace = record(arguments.path)
        if arguments.trace:
            torch.save(trace, arguments.trace)

    shape = (1 + max(layer for layer, _ in trace), 1 + max(int(ids.max()) for _, ids in trace))
    policies: dict[str, Callable[[tuple[int, int]], Policy]] = {
        "random": at_random,
        "least recently used": recency,
        "least frequently used": partial(frequency, half_life=np.inf),
        **{f"frequency, half-life {n}": partial(frequency, half_life=n) for n in (2, 4, 8, 16, 64)},
        "half-life 16, minding turns": partial(frequency, half_life=16, lean=0.5),
        "Belady's bound": partial(belady, trace=trace),
    }
    slots = {f"{share:.1%}": int(share * shape[0] * shape[1]) for share in SHARES}
    rows = [
        {"policy": name} | {k: hit_rate(trace, shape, make(shape), n) for k, n in slots.items()}
        for name, make in policies.items()
    ]
    steps = sum(len(ids) == 1 for _, ids in trace) // shape[0]
    print(f"{shape[0]} layers of {shape[1]} experts; {steps} decoded tokens")
    rates = (Column(share, share, "{:.1%}") for share in slots)
    print(table(rows, Column("experts held", "policy", side="<"), *rates))


if __name__ == "__main__":
    main()
