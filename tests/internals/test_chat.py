"""What lies under `torch-metalq generate`: the model's source, the conversation and its cache."""

import io
import re

import pytest
import torch

from tests.support.command import run
from tests.support.compiling import watch_inductor
from tests.support.models import SMOLLM2, save_tiny_model
from torch_metalq._hf.conversation import Conversation, Sampling
from torch_metalq._hf.loading import Source, load_quantized


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("modèle à moi"))


@pytest.mark.slow
def test_kv_bits_keeps_a_chat_in_a_packed_cache(tiny, capsys, monkeypatch):
    def chat(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd then?"))
        with torch.profiler.profile(record_shapes=True) as profile:
            status, out, err = run(capsys, "generate", tiny, "--max-new-tokens", "4", *flags)
        assert status == 0, err
        appends = (e.input_shapes for e in profile.events() if e.name == "metalq::_kv_append")
        widths = {(keys[-1], values[-1]) for keys, values, *_ in appends}
        return out, re.findall(r"\((\d+) tokens\)", err), widths

    graphs = watch_inductor(monkeypatch)
    plain, packed = chat(), chat("--kv-bits", "8,4")
    # Heads of 16, and the second turn computes only its own tokens.
    assert (plain[2], packed[2], packed[1]) == (set(), {(16, 8)}, plain[1])
    assert chat("--kv-bits", "8,4", "--compile") == packed
    assert graphs == []


@pytest.mark.slow
def test_a_chat_remembers_without_computing_old_turns_again():
    loaded = load_quantized(Source.named(SMOLLM2), "q8_0", torch.device("cpu"), None)
    chat, pieces = Conversation(loaded.model, loaded.tokenizer, Sampling(24), None), []
    first = chat.reply("My cat is called Pixel. Say OK.", pieces.append)
    assert "".join(pieces) == first.text
    second = chat.reply("What is my cat called?", pieces.append)
    assert "Pixel" in second.text
    assert second.prompt_tokens < first.prompt_tokens


def test_a_gguf_on_the_hub_is_named_by_its_repository_and_file():
    source = Source.named("owner/model-GGUF/sub/model.Q4_K_M.gguf")
    assert (source.name, source.hub_file) == ("owner/model-GGUF", "sub/model.Q4_K_M.gguf")
