"""What a step of several tokens costs, and what prompt look-up gains on three tasks.

python -m torch_metalq._measure.drafting MODEL_OR_SHAPE [--format q4_k_m] [--device cpu]
"""

import argparse
from functools import partial
from typing import Any

import torch

from .._base.text import format_table
from .._device import device_for, present_device
from .._hf.conversation import Conversation, Sampling
from .._hf.generation.drafting import MOST_GUESSES
from .._hf.generation.drafting.draft_model import open_replay
from .._hf.generation.drafting.pace import STEP_SIZES
from .subject import SHAPES, Subject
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


def _task_row(model: Any, tokenizer: Any, prompt: str, rounds: int) -> list[str]:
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
    is_same = "yes" if replies[0].text == replies[1].text else "no"
    speeds = (f"{without:.1f}", f"{speed:.1f}", f"{ratio:.2f}x")
    return [str(replies[1].new_tokens), *speeds, is_same, str(replies[1].drafts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a shape, with random weights, is given no tasks")
    parser.add_argument("--format", default="q4_k_m")
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    device, rounds = present_device(arguments.device), arguments.rounds
    dtype = torch.bfloat16 if device_for(device).is_gpu else torch.float32
    subject = Subject(arguments.model, arguments.model in SHAPES, device, dtype)
    model, tokenizer, _ = subject.packed(arguments.format)
    with torch.no_grad():
        times = step_seconds(model, rounds)
    lines = [[str(n), f"{1e3 * s:.2f}", f"{s / times[1]:.2f}x"] for n, s in times.items()]
    print(format_table([["tokens", "ms a step", "cost"], *lines], ">>>"))
    if not subject.is_shape:
        heads = ["task", "tokens", "plain/s", "look-up/s", "gain", "same text", "drafts"]
        rows = [[name, *_task_row(model, tokenizer, text, rounds)] for name, text in TASKS.items()]
        print(f"\n{format_table([heads, *rows], '<>>>><<')}")


if __name__ == "__main__":
    main()
