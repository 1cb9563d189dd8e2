"""Tokenizers out of GGUF files, and into them."""

import json
from functools import cache

import jinja2
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast, Qwen3_5Tokenizer

from tests.support.gguf_fixtures import FOLDER, altered, contents, fixture
from tests.support.models import GRANITE, SMOLLM2
from torch_metalq._gguf import GgufError, write_gguf
from torch_metalq._hf.gguf import load_gguf_tokenizer
from torch_metalq._hf.gguf.splitting import splittings_like
from torch_metalq._hf.gguf.tokenizer import describe_tokenizer, known_splittings

TEXTS = [
    "12345 3.14159 x =  1 \u00bd 2024-01-02",
    "def f(x):\n\n    return  x\t# I'LL do\n        1\r\n",
    "na\u00efve caf\u00e9 cafe\u0301 , \u00c5ngstr\u00f6m .",
    "\U0001f999\U0001f469\u200d\U0001f469\u200d\U0001f467 \u5149\u5b66",
    " a  b   c \n\n\n  \t ",
    "<|im_start|>hi<|end_of_text|> <|tool_call|><|im_end|>",
    "",
]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2+2?"}]

original = cache(AutoTokenizer.from_pretrained)


def through_a_file(tokenizer, folder, changes=None, spare_rows=0):
    metadata = describe_tokenizer(tokenizer, len(tokenizer) + spare_rows, [])
    write_gguf(folder / "tokenizer.gguf", metadata | (changes or {}), [])
    return load_gguf_tokenizer(folder / "tokenizer.gguf")


def with_keys(name, folder, **keys):
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return load_gguf_tokenizer(altered(name, folder / "a.gguf", changes))


def encode_all(tokenizer):
    return [tokenizer.encode(text) for text in TEXTS]


@pytest.mark.parametrize("name", [SMOLLM2, GRANITE])
def test_a_real_tokenizer_comes_back_the_same(name, tmp_path):
    theirs = original(name)
    ours = through_a_file(theirs, tmp_path, spare_rows=5)
    assert ours.get_vocab() == theirs.get_vocab()
    assert ours.special_tokens_map == theirs.special_tokens_map
    for text in TEXTS:
        assert dict(ours(text)) == dict(theirs(text))
        for skips in (False, True):
            decoded = [t.decode(t.encode(text), skip_special_tokens=skips) for t in (ours, theirs)]
            assert decoded[0] == decoded[1]
    chats = [t.apply_chat_template(CHAT, add_generation_prompt=True) for t in (ours, theirs)]
    assert dict(chats[0]) == dict(chats[1])


