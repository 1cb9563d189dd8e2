"""The server's speed with one client and with eight, beside `generate`, and its memory.

python -m torch_metalq._measure.serving MODEL_OR_SHAPE [--format q4_k_m] [--json FILE]

The clients are those of the `openai` package, in a process of their own, and they stream. Every
rate is new tokens over the whole time, with the prompt. No reply ends before its limit.
"""

import argparse
import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any, NamedTuple

import torch

from .._base.text import format_table
from .._device import device_for, present_device
from .._hf.serving import require_extra
from .._hf.serving.settings import Settings, listen, url_of
from .memory import resident_bytes
from .report import write_study
from .subject import SHAPES, Subject, usual_dtype
from .timing import medians

_CLIENTS, _NAME = 8, "model"
_TOPICS = ("rivers", "bread", "the moon", "bicycles", "chess", "volcanoes", "violins", "bees")


class _Question(NamedTuple):
    text: str
    new_tokens: int

    @property
    def messages(self) -> list[Any]:
        return [{"role": "user", "content": self.text}]


# The replies' texts, and the seconds for them all.
_Answers = tuple[list[str], float]
_Ask = Callable[[Sequence[_Question]], _Answers]


async def _stream_all(url: str, questions: Sequence[_Question]) -> _Answers:
    from openai import AsyncOpenAI

    places = asyncio.Semaphore(_CLIENTS)

    async def ask(question: _Question) -> str:
        async with places:
            stream = await client.chat.completions.create(
                model=_NAME,
                messages=question.messages,
                max_tokens=question.new_tokens,
                temperature=0,
                stream=True,
            )
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        await client.models.list()
        start = perf_counter()
        return await asyncio.gather(*map(ask, questions)), perf_counter() - start


def _ask(url: str, questions: Sequence[_Question]) -> _Answers:
    return asyncio.run(_stream_all(url, questions))


