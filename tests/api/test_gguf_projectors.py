"""A GGUF file and its projector as one image-text model.

The fixtures are the models of `image_models`, put through the `convert_hf_to_gguf.py` of
llama-cpp-python 0.3.38 with and without `--mmproj`. They are in bfloat16, which holds those weights
exactly. The converter was told to write each tokenizer as GPT-2's, and was given Qwen3-VL's experts
transposed, as the released checkpoints have them.
"""

import io
import shutil
from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import torch_metalq as mq
from tests.support.command import run
from tests.support.gguf_fixtures import (
    altered,
    contents,
    error,
    fixture,
    retyped,
    tensor_source,
    widen_in_place,
)
from tests.support.image_models import image_model, picture, save_image_model, with_a_processor

KINDS = ("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe", "gemma4", "gemma4-large")
QWEN = fixture("vision/qwen35")
SHORT = ("--max-new-tokens", "6")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture().save("a.png")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def make(kind):
        """Its folder, inputs with two pictures, and the logits that transformers gives for them."""
        folder = save_image_model(kind, tmp_path_factory.mktemp(kind))
        model, tokenizer = image_model(kind)
        prepare = AutoImageProcessor.from_pretrained(folder)
        inputs = dict(prepare([picture(), picture(40, 64, seed=1)], return_tensors="pt"))
        if kind.startswith("gemma"):
            counts = inputs.pop("num_soft_tokens_per_image")
            marked = (f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts)
        else:
            counts = inputs["image_grid_thw"].prod(1) // 4
            marked = (
                f"<|vision_start|>{'<|image_pad|>' * n}<|vision_end|>" for n in counts.tolist()
            )
        ids = tokenizer(f"<bos>user:{''.join(marked)}Which?<eos>assistant:", return_tensors="pt")
        inputs["input_ids"] = ids["input_ids"]
        inputs["mm_token_type_ids"] = (ids["input_ids"] == model.config.image_token_id).long()
        return folder, inputs, logits(model, inputs)

    return make


@torch.no_grad()
def logits(model, inputs):
    return model(**{k: v.to(model.device) for k, v in inputs.items()}).logits.float().cpu()


def projector(path, metadata=None, kind="qwen35", **changes):
    return altered(f"vision/mmproj-{kind}", Path(path), metadata, **changes)


def load(path="model.gguf", filename=None, **settings):
    return mq.load_gguf(path, filename, **{"device": "cpu", "mmproj": True} | settings)


def with_bias(path, value, metadata=None):
    """A projector that `bias_of` tells from others."""
    projector(path, metadata, add=[tensor_source("mm.2.bias", torch.full((64,), value))])


def bias_of(model):
    return model.model.visual.merger.linear_fc2.bias[0].item()


@pytest.mark.parametrize("kind", KINDS)
def test_in_float32_the_pair_has_its_sources_logits(kind, source):
    for name in (kind, f"mmproj-{kind}"):
        widen_in_place(Path(shutil.copy(fixture(f"vision/{name}"), ".")))
    _, inputs, expected = source(kind)
    model = load(f"{kind}.gguf")
    assert type(model).__name__.endswith("ForConditionalGeneration")
    assert error(logits(model, inputs), expected) < 1e-4


@pytest.mark.parametrize("kind", with_a_processor("qwen35", "gemma4"))
def test_the_processor_gives_its_sources_inputs(kind, source):
    processor = mq.load_gguf_processor(fixture(f"vision/{kind}"))
    parts = [{"type": "image", "image": image} for image in (picture(), picture(40, 64, seed=1))]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}]
    found = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    assert type(processor) is getattr(transformers, type(processor).__name__)
    del found["attention_mask"]
    torch.testing.assert_close(dict(found), source(kind)[1])