@pytest.mark.parametrize(
    ("name", "architecture", "pre"),
    [(SMOLLM2, "llama", "smollm"), (GRANITE, "granitemoe", "refact")],
)
def test_the_converters_pre_gives_the_models_own_tokenizer_json(name, architecture, pre, tmp_path):
    changes = {"general.architecture": architecture, "tokenizer.ggml.pre": pre}
    ours = through_a_file(original(name), tmp_path, changes)
    theirs = tokenizers.Tokenizer.from_pretrained(name)
    assert encode_all(ours) == [theirs.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_sentencepiece_files_tokenise_as_sentencepiece(name, tmp_path):
    expected = json.loads((FOLDER / "sentencepiece_ids.json").read_text(encoding="utf-8"))[name]
    loaded = load_gguf_tokenizer(fixture(name))
    # What the converter writes when it has no SentencePiece model.
    unscored = with_keys(name, tmp_path, scores=[-1000.0] * 400)
    loaded.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    for tokenizer in (loaded, unscored, saved, through_a_file(loaded, tmp_path)):
        for text, ids in expected.items():
            assert tokenizer.encode(text) == [tokenizer.bos_token_id, *ids]
            assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_a_space_before_only_the_first_word_is_kept(tmp_path):
    always = load_gguf_tokenizer(fixture("llama"))
    first = with_keys("llama", tmp_path, **{"metaspace.prepend_scheme": "first"})
    assert always.tokenize("</s>the") == ["</s>", "\u2581the"]
    assert "".join(first.tokenize("the</s>the")) == "\u2581the</s>the"
    assert through_a_file(first, tmp_path).encode("the</s>the") == first.encode("the</s>the")


def test_phi3s_markers_swallow_white_space():
    tokenizer = load_gguf_tokenizer(fixture("phi3"))
    tokens = tokenizer.convert_ids_to_tokens(tokenizer.encode("<|user|>\nthe<|end|>\n"))
    assert tokens == ["<|user|>", "\u2581the", "<|end|>"]


@pytest.mark.parametrize(
    ("bos", "eos"), [(False, False), (True, False), (False, True), (True, True)]
)
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_bos_and_eos_are_added_as_the_file_says(name, bos, eos, tmp_path):
    tokenizer = with_keys(name, tmp_path, add_bos_token=bos, add_eos_token=eos)
    expected = [1] * bos + tokenizer.encode("the", add_special_tokens=False) + [2] * eos
    assert tokenizer.encode("the") == expected
    assert through_a_file(tokenizer, tmp_path).encode("the") == expected


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", "aB|'|S| 1234| | 5|;|\n|/"),
        ("smollm", "aB|'|S| |1|2|3|4|  |5|;|\n|/"),
        ("llama-bpe", "aB|'S| |123|4| | |5|;\n|/"),
        ("qwen2", "aB|'S| |1|2|3|4| | |5|;\n|/"),
        ("tekken", "a|B|'S| |1|2|3|4| | |5|;\n/"),
        ("gpt-4o", "a|B'S| |123|4| | |5|;\n/"),
    ],
)
def test_pre_chooses_the_split(pre, pieces, tmp_path):
    text = pieces.replace("|", "")
    splitter = with_keys("qwen3", tmp_path, pre=pre).backend_tokenizer.pre_tokenizer
    assert "|".join(text[a:b] for _, (a, b) in splitter.pre_tokenize_str(text)) == pieces


def test_pre_gives_the_defaults_that_older_files_leave_out(tmp_path):
    unstated = {"add_bos_token": None, "normalizer.nfc": None, "merges": ["t h"]}
    llama, qwen = (
        with_keys("qwen3", tmp_path, pre=pre, **unstated) for pre in ("llama-bpe", "qwen2")
    )
    assert llama.convert_ids_to_tokens(llama.encode(" the")) == [llama.bos_token, "\u0120the"]
    assert qwen.convert_ids_to_tokens(qwen.encode(" the")) == ["\u0120", "th", "e"]
    assert qwen.backend_tokenizer.normalizer.normalize_str("e\u0301") == "\u00e9"


def test_the_probe_tells_every_rule_from_the_others():
    for row in known_splittings():
        alike = splittings_like(row.pre_tokenizer(), known_splittings())
        assert {other.patterns for other in alike} == {row.patterns}


@pytest.mark.parametrize(
    ("pre", "message"), [("novel", "'novel', which is unknown"), (None, "missing")]
)
def test_an_unknown_pre_warns(pre, message, tmp_path):
    with pytest.warns(UserWarning, match=f"tokenizer.ggml.pre is {message}"):
        assert with_keys("qwen3", tmp_path, pre=pre).tokenize(" the") == ["\u0120the"]


def test_user_defined_tokens_stay_whole_and_are_not_skipped(tmp_path):
    tokenizer = load_gguf_tokenizer(fixture("qwen3"))
    tokenizer.add_tokens(["<think>", "   "])
    again = through_a_file(tokenizer, tmp_path)
    assert again.encode("<think>   </think>")[:2] == [64, 65]
    assert again.decode([64, 65, 2], skip_special_tokens=True) == "<think>   "


def test_named_chat_templates(tmp_path):
    tokenizer = load_gguf_tokenizer(fixture("llama"))
    assert tokenizer.chat_template is None
    tokenizer.chat_template = {"default": "{{ bos_token }}a", "tool_use": "b"}
    again = through_a_file(tokenizer, tmp_path, {"tokenizer.chat_template.../../x": "c"})
    assert again.chat_template == tokenizer.chat_template
    assert again.apply_chat_template(CHAT, tokenize=False) == "<s>a"


