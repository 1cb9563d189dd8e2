"""`use_mtp` and Gemma 4's assistant, as a user meets them."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_metalq as mq
from tests.support.gemma4 import assistant_for, packed_gemma4
from tests.support.generating import generate, prompts
from tests.support.gguf_fixtures import fixture
from tests.support.mtp import make_predictable, save_with_head
from tests.support.replaying import packed_model

pytestmark = pytest.mark.usefixtures("always_drafting")

INPUTS = prompts(7, batch=1, padding=0) | {"max_new_tokens": 30, "pad_token_id": 0}
MTP = {"use_mtp": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_predictable(save_with_head("qwen3_5_text", tmp_path_factory.mktemp("source")))


def packed(source):
    return AutoModelForCausalLM.from_pretrained(source, quantization_config=mq.MetalQConfig("bf16"))


@pytest.mark.parametrize("way", ["as it loads", "afterwards", "folder", "gguf"])
def test_the_head_drafts_however_the_model_was_packed(way, source, tmp_path):
    model = packed(source)
    if way == "afterwards":
        model = AutoModelForCausalLM.from_pretrained(source)
        mq.quantize_model(model, "bf16")
    elif way == "folder":
        model.save_pretrained(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    elif way == "gguf":
        mq.save_gguf(model, mq.load_gguf_tokenizer(fixture("qwen3")), tmp_path / "model.gguf")
        model = mq.load_gguf(tmp_path / "model.gguf", device="cpu")
        model.generation_config.eos_token_id = None
    reply = generate(model, INPUTS, MTP)
    report = mq.explain(model)
    assert 0 < report.accepted_tokens < report.drafted_tokens, report
    assert torch.equal(reply, generate(model, INPUTS))


def test_samples_embeddings_and_threads_get_the_plain_reply(source):
    model = packed(source)
    embedded = {"input_ids": None, "inputs_embeds": model.model.embed_tokens(INPUTS["input_ids"])}
    for settings in ({"do_sample": True}, embedded):
        plain = generate(model, INPUTS, settings)
        assert torch.equal(generate(model, INPUTS, settings, MTP), plain)
        assert mq.explain(model).accepted_tokens
    calls = [INPUTS | prompts(length, batch=1, padding=0) for length in (5, 6, 30, 31)]
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda inputs: model.generate(**inputs, **MTP).tolist(), calls))
    assert replies == [model.generate(**inputs).tolist() for inputs in calls]


def test_a_model_that_has_drafted_can_be_cast_and_is_freed_at_once(source):
    model = packed(source)
    with torch.inference_mode():
        generate(model, INPUTS, MTP)
    generate(model, INPUTS, MTP)
    generate(model.to(torch.bfloat16), prompts(30, batch=1, padding=0), MTP)
    assert mq.explain(model).accepted_tokens
    gc.collect()
    gc.disable()
    try:
        table = weakref.ref(model.model.embed_tokens)
        del model
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["qwen35", "qwen3", "deepseek3"])
def test_a_model_without_a_head_says_so(name):
    model = mq.load_gguf(fixture(name), device="cpu")
    with pytest.raises(ValueError, match=r"needs a multi-token prediction \(MTP\) head"):
        model.generate(torch.tensor([[3, 4]]), max_new_tokens=2, **MTP)


def test_a_call_that_the_head_cannot_serve_is_refused(source):
    model = packed(source)
    with pytest.raises(ValueError, match="batch"):
        generate(model, prompts(), MTP)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"use_mtp needs a recorded step, .* has a hook"):
        generate(model, INPUTS, MTP)


def test_the_assistant_leaves_the_reply_as_it_is_in_any_dtype():
    model = packed_gemma4("e2b")
    assistant = assistant_for(model, use_ordered_embeddings=True).to(torch.bfloat16)
    reply = generate(model, INPUTS, assistant_model=assistant)
    report = mq.explain(model)
    assert (report.drafted_tokens > 20, report.draft_reason) == (True, None)
    assert torch.equal(reply, generate(model, INPUTS))


def test_an_assistant_for_another_model_is_refused():
    model = packed_gemma4("31b")
    others = {
        "hidden states of 96": assistant_for(model, backbone_hidden_size=96),
        "sliding_attention heads of 32": assistant_for(packed_gemma4("31b", head_dim=32)),
    }
    for message, assistant in others.items():
        with pytest.raises(ValueError, match=f"another size of Gemma 4: it takes {message}"):
            generate(model, INPUTS, assistant_model=assistant)
    with pytest.raises(ValueError, match="cannot draft for a llama model"):
        generate(packed_model(), INPUTS, assistant_model=assistant_for(model))
