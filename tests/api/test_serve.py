"""`torch-metalq serve` on a GGUF file, through the openai package, on a port of its own."""

import json
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
import torch

import torch_metalq as mq
from tests.support.adapters import slightly_tuned
from tests.support.command import run
from tests.support.serving import (
    END,
    KEY,
    NAME,
    WEATHER,
    answer,
    save_chat_model,
    send,
    serving,
    until,
)

openai = pytest.importorskip("openai")
pytest.importorskip("transformers", "5.27")
# The openai package calls the completions route deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

PAGE = "http://localhost:3000"
CHAT, CONTEXT, PLACES = "/v1/chat/completions", 30_000, 9
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("served") / "chat.gguf")


@pytest.fixture(scope="module")
def loaded(file):
    return mq.load(file, device="cpu")


@pytest.fixture(scope="module")
def client(file):
    with serving(file, "--context", str(CONTEXT), "--queue", "1") as (client, process):
        yield client
        process.terminate()
        assert (process.wait(), "Traceback" in process.stderr.read()) == (0, False)


def chat(client, messages=HELLO, **settings):
    return client.chat.completions.create(model=NAME, messages=messages, **settings)


def streamed_text(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


def generated(loaded, prompt, count, seed=0, **settings):
    model, tokenizer = loaded
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    torch.manual_seed(seed)
    output = model.generate(**inputs, max_new_tokens=count, **settings)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_each_route_gives_generates_reply_whole_and_streamed(client, loaded):
    assert [model.id for model in client.models.list()] == [NAME]
    expected, whole = generated(loaded, HELLO, 20), chat(client, max_tokens=20)
    assert len(set(expected)) > 5
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == (
        expected.strip(),
        20,
    )
    assert whole.choices[0].finish_reason == "length"
    assert streamed_text(chat(client, max_completion_tokens=20, stream=True)) == expected
    assert answer(client, CHAT, {"messages": HELLO, "max_tokens": 1, "stream": True})[1].endswith(
        "data: [DONE]\n\n"
    )

    request = {"model": NAME, "input": "hello", "max_output_tokens": 20}
    assert client.responses.create(**request).output_text == expected.strip()
    events = client.responses.create(**request, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == expected

    request, expected = {"model": NAME, "prompt": "é", "max_tokens": 9}, generated(loaded, "é", 9)
    assert client.completions.create(**request).choices[0].text == expected
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_a_tool_is_called_and_its_result_is_read(client, loaded):
    tools, call = [{"type": "function", "function": WEATHER}], ("weather", {"city": "Oslo"})
    choice = chat(client, tools=tools).choices[0]
    (made,) = choice.message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == call
    assert choice.finish_reason == "tool_calls"
    deltas = (chunk.choices[0].delta for chunk in chat(client, tools=tools, stream=True))
    (streamed,) = (each.function for delta in deltas for each in delta.tool_calls or ())
    assert (streamed.name, json.loads(streamed.arguments)) == call
    output = client.responses.create(
        model=NAME, input="hi", tools=[{"type": "function", **WEATHER}]
    )
    assert (output.output[-1].name, json.loads(output.output[-1].arguments)) == call
    assert (
        not chat(client, tools=tools, tool_choice="none", max_tokens=9)
        .choices[0]
        .message.tool_calls
    )

    result = {"role": "tool", "tool_call_id": made.id, "content": "rain"}
    reply = chat(client, [*HELLO, choice.message, result], tools=tools, max_tokens=9, stream=True)
    function = {"arguments": call[1], "name": call[0]}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    assert streamed_text(reply) == generated(loaded, [*HELLO, turn, result], 9)


def test_eight_at_once_get_the_replies_that_each_gets_alone(client, loaded):
    def settings(number):
        return {"temperature": number / 8, "top_p": 0.9, "seed": number} if number % 2 else {}

    def ask(number):
        stream = chat(
            client, prompts[number], max_tokens=60 + number, stream=True, **settings(number)
        )
        return streamed_text(stream)

    prompts = [[{"role": "user", "content": letter * 3 * n}] for n, letter in enumerate("stuvwxyz")]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(8)))
    for number, reply in enumerate(replies):
        own = settings(number) | {"do_sample": bool(number % 2)}
        assert reply == generated(loaded, prompts[number], 60 + number, **own)


def test_stop_strings_bias_and_penalties(client, loaded):
    text, tokenizer = generated(loaded, HELLO, 40), loaded[1]
    stop, before = text[20:23], text[: text.index(text[20:23])]
    choice = chat(client, stop=["never", stop]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (before.strip(), "stop")
    assert streamed_text(chat(client, stop=stop, stream=True)) == before

    ended = chat(client, logit_bias={tokenizer.convert_tokens_to_ids(END): 100})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)
    penalised = streamed_text(chat(client, max_tokens=40, frequency_penalty=2, stream=True))
    assert len(set(penalised)) > len(set(text))


