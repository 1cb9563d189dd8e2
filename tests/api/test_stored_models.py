"""`torch-metalq quantize`, and the other commands on what it writes."""

import json
import os

import pytest
import torch
import transformers

import torch_metalq as mq
from tests.support.command import main
from tests.support.models import save_tiny_model, tiny_model

pytestmark = pytest.mark.slow

GREEDY = ["Hello", "--temperature", "0", "--max-new-tokens", "6", "--device", "cpu"]


@pytest.fixture(scope="module")
def in_float(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("float"))


@pytest.fixture(scope="module", params=["modèle packed", "modèle packed.gguf"])
def stored(request, in_float, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("out") / request.param)
    assert main(["quantize", in_float, path, "--format", "q4_0"]) == 0
    return path


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"Line {i} of the text." for i in range(60)))
    return str(tmp_path / "text.txt")


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


def packed_bytes(path):
    if str(path).endswith(".gguf"):
        model = mq.load_gguf(path, device="cpu")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return {key: value for key, value in model.state_dict().items() if value.dtype == torch.uint8}


def test_generate_answers_as_it_does_from_the_float_model(command, in_float, stored):
    printed = command("generate", stored, *GREEDY, "--report")
    assert printed.out == command("generate", in_float, *GREEDY, "--format", "q4_0").out
    assert "q4_0 weights" in printed.err
    assert "as they were stored" in printed.err
    assert "q4_0" in command("inspect", stored).out.lower()


def test_eval_scores_it_as_it_does_from_the_float_model(command, in_float, stored, text):
    def results(*arguments):
        printed = command("eval", *arguments, "--text", text, "--windows", 1, "--json").out
        return json.loads(printed)["results"][0]

    expected = results(in_float, "--format", "q4_0")
    compared, alone = results(stored, "--reference", in_float), results(stored)
    for name in ("bytes", "bits_per_weight", "perplexity", "mean_kl"):
        assert compared[name] == pytest.approx(expected[name], rel=1e-4)
    assert (alone["perplexity"], alone["mean_kl"]) == (compared["perplexity"], None)


def test_conversion_between_a_folder_and_a_gguf_keeps_the_bytes(command, stored, tmp_path):
    other = tmp_path / ("folder" if stored.endswith(".gguf") else "file.gguf")
    command("quantize", stored, other)
    torch.testing.assert_close(packed_bytes(other), packed_bytes(stored), rtol=0, atol=0)


def test_a_quantised_model_is_not_quantised_again(command, stored, tmp_path):
    printed = command("quantize", stored, tmp_path / "again", "--format", "q8_0", status=1)
    assert "is already quantised" in printed.err
    assert not os.listdir(tmp_path)


def test_a_16_bit_gguf_counts_as_float(command, in_float, tmp_path):
    command("quantize", in_float, tmp_path / "half.gguf", "--format", "f16")
    command("quantize", tmp_path / "half.gguf", tmp_path / "out", "--format", "q8_0")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.lm_head.format == "q8_0"

    command("quantize", tmp_path / "half.gguf", tmp_path / "default.gguf")
    command("quantize", tmp_path / "half.gguf", tmp_path / "named.gguf", "--format", "q4_k_m")
    default, named = (packed_bytes(tmp_path / f"{name}.gguf") for name in ("default", "named"))
    torch.testing.assert_close(default, named, rtol=0, atol=0)


def test_calibration_changes_what_is_written(command, in_float, text, tmp_path):
    command("quantize", in_float, tmp_path / "out", "--format", "q4_0", "--calibrate", text)
    model = transformers.AutoModelForCausalLM.from_pretrained(in_float)
    mq.quantize_model(model, "q4_0")
    key = "model.layers.0.mlp.down_proj.weight"
    written, plain = packed_bytes(tmp_path / "out")[key], model.state_dict()[key]
    assert written.shape == plain.shape
    assert not torch.equal(written, plain)


def test_a_failed_write_leaves_nothing(command, in_float, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", interrupt)
    command("quantize", in_float, tmp_path / "out", status=130)
    assert not os.listdir(tmp_path)


def test_bad_sources_and_outputs_are_refused_in_one_line(command, in_float, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "gpt2")
    (tmp_path / "bad.gguf").write_bytes(b"GGUF\3\0")
    cases = [
        (in_float, tmp_path / "gpt2", "is not empty"),
        (in_float, tmp_path / "absent" / "out.gguf", "there is no folder"),
        (tmp_path / "gpt2", tmp_path / "out.gguf", "gpt2"),
        (tmp_path / "bad.gguf", tmp_path / "out", "bad.gguf"),
        (tmp_path / "absent.gguf", tmp_path / "out", "there is no file or folder"),
    ]
    for source, output, message in cases:
        error = command("quantize", source, output, status=1).err.splitlines()[-1]
        assert error.startswith("torch-metalq: error:")
        assert message in error
    assert sorted(os.listdir(tmp_path)) == ["bad.gguf", "gpt2"]
