"""A model that is quantized at launch is kept, and a kept one is the one that would be made."""

import errno
import gc
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

import torch_metalq as mq
from tests.support.command import run
from tests.support.hub import put_in_hub_cache
from tests.support.mlx_folders import save_small_tokenizer
from tests.support.models import save_tiny_model
from tests.support.mtp import save_with_head

QUANTIZING = "as the weights load"
KEY = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"))
    # The native code is built, or found, before the cache moves.
    model, _ = mq.load(folder)
    model.generate(torch.ones(1, 2, dtype=torch.long, device=model.device), max_new_tokens=2)
    return folder


@pytest.fixture
def tiny(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


@pytest.fixture(autouse=True)
def kept(original, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_METALQ_MODEL_CACHE")
    return tmp_path / "cache" / "models"


@pytest.fixture
def load(capsys):
    def load(name, *arguments, expect, **settings):
        model, _ = mq.load(name, *arguments, **{"device": "cpu"} | settings)
        assert ("made" if QUANTIZING in capsys.readouterr().err else "kept") == expect
        return model

    return load


@pytest.fixture
def listed(capsys):
    return lambda: json.loads(run(capsys, "cache", "--json")[1])["models"]


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def change_a_weight(folder):
    path = Path(folder, "model.safetensors")
    before, tensors = path.stat(), {k: v.clone() for k, v in load_file(path).items()}
    save_file(tensors | {KEY: -tensors[KEY]}, path, {"format": "pt"})
    # As `cp -p` would.
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_second_launch_gives_the_same_model_under_the_same_name(tiny, load, dtype):
    made, kept = (load(tiny, dtype=dtype, expect=each) for each in ("made", "kept"))
    assert_same_weights(kept, made)
    assert kept.generation_config == made.generation_config
    assert {kept.name_or_path, kept.model.name_or_path, kept.config.name_or_path} == {str(tiny)}
    ids = torch.arange(3, 9)[None]
    assert torch.equal(kept(ids).logits, made(ids).logits)


@pytest.mark.mps
def test_a_kept_model_goes_to_the_gpu(tiny, load):
    made, kept = (load(tiny, device="mps", expect=each) for each in ("made", "kept"))
    assert kept.device.type == "mps"
    assert_same_weights(kept.cpu(), made.cpu())


def test_each_setting_has_a_copy_of_its_own(tiny, load, listed):
    width = load(tiny, expect="made").config.hidden_size
    settings = [
        {"format": "q4_0"},
        {"dtype": torch.float16},
        {"skip": "lm_head"},
        {"overrides": {"layers.0": "q8_0", "*_proj": "q5_0"}},
        {"overrides": {"*_proj": "q5_0", "layers.0": "q8_0", "lm_head": "q8_0"}},
        {"importance": {KEY: torch.ones(width)}},
        {"importance": {KEY: torch.arange(1.0, width + 1)}},
    ]
    for expect in ("made", "kept"):
        for each in settings:
            load(tiny, expect=expect, **each)
    load(tiny, "Q4_K_M", expect="kept")
    assert len(listed()) == 1 + len(settings)


def test_a_changed_folder_is_quantized_again(tiny, load):
    old = load(tiny, expect="made")
    change_a_weight(tiny)
    assert not torch.equal(load(tiny, expect="made").state_dict()[KEY], old.state_dict()[KEY])


def test_so_is_a_new_revision_on_the_hub(tiny, load, tmp_path, monkeypatch):
    snapshot = put_in_hub_cache(monkeypatch, tmp_path / "hub", "o/m", tiny)
    old = load("o/m", expect="made")
    # A user may well delete the float weights.
    (snapshot / "model.safetensors").unlink()
    assert load("o/m", expect="kept").name_or_path == "o/m"
    change_a_weight(tiny)
    put_in_hub_cache(monkeypatch, tmp_path / "hub", "o/m", tiny, commit="1" * 40)
    assert not torch.equal(load("o/m", expect="made").state_dict()[KEY], old.state_dict()[KEY])


def test_a_warning_is_heard_at_every_launch(tiny, load):
    for expect in ("made", "kept"):
        with pytest.warns(UserWarning, match="'nothing' matches no layer"):
            load(tiny, skip="nothing", expect=expect)


def test_the_command_says_the_same_of_a_kept_model(tiny, capsys):
    def launch(*flags):
        command = ["generate", str(tiny), "Hi", "--max-new-tokens", "3", "--report", *flags]
        status, out, err = run(capsys, *command, "--device", "cpu")
        facts = [line for line in err.splitlines() if "memory:" in line or "up_proj" in line]
        return QUANTIZING in err, (status, out, facts)

    (_, first), second, afresh = launch(), launch(), launch("--no-cache")
    assert (first[0], second, afresh) == (0, (False, first), (True, first))


def test_it_can_be_turned_off(tiny, load, kept, monkeypatch):
    load(tiny, cache=False, expect="made")
    monkeypatch.setenv("TORCH_METALQ_MODEL_CACHE", "0")
    load(tiny, expect="made")
    assert not kept.exists()
    monkeypatch.setenv("TORCH_METALQ_MODEL_CACHE", "plenty")
    with pytest.raises(ValueError, match="TORCH_METALQ_MODEL_CACHE must be a number of bytes"):
        mq.load(tiny)


def test_the_model_used_longest_ago_makes_room(tiny, load, listed, monkeypatch):
    load(tiny, "q4_0", expect="made")
    size = listed()[0]["bytes"]
    monkeypatch.setenv("TORCH_METALQ_MODEL_CACHE", str(size * 5 // 2))
    load(tiny, "iq4_nl", expect="made")
    load(tiny, "q4_0", expect="kept")
    load(tiny, "q4_1", expect="made")
    assert [row["settings"] for row in listed()] == ["q4_1, float32", "q4_0, float32"]
    with pytest.warns(UserWarning, match="quantized again .* exceed TORCH_METALQ_MODEL_CACHE"):
        load(tiny, "f16", expect="made")
    assert len(listed()) == 2


@pytest.mark.parametrize("damage", ["cut", "zeroed", "missing", "record"])
def test_a_damaged_copy_is_replaced(tiny, load, kept, damage):
    made = load(tiny, expect="made")
    (weights,), (record,) = kept.glob("*/model.safetensors"), kept.glob("*/made_from.json")
    size = weights.stat().st_size
    if damage == "missing":
        weights.unlink()
    elif damage == "record":
        record.write_text("[]")
    else:
        weights.write_bytes(bytes(size) if damage == "zeroed" else weights.read_bytes()[:-9])
    assert_same_weights(load(tiny, expect="made"), made)
    assert_same_weights(load(tiny, expect="kept"), made)


def test_a_write_that_fails_leaves_nothing(tiny, load, kept, monkeypatch):
    save, failures = PreTrainedModel.save_pretrained, [OSError(errno.ENOSPC, "No space left")]

    def save_and_fail(*arguments, **settings):
        save(*arguments, **settings)
        raise failures.pop()

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", save_and_fail)
    with pytest.warns(UserWarning, match="quantized again .* No space left"):
        load(tiny, expect="made")
    failures.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        mq.load(tiny)
    assert not list(kept.iterdir())


def test_the_command_lists_and_clears_only_what_is_ours(tiny, original, load, listed, kept, capsys):
    assert run(capsys, "cache")[1].startswith("0 models, 0 B of at most 50.0 GB")
    in_use = [load(tiny, "q8_0", expect=each) for each in ("made", "kept")]
    load(tiny, skip="lm_head", expect="made")
    load(original, expect="made")
    (kept / "0123456789abcdef").mkdir()
    (kept / "0123456789abcdef" / "mine").touch()
    assert f"{tiny}  " in (out := run(capsys, "cache", "list")[1])
    assert "q4_k_m, skipping lm_head, float32" in out
    assert "holds no nothing" in run(capsys, "cache", "clear", "nothing")[2]
    assert run(capsys, "cache", "clear", f"{tiny}/")[1].startswith("Removed 2 models")
    assert [row["model"] for row in listed()] == [original]
    assert run(capsys, "cache", "clear")[1].startswith("Removed 1 model,")
    assert [path.name for path in kept.rglob("*")] == ["0123456789abcdef", "mine"]
    assert_same_weights(*in_use)


def test_a_damaged_copy_that_cannot_be_removed_is_passed_over(tiny, load, kept, monkeypatch):
    made = load(tiny, expect="made")
    (weights,) = kept.glob("*/model.safetensors")
    weights.write_bytes(bytes(weights.stat().st_size))

    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(Path, "rename", refuse)
    assert_same_weights(load(tiny, expect="made"), made)


def test_another_release_of_transformers_makes_its_own_copy(tiny, load, monkeypatch):
    load(tiny, expect="made")
    monkeypatch.setattr("transformers.__version__", "5.999.0")
    load(tiny, expect="made")


def test_only_the_first_of_a_group_of_processes_keeps_it(tiny, load, listed, monkeypatch):
    for name, answer in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, answer=answer: answer)
    load(tiny, expect="made")
    assert not listed()


def test_a_generation_config_is_kept_as_it_was_published(tiny, load):
    (tiny / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [2, 7]}')
    for expect in ("made", "kept"):
        settings = load(tiny, expect=expect).generation_config
        assert (settings.temperature, settings.eos_token_id) == (0.6, [2, 7])


def test_an_mtp_head_is_kept_and_takes_no_memory_until_it_is_used(tmp_path, load):
    def heads():
        gc.collect()
        modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
        return sum("eh_proj" in module._modules for module in modules)

    save_small_tokenizer(folder := save_with_head("glm4_moe", tmp_path / "glm"))
    before, models = heads(), [load(folder, expect=each) for each in ("made", "kept")]
    assert heads() == before
    for model, name in zip(models, "ab", strict=True):
        model.save_pretrained(tmp_path / name)
    assert heads() == before + 2
    made, kept = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    torch.testing.assert_close(kept, made, rtol=0, atol=0)
