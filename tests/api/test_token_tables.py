"""Odd token tables that llama.cpp runs, with llama.cpp itself as the reference."""

import numpy as np
import pytest
from tokenizers.pre_tokenizers import ByteLevel

import torch_metalq as mq
from tests.support.gguf_fixtures import NAMES, altered, contents, fixture

llama_cpp = pytest.importorskip("llama_cpp")

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


def keys_of(name):
    return {k.removeprefix("tokenizer.ggml."): v for k, v in contents(fixture(name))[0].items()}


@pytest.fixture
def write(tmp_path):
    def write(name, others=None, **keys):
        changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return altered(name, tmp_path / "a.gguf", changes | (others or {}))

    return write


def theirs(path):
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def their_ends(path):
    model = theirs(path)
    vocabulary = llama_cpp.llama_model_get_vocab(model.model)
    return {i for i in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(vocabulary, i)}


def our_ends(path):
    return set(np.atleast_1d(mq.load_gguf(path, device="cpu").generation_config.eos_token_id))


def assert_same_ids(path, text):
    ours = mq.load_gguf_tokenizer(path).encode(text, add_special_tokens=False)
    assert ours == theirs(path).tokenize(text.encode(), add_bos=False, special=True)
    return ours


def renamed(names, kind=NORMAL):
    """The keys of the llama fixture, with these as the tokens from 300 on."""
    keys, place = keys_of("llama"), slice(300, 300 + len(names))
    keys["tokens"][place], keys["token_type"][place] = names, [kind] * len(names)
    return {key: keys[key] for key in ("tokens", "token_type")}


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
@pytest.mark.parametrize(
    ("names", "stated"),
    [
        (["<end_of_turn>", "<|im_end|>", "<EOT>", "[EOS]", "<|end|>", "<turn|>", "<|eot|>"], {}),
        (["<|fim_prefix|>", "<SUF>", "<fim_middle>", "<PAD>", "<reponame>", "<|file_sep|>"], {}),
        (["<PAD>", "<PRE>"], {"fim_pad_token_id": 310, "prefix_token_id": 311}),
        (["<|return|>", "<|call|>", "<|end|>", "<|channel|>"], {"eot_token_id": 302}),
        (["<|flush|>", "<|calls|>", "<|end|>"], {}),
    ],
)
def test_markers_are_known_by_their_text(names, stated, kind, write):
    path = write("llama", **renamed(names, kind), **stated)
    assert our_ends(path) == their_ends(path)
    assert_same_ids(path, "a".join(names))


@pytest.mark.parametrize("name", NAMES)
def test_the_converters_files_end_at_the_same_tokens(name):
    assert our_ends(fixture(name)) == their_ends(fixture(name))


def test_an_html_tag_does_not_end_an_answer_as_it_does_in_llama_cpp(write):
    keys = renamed(["</s>"])
    keys["tokens"][2] = "<eos>"
    path = write("llama", **keys)
    assert (our_ends(path), their_ends(path)) == ({2}, {2, 300})


@pytest.mark.parametrize("role", ["bos", "eos", "unknown", "padding", "eot", "fim_pad"])
def test_an_id_beyond_the_table_gives_way_to_the_default(role, write):
    path = write("llama", **{f"{role}_token_id": 400})
    with pytest.warns(UserWarning, match=f"{role}_token_id is 400, but there are only 400"):
        ends, tokenizer = our_ends(path), mq.load_gguf_tokenizer(path)
    assert ends == their_ends(path)
    assert tokenizer.encode("the") == theirs(path).tokenize(b"the")


def test_a_first_token_that_is_missing_is_not_added(write):
    with pytest.warns(UserWarning, match="bos_token_id names no token"):
        tokenizer = mq.load_gguf_tokenizer(write("qwen3", bos_token_id=None, add_bos_token=True))
    assert tokenizer.encode("the") == tokenizer.encode("the", add_special_tokens=False)


def test_tokens_that_are_empty_or_not_utf8(write):
    with pytest.warns(UserWarning, match="not UTF-8, so no text gives them: 302"):
        assert_same_ids(write("llama", **renamed(["", "", "\udcff"])), "the rays of light")


def test_lists_that_are_too_long_or_absent(write):
    keys = keys_of("llama")
    longer = write("llama", scores=[*keys["scores"], 0.0], token_type=[*keys["token_type"], 1])
    ids = assert_same_ids(longer, "the rays of light")
    for types in (None, [0 if kind == NORMAL else kind for kind in keys["token_type"]]):
        assert assert_same_ids(write("llama", token_type=types), "the rays of light") == ids


def byte_level(merges):
    tokens = ["<a>", "<b>", "<c>", *sorted(ByteLevel.alphabet())]
    tokens += dict.fromkeys(merge.replace(" ", "") for merge in merges)
    return {"tokens": tokens, "token_type": None, "merges": merges, "normalizer.nfc": None}


def test_merges_that_repeat_or_join_nothing(write):
    keys = byte_level(["a b", "b c", "a b"])
    keys["merges"] += ["no such", "word"]
    with pytest.warns(UserWarning, match="left out: 'no such', 'word'"):
        assert len(assert_same_ids(write("qwen3", **keys), "abc")) == 2


@pytest.mark.filterwarnings("error:.*which is unknown", "ignore:.*is missing")
@pytest.mark.parametrize(
    "pre",
    [
        *(None, "gigachat", "a.x-4.0", "mellum", "exaone4", "jais", "trillion", "granite-docling"),
        *("codeshell", "exaone", "minerva-7b", "mellum2", "falcon-h1", "midm-2.0", "lfm2", "kormo"),
        *("f2llmv2", "domyn-edge", "megrez", "stablelm2", "hunyuan", "solar-open", "llama4"),
        *("kanana2", "talkie", "minimax-m2", "chatglm-bpe"),
    ],
)
def test_each_name_of_a_split_rule(pre, write):
    # Each of these pairs is joined under some rules, and kept apart under others.
    merges = ["a B", "' S", "' s", "1 2", "3 4", "Ġ 1", "; Ċ", "Ċ /", "( x", "Ġ ("]
    assert_same_ids(write("qwen3", pre=pre, **byte_level(merges)), "aB'S a's 1234 (x;\n/(x")


def test_phi3_is_known_by_its_name(write):
    keys = renamed(["<|user|>", "<|endoftext|>"], CONTROL)
    plain = assert_same_ids(write("llama", **keys), "<|user|>\nthe")
    named = write("llama", {"general.name": "Phi-3 Mini"}, **keys)
    assert assert_same_ids(named, "<|user|>\nthe") != plain
