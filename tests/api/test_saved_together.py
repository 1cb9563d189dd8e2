"""A folder's config.json is never applied to the bytes of another save."""

import json
import shutil

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.command import run
from tests.support.models import moe_model

SHARDED = {"max_shard_size": "30KB"}
load = AutoModelForCausalLM.from_pretrained


def packed(format, seed=0, **settings):
    torch.manual_seed(seed)
    model = moe_model("mixtral")
    mq.quantize_model(model, format, **settings)
    return model


def drop_records(folder):
    """As an earlier release, or another tool, writes them."""
    for path in folder.glob("*.safetensors"):
        save_file({k: v.clone() for k, v in load_file(path).items()}, path, {"format": "pt"})


def assert_holds(folder, model):
    torch.testing.assert_close(load(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize(
    ("first", "second"), [({}, SHARDED), ({}, {"variant": "b"}), (SHARDED, {"variant": "b"})]
)
def test_a_new_config_beside_the_old_bytes(tmp_path, capsys, has_records, first, second):
    packed("q4_0").save_pretrained(tmp_path, **first)
    if not has_records:
        drop_records(tmp_path)
    old = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    # Rows of the same length, in a single matrix.
    new = packed("q4_0", overrides={"*.1.mlp.experts.down_proj": "iq4_nl"})
    new.save_pretrained(tmp_path, **second)
    for path, data in old.items():
        path.write_bytes(data)
    cause = "down_proj in q4_0, but config.json says iq4_nl" if has_records else "does not hold"
    for settings in ({}, {"quantization_config": mq.MetalQConfig(expert_budget="50%")}):
        with pytest.raises(ValueError, match=rf"model.*\.safetensors .*{cause}"):
            load(tmp_path, **settings)
    status, _, err = run(capsys, "inspect", str(tmp_path))
    assert (status, cause in err) == (1, True)


@pytest.mark.parametrize(("format", "seed"), [("iq4_nl", 0), ("q4_0", 1)])
def test_a_sharded_save_that_stopped_half_way(tmp_path, format, seed):
    packed("q4_0").save_pretrained(tmp_path / "old", **SHARDED)
    packed(format, seed).save_pretrained(tmp_path / "new", **SHARDED)
    shutil.copy(max(tmp_path.glob("old/*.safetensors")), tmp_path / "new")
    with pytest.raises(ValueError, match="are from different saves"):
        load(tmp_path / "new")


@pytest.mark.parametrize("settings", [{}, SHARDED])
def test_files_that_lost_their_record_still_open(tmp_path, settings):
    model = packed("q4_0")
    model.save_pretrained(tmp_path, **settings)
    drop_records(tmp_path)
    assert_holds(tmp_path, model)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == 1
    del config["quantization_config"]["sample_digest"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_holds(tmp_path, model)


def test_a_whole_save_over_the_folder_that_a_model_came_from(tmp_path):
    packed("q4_0").save_pretrained(tmp_path)
    model = load(tmp_path).dequantize()
    mq.quantize_model(model, "iq4_nl")
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, model)


def test_a_variant_in_the_same_formats_leaves_both_usable(tmp_path):
    old, new = packed("q4_0"), packed("q4_0", seed=1)
    old.save_pretrained(tmp_path)
    new.save_pretrained(tmp_path, variant="b")
    assert_holds(tmp_path, old)
    assert torch.equal(load(tmp_path, variant="b").lm_head.packed, new.lm_head.packed)


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_shard_that_is_cut_short_is_named(tmp_path, is_packed):
    (packed("q4_0") if is_packed else moe_model("mixtral")).save_pretrained(tmp_path, **SHARDED)
    shard = max(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    settings = {} if is_packed else {"quantization_config": mq.MetalQConfig("q4_0")}
    with pytest.raises(ValueError, match=f"{shard.name} cannot be read"):
        load(tmp_path, **settings)


def test_the_same_model_gives_the_same_files(tmp_path):
    """safetensors alone orders each shard's metadata by the toss of a coin."""
    model, saves = packed("q4_0"), set()
    for folder in (tmp_path / str(number) for number in range(8)):
        model.save_pretrained(folder, **SHARDED)
        saves.add(tuple(path.read_bytes() for path in sorted(folder.iterdir())))
    assert len(saves) == 1
    assert_holds(folder, model)


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(SafetensorError, match=f"cannot write {tmp_path}/model.safetensors"):
        packed("q4_0").save_pretrained(tmp_path)
