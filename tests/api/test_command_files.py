"""What the commands do to files: inputs survive, errors name them, and tokenizers stay the same."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

import torch_metalq as mq
from tests.support import imatrix
from tests.support.command import run
from tests.support.gguf_fixtures import NAMES, altered, fixture, split
from tests.support.models import tiny_model

REPORT = Path(__file__).parents[1] / "fixtures/release_25ea442/bench/report.json"
TEXTS = ["The Rays of Light, 1704.", " it's  refracted\n\nby 12345 Prisms", "cafe\u0301 \u5149"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def errors_of(*arguments, status=0):
        found, _, err = run(capsys, *map(str, arguments))
        assert found == status, err
        return err

    return errors_of


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def refusal(command):
    def last_line(*arguments):
        before = files()
        err = command(*arguments, status=1)
        assert files() == before
        return err.splitlines()[-1]

    return last_line


def test_quantize_never_replaces_an_input(command, refusal, tmp_path):
    shutil.copy(fixture("granite"), "a.gguf")
    shutil.copy(imatrix.FOLDER / "llama.gguf", "imatrix.gguf")
    Path("text.gguf").write_text(imatrix.TEXT)
    Path("link.gguf").symlink_to("a.gguf")
    Path("here").symlink_to(".")
    # One file by two names, as letter case gives on a Mac.
    Path("twin.gguf").hardlink_to("a.gguf")
    shards = split("granite", tmp_path)
    for arguments in [
        ("a.gguf", "a.gguf"),
        ("a.gguf", tmp_path / "here/a.gguf"),
        ("link.gguf", "a.gguf"),
        ("a.gguf", "twin.gguf"),
        (shards[0], shards[2].name),
        ("a.gguf", "imatrix.gguf", "--imatrix", "./imatrix.gguf"),
        ("a.gguf", "text.gguf", "--calibrate", "text.gguf"),
    ]:
        assert "would replace the input" in refusal("quantize", *arguments, "--format", "q4_0")
    for format in ("q8_0", "q4_0"):
        command("quantize", "a.gguf", "out.gguf", "--format", format)
        assert mq.load_gguf("out.gguf", device="cpu").lm_head.format == format


def test_nor_a_file_in_the_hubs_cache(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot = Path("models--some--model/snapshots", "0" * 40)
    snapshot.mkdir(parents=True)
    Path("models--some--model/refs").mkdir()
    Path("models--some--model/refs/main").write_text(snapshot.name)
    cached = shutil.copy(fixture("granite"), snapshot / "a.gguf")
    assert "would replace the input" in refusal("quantize", "some/model/a.gguf", cached)


def test_nor_does_a_plot(refusal):
    Path("text.svg").write_text(imatrix.TEXT)
    Path("model.png").symlink_to(shutil.copy(fixture("granite"), "a.gguf"))
    for plot in ("text.svg", "model.png"):
        error = refusal("eval", "a.gguf", "--text", "text.svg", "--plot", plot)
        assert "would replace the input" in error


@pytest.mark.parametrize("name", ["report.md", "speedup-by-tokens.svg"])
@pytest.mark.parametrize("flags", [("--from", REPORT), ("--quick",)])
def test_a_report_spares_other_files_of_its_names(refusal, name, flags):
    Path(name).write_text("mine")
    error = refusal("bench", "all", *flags, "--plot", "--output", ".")
    assert f"{name} would be replaced" in error


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_is_cut_short_is_named(command, refusal, name):
    mq.load_gguf(fixture("granite"), device="cpu").save_pretrained("float")
    mq.load_gguf_tokenizer(fixture("granite")).save_pretrained("float")
    os.truncate(path := Path("float", name), path.stat().st_size // 2)
    Path("text").write_text(imatrix.TEXT)
    assert str(path) in refusal("quantize", "float", "out")
    assert str(path) in refusal("eval", "float", "--text", "text")


@pytest.mark.parametrize(
    ("output", "named"), [("out", "out/model.safetensors"), ("out.gguf", "out.gguf")]
)
def test_a_file_that_finds_no_room_is_named(refusal, output, named):
    # So that the limit meets no build.
    mq.quantize_model(mq.load_gguf(fixture("granite"), device="cpu"), "q8_0")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        error = refusal("quantize", fixture("granite"), output, "--format", "q8_0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (named in error, "partial" in error) == (True, False)


def behaviour(tokenizer):
    ids = tokenizer([*TEXTS, f"a {tokenizer.eos_token} b"]).input_ids
    return ids, tokenizer.batch_decode(ids), tokenizer.eos_token_id, tokenizer.chat_template


def assert_survives_a_folder(command, source):
    """Returns whether `AutoTokenizer` was said to be wrong for it."""
    expected = behaviour(mq.load_gguf_tokenizer(source))
    err = command("quantize", source, "folder")
    is_warned = "PreTrainedTokenizerFast.from_pretrained" in err
    reader = transformers.PreTrainedTokenizerFast if is_warned else transformers.AutoTokenizer
    assert behaviour(reader.from_pretrained("folder")) == expected
    assert "tokenizer" not in command("quantize", "folder", "back.gguf")
    assert behaviour(mq.load_gguf_tokenizer("back.gguf")) == expected
    return is_warned


@pytest.mark.parametrize("name", NAMES)
def test_each_architectures_tokenizer_survives_a_folder(command, name):
    assert_survives_a_folder(command, fixture(name))


@pytest.mark.parametrize(
    "splitting",
    [
        *("qwen2", "gpt-2", "olmo", "smollm", "dbrx", "tekken"),
        *("gpt-4o", "deepseek-coder", "default", "llama-bpe"),
    ],
)
def test_a_qwen2_model_keeps_any_splitting(command, tmp_path, splitting):
    keys = {"tokenizer.ggml.pre": splitting}
    tokenizer = mq.load_gguf_tokenizer(altered("qwen3", tmp_path / "a.gguf", keys))
    assert isinstance(tokenizer.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel)
    mq.save_gguf(tiny_model("qwen2", vocab_size=len(tokenizer)), tokenizer, source := "b.gguf")
    is_warned = assert_survives_a_folder(command, source)
    assert not (is_warned and splitting == "qwen2")


def test_what_a_gguf_cannot_keep_of_a_tokenizer_is_warned_of(command):
    tokenizer = mq.load_gguf_tokenizer(fixture("granite"))
    greedy = transformers.AddedToken(tokenizer.eos_token, lstrip=True, special=True)
    tokenizer.backend_tokenizer.add_special_tokens([greedy])
    tokenizer.save_pretrained("float")
    mq.load_gguf(fixture("granite"), device="cpu").save_pretrained("float")
    assert "the tokenizer in out.gguf gives other tokens" in command(
        "quantize", "float", "out.gguf"
    )
