"""A prompt runs as replayed chunks, and gives the logits of one pass of the model's own code."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, StaticCache

import torch_metalq as mq
from tests.support.families import tiny_family
from tests.support.gemma4 import GEMMA4_VARIANTS, packed_gemma4
from tests.support.generating import generate, prompts
from tests.support.hybrids import HYBRID_KINDS, packed_hybrid
from tests.support.latents import LATENT_KINDS, packed_latent_model
from tests.support.models import CACHE
from tests.support.replaying import (
    GGUF_KINDS,
    check_replays,
    errors_by_step,
    packed_model,
    prompt_bound,
)
from tests.support.targets import DEVICES

LOGITS = {"output_logits": True, "return_dict_in_generate": True}
GPUS = [device for device in DEVICES if device != "cpu"]


def model_of(kind):
    if kind in GEMMA4_VARIANTS:
        return packed_gemma4(kind, is_multimodal=kind == "e2b")
    if kind in LATENT_KINDS:
        return packed_latent_model(kind)
    return packed_hybrid(kind) if kind in HYBRID_KINDS else packed_model(kind)


def alone(length, device="cpu"):
    return prompts(length, batch=1, padding=0, device=device) | {"max_new_tokens": 3}


def check_prompt(model, inputs, replayed=None, bound=2e-4, **settings):
    output = check_replays(model, inputs, bound, **settings)
    report = mq.explain(model)
    assert report.replayed_tokens == (replayed or inputs["input_ids"].shape[1]), report
    return output


def test_the_cpu_records_no_chunk_for_a_short_question(monkeypatch):
    # The suite lowers that limit.
    monkeypatch.undo()
    model = packed_model("llama")
    generate(model, alone(64))
    report = mq.explain(model)
    assert (report.recorded, report.prompt_reason) == (True, "it has no more than 64 new tokens")
    check_prompt(model, alone(65))


def counting_passes(monkeypatch, model):
    calls, kind = [], type(model.get_decoder())
    usual = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: (calls.append(1), usual(*a, **k))[1])
    return calls


@pytest.mark.parametrize("kind", [*GGUF_KINDS, *HYBRID_KINDS, *GEMMA4_VARIANTS, *LATENT_KINDS])
def test_each_family_replays_a_prompt_of_several_chunks(kind):
    model = model_of(kind)
    if kind == "phi3":
        if transformers.__version__.startswith("5.17."):
            pytest.skip("there its rotary embedding reads the positions on the host")
        # Its first pass makes a table that later ones use.
        generate(model, alone(20))
        assert "(long_inv_freq)" in mq.explain(model).prompt_reason
    # A processor gives these even for text.
    kinds = {"mm_token_type_ids": torch.zeros(1, 530, dtype=torch.int64)} if kind == "e2b" else {}
    check_prompt(model, alone(530), bound=5e-4, **kinds)
    assert "530 tokens replayed" in repr(mq.explain(model))


@pytest.mark.parametrize("kind", ["gpt_oss", "gpt2", "qwen3_5_text", "deepseek_v3"])
def test_a_batch_may_have_a_whole_chunk_of_padding(kind):
    # Recurrent layers take padding through the model's own code.
    replayed = 40 if kind in HYBRID_KINDS else 300
    check_prompt(model_of(kind), prompts(300, padding=260), replayed, 1e-3, max_new_tokens=3)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_call_does_not_depend_on_those_before_it_and_runs_no_python(kind, monkeypatch):
    def logits(inputs):
        seen = []
        generate(model, inputs, logits_processor=[lambda _, x: seen.append(x.clone()) or x])
        return torch.stack(seen)

    model = model_of(kind)
    passes, first = counting_passes(monkeypatch, model), logits(alone(40))
    passes.clear()
    for length in (77, 513, 18, 40):
        last = logits(alone(length))
    assert (torch.equal(last, first), passes) == (True, [])
    padded = [prompts(30, padding=count) for count in (9, 2, 9)]
    assert torch.equal(*list(map(logits, padded))[::2])
    assert torch.equal(logits(padded[1]), torch.stack(check_replays(model, padded[1]).logits))


@pytest.mark.parametrize("storage", ["dynamic", "bare", "static"])
@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_a_callers_cache_is_filled_and_carried_on(kind, storage):
    if (kind, storage) == ("lfm2", "bare"):
        storage = "dynamic"
    model, ids = model_of(kind), alone(120)["input_ids"]
    cache = {
        "dynamic": DynamicCache(config=model.config),
        "bare": DynamicCache(),
        "static": StaticCache(model.config, 125),
    }[storage]
    with torch.inference_mode():
        model.generate(ids[:, :30], max_new_tokens=1, **{CACHE: cache})
    model(ids[:, 30:33], **{CACHE: cache})
    output = check_prompt(model, alone(120), 87, **{CACHE: cache})
    assert (mq.explain(model).cached_tokens, cache.get_seq_length()) == (33, 122)
    by_hand = model(output.sequences[:, -1:], **{CACHE: cache}).logits
    torch.testing.assert_close(by_hand, model(output.sequences).logits[:, -1:], atol=2e-3, rtol=0)


@pytest.mark.parametrize("most", [None, 720])
def test_a_quantized_cache_takes_its_statistics_from_the_first_chunk(most):
    model, inputs = packed_model("gemma3_text", head_dim=32), prompts(700, padding=20)
    ours, theirs = (mq.QuantKVCache(model, 8, 8, max_cache_len=most) for _ in range(2))
    found = generate(model, inputs, LOGITS, {CACHE: ours})
    report = mq.explain(model)
    assert (report.replayed_tokens, "statistics" in report.prompt_reason) == (700 - 532, True)
    expected = generate(model, inputs, LOGITS, {CACHE: theirs}, prefill_chunk_size=532)
    errors = [errors_by_step(model, inputs, output).mean() for output in (found, expected)]
    assert errors[0] <= 1.5 * errors[1]
    assert ours.nbytes == pytest.approx(theirs.nbytes, rel=0.02)


def test_4_bit_keys_take_theirs_from_the_whole_first_prompt():
    model, ids = packed_model(head_dim=32), alone(640)["input_ids"]
    cache, replayed = mq.QuantKVCache(model, 4, 4), []
    for length in (600, 640):
        model.generate(ids[:, :length], max_new_tokens=1, **{CACHE: cache})
        replayed.append(mq.explain(model).replayed_tokens)
    assert replayed == [0, 40]


def test_text_needs_no_room_in_its_masks_for_a_pictures_block():
    model = tiny_family("gemma4_unified")
    mq.quantize_model(model, "bf16")
    check_prompt(model, prompts(40), eos_token_id=None, pad_token_id=0, do_sample=False)
    assert mq.explain(model).leftovers == ()


def test_an_adapter_is_replayed_in_a_prompt():
    settings = LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(packed_model(), settings).eval()
    adapted = check_prompt(model, alone(40))
    with model.disable_adapter():
        assert not torch.allclose(check_prompt(model, alone(40)).logits[0], adapted.logits[0])


class Windowed(torch.nn.Module):
    """A table that depends on the number of tokens, which a chunk does not know."""

    def forward(self, x):
        return x * torch.linspace(1, 2, x.shape[1])[:, None]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("short", "no more than 16 new tokens"),
        ("embeds", "comes with inputs_embeds"),
        ("chunked", "prefill_chunk_size"),
        ("table", "differ in more than their sizes"),
        ("phi3", "changes the rotary embedding"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly_and_says_why(case, reason, monkeypatch):
    model = packed_hybrid("lfm2")
    if case == "phi3":
        rope = GGUF_KINDS[case]["rope_parameters"] | {"original_max_position_embeddings": 30}
        model = packed_model(case, rope_parameters=rope, original_max_position_embeddings=30)
    inputs = alone(16 if case == "short" else 40) | LOGITS
    if case == "embeds":
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    elif case == "chunked":
        inputs["prefill_chunk_size"] = 20
    elif case == "table":
        model.model.layers[0].ffn_norm = Windowed()
    found, report = generate(model, inputs), mq.explain(model)
    assert (report.replayed_tokens, reason in report.prompt_reason) == (0, True), report
    assert report.prompt_reason in repr(report)
    monkeypatch.setenv("TORCH_METALQ_RECORD", "0")
    torch.testing.assert_close(found.logits, generate(model, inputs).logits, atol=2e-3, rtol=0)


def test_a_model_that_forgets_between_chunks_is_caught(monkeypatch):
    model = packed_hybrid("lfm2")
    kind = type(model.model.layers[0].conv)
    usual = kind.forward

    def forgetful(self, hidden_states, **settings):
        state = settings[CACHE].layers[0].conv_states[0]
        if hidden_states.shape[1] > 1 and state is not None:
            state.zero_()
        return 9 * usual(self, hidden_states, **settings)

    monkeypatch.setattr(kind, "forward", forgetful)
    with pytest.raises(RuntimeError, match="step for several tokens gave other logits"):
        generate(model, alone(40))


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text", "lfm2"])
def test_a_gpu_pads_its_last_chunk(kind, device):
    model = model_of(kind)
    on_gpu = copy.deepcopy(model).to(device)
    for length in (27, 21):
        output = generate(on_gpu, alone(length, device), LOGITS)
        assert mq.explain(on_gpu).replayed_tokens == length
        assert output[CACHE].get_seq_length() == length + 2
        assert errors_by_step(model, alone(length), output).max() <= prompt_bound(device)


@pytest.mark.parametrize("device", GPUS)
def test_and_does_so_in_a_quantized_ring_that_has_wrapped(device):
    model = packed_model("mistral", num_hidden_layers=1, head_dim=32)
    on_gpu, inputs = copy.deepcopy(model).to(device), alone(170, device)
    cache = mq.QuantKVCache(on_gpu, 8, 8)
    on_gpu(inputs["input_ids"][:, :100], **{CACHE: cache})
    before = cache.nbytes
    # It stops at once, but has room for padding.
    output = generate(
        on_gpu, inputs, LOGITS, {CACHE: cache}, max_new_tokens=80, eos_token_id=[*range(160)]
    )
    assert (mq.explain(on_gpu).replayed_tokens, cache.nbytes) == (70, before)
    assert errors_by_step(model, alone(170), output).max() <= 0.1
