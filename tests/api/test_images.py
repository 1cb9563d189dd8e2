"""The commands on image-text models from a folder or the Hub."""

import io
import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import torch_metalq as mq
from tests.support.command import run
from tests.support.gguf_fixtures import fixture
from tests.support.image_models import (
    KINDS,
    SMOLVLM,
    TEXT,
    TOWER,
    byte_tokenizer,
    chat_template,
    fill,
    only_capitals,
    picture,
    save_image_model,
    with_a_processor,
)
from tests.support.models import tiny_model

NEW = 6
SHORT = ("--max-new-tokens", str(NEW))
SIZE = {"height": 16, "width": 16}
PICTURES = {"a.png": picture(), "b c.png": picture(40, 64, seed=1)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_image_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(autouse=True)
def _pictures_at_hand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in PICTURES.items():
        image.save(name)


@pytest.fixture
def command(capsys):
    def call(*arguments):
        status, out, err = run(capsys, *arguments)
        assert status == 0, err
        return out, err

    return call


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The error line of a command that must fail before it loads any weight."""
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)

    def call(*arguments):
        status, _, err = run(capsys, *arguments)
        assert status == 1
        return err.partition("torch-metalq: error: ")[2].strip()

    return call


def expected_answers(kind, folder, turns):
    """By transformers' own loop, with no cache between turns, and inputs that are made by hand."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prepare = AutoImageProcessor.from_pretrained(folder)
    text, images, answers = "<bos>", [], []
    for names, prompt in turns:
        text += "user:"
        for name in names:
            images.append(PICTURES[name])
            one = prepare(images[-1:], return_tensors="pt")
            if kind == "llava":
                text += "<image>" * 16
            elif kind.startswith("gemma"):
                text += f"<|image>{'<|image|>' * int(one['num_soft_tokens_per_image'][0])}<image|>"
            else:
                count = int(one["image_grid_thw"].prod()) // 4
                text += f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>"
        text += f"{prompt}<eos>assistant:"
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        inputs = dict(prepare(images, return_tensors="pt")) if images else {}
        inputs.pop("num_soft_tokens_per_image", None)
        if images and kind != "llava":
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).long()
        found = model.generate(
            ids,
            **inputs,
            max_new_tokens=NEW,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        assert not mq.explain(model).recorded
        answers.append(tokenizer.decode(found.sequences[0, ids.shape[1] :]))
        text += f"{answers[-1]}<eos>"
    return answers


@pytest.mark.slow
@pytest.mark.skipif(
    getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False),
    reason="in transformers 5.17, SmolVLM's processor needs torchvision",
)
def test_smolvlm_describes_a_picture(command):
    # It cuts a picture into squares, and a narrow one takes the fewest.
    banner = Image.new("RGB", (1024, 256), "white")
    draw = ImageDraw.Draw(banner)
    draw.text((512, 128), "BANANA", fill="red", anchor="mm", font_size=160)
    banner.save("banner.jpg")
    flags = ["--image", "banner.jpg", "--format", "q8_0", "--max-new-tokens", "32"]
    out, err = command("generate", SMOLVLM, "Describe this image.", *flags)
    assert "banana" in out.lower(), out
    assert "red" in out.lower(), out
    assert "not recorded" not in err


