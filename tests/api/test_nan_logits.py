"""Logits that are not numbers are an error, and never an answer or a score."""

import io

import pytest
import torch

import torch_metalq as mq
from tests.support.command import run
from tests.support.gguf_fixtures import altered, tensor_source, values_of
from tests.support.models import tiny_model

PROMPT = torch.tensor([[5, 17, 100], [6, 7, 8]])
FAULT = "the logits hold NaN or infinity"


@pytest.fixture
def model():
    model = tiny_model(tie_word_embeddings=False, eos_token_id=None)
    mq.quantize_model(model, "q8_0", skip=["lm_head", "model.embed_tokens"])
    return model


def generate(model, **settings):
    return model.generate(PROMPT.to(model.device), max_new_tokens=6, **settings)


class Streamer(list):
    put = list.append

    def end(self):
        pass


@pytest.mark.mps
def test_where_tokens_reach_the_host_late(model):
    assert generate(model.to("mps")).shape == (2, 9)
    test_no_token_is_streamed_from_a_bad_prompt(model, torch.nan)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_no_token_is_streamed_from_a_bad_prompt(model, value):
    model.lm_head.weight.data[9] = value
    streamer = Streamer()
    with pytest.raises(RuntimeError, match=FAULT):
        generate(model, streamer=streamer)
    assert len(streamer) == 1
    assert generate(model, remove_invalid_values=True).shape == (2, 9)


def test_a_nan_that_arises_in_one_answer(model):
    token = next(t for t in generate(model)[1, 3:5].tolist() if t not in PROMPT)
    model.model.embed_tokens.weight.data[token] = torch.nan
    with pytest.raises(RuntimeError, match=FAULT):
        generate(model)


def test_tokens_that_the_model_rules_out_are_no_fault(model):
    model.lm_head.bias = torch.nn.Parameter(torch.full_like(model.lm_head.weight[:, 0], -torch.inf))
    model.lm_head.bias.data[9] = 0
    assert (generate(model)[:, 3:] == 9).all()


@pytest.mark.parametrize("records", ["0", "1"])
@pytest.mark.parametrize("tensor", ["output.weight", "blk.0.ffn_norm.weight"])
def test_each_command_says_so(tensor, records, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCH_METALQ_RECORD", records)
    values = values_of("mistral", tensor)
    values[9] = torch.nan
    path = str(altered("mistral", tmp_path / "a.gguf", add=[tensor_source(tensor, values)]))
    monkeypatch.setattr("sys.stdin", io.StringIO("the\n"))
    (text := tmp_path / "text").write_text("the rays of the light " * 20)
    for command in (["generate"], ["generate", "the"], ["eval", "--text", str(text)]):
        flags = ["--window-tokens", "8"] if "eval" in command else []
        status, out, err = run(capsys, command[0], path, *command[1:], *flags)
        assert (status, out, FAULT in err) == (1, "", True), err