@pytest.mark.parametrize("kind", ["qwen35", "qwen3vlmoe", "gemma4-large"])
def test_decoding_after_a_picture_is_recorded(kind, source):
    model, inputs = load(fixture(f"vision/{kind}")), source(kind)[1]
    settings = {
        "max_new_tokens": 5,
        "eos_token_id": 0,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found = model.generate(**inputs, **settings)
    assert mq.explain(model).recorded, mq.explain(model).reason
    expected = image_model(kind)[0].generate(**inputs, **settings)
    assert error(torch.cat(found.logits), torch.cat(expected.logits)) < 1e-3


def test_its_matrices_keep_the_files_blocks(source):
    packed = retyped("vision/mmproj-qwen35", "mm.0.weight", "q8_0")
    model = load(QWEN, mmproj=projector("any name", add=[packed]))
    merger = model.model.visual.merger
    assert (merger.linear_fc1.format, merger.linear_fc2.format) == ("q8_0", "bf16")
    assert torch.equal(merger.linear_fc1.packed, packed.load())


def test_experts_stream_beside_a_tower(source):
    path, inputs = fixture("vision/qwen35moe"), source("qwen35moe")[1]
    streamed = load(path, expert_budget="50%")
    assert torch.equal(logits(streamed, inputs), logits(load(path), inputs))
    assert mq.streaming_report(streamed).misses


@pytest.mark.mps
def test_a_pair_on_the_gpu(source):
    _, inputs, expected = source("qwen35")
    assert error(logits(load(QWEN, device="mps", dtype=torch.float32), inputs), expected) < 2e-2


def test_a_projector_that_is_not_asked_for_is_left_alone():
    assert type(mq.load_gguf(QWEN, device="cpu")).__name__ == "Qwen3_5ForCausalLM"


def test_which_of_several_projectors_is_taken():
    shutil.copy(QWEN, "model.gguf")
    projector("mmproj-gemma.gguf", kind="gemma4")
    Path("mmproj-cut.gguf").write_bytes(b"GGUF")
    with_bias("mmproj-tuned.gguf", 1.0, {"general.name": "Tuned"})
    with pytest.warns(UserWarning, match="was made for 'Tuned' and not for 'qwen35'"):
        assert bias_of(load()) == 1
    for value, precision in enumerate(["Q4_K_M", "F32", "BF16", "F16", "Q8_0"], 2):
        with_bias(f"mmproj-{precision}.gguf", float(value), {"general.name": "Qwen 3.5"})
        assert bias_of(load()) == value
    with_bias("other.mmproj-f16.gguf", 7.0)
    with pytest.raises(ValueError, match=r"several projectors may go with model\.gguf: .*other"):
        load()
    assert bias_of(load(mmproj="other.mmproj-f16.gguf")) == 7
    with_bias("mmproj-model.gguf", 8.0)
    assert bias_of(load()) == 8


def test_a_projector_on_the_hub_is_downloaded_once(monkeypatch):
    Path("hub/Q8").mkdir(parents=True)
    Path("cache/Q8").mkdir(parents=True)
    shutil.copy(QWEN, "hub/Q8/model.gguf")
    with_bias("hub/mmproj-F32.gguf", 1.0)
    with_bias("hub/mmproj-F16.gguf", 2.0)
    listed = ["README.md", "Q8/model.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: listed)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, n: shutil.copy(f"hub/{n}", f"cache/{n}")
    )
    assert bias_of(load("owner/repo", "Q8/model.gguf")) == 2
    assert not Path("cache/mmproj-F32.gguf").exists()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert bias_of(load("owner/repo", "Q8/model.gguf")) == 2
    assert bias_of(load("owner/repo", "Q8/model.gguf", mmproj="mmproj-F32.gguf")) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "gemma4"}, "of the kind 'gemma4v'"),
        ({"metadata": {"clip.vision.projection_dim": 96}}, "width 96, but this one's is 64"),
        (
            {"metadata": {"clip.vision.is_deepstack_layers": [True, False]}},
            "1 deepstack layers, but this model takes 0",
        ),
        ({"metadata": {"clip.vision.block_count": 10**9}}, "block_count should be"),
        ({"metadata": {"clip.vision.attention.head_count": 5}}, "does not divide"),
        ({"metadata": {"clip.vision.patch_size": 8}}, r"v\.patch_embd\.weight has shape"),
        ({"metadata": {"general.architecture": "llama"}}, "not a projector"),
        ({"drop": ["mm.0.bias"]}, r"lacks mm\.0\.bias"),
        ({"add": [tensor_source("v.new", torch.ones(1))]}, "nothing in the model takes 'v.new'"),
    ],
)
def test_a_projector_that_does_not_fit(changes, message):
    shutil.copy(QWEN, "model.gguf")
    projector("mmproj-F16.gguf", **changes)
    for mmproj in (True, "mmproj-F16.gguf"):
        with pytest.raises(ValueError, match=rf"mmproj-F16\.gguf: .*{message}"):
            load(mmproj=mmproj)


def test_a_projector_that_is_missing_or_out_of_place():
    shutil.copy(QWEN, "model.gguf")
    with pytest.raises(ValueError, match=r"no projector for .*model\.gguf; put its mmproj"):
        load()
    with pytest.raises(FileNotFoundError, match=r"there is no file gone\.gguf"):
        load(mmproj="gone.gguf")
    with pytest.raises(ValueError, match="a llama model takes only text"):
        load(fixture("llama"))
    with pytest.raises(ValueError, match="it is a projector"):
        load(fixture("vision/mmproj-qwen35"))
    with pytest.raises(ValueError, match=r"its tokenizer lacks <\|image>"):
        load(fixture("gemma4"), mmproj=fixture("vision/mmproj-gemma4"))