BAD = [
    ({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, 404, "only the model 'tiny'"),
    ({"generation_config": '{"custom_generate": "folder"}'}, 400, "generation_config"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "chat_template"),
    ({"chat_template_kwargs": {"max_length": 10**12}}, 400, "max_length"),
    ({"messages": None}, 400, "no messages"),
    ({"messages": []}, 400, "messages"),
    ({"messages": "hello"}, 400, "messages"),
    ({"messages": [{"content": "hello"}]}, 400, "lacks 'role'"),
    ({"messages": [{"role": "user", "content": 7}]}, 400, "messages"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "messages"),
    ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, 400, f"length of {CONTEXT}"),
    ({"messages": [{"role": "user", "content": "x" * (1 << 20)}]}, 413, "1048576 bytes"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"temperature": float("nan")}, 400, "temperature"),
    ({"top_p": 2}, 400, "top_p"),
    ({"seed": 2**64}, 400, "seed"),
    ({"stop": [""]}, 400, "stop"),
    ({"logit_bias": {"9999": 1}}, 400, "logit_bias"),
    ({"n": 2}, 400, "of n;"),
    ({"response_format": {"type": "json_object"}}, 400, "response_format"),
    ({"tool_choice": "required"}, 400, "tool_choice"),
    ({"tools": [{"type": "web_search"}]}, 400, "function"),
    ({"colour": "blue"}, 422, "colour"),
]


def test_bad_requests_are_refused_by_name_and_stop_nothing(client):
    for change, expected, cause in BAD:
        for stream in (False, True):
            status, text = answer(client, CHAT, {"messages": HELLO, "stream": stream} | change)
            assert (status, cause in json.loads(text)["error"]["message"]) == (expected, True), text
    for body in (b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000):
        assert answer(client, CHAT, body)[0] == 400
    # With no stated length.
    assert answer(client, CHAT, iter([b" " * 600_000] * 2))[0] == 413
    for prompt in ("", ["a"], [1, 2]):
        assert answer(client, "/v1/completions", {"prompt": prompt})[0] == 400
    for path in ("/load_model", "/reset", "/v1/audio/transcriptions", "/v1/systemone", "/docs"):
        assert answer(client, path, {"model": NAME})[0] == 404
    assert chat(client, max_tokens=2).usage.completion_tokens == 2


def test_nothing_is_fetched_at_a_clients_word(client, file):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/x.png", file):
            for kind in ("image_url", "video_url", "audio_url", "input_image", "input_file"):
                parts = [{"type": "text", "text": "hi"}, {"type": kind, kind: {"url": url}}]
                turns = [{"role": "user", "content": parts}]
                bodies = {"messages": turns}, {"input": turns}, {"input": parts}
                for path, body in zip((CHAT, *["/v1/responses"] * 2), bodies, strict=True):
                    status, text = answer(client, path, body)
                    assert (status, "only text" in text) == (400, True)
        assert select.select([bait], [], [], 0)[0] == []


def test_web_pages_are_refused(client):
    assert answer(client, "/v1/models", Host="localhost:1")[0] == 200
    assert answer(client, "/v1/models", Host="rebound.invalid")[0] == 403
    assert answer(client, CHAT, {"messages": HELLO}, Origin=PAGE)[0] == 403


def test_a_full_queue_is_refused_and_clients_that_leave_free_their_places(client):
    endless, short = ({"messages": HELLO, "max_tokens": count} for count in (10**9, 1))
    with ExitStack() as stack:
        for _ in range(PLACES):
            connection = stack.enter_context(
                closing(send(client, CHAT, endless | {"stream": True}))
            )
            assert stack.enter_context(connection.getresponse()).status == 200
        assert answer(client, CHAT, short)[0] == 503
        assert answer(client, "/health")[0] == 200
    until(lambda: answer(client, CHAT, short)[0] == 200)


def test_a_key_an_origin_our_options_and_ctrl_c(file, loaded):
    flags = ("--allow-origin", PAGE, "--kv-bits", "8", "--draft", "lookup", "--context", "1000000")
    with serving(file, *flags, TORCH_METALQ_API_KEY=KEY) as (client, process):
        for wrong in ({}, *({"Authorization": x} for x in ("Bearer correct", KEY, "Bearer é"))):
            assert answer(client, "/v1/models", **wrong)[0] == 401
        headers = {"Origin": PAGE, "Host": "another.invalid"}
        response = client.models.with_raw_response.list(extra_headers=headers)
        assert response.headers["access-control-allow-origin"] == PAGE

        expected = generated(loaded, HELLO, 30, cache=mq.QuantKVCache(loaded[0], 8, 8))
        assert streamed_text(chat(client, max_tokens=30, stream=True)) == expected

        stream = chat(client, max_tokens=10**6, stream=True)
        next(stream), next(stream)
        process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            streamed_text(stream)
        assert (process.wait(), process.stderr.read()) == (0, "")


def test_what_is_refused_before_the_model_loads(capsys, monkeypatch):
    monkeypatch.delenv("TORCH_METALQ_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = ("--port", str(taken.getsockname()[1]))
        for flags, cause in (
            (("--host", "0.0.0.0"), "needs --api-key"),
            (("--host", ""), "needs --api-key"),
            (("--api-key", ""), "one word"),
            (("--allow-origin", "*"), "not an origin"),
            ((), "cannot listen on port"),
        ):
            status, _, notes = run(capsys, "serve", "absent.gguf", *port, *flags)
            assert (status, cause in notes, "Loading" in notes) == (1, True, False), notes


def test_an_adapter_is_served(file, loaded, tmp_path):
    slightly_tuned(mq.load(file, device="cpu")[0], step=1.0).save_pretrained(tmp_path)
    replies = []
    for model, tokenizer in (loaded, mq.load(file, device="cpu", adapter=tmp_path)):
        inputs = tokenizer("hello", return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)
        replies.append(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], True))
    with serving(file, "--adapter", tmp_path) as (client, _):
        reply = client.completions.create(model=NAME, prompt="hello", max_tokens=4, temperature=0)
    assert replies[0] != replies[1] == reply.choices[0].text
