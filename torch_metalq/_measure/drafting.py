"""What a step of several tokens costs, and what prompt look-up gains on three tasks.

python -m torch_metalq._measure.drafting MODEL_OR_SHAPE [--format q4_k_m] [--json FILE]
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._device import present_device
from .._hf.conversation import Conversation, Sampling
from .._hf.generation import explain
from .._hf.generation.drafting import MOST_GUESSES
from .._hf.generation.drafting.draft_model import open_replay
from .._hf.generation.drafting.pace import STEP_SIZES
from .report import write_study
from .subject import SHAPES, Subject, usual_dtype
from .tables import Column, Row, table
from .timing import medians, seconds_each

_CONTEXT, _STEPS, _NEW_TOKENS = 256, 10, 192
_CODE = '''def summarise(orders, discount=0.0):
    """Return the number of orders, their total, and the largest order."""
    total = 0.0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order.get("is_member"):
            price = price * (1 - discount)
        total += price
        if largest is None or price > largest["price"]:
            largest = {"name": order["name"], "price": price}
    return {"count": len(orders), "total": round(total, 2), "largest": largest}
'''
_TEXT = (
    "The harbour closes at dusk, when the last ferry has tied up beside the fish market. Visitors "
    "who miss it can walk along the sea wall to the old lighthouse, where a bus leaves every "
    "forty minutes for the railway station. Tickets are sold on board, and children under twelve "
    "travel free. In winter the path is often flooded at high tide, so the town council asks "
    "walkers to check the notice board before they set out, and to keep their dogs on a lead."
)
TASKS = {
    "copy": f"Repeat this text exactly, word for word:\n\n{_TEXT}",
    "edit": f"Rewrite this function with the variable `total` renamed to `amount`:\n\n{_CODE}",
    "prose": "Write a short story about a girl who finds a door in an old oak tree.",
}
_STEP_COLUMNS = (
    Column("tokens", "tokens"),
    Column("ms a step", "ms", "{:.2f}"),
    Column("cost", "cost", "{:.2f}x"),
)
_TASK_COLUMNS = (
    Column("task", "task", side="<"),
    Column("tokens", "tokens"),
    Column("plain/s", "plain_per_s", "{:.1f}"),
    Column("look-up/s", "lookup_per_s", "{:.1f}"),
    Column("gain", "gain", "{:.2f}x"),
    Column("same text", "is_same"),
    Column("drafted", "drafted"),
    Column("accepted", "accepted"),
)


def step_seconds(model: Any, rounds: int) -> dict[int, float]:
    """By the step's tokens, with every token's logits and with taking them back."""
    generator = torch.Generator().manual_seed(0)
    size = (1, _CONTEXT + STEP_SIZES[-1])
    ids = torch.randint(model.config.get_text_config().vocab_size, size, generator=generator)
    recordings, state, single = open_replay(model, ids[0, :_CONTEXT].tolist(), 2 * _CONTEXT)
    checking = recordings.chunk_step(model, state, every_token=True)
    state.reserve(STEP_SIZES[-1], STEP_SIZES[-1])

    def run(tokens: int) -> None:
        state.run(single if tokens == 1 else checking, tokens)
        state.go_back(tokens)

    def timed(tokens: int) -> float:
        state.load(ids[:, -tokens:])
        run(tokens)
        return seconds_each([partial(run, tokens)] * _STEPS, model.device)

    sizes = (1, *STEP_SIZES)
    times = medians([[timed(tokens) for tokens in sizes] for _ in range(rounds)])
    state.release()
    return dict(zip(sizes, times, strict=True))


def _task_row(model: Any, tokenizer: Any, prompt: str, rounds: int) -> Row:
    sampling = Sampling(_NEW_TOKENS, temperature=0)
    plain, drafting = (
        Conversation(model, tokenizer, sampling, None, drafting=settings)
        for settings in ({}, {"prompt_lookup_num_tokens": MOST_GUESSES})
    )
    drafting.warm_up(prompt)
    turns = []
    for _ in range(rounds):
        replies = [each.reply(prompt, lambda _: None, is_alone=True) for each in (plain, drafting)]
        without, speed = (reply.timed_tokens / reply.decode_seconds for reply in replies)
        turns.append((without, speed, speed / without))
        plain.clear()
        drafting.clear()
    without, speed, ratio = medians(turns)
    drafts = explain(model)
    return {
        "tokens": replies[1].new_tokens,
        "plain_per_s": without,
        "lookup_per_s": speed,
        "gain": ratio,
        "is_same": replies[0].text == replies[1].text,
        "drafted": drafts.drafted_tokens,
        "accepted": drafts.accepted_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a shape, with random weights, is given no tasks")
    parser.add_argument("--format", default="q4_k_m")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    device, rounds = present_device(arguments.device), arguments.rounds
    subject = Subject(arguments.model, arguments.model in SHAPES, device, usual_dtype(device))
    model, tokenizer, _ = subject.packed(arguments.format)
    with torch.no_grad():
        times = step_seconds(model, rounds)
    steps = [{"tokens": n, "ms": 1e3 * s, "cost": s / times[1]} for n, s in times.items()]
    print(table(steps, *_STEP_COLUMNS), flush=True)
    prompts = {} if subject.is_shape else TASKS
    tasks = [
        {"task": k, **_task_row(model, tokenizer, text, rounds)} for k, text in prompts.items()
    ]
    if tasks:
        print(f"\n{table(tasks, *_TASK_COLUMNS)}")
    setup = {"model": subject.name, "weights": arguments.format, "rounds": rounds}
    write_study(arguments.json, device, {**setup, "steps": steps, "tasks": tasks})


if __name__ == "__main__":
    main()
