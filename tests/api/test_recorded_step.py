"""A plain `generate` replays a recorded step, or says why not, and keeps no memory for that."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import torch_metalq as mq
from tests.support.generating import LEAN, STATIC, Recorder, generate, prompts
from tests.support.models import CACHE, real_tokenizer, tiny_model
from tests.support.replaying import (
    LOGITS,
    check_replays,
    eagerly,
    packed_model,
)
from tests.support.targets import DEVICES


def test_every_way_to_get_a_packed_model_leads_here(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    packed = load(tmp_path / "float", quantization_config=mq.MetalQConfig("q8_0"))
    packed.save_pretrained(tmp_path / "packed")
    copies = (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)))
    for model in (packed, load(tmp_path / "packed"), *copies):
        assert "has not generated" in mq.explain(model).reason
        generate(model, prompts())
        assert mq.explain(model).recorded
        assert isinstance(model, transformers.LlamaForCausalLM)
    assert type(packed.dequantize()) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("settings", [STATIC, LEAN, STATIC | LEAN], ids=["static", "lean", "both"])
def test_the_older_switches_lead_here_and_not_into_inductor(settings, monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    check_replays(packed_model("gemma3_text"), prompts(), **settings)


def test_a_pipeline_with_stop_strings_and_a_streamer():
    tokenizer = real_tokenizer()
    model = packed_model(vocab_size=len(tokenizer), num_hidden_layers=1)
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    asked = {"do_sample": False, "max_new_tokens": 12, "return_full_text": False}
    (answer,) = pipeline("Hello there", **asked)
    assert mq.explain(model).recorded
    inputs = dict(tokenizer("Hello there", return_tensors="pt"), max_new_tokens=12)
    free = eagerly(model, inputs)[0]
    assert tokenizer.decode(free[-12:]) == answer["generated_text"]

    stop = {"stop_strings": [tokenizer.decode(free[4:6])], "tokenizer": tokenizer}
    ours, theirs = Recorder(), Recorder()
    assert torch.equal(generate(model, inputs, stop, streamer=ours)[0], free[:6])
    assert mq.explain(model).recorded
    eagerly(model, inputs, stop, streamer=theirs)
    assert ours.calls == theirs.calls


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "choice",
    [
        {"temperature": 3.0, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 2.0, "top_k": 0, "typical_p": 0.9, "repetition_penalty": 1.3},
        {"min_new_tokens": 3, "eos_token_id": list(range(100)), "num_return_sequences": 2},
    ],
    ids=["kernel", "processors", "ends"],
)
def test_a_seed_gives_transformers_own_samples(choice, device):
    model, inputs = packed_model().to(device), prompts(device=device) | {"max_new_tokens": 6}
    ours = generate(model, inputs, choice, do_sample=True)
    assert mq.explain(model).recorded
    assert torch.equal(ours, eagerly(model, inputs, choice, do_sample=True))


def test_sampling_from_nan_is_an_error():
    model = packed_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RuntimeError, match="logits hold NaN"):
        generate(model, prompts(), do_sample=True)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "beam search runs in transformers' own loop"),
        ({"assistant_early_exit": 1}, "own loop serves assistant_early_exit"),
        ({"use_cache": False}, "use_cache is false"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"max_new_tokens": 1}, "ended at its first token"),
    ],
)
def test_what_is_not_recorded_says_why(settings, reason):
    model, inputs = packed_model(), prompts(batch=1, padding=0)
    expected = generate(model, inputs)
    assert "launches a token" in repr(mq.explain(model))
    output = generate(model, inputs, settings)
    report = mq.explain(model)
    assert (report.recorded, report.launches, reason in report.reason) == (False, 0, True)
    assert report.reason in repr(report)
    if "num_beams" not in settings:
        found = getattr(output, "sequences", output)
        assert torch.equal(found, expected[:, : found.shape[1]])
    check_replays(model, inputs)


def test_explain_takes_any_module_and_the_setting_only_its_words(monkeypatch):
    assert mq.explain(tiny_model()).reason == "it has no packed layers"
    with pytest.raises(TypeError, match="got str"):
        mq.explain("model")
    monkeypatch.setenv("TORCH_METALQ_RECORD", "sometimes")
    with pytest.raises(ValueError, match="TORCH_METALQ_RECORD must be"):
        generate(packed_model(), prompts())


def test_threads_that_share_a_model_each_get_their_own_tokens():
    model = packed_model("gemma3_text")
    calls = [prompts(5 + i, batch=1 + i % 2) | {"max_new_tokens": 60} for i in range(6)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: model.generate(**inputs), calls))
    assert mq.explain(model).recorded
    assert all(map(torch.equal, found, (eagerly(model, inputs) for inputs in calls)))
    assert model.config._attn_implementation == "sdpa"


def test_a_second_call_records_nothing_and_runs_no_python_in_a_step(monkeypatch):
    model, calls = packed_model(), []
    mlp, forward = type(model.model.layers[0].mlp), type(model.model.layers[0].mlp).forward
    monkeypatch.setattr(mlp, "forward", lambda *a: (calls.append(1), forward(*a))[1])
    generate(model, prompts())
    calls.clear()
    generate(model, prompts(16), max_new_tokens=600)
    assert len(calls) == model.config.num_hidden_layers


def test_a_recording_keeps_neither_the_model_nor_its_old_weights_nor_a_cache_alive():
    model = packed_model()
    keys = weakref.ref(generate(model, prompts(), LOGITS)[CACHE].layers[0].keys.untyped_storage())
    weight = weakref.ref(model.model.norm.weight.untyped_storage())
    gc.collect()
    assert keys() is None
    gc.disable()
    try:
        generate(model.half(), prompts())
        assert weight() is None
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_memory_stays_flat_over_2000_tokens():
    """Beyond the sequences and the mask. A sliding model's cache does not grow."""
    model, seen = packed_model("mistral"), {}

    def look(ids, _):
        if ids.shape[1] in (100, 2000):
            gc.collect()
            tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            held = {id(t.untyped_storage()): t.untyped_storage().nbytes() for t in tensors}
            seen[ids.shape[1]] = sum(held.values()), tracemalloc.get_traced_memory()[0]
        return False

    tracemalloc.start()
    try:
        generate(model, prompts(batch=1), max_new_tokens=2000, stopping_criteria=[look])
    finally:
        tracemalloc.stop()
    assert mq.explain(model).recorded
    tensors, python = (late - early for early, late in zip(seen[100], seen[2000], strict=True))
    assert (tensors <= 2000 * 2 * (8 + 1), python <= 100_000) == (True, True)


def test_a_limit_that_is_never_reached_costs_no_memory():
    model, inputs = packed_model(), prompts(batch=1)
    end = int(generate(model, inputs)[0, -1])
    assert generate(model, inputs, max_new_tokens=10**12, eos_token_id=end)[0, -1] == end
