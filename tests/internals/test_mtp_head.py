"""MTP heads from each kind of source, against float64, transformers' own and llama.cpp's."""

import copy
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import torch_metalq as mq
from tests.support.command import run
from tests.support.gguf_fixtures import altered, contents, error, fixture, write_gguf
from tests.support.llama_cpp_runs import llama_cpp_head_logits
from tests.support.models import tiny_model
from tests.support.mtp import HEAD_KINDS, QwenReference, float_model, save_with_head
from torch_metalq._hf.mtp import head_of
from torch_metalq._hf.outline import model_outline
from torch_metalq._hf.packing import Packing
from torch_metalq._hf.source import Source

DENSE, SPARSE = "qwen3_5_text", "qwen3_5_moe_text"
IDS = torch.tensor([[5, 17, 10, 42, 9, 7, 3, 15, 4]])
EXACT = 1e-5


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}

    def of(kind):
        if kind not in folders:
            folders[kind] = save_with_head(kind, tmp_path_factory.mktemp(kind))
        return folders[kind]

    return of


def packed(folder, format="bf16", **settings):
    config = mq.MetalQConfig(format, **settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def hidden_for(model):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(*IDS.shape, model.config.hidden_size, generator=generator)


@torch.no_grad()
def head_logits(model):
    embeddings = model.get_input_embeddings()(IDS)
    hidden = hidden_for(model).to(model.dtype)
    return model.lm_head(head_of(model)(embeddings, hidden, use_cache=False))[0]


def formats_of(model):
    return {key: format for key, (_, format) in head_of(model).weights().items() if format}


def save_gguf(model, path):
    mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen3")), path)
    return path


@pytest.mark.parametrize("kind", [DENSE, SPARSE, "qwen3_next"])
def test_qwens_head_agrees_with_float64(kind, checkpoint):
    model, reference = packed(checkpoint(kind)), QwenReference(checkpoint(kind))
    expected = reference.model.lm_head(reference.states(IDS, hidden_for(model)))[0]
    assert error(head_logits(model), expected) < EXACT


@pytest.mark.parametrize("kind", ["glm4_moe", "deepseek_v3"])
@torch.no_grad()
def test_a_head_after_the_last_layer_agrees_with_transformers_own(kind, checkpoint):
    model, floats = packed(checkpoint(kind)), AutoModelForCausalLM.from_pretrained(checkpoint(kind))
    # Its class lists only the layers of the released sizes.
    floats._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]
    theirs = MtpModel.from_pretrained(floats, device_map={"": "cpu"}).eval()
    positions = torch.arange(IDS.shape[1])[None]
    _, logits, _ = theirs(IDS, hidden_for(model), torch.ones_like(IDS), positions, None)
    assert error(head_logits(model)[-1], logits[0, 0]) < EXACT


@pytest.mark.parametrize(
    ("name", "dropped"),
    [("qwen35-joined", ""), ("glm4moe", ""), ("qwen35-joined", "shared_head_norm")],
)
def test_the_converters_block_agrees_with_llama_cpp(name, dropped, tmp_path):
    path = altered(name, tmp_path / "model.gguf", drop=[f"blk.2.nextn.{dropped}.weight"])
    model = mq.load_gguf(path, device="cpu")
    found = head_logits(model)
    assert error(found, llama_cpp_head_logits(path, IDS[0], hidden_for(model)[0])) < EXACT


@pytest.mark.parametrize("kind", HEAD_KINDS)
def test_a_saved_file_has_the_head_for_us_and_for_llama_cpp(kind, checkpoint, tmp_path):
    model = packed(checkpoint(kind))
    path = save_gguf(model, tmp_path / "model.gguf")
    expected = head_logits(model)
    assert error(head_logits(mq.load_gguf(path, device="cpu")), expected) < EXACT
    assert error(llama_cpp_head_logits(path, IDS[0], hidden_for(model)[0]), expected) < EXACT


@pytest.mark.parametrize("kind", [SPARSE, "deepseek_v3"])
def test_a_saved_folder_has_the_head(kind, checkpoint, tmp_path, capsys):
    model = packed(checkpoint(kind), "q4_0")
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(head_logits(loaded), head_logits(model))
    assert set(formats_of(loaded).values()) == {"q4_0"}

    budget = mq.MetalQConfig(expert_budget="100%")
    streamed = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=budget)
    assert torch.equal(head_logits(streamed), head_logits(model))
    assert (
        model_outline(Source.named(tmp_path), Packing(), None).state_dict().keys()
        == model.state_dict().keys()
    )
    assert "Q4_0" in str(run(capsys, "inspect", str(tmp_path)))


def test_the_head_takes_the_formats_of_the_models_last_layer(checkpoint):
    settings = {"skip": ["up_proj"], "overrides": {"layers.1.mlp": "q8_0", "v_proj": "q2_0"}}
    floats = AutoModelForCausalLM.from_pretrained(checkpoint(DENSE))
    with pytest.warns(UserWarning, match="ternary"):
        mq.quantize_model(floats, "q4_1", **settings)
    with pytest.warns(UserWarning, match="ternary"):
        model = packed(checkpoint(DENSE), "q4_1", **settings)
    found = {key.split(".")[-2]: format for key, format in formats_of(model).items()}
    assert mq.FORMATS[found.pop("v_proj")].bits_per_weight > 4
    usual = dict.fromkeys(("q_proj", "k_proj", "o_proj", "eh_proj"), "q4_1")
    assert found == usual | {"gate_proj": "q8_0", "down_proj": "q8_0"}
    assert torch.equal(head_logits(floats), head_logits(model))
    assert error(head_logits(model), head_logits(packed(checkpoint(DENSE)))) < 0.3


