"""What lies under `torch-metalq generate`: the model's source, the conversation and its cache."""

import copy
import io
import re
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

import torch_metalq as mq
from tests.support.command import run
from tests.support.compiling import watch_inductor
from tests.support.gguf_fixtures import fixture
from tests.support.hybrids import packed_hybrid
from tests.support.models import SMOLLM2, real_tokenizer, save_tiny_model
from tests.support.replaying import packed_model
from torch_metalq._hf.conversation import Conversation, Sampling, _TimingStreamer
from torch_metalq._hf.loading import load_quantized
from torch_metalq._hf.packing import Packing
from torch_metalq._hf.prompting import Prompter
from torch_metalq._hf.source import Source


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
    loaded = load_quantized(Source.named(SMOLLM2), Packing("q8_0"), torch.device("cpu"), None)
    chat, pieces = Conversation(loaded.model, loaded.tokenizer, Sampling(24), None), []
    first = chat.reply("My cat is called Pixel. Say OK.", pieces.append)
    assert "".join(pieces) == first.text
    second = chat.reply("What is my cat called?", pieces.append)
    assert "Pixel" in second.text
    assert second.prompt_tokens < first.prompt_tokens


# As in Qwen's, the reasoning that opens each reply is left out of the earlier turns.
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_ten_turns_each_start_from_the_first_change_or_the_checkpoint_before_it(kind, monkeypatch):
    tokenizer = copy.deepcopy(real_tokenizer())
    tokenizer.chat_template = DROPS_REASONING
    make = packed_hybrid if kind == "qwen3_5_text" else packed_model
    model, encoded = make(kind, vocab_size=len(tokenizer)), [[]]
    chat, encode = Conversation(model, tokenizer, Sampling(8), None), Prompter.encode
    monkeypatch.setattr(Prompter, "encode", lambda *a: (p := encode(*a), encoded.append(p.ids))[0])
    for turn in range(10):
        reply = chat.reply(f"Question {turn}: " + "why so? " * 20, lambda _: None)
        before, ids = encoded[-2:]
        same = next((i for i, token in enumerate(before) if token != ids[i]), len(before))
        assert turn == 0 or len(before) - 8 < same < len(before)
        start = same if kind == "llama" else max(0, len(before) - 32)
        assert reply.prompt_tokens == len(ids) - start
    afresh = model.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :]
    assert reply.text == tokenizer.decode(afresh, skip_special_tokens=True)


def test_a_long_prompt_shows_its_progress(capsys):
    model = packed_model(vocab_size=len(real_tokenizer()), max_position_embeddings=2048)
    chat = Conversation(model, real_tokenizer(), Sampling(2), None)
    for count, is_shown in ((20, False), (600, True)):
        chat.reply("so " * count, lambda _: None)
        assert ("Reading the prompt" in capsys.readouterr().err) == is_shown


def test_a_gguf_on_the_hub_is_named_by_its_repository_and_file():
    source = Source.named("owner/model-GGUF/sub/model.Q4_K_M.gguf")
    assert (source.name, source.hub_file) == ("owner/model-GGUF", "sub/model.Q4_K_M.gguf")


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_streamed_text_is_whole_characters_and_adds_up(kind):
    is_spm = kind == "sentencepiece"
    path = fixture("llama")
    tokenizer = mq.load_gguf_tokenizer(path) if is_spm else AutoTokenizer.from_pretrained(SMOLLM2)
    assert ("<0xF0>" in tokenizer.get_vocab()) == is_spm
    ids = tokenizer.encode("The sky\n is  光学 \U0001f999\U0001f999 café", add_special_tokens=False)
    ids[3:3] = [tokenizer.eos_token_id]
    decode, pieces = partial(tokenizer.decode, skip_special_tokens=True), []
    streamer = _TimingStreamer(decode, pieces.append)
    streamer.put(torch.tensor([[1, 2]]))
    for index, token in enumerate(ids):
        streamer.put(torch.tensor([token]))
        if "\ufffd" not in (so_far := decode(ids[: index + 1])):
            assert "".join(pieces) == so_far
    streamer.end()
    assert "".join(pieces) == decode(ids)