@contextmanager
def _serving(model: Any, tokenizer: Any) -> Iterator[_Ask]:
    from .._hf.serving.server import Server

    server = Server(model, tokenizer, Settings(_NAME))
    with (
        listen("127.0.0.1", 0, None) as listener,
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        url, thread = url_of(listener), threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            yield lambda questions: pool.submit(_ask, url, questions).result()
        finally:
            server.stop()
            thread.join()


class _Bench:
    def __init__(self, model: Any, tokenizer: Any, ask: _Ask, is_shape: bool) -> None:
        self._model, self._tokenizer, self._ask, self._is_shape = model, tokenizer, ask, is_shape
        self._numbers = count()

    def _question(self, new_tokens: int) -> _Question:
        """Each is new, so that no prompt is found in the server's cache."""
        number = next(self._numbers)
        if not self._is_shape:
            topic = _TOPICS[number % len(_TOPICS)]
            return _Question(
                f"Essay {number}: write {'very ' * (number % 5)}much about {topic}.", new_tokens
            )
        words = Random(number).choices(range(len(self._tokenizer)), k=40 + number % 25)
        return _Question(self._tokenizer.decode(words), new_tokens)

    def _generate(self, question: _Question, **settings: Any) -> tuple[Any, int]:
        """With the prompt's length."""
        inputs = self._tokenizer.apply_chat_template(
            question.messages, add_generation_prompt=True, return_tensors="pt"
        ).to(self._model.device)
        settings |= {"do_sample": False, "max_new_tokens": question.new_tokens}
        return self._model.generate(**inputs, **settings), inputs["input_ids"].shape[1]

    def rates(self, new_tokens: int) -> list[float]:
        """Of `generate`, one client, eight, and eight whose replies differ in length."""
        start = perf_counter()
        self._generate(self._question(new_tokens))[0].tolist()
        rates = [new_tokens / (perf_counter() - start)]
        uneven = [new_tokens * (_CLIENTS + 1 + 2 * i) // (2 * _CLIENTS) for i in range(_CLIENTS)]
        for lengths in ([new_tokens], [new_tokens] * _CLIENTS, uneven):
            rates.append(sum(lengths) / self._ask([*map(self._question, lengths)])[1])
        return rates

    def departures(self, new_tokens: int) -> list[float]:
        """Of the eight replies, those that leave `generate`'s: how close its choice was there.

        That is the gap between its two largest logits, over the larger.
        """
        questions, gaps = [self._question(new_tokens) for _ in range(_CLIENTS)], []
        decode = self._tokenizer.backend_tokenizer.decode
        for question, text in zip(questions, self._ask(questions)[0], strict=True):
            output, first = self._generate(
                question, return_dict_in_generate=True, output_logits=True
            )
            tokens = output.sequences[0, first:].tolist()
            starts = (decode(tokens[: i + 1]).rstrip("\ufffd") for i in range(len(tokens)))
            # A word of a shape's vocabulary ends with a mark, so none is the start of another.
            place = next((i for i, start in enumerate(starts) if not text.startswith(start)), None)
            if place is not None:
                best, second = output.logits[place][0].topk(2).values.tolist()
                gaps.append((best - second) / abs(best))
        return gaps

    def memory(self, requests: int) -> list[list[str]]:
        """After each fifth of so many short requests, from eight clients."""
        device, lines, lengths = device_for(self._model.device), [], Random(0)
        for fifth in range(1, 6):
            self._ask([self._question(lengths.randint(2, 16)) for _ in range(requests // 5)])
            sizes = (resident_bytes(), device.held_bytes())
            lines.append([str(fifth * (requests // 5)), *(f"{size / 1e6:.1f}" for size in sizes)])
        return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model, or a shape to fill with random weights")
    parser.add_argument("--format")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=500, help="over which memory is watched")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    require_extra()
    from .._hf.random_models import word_tokenizer

    device, is_shape = present_device(arguments.device), arguments.model in SHAPES
    dtype = getattr(torch, arguments.dtype) if arguments.dtype else usual_dtype(device)
    model, tokenizer, weights = Subject(arguments.model, is_shape, device, dtype).packed(
        arguments.format
    )
    if is_shape:
        tokenizer = word_tokenizer(model.config.get_text_config().vocab_size)
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0

    with _serving(model, tokenizer) as ask:
        bench = _Bench(model, tokenizer, ask, is_shape)
        # The first round records a step for each size of batch.
        turns = [bench.rates(arguments.new_tokens) for _ in range(1 + arguments.rounds)][1:]
        plain, one, *several = medians(turns)
        names = (f"{_CLIENTS} clients", f"{_CLIENTS} clients, uneven replies")
        lines = [["", "tokens/s", ""], ["generate()", f"{plain:.1f}", ""]]
        lines.append(["1 client", f"{one:.1f}", f"{one / plain:.1%} of generate()"])
        for name, rate in zip(names, several, strict=True):
            lines.append([name, f"{rate:.1f}", f"{rate / one:.2f} times 1 client"])
        print(format_table(lines, "<><"))
        gaps = bench.departures(arguments.new_tokens)
        print(f"\n{_CLIENTS - len(gaps)} of {_CLIENTS} replies in a batch are generate()'s.")
        if gaps:
            print(f"The others leave it where its best two logits are within {max(gaps):.2%}.")
        kinds = ("generate", "one_client", "eight_clients", "eight_uneven")
        figures = {
            "model": arguments.model,
            "weights": weights,
            "new_tokens": arguments.new_tokens,
            "rounds": arguments.rounds,
            "tokens_per_s": dict(zip(kinds, (plain, one, *several), strict=True)),
            "same_replies": _CLIENTS - len(gaps),
        }
        write_study(arguments.json, device, figures)
        if arguments.requests:
            heads = ["requests", "process MB", "device MB"]
            print(f"\n{format_table([heads, *bench.memory(arguments.requests)], '>>>')}")


if __name__ == "__main__":
    main()
