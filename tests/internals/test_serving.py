"""The parts of the server that a client cannot see, on a loopback port that each test opens."""

import json
import sys
import threading
from contextlib import closing, contextmanager

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.models import GRANITE, real_tokenizer
from tests.support.serving import WEATHER, answer, save_chat_model, send, until
from tests.support.targets import TEST_ALL
from torch_metalq._hf import serving
from torch_metalq._hf.serving.settings import Settings, listen, url_of
from torch_metalq._hf.serving.stops import Stops

openai = pytest.importorskip("openai")
pytest.importorskip("transformers", "5.27")

from transformers.utils.chat_parsing import ResponseParser  # noqa: E402

from torch_metalq._hf.serving import compat, guard, tool_calls  # noqa: E402
from torch_metalq._hf.serving.server import Server  # noqa: E402
from torch_metalq._measure import serving as benchmark  # noqa: E402

CHAT, HELLO = "/v1/chat/completions", [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return mq.load(save_chat_model(tmp_path_factory.mktemp("served") / "chat.gguf"), device="cpu")


@contextmanager
def running(model, tokenizer):
    """Gives a client, and the jobs that have been submitted."""
    server, jobs = Server(model, tokenizer, Settings("tiny")), []
    submit = server._scheduler.submit
    server._scheduler.submit = lambda job: (jobs.append(job), submit(job))
    with listen("127.0.0.1", 0, None) as listener:
        client = openai.OpenAI(base_url=url_of(listener), api_key="none", max_retries=0)
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            with client:
                yield client, jobs
            until(lambda: not server._scheduler._running)
        finally:
            server.stop()
            thread.join()


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_go_away_stop_their_replies(loaded, stream):
    bodies = {CHAT: {"messages": HELLO}, "/v1/completions": {"prompt": "a"}}
    bodies["/v1/responses"] = {"input": "a"}
    with running(*loaded) as (client, jobs):
        endless = {"max_tokens": 300_000, "stream": stream}
        connections = [send(client, path, body | endless) for path, body in bodies.items()]
        until(lambda: len(jobs) == 3 and all(job.goes_on for job in jobs))
        for connection in connections:
            connection.close()
        until(lambda: not any(job.is_wanted for job in jobs))


def test_a_failure_is_reported_and_the_server_goes_on(loaded, capsys):
    model, tokenizer = loaded
    with running(model, tokenizer) as (client, _):
        norm = model.model.norm.weight.data
        before = norm.clone()
        norm.fill_(float("nan"))
        try:
            with pytest.raises(openai.InternalServerError, match="NaN"):
                client.chat.completions.create(model="tiny", messages=HELLO)
            with pytest.raises(openai.APIError, match="NaN"):
                list(client.chat.completions.create(model="tiny", messages=HELLO, stream=True))
            events = client.responses.create(model="tiny", input="a", stream=True)
            assert "NaN" in list(events)[-1].response.error.message
        finally:
            norm.copy_(before)
        assert "A request failed" in capsys.readouterr().err
        # The reply is cut in the middle of its call.
        status, text = answer(client, CHAT, {"messages": HELLO, "tools": TOOLS, "max_tokens": 2})
        assert (status, "could not be parsed" in text) == (500, True)
        assert answer(client, CHAT, {"messages": HELLO, "max_tokens": 2})[0] == 200


def test_what_a_model_cannot_do_is_refused(loaded, monkeypatch):
    model, tokenizer = loaded
    with pytest.raises(ValueError, match="context length is 1048576"):
        Server(model, tokenizer, Settings("tiny", context=1 << 21))
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[0].content }}")
    monkeypatch.setattr(tokenizer, "response_template", None)
    monkeypatch.setattr(guard, "_BODY_SECONDS", 0.2)
    with running(model, tokenizer) as (client, _):
        assert "calls tools" in answer(client, CHAT, {"messages": HELLO, "tools": TOOLS})[1]
        tokenizer.chat_template = None
        assert "no chat template" in answer(client, CHAT, {"messages": HELLO})[1]
        with closing(send(client, CHAT, b"{", **{"Content-Length": "9"})) as unfinished:
            assert unfinished.getresponse().status == 408


def test_the_extra_is_asked_for_by_name(monkeypatch):
    monkeypatch.setattr(serving, "version", lambda _: "5.17.0")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(
        RuntimeError, match=r"uvicorn, transformers 5\.27 .* is 5\.17\.0.*\[serve\]"
    ):
        serving.require_extra()


@pytest.fixture(scope="module")
def backend():
    return real_tokenizer().backend_tokenizer


_PIECES = st.sampled_from(["the", " the", "re", ".", "\n", " ", "é", "🙂", "猫"])


@settings(max_examples=200)
@given(
    st.lists(_PIECES, max_size=12),
    st.lists(st.lists(_PIECES | st.just("h"), min_size=1, max_size=2)),
)
def test_a_reply_ends_just_before_a_stop_string(backend, pieces, stop_pieces):
    tokens, strings = backend.encode("".join(pieces)).ids, ["".join(each) for each in stop_pieces]
    stops, kept, expected = Stops(backend, strings), [], "".join(pieces)
    for count, token in enumerate(tokens, 1):
        kept += stops.take(token)
        text = backend.decode(tokens[:count])
        starts = [text.find(stop) for stop in strings if stop in text and text[-1] != "\ufffd"]
        assert stops.is_met == bool(starts)
        if starts:
            expected = text[: min(starts)]
            break
    assert backend.decode(kept + stops.rest()) == expected


def test_granites_list_of_calls_is_parsed_whole_and_streamed():
    tokenizer, end = transformers.AutoTokenizer.from_pretrained(GRANITE), "<|end_of_text|>"
    before = tokenizer.apply_chat_template(HELLO, TOOLS, tokenize=False)
    tool_calls.prepare_for_tools(tokenizer, "granitemoe", [end])
    assert tokenizer.apply_chat_template(HELLO, TOOLS, tokenize=False) == before
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
    prompt = tokenizer.apply_chat_template(HELLO, TOOLS, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(f"<|tool_call|>{json.dumps(calls)}{end}")
    whole = tokenizer.parse_response(reply, prefix=prompt)
    assert [call["function"] for call in whole["tool_calls"]] == calls

    parser = ResponseParser(tokenizer.response_template, prompt, tokenizer=tokenizer)
    events = tool_calls.OneCallAtATime(parser).feed(reply)
    assert [e["value"]["function"] for e in events if e["type"] == "region_close"] == calls
    history = tokenizer.apply_chat_template([*HELLO, whole], tokenize=False)
    assert tokenizer.decode(reply) in history


def test_a_gguf_files_kind_of_model_finds_its_template():
    plain = type("Tokenizer", (), {"chat_template": "", "response_template": None})
    expected = compat.get_response_template(None, transformers.Gemma4Config())
    tool_calls.prepare_for_tools(plain, "gemma4_text", [])
    assert plain.response_template == expected is not None


@pytest.mark.skipif(not TEST_ALL, reason="starts a process for its clients")
def test_the_benchmark(monkeypatch, capsys):
    flags = ["--device", "cpu", "--format", "bf16", "--new-tokens", "8", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["serving", "tiny", *flags, "--requests", "10"])
    benchmark.main()
    printed = capsys.readouterr().out
    for part in ("of generate()", "times 1 client", "8 of 8 replies", "process MB"):
        assert part in printed