@pytest.mark.parametrize("kind", with_a_processor("llava", "qwen35", "gemma4-large"))
def test_a_packed_folder_chats_about_pictures(kind, saved, command, monkeypatch):
    command("quantize", saved(kind), "packed", "--format", "bf16")
    lines = ["What?", "More?", r"/image b\ c.png ", "And?", "/image a.png", "/clear", "What?"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    out, err = command("generate", "packed", "--image", "a.png", "--device", "cpu", *SHORT)
    turns = [(["a.png"], "What?"), ([], "More?"), (["b c.png"], "And?")]
    expected = expected_answers(kind, "packed", turns)
    assert out.split() == expected + expected_answers(kind, "packed", [([], "What?")])
    assert out.split()[0] != out.split()[3]
    # The second turn finds the picture in the cache.
    assert int(re.findall(r"prefill: .*?\((\d+) tokens", err)[1]) == len("X_user:More?_assistant:")


@pytest.mark.parametrize("kind", with_a_processor("qwen35moe", "gemma4"))
def test_a_float_model_takes_several_pictures_on_the_recorded_step(kind, saved, command):
    flags = ["--image", "a.png", "--image", "b c.png", "--format", "bf16", "--device", "cpu"]
    out, err = command("generate", saved(kind), "Which?", *flags, *SHORT)
    assert "not recorded" not in err
    command("quantize", saved(kind), "packed", "--format", "bf16")
    assert out.split() == expected_answers(kind, "packed", [(list(PICTURES), "Which?")])


@pytest.mark.mps
def test_a_picture_on_the_gpu(saved, command):
    # With a block format the CPU would round its activations, and the GPU would not.
    flags = ["--image", "a.png", "--format", "bf16", "--dtype", "float32", "--max-new-tokens", "3"]
    on_gpu, err = command("generate", saved("llava"), "What?", *flags, "--device", "mps")
    assert "not recorded" not in err
    assert on_gpu == command("generate", saved("llava"), "What?", *flags, "--device", "cpu")[0]


def test_a_model_without_a_template_continues_text_after_its_picture(tmp_path, command):
    folder = save_image_model("llava", tmp_path / "bare", template=False)
    results = [command("generate", folder, "A", "--image", name, *SHORT) for name in PICTURES]
    assert all("(17 tokens)" in err for _, err in results)
    assert results[0][0] != results[1][0]


def save_with_processor(config, processor):
    processor.save_pretrained("model")
    model = fill(transformers.AutoModelForImageTextToText.from_config(config))
    only_capitals(model, processor.tokenizer).save_pretrained("model")


def test_a_captioner_continues_its_prompt_and_asks_for_a_picture(command, capsys):
    words = list(map(str, range(TEXT["vocab_size"])))
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    config = transformers.BlipConfig(text_config=TEXT | {"sep_token_id": 1}, vision_config=TOWER)
    pictures = transformers.BlipImageProcessorPil(size=SIZE)
    save_with_processor(config, transformers.BlipProcessor(pictures, tokenizer))
    out, _ = command(
        "generate",
        "model",
        "7 8 9",
        "--image",
        "a.png",
        "--format",
        "bf16",
        "--device",
        "cpu",
        *SHORT,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained("model")
    ids = tokenizer("7 8 9", return_tensors="pt")["input_ids"]
    pixels = pictures(PICTURES["a.png"], return_tensors="pt")["pixel_values"]
    # It drops the prompt's last token, which it takes for a separator.
    expected = model.generate(pixels, ids, max_new_tokens=NEW)[0, ids.shape[1] - 1 :]
    assert len(expected) == NEW
    assert out.split() == [words[index] for index in expected]
    assert "answers only with a picture" in run(capsys, "generate", "model", "7 8 9")[2]


def test_a_model_that_attends_to_its_picture_in_layers_of_its_own(command, monkeypatch):
    tokenizer = byte_tokenizer({"image_token": "<|image|>"})
    rope = {"rope_type": "default", "rope_theta": 100.0}
    tower = {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(
        text_config=TEXT | {"cross_attention_layers": [1], "rope_parameters": rope},
        vision_config=TOWER | tower | {"vision_output_dim": 64},
        image_token_index=tokenizer.image_token_id,
    )
    pictures = transformers.MllamaImageProcessorPil(size=SIZE)
    save_with_processor(
        config, transformers.MllamaProcessor(pictures, tokenizer, chat_template("<|image|>"))
    )

    def chat():
        monkeypatch.setattr("sys.stdin", io.StringIO("What?\nMore?"))
        return command("generate", "model", "--image", "a.png", "--format", "bf16", *SHORT)[0]

    ours = chat()
    monkeypatch.setenv("TORCH_METALQ_RECORD", "0")
    assert ours == chat()
    assert len(ours.split()) == 2


def test_a_packed_folder_keeps_its_settings_for_videos_and_its_text_model(saved, command):
    Path("text").write_text("The rays of light. " * 40)
    command("quantize", saved("qwen35"), "packed", "--calibrate", "text")
    settings = json.loads(Path("packed/processor_config.json").read_text())
    stated = KINDS["qwen35"][-1]["video_preprocessor_config.json"]
    assert settings["video_processor"].items() >= stated.items()
    ids = torch.tensor([[20, 30, 40]])
    whole = transformers.AutoModelForImageTextToText.from_pretrained("packed")
    text = transformers.AutoModelForCausalLM.from_pretrained("packed")
    torch.testing.assert_close(text(ids).logits, whole(ids).logits)


def test_the_other_commands_take_it_as_a_text_model(saved, command):
    Path("text").write_text("The rays of light. " * 4)
    folder = saved("llava")
    command("quantize", folder, "packed", "--format", "q8_0")
    flags = ["--text", "text", "--windows", "1", "--window-tokens", "16", "--json"]
    scores = json.loads(command("eval", "packed", "--reference", folder, *flags)[0])
    assert scores["results"][0]["perplexity"] == pytest.approx(scores["float"]["perplexity"], 0.01)
    flags = ["--prompt-tokens", "4", "--new-tokens", "2", "--rounds", "1", "--json"]
    timed = json.loads(command("bench", "model", "packed", "--contenders", "plain", *flags)[0])
    assert len(timed["results"]) == 1
    assert json.loads(command("inspect", "packed", "--json")[0])["architecture"] == "llava"


def test_a_folder_without_a_processor_answers_text(saved, command, capsys):
    shutil.copytree(saved("qwen35"), "bare", ignore=shutil.ignore_patterns("*processor*"))
    assert "so the output will take only text" in command("quantize", "bare", "packed")[1]
    assert command("generate", "packed", "Hi", *SHORT)[0].strip()
    status, _, err = run(capsys, "generate", "packed", "Hi", "--image", "a.png")
    assert (status, "such as a preprocessor_config.json" in err) == (1, True)


def test_a_processor_that_lacks_a_package_is_named_and_still_saved(
    saved, command, capsys, monkeypatch
):
    def fail(*_, **__):
        raise ImportError("Could not import module") from ModuleNotFoundError(name="absent")

    with monkeypatch.context() as patch:
        patch.setattr(transformers.LlavaProcessor, "from_pretrained", fail)
        err = run(capsys, "generate", saved("llava"), "Hi", "--image", "a.png")[2]
        assert err.endswith("it needs absent; install that\n")
        command("quantize", saved("llava"), "packed")
    assert command("generate", "packed", "Hi", "--image", "a.png", *SHORT)[0].strip()


def test_a_chat_outlives_a_picture_that_it_cannot_take(saved, command, monkeypatch):
    def chat(model, *lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([*lines, "Hi"])))
        err = command("generate", model, *SHORT)[1]
        assert err.count("prefill:") == 1
        return err

    assert "not pictures" in chat(str(fixture("llama")), "/image a.png")
    err = chat(saved("llava"), "/image", "/image it's.png")
    assert "give a file after /image\nthere is no file it's.png" in err


def test_a_model_for_text_or_for_neither_is_named(refusal):
    tiny_model().config.save_pretrained("text")
    assert refusal("generate", "text", "Hi", "--image", "a.png") == (
        "text is a llama model that takes only text, not pictures"
    )
    transformers.ViTConfig().save_pretrained("vit")
    assert refusal("generate", "vit", "Hi").startswith("a vit model is neither a causal language")


def test_a_bad_picture_is_named_before_the_model_is_sought(refusal):
    def why(name):
        return refusal("generate", "./no-model", "Hi", "--image", "a.png", "--image", name)

    assert why("gone.png") == "there is no file gone.png"
    assert why(".") == ". is a folder, not a picture"
    assert "not a URL" in why("https://example.invalid/a.png")
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:500])
    assert why("cut.png").startswith("cut.png is damaged or cut short")
