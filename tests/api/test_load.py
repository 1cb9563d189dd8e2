"""`mq.load`, and the names of models that it shares with the commands."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.command import run
from tests.support.families import tiny_family
from tests.support.gguf_fixtures import fixture
from tests.support.hub import put_in_hub_cache
from tests.support.image_models import save_image_model
from tests.support.mlx_folders import edit_tensors, save_small_tokenizer
from tests.support.models import save_tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_float_folder_is_quantized_as_asked(tiny):
    choices = {"skip": "layers.0", "overrides": {"lm_head": "q8_0"}}
    model, tokenizer = mq.load(Path(tiny), "Q4_0", "cpu", **choices)
    expected = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    mq.quantize_model(expected, "q4_0", **choices)
    assert_same_weights(model, expected)
    assert (model.training, model.lm_head.format) == (False, "q8_0")
    model.generate(**tokenizer("Hi", return_tensors="pt"), max_new_tokens=3, min_new_tokens=3)
    assert mq.explain(model).recorded


@pytest.mark.mps
def test_the_default_device_is_the_gpu(tiny):
    model, _ = mq.load(tiny)
    assert {parameter.device.type for parameter in model.parameters()} == {"mps"}


def test_a_quantized_model_stays_as_it_is(tiny, tmp_path):
    model, tokenizer = mq.load(tiny, "q5_0", "cpu")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_same_weights(mq.load(tmp_path, device="cpu")[0], model)
    for request in ({"format": "q4_0"}, {"skip": "lm_head"}, {"overrides": {"lm_head": "q8_0"}}):
        with pytest.raises(ValueError, match="already quantised"):
            mq.load(tmp_path, device="cpu", **request)


def test_a_gguf_file_comes_with_its_tokenizer():
    path = fixture("granite")
    model, tokenizer = mq.load(path, device="cpu", dtype=torch.bfloat16)
    assert_same_weights(model, mq.load_gguf(path, device="cpu", dtype=torch.bfloat16))
    assert tokenizer.get_vocab() == mq.load_gguf_tokenizer(path).get_vocab()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": ""}, ValueError, "name is empty"),
        ({"name": None}, TypeError, "must be text or a path"),
        ({"name": Path("some/model")}, ValueError, "no file or folder some/model"),
        ({"format": "q9"}, ValueError, "q9"),
        ({"format": ""}, ValueError, "format"),
        ({"overrides": {"lm_head": "q9"}}, ValueError, "q9"),
        ({"dtype": torch.int8}, (TypeError, ValueError), "dtype"),
        ({"device": "moon"}, ValueError, "moon"),
        ({"expert_budget": "50%"}, ValueError, "stored packed"),
        ({"vision": True}, ValueError, "takes only text"),
    ],
)
def test_a_bad_argument_is_named(tiny, arguments, error, message):
    with pytest.raises(error, match=message):
        mq.load(**{"name": tiny} | arguments)


# As the large publishers lay their repositories out.
FILES = [
    "README.md",
    "config.json",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q4_0.gguf",
    "m-Q4_0_4_4.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q5_k_s.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]


class Downloading(Exception):
    pass


@pytest.fixture
def hub(monkeypatch):
    def download(repository, name):
        raise Downloading(repository, name)

    files = list(FILES)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return files


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("o/m-GGUF:Q4_K_M", "m-Q4_K_M.gguf"),
        ("o/m-GGUF:q4_k_m", "m-Q4_K_M.gguf"),
        ("o/m-GGUF", "m-Q4_K_M.gguf"),
        ("o/m-GGUF:UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("o/m-GGUF:Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("o/m-GGUF:F16", "m-F16.gguf"),
        ("o/m-GGUF:Q4_0", "m-Q4_0.gguf"),
        ("o/m-GGUF:Q5_K_S", "m.q5_k_s.gguf"),
        ("o/m-GGUF:Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("o/m-GGUF/m-Q4_0.gguf", "m-Q4_0.gguf"),
        ("hf.co/o/m-GGUF:IQ4_XS", "m-IQ4_XS.gguf"),
        ("https://huggingface.co/o/m-GGUF/tree/main", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/o/m-GGUF/resolve/main/m-F16.gguf?download=true", "m-F16.gguf"),
    ],
)
def test_a_tag_chooses_a_repositorys_file(hub, name, file):
    with pytest.raises(Downloading) as asked:
        mq.load(name)
    assert asked.value.args == ("o/m-GGUF", file)


def test_a_tag_is_never_guessed(hub):
    for tag in ("Q4_K", "Q4_XS", "Q3_K_M"):
        with pytest.raises(ValueError, match=rf"has no {tag} file; it has .*m-Q4_K_M\.gguf"):
            mq.load(f"o/m-GGUF:{tag}")
    hub.append("other-Q4_0.gguf")
    with pytest.raises(ValueError, match=r"several Q4_0 files: m-Q4_0\.gguf, other-Q4_0\.gguf"):
        mq.load("o/m-GGUF:Q4_0")
    hub[:] = ["config.json", "model.safetensors"]
    with pytest.raises(ValueError, match="has no GGUF file; to quantize it, give a format"):
        mq.load("o/m:Q4_0")


def test_a_downloaded_file_needs_no_connection(tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    shutil.copy(fixture("granite"), tmp_path / "files" / "m-Q8_0.gguf")
    put_in_hub_cache(monkeypatch, tmp_path / "hub", "o/m-GGUF", tmp_path / "files")
    model, _ = mq.load("o/m-GGUF:Q8_0", device="cpu")
    assert_same_weights(model, mq.load_gguf(fixture("granite"), device="cpu"))
    with pytest.raises(OSError, match="cannot list the files of o/other"):
        mq.load("o/other:Q8_0")


def test_a_folder_of_gguf_files_takes_a_tag_too(tmp_path):
    shutil.copy(fixture("granite"), tmp_path / "m-Q8_0.gguf")
    (tmp_path / "._m-Q8_0.gguf").write_bytes(b"macOS leaves this")
    assert mq.load(tmp_path)[0].config.model_type == "granite"
    shutil.copy(fixture("llama"), tmp_path / "m-Q5_0.gguf")
    assert mq.load(f"{tmp_path}:q5_0")[0].config.model_type == "llama"
    with pytest.raises(ValueError, match=r"it has m-Q5_0\.gguf, m-Q8_0\.gguf"):
        mq.load(tmp_path)


def test_the_command_skips_and_overrides(tiny, tmp_path, capsys):
    flags = ["--skip", "layers.0", "--skip", "embed_tokens", "--override", "*_proj = Q5_1"]
    status, _, err = run(
        capsys, "quantize", tiny, str(tmp_path / "out"), "--format", "q4_0", *flags
    )
    assert status == 0, err
    choices = {"skip": ["layers.0", "embed_tokens"], "overrides": {"*_proj": "q5_1"}}
    expected = mq.load(tiny, "q4_0", "cpu", **choices)[0]
    assert_same_weights(mq.load(tmp_path / "out", device="cpu")[0], expected)
    for overrides, message in [
        (["lm_head"], "expected LAYERS=FORMAT"),
        (["lm_head=q9"], "q9"),
        (["lm_head=q4_0", "lm_head=q8_0"], "gives lm_head both q4_0 and q8_0"),
    ]:
        flags = [f"--override={each}" for each in overrides]
        status, _, err = run(capsys, "quantize", tiny, str(tmp_path / "bad"), *flags)
        assert (status != 0, message in err) == (True, True), err


def without(folder, copy, *starts):
    shutil.copytree(folder, copy)
    edit_tensors(copy, lambda kept: [kept.pop(k) for k in list(kept) if k.startswith(starts)])
    return copy


def test_a_checkpoint_that_lacks_a_matrix_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1\.mlp\.up_proj\.weight, without"):
        mq.load(without(tiny, tmp_path / "cut", "model.layers.1.mlp.up_proj"))


def test_one_that_lacks_only_its_tower_still_answers_text(tmp_path):
    whole = save_image_model("llava", tmp_path / "whole")
    cut = without(whole, tmp_path / "cut", "vision_tower", "model.vision_tower")
    with pytest.warns(UserWarning, match="lacks model.vision_tower.* untrained"):
        model, _ = mq.load(cut, device="cpu")
    ids = torch.arange(20, 26)[None]
    assert torch.equal(model(ids).logits, mq.load(whole, device="cpu")[0](ids).logits)


def test_a_misshapen_norm_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "odd")
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}))
    with pytest.raises(ValueError, match=r"model\.norm\.weight is \[3\] in .* should be \[64\]"):
        mq.load(folder)


def test_calibration_has_the_buffers_that_no_checkpoint_holds(tmp_path):
    expected, windows = tiny_family("falcon_h1"), torch.arange(3, 67).view(2, 32)
    expected.save_pretrained(tmp_path)
    save_small_tokenizer(tmp_path)
    mq.quantize_model(expected, "q4_0", calibration=windows)
    assert_same_weights(mq.load(tmp_path, "q4_0", "cpu", calibration=windows)[0], expected)