def test_a_template_runs_in_the_sandbox(tmp_path):
    changes = {"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"}
    tokenizer = load_gguf_tokenizer(altered("llama", tmp_path / "a.gguf", changes))
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(CHAT)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", "bert", "unknown tokenizer 'bert'"),
        ("model", None, "lacks tokenizer.ggml.model"),
        ("tokens", None, "lacks tokenizer.ggml.tokens"),
        ("tokens", [1, 2], "tokenizer.ggml.tokens should be"),
        ("tokens", ["a"] * 64, "tokens 0 and 1 are both 'a'"),
        ("token_type", [1], "token_type should be a list of 64"),
        ("merges", None, "lacks tokenizer.ggml.merges"),
        ("bos_token_id", "1", "bos_token_id should be"),
        ("add_bos_token", "yes", "add_bos_token should be true or false"),
    ],
)
def test_a_bad_tokenizer_is_named(key, value, message, tmp_path):
    with pytest.raises(GgufError, match=message):
        with_keys("qwen3", tmp_path, **{key: value})


@pytest.mark.parametrize("name", ["llama", "phi3", "olmoe"])
def test_tokens_are_written_as_the_converter_wrote_them(name):
    theirs = contents(fixture(name))[0]
    rows = len(theirs["tokenizer.ggml.tokens"])
    ours = describe_tokenizer(load_gguf_tokenizer(fixture(name)), rows, [])
    for key in ("model", "pre", "tokens", "token_type", "merges", "bos_token_id", "eos_token_id"):
        assert ours.get(f"tokenizer.ggml.{key}") == theirs.get(f"tokenizer.ggml.{key}")


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase normalizer"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "no known value of tokenizer.ggml.pre"),
        ("post_processor", processors.BertProcessing(("a", 5), ("b", 6)), "tokens that .* adds"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_state_is_refused(part, value, message):
    tokenizer = load_gguf_tokenizer(fixture("qwen3"))
    setattr(tokenizer.backend_tokenizer, part, value)
    with pytest.raises(ValueError, match=message):
        describe_tokenizer(tokenizer, 64, [])


def rebuilt_as(kind, name):
    """transformers' own class, with its own rules, over a fixture's vocabulary."""
    parts = json.loads(load_gguf_tokenizer(fixture(name)).backend_tokenizer.to_str())["model"]
    return kind(vocab=parts["vocab"], merges=list(map(tuple, parts["merges"])))


@pytest.mark.parametrize(
    ("kind", "name", "keys"),
    [
        (Qwen3_5Tokenizer, "qwen3", {"model": "gpt2", "pre": "qwen35", "normalizer.nfc": True}),
        (GemmaTokenizer, "gemma4", {"model": "gemma4", "add_space_prefix": False}),
    ],
)
def test_transformers_own_classes_are_recognised_and_come_back(kind, name, keys, tmp_path):
    theirs = rebuilt_as(kind, name)
    metadata = describe_tokenizer(theirs, len(theirs), [], "gemma4")
    assert {key: metadata[f"tokenizer.ggml.{key}"] for key in keys} == keys
    write_gguf(tmp_path / "a.gguf", metadata, [])
    found, expected = (
        each(TEXTS, add_special_tokens=False).input_ids
        for each in (load_gguf_tokenizer(tmp_path / "a.gguf"), theirs)
    )
    assert found == expected


def test_only_bpe_is_written():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    with pytest.raises(ValueError, match="WordLevel"):
        describe_tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend), 64, [])


def test_tokens_beyond_the_models_table():
    tokenizer = load_gguf_tokenizer(fixture("qwen3"))
    tokenizer.add_tokens(["<image>"])
    with pytest.warns(UserWarning, match="no row for <image>"):
        assert len(describe_tokenizer(tokenizer, 64, [])["tokenizer.ggml.tokens"]) == 64
    with pytest.raises(ValueError, match="65 tokens, but the model has only 60"):
        describe_tokenizer(tokenizer, 60, [])
