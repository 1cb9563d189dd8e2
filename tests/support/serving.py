"""A tiny chat model that answers a request with tools by calling one, and plain requests."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from itertools import pairwise

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import torch_metalq as mq
from tests.support.models import fill_repeatably, tiny_model

NAME, KEY = "tiny", "correct-horse"
END, ASK = "<|im_end|>", "<|use_a_tool|>"
CALL = ("<tool_call>", '{"name": "weather",', '"arguments": {"city":"Oslo"}}', "</tool_call>")
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}"
    "{% if tools and messages[-1].role == 'user' %}" + ASK + "{% endif %}"
)
# The model's other replies hold only these.
_WORDS = ["Ġ", *"abcdefghijklmnopqrstuvwxyz"]


def chat_tokenizer():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, "<|im_start|>"])
    backend.add_tokens([AddedToken(text, normalized=False) for text in (ASK, *CALL)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=_TEMPLATE)


def save_chat_model(path):
    """Each token of the call has a channel of its own, which no layer writes to."""
    tokenizer = chat_tokenizer()
    script = tokenizer.convert_tokens_to_ids([ASK, *CALL, END])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1 << 20}
    ends = {"bos_token_id": None, "eos_token_id": script[-1]}
    model = fill_repeatably(tiny_model(**sizes, **ends, tie_word_embeddings=False))
    table, head, own = model.model.embed_tokens.weight.data, model.lm_head.weight.data, len(script)
    table[:, :own] = head[:, :own] = 0
    is_word = torch.isin(
        torch.arange(len(head)), torch.tensor(tokenizer.convert_tokens_to_ids(_WORDS))
    )
    head[~is_word] = 0
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data[:own] = layer.mlp.down_proj.weight.data[:own] = 0
    for channel, (token, following) in enumerate(pairwise(script)):
        table[token, channel] = head[following, channel] = 256
    mq.quantize_model(model, "bf16")
    mq.save_gguf(model, tokenizer, path)
    return str(path)


@contextmanager
def serving(file, *flags, program=(sys.executable, "-m", "torch_metalq"), **environment):
    import openai

    command = [*program, "serve", file, "--port", "0", "--name", NAME]
    options = {"env": os.environ | environment, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--device", "cpu", *flags], **options) as process:
        try:
            notes = ""
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+/v1);", notes)):
                line = process.stderr.readline()
                assert line, notes
                notes += line
            with openai.OpenAI(base_url=found[1], api_key=KEY, max_retries=0) as client:
                yield client, process
        finally:
            process.kill()


def send(client, path, body=None, **headers):
    """Without the openai package, which would tidy the request up. Gives the connection."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | headers
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def answer(*request, **headers):
    with closing(send(*request, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def until(is_done):
    for _ in range(600):
        if is_done():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")