@pytest.mark.parametrize("is_read_first", [False, True])
def test_a_files_head_is_packed_again_with_its_model(is_read_first, checkpoint, tmp_path):
    model = mq.load_gguf(save_gguf(packed(checkpoint(SPARSE)), tmp_path / "a.gguf"), device="cpu")
    if is_read_first:
        assert set(formats_of(model).values()) == {"bf16"}
    mq.quantize_model(model.dequantize(), "q8_0")
    assert set(formats_of(model).values()) == {"q8_0"}
    assert error(head_logits(model), head_logits(packed(checkpoint(SPARSE), "q8_0"))) < 0.02


@pytest.mark.filterwarnings("ignore:a GGUF holds some matrices")
def test_a_files_head_otherwise_keeps_its_own_formats(checkpoint, tmp_path):
    keys, wide = contents(save_gguf(packed(checkpoint(DENSE)), tmp_path / "wide.gguf"))
    _, narrow = contents(save_gguf(packed(checkpoint(DENSE), "q8_0"), tmp_path / "narrow.gguf"))
    tensors = [(wide if name.startswith("blk.2.") else narrow)[name] for name in wide]
    write_gguf(tmp_path / "mixed.gguf", keys, tensors)
    model = mq.load_gguf(tmp_path / "mixed.gguf", device="cpu")
    mq.fuse(model)
    assert set(formats_of(model).values()) == {"bf16"}


def test_the_head_is_read_when_first_asked_for_and_then_kept(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(DENSE), tmp_path / "source")
    early, late = packed(folder), packed(folder)
    keys, expected = list(early.state_dict()), head_logits(early)
    (folder / "model.safetensors").unlink()
    assert torch.equal(head_logits(early), expected)
    assert list(early.state_dict()) == keys == list(late.state_dict())
    with pytest.raises(ValueError, match="has the MTP head, was changed or removed"):
        head_of(late)
    for save in (late.save_pretrained, lambda path: save_gguf(late, path / "model.gguf")):
        with pytest.warns(UserWarning, match="saved without its MTP head: .* was changed"):
            save(tmp_path)
    assert not [name for name in load_file(tmp_path / "model.safetensors") if "mtp" in name]


def test_a_model_may_be_saved_over_its_source(checkpoint, tmp_path):
    expected = head_logits(packed(checkpoint(DENSE)))
    path = save_gguf(packed(checkpoint(DENSE)), tmp_path / "model.gguf")
    model = mq.load_gguf(path, device="cpu")
    save_gguf(model, path)
    for each in (model, mq.load_gguf(path, device="cpu")):
        assert error(head_logits(each), expected) < EXACT


def test_copies_and_pickles_have_the_head(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(DENSE), tmp_path / "source")
    model = packed(folder, "q8_0")
    unread, copied = pickle.dumps(model), copy.deepcopy(model)
    expected = head_logits(model)
    assert torch.equal(head_logits(copied), expected)
    shutil.rmtree(folder)
    for stored in (unread, pickle.dumps(model)):
        assert b"_hf.mtp" not in stored
        assert torch.equal(head_logits(pickle.loads(stored)), expected)


def test_the_head_follows_a_cast(checkpoint):
    model = packed(checkpoint(DENSE))
    expected = head_logits(model)
    found = head_logits(model.to(torch.bfloat16))
    assert found.dtype == torch.bfloat16
    assert error(found.float(), expected) < 0.05


def test_a_model_without_a_head_says_so_and_gains_nothing(tmp_path):
    float_model(DENSE).save_pretrained(tmp_path)
    for model in (packed(tmp_path), mq.load_gguf(fixture("qwen35"), device="cpu")):
        with pytest.raises(ValueError, match=r"needs a multi-token prediction .* has none"):
            head_of(model)
        assert b"_metalq_mtp" not in pickle.dumps(model)
        assert not [
            key for key in contents(save_gguf(model, tmp_path / "a.gguf"))[0] if "nextn" in key
        ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mtp.norm.weight": None}, r"lacks model\.norm\.weight"),
        ({"mtp.fc.weight": torch.ones(64, 64)}, r"eh_proj\.weight should be .* \[64, 256\]"),
        ({"mtp.layers.0.extra": torch.ones(1)}, "nothing in the MTP head takes"),
        ({"mtp.layers.0.mlp.experts.2.up_proj.weight": None}, "experts are not all there"),
        ({"mtp.fc.weight": torch.full((64, 128), torch.nan)}, r"MTP head's eh_proj\.weight"),
        ({"mtp.fc.weight": torch.ones(64, 128).to(torch.float8_e4m3fn)}, "has no format"),
    ],
)
def test_a_damaged_head_is_named_and_leaves_the_model_whole(change, message, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(SPARSE), tmp_path / "source")
    tensors = load_file(checkpoint(SPARSE) / "model.safetensors") | change
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    model = packed(folder)
    with pytest.raises(ValueError, match=message):
        head_of(model)


def test_a_head_that_cannot_be_kept_whole_is_reported(checkpoint, tmp_path):
    def with_tensor(folder, name):
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        save_file(tensors | {name: torch.ones(1)}, folder / "model.safetensors")
        return packed(folder)

    tiny_model().save_pretrained(tmp_path / "llama")
    with pytest.warns(UserWarning, match="cannot read the MTP head of a llama model"):
        with_tensor(tmp_path / "llama", "mtp.fc.weight").save_pretrained(tmp_path / "a")
    deeper = shutil.copytree(checkpoint(DENSE), tmp_path / "deeper")
    with pytest.warns(UserWarning, match="only the first layer"):
        with_tensor(deeper, "mtp.layers.1.input_layernorm.weight").save_pretrained(tmp_path / "b")