def test_an_audio_encoder_is_left_out_with_a_warning():
    path = projector("both", kind="gemma4", add=[tensor_source("a.conv1d.0.weight", torch.ones(1))])
    with pytest.warns(UserWarning, match="without its audio encoder"):
        assert load(fixture("vision/gemma4"), mmproj=path).model.audio_tower is None


@pytest.mark.parametrize("kind", with_a_processor("qwen35moe", "qwen3vl", "gemma4", "gemma4-large"))
def test_a_saved_projector_is_the_converters(kind, source):
    original = fixture(f"vision/{kind}")
    mq.save_gguf(load(original), mq.load_gguf_processor(original), "model.gguf")
    found, expected = contents("mmproj-model.gguf"), contents(fixture(f"vision/mmproj-{kind}"))

    def described(keys, tensors):
        own = {k: v for k, v in keys.items() if k.startswith("clip.") or k == "general.type"}
        return own, {n: (t.ggml_type, t.shape, t.load().tolist()) for n, t in tensors.items()}

    assert described(*found) == described(*expected)
    _, inputs, logits_of_source = source(kind)
    assert error(logits(load(), inputs), logits_of_source) < 1e-3


def test_a_packed_model_is_saved_with_its_tower_unless_told_not_to(source):
    model, tokenizer = image_model("gemma4")
    mq.quantize_model(model, "bf16")
    mq.save_gguf(model, tokenizer, "model.gguf")
    _, inputs, expected = source("gemma4")
    assert error(logits(load(), inputs), expected) < 1e-3
    mq.save_gguf(model, tokenizer, "text.gguf", mmproj=False)
    assert Path("text.gguf").read_bytes() == Path("model.gguf").read_bytes()
    mq.save_gguf(model, tokenizer, "text.gguf", mmproj="tower.gguf")
    assert Path("tower.gguf").read_bytes() == Path("mmproj-model.gguf").read_bytes()
    assert not Path("mmproj-text.gguf").exists()


def test_what_the_files_cannot_hold_is_refused_or_warned_of():
    model, tokenizer = image_model("gemma4")
    with pytest.raises(ValueError, match="two different files"):
        mq.save_gguf(model, tokenizer, "model.gguf", mmproj="./model.gguf")
    with pytest.raises(ValueError, match=r"boi_token is <\|image>"):
        mq.save_gguf(model, image_model("qwen35")[1], "model.gguf", mmproj="tower.gguf")
    assert not list(Path().glob("*.gguf"))
    model.config.vision_config.hidden_activation = "silu"
    with pytest.warns(UserWarning, match="vision_tower; no projector .* implies hidden_activation"):
        assert mq.save_gguf(model, tokenizer, "model.gguf") == list(Path().glob("*.gguf"))
    model.model.audio_tower = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="so it lacks audio_tower$"):
        mq.save_gguf(model, tokenizer, "model.gguf", mmproj=False)


@pytest.mark.parametrize("kind", with_a_processor("qwen35", "gemma4-large"))
def test_the_commands_carry_a_tower_from_a_folder_to_gguf_and_back(kind, source, capsys):
    def command(*arguments):
        status, out, err = run(capsys, *arguments)
        assert status == 0, err
        return out

    def answer(model, *flags):
        return command(
            "generate", model, "What?", "--image", "a.png", "--device", "cpu", *SHORT, *flags
        )

    folder = source(kind)[0]
    assert "mmproj-model.gguf" in command("quantize", folder, "model.gguf", "--format", "bf16")
    command("quantize", "model.gguf", "back", "--mmproj", "mmproj-model.gguf", "--format", "bf16")
    assert answer(folder, "--format", "bf16") == answer("model.gguf") == answer("back")
    command("quantize", folder, "text.gguf", "--no-mmproj")
    assert not Path("mmproj-text.gguf").exists()
    Path("mmproj-model.gguf").rename("tower")
    assert answer("model.gguf", "--mmproj", "tower") == answer("back")


def test_the_commands_name_what_is_amiss(source, capsys, monkeypatch):
    shutil.copy(QWEN, "model.gguf")
    assert (
        "found no projector" in run(capsys, "generate", "model.gguf", "Hi", "--image", "a.png")[2]
    )
    flags = ["--mmproj", str(projector("mmproj-new.gguf"))]
    assert "goes with a GGUF" in run(capsys, "generate", source("qwen35")[0], "Hi", *flags)[2]
    assert "would replace the input" in run(capsys, "quantize", "model.gguf", "new.gguf", *flags)[2]
    monkeypatch.setattr("sys.stdin", io.StringIO("/image a.png"))
    assert "without --image or --mmproj" in run(capsys, "generate", "model.gguf")[2]
