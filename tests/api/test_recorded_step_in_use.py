"""What programs do to a model, its class and its cache, around and inside a replayed `generate`."""

import copy
import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import wraps

import pytest
import torch
import transformers
from transformers import DynamicCache, MaxLengthCriteria, StaticCache

import torch_metalq as mq
from tests.support.generating import Recorder, generate, prompts
from tests.support.models import CACHE, fill_repeatably, tiny_model
from tests.support.replaying import LOGITS, check_replays, eagerly, packed_model
from tests.support.targets import DEVICES


def first_mlp(model):
    return model.model.layers[0].mlp


def test_a_forward_method_that_is_put_on_the_model_itself_runs_at_every_step():
    model, calls = packed_model(), []
    check_replays(model, prompts())
    usual = model.forward
    model.forward = wraps(usual)(lambda **inputs: (calls.append(1), usual(**inputs))[1])
    generate(model, prompts())
    assert len(calls) == 12
    assert mq.explain(model).reason == "the model has had its forward method replaced"


class Adjusted(transformers.LlamaForCausalLM):
    """A user's subclass, which passes its logits through one of its own attributes."""

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **more):
        output = super().forward(input_ids, attention_mask, position_ids, **more)
        output.logits = self.adjust(output.logits)
        return output


class Counting(Adjusted):
    calls = 0

    def adjust(self, logits):
        self.calls += 1
        return logits if self.calls < 9 else -logits


def packed_as(kind):
    model = fill_repeatably(kind(tiny_model(eos_token_id=None, pad_token_id=0).config).eval())
    mq.quantize_model(model, "bf16")
    return model


def test_any_attribute_of_the_model_itself_is_watched():
    model = packed_as(Adjusted)
    for adjust in (torch.tanh, torch.neg):
        model.adjust = adjust
        check_replays(model, prompts())


def test_a_model_that_counts_its_own_steps_runs_eagerly():
    ours, theirs = packed_as(Counting), packed_as(Counting)
    assert torch.equal(generate(ours, prompts()), eagerly(theirs, prompts()))
    assert ours.calls == theirs.calls
    assert "(calls)" in mq.explain(ours).reason


class Remembering(torch.nn.Module):
    """Each prompt leaves its length here, as those of some vision models leave an offset."""

    def __init__(self, kind, is_read=True):
        super().__init__()
        self.kind, self.is_read = kind, is_read

    def forward(self, x):
        if x.shape[1] > 1:
            self.length = self.kind(x.shape[1])
        return (x * self.length).sin() if self.is_read else x


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_what_a_prompt_leaves_on_the_model_is_felt(kind):
    model = packed_model()
    first_mlp(model).act_fn = Remembering(kind)
    for length in (7, 7, 7, 9):
        found = generate(model, prompts(length), LOGITS, streamer=Recorder())
        assert mq.explain(model).recorded
    expected = eagerly(model, prompts(9), LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, atol=0.02, rtol=0)


def counting_calls(monkeypatch, module, also=lambda: None):
    calls, kind = [], type(module)
    usual = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: (calls.append(also()), usual(*a, **k))[1])
    return calls


def test_a_new_tensor_that_no_step_reads_costs_no_recording(monkeypatch):
    model = packed_model()
    first_mlp(model).act_fn = Remembering(torch.tensor, is_read=False)
    calls = counting_calls(monkeypatch, model.model.rotary_emb)
    generate(model, prompts())
    calls.clear()
    model.generation_config = copy.deepcopy(model.generation_config)
    generate(model, prompts(9))
    assert (len(calls), mq.explain(model).recorded) == (1, True)


def test_a_weight_that_is_cut_short_where_it_lies_is_felt():
    model = packed_model()
    model.lm_head = torch.nn.Linear(64, 160, bias=False)
    check_replays(model, prompts())
    model.lm_head.weight.data = model.lm_head.weight.data[:100]
    check_replays(model, prompts())


def test_a_sparse_tensor_on_a_module_does_no_harm():
    model = packed_model()
    first_mlp(model).pruned = torch.eye(3).to_sparse()
    check_replays(model, prompts())


def test_a_model_that_its_own_hook_refers_to_is_freed():
    model = packed_model()
    check_replays(model, prompts())
    first_mlp(model).register_forward_hook(lambda *_, owner=model: None)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "make", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_of_a_model_that_has_generated_goes_its_own_way(make):
    model = packed_model()
    check_replays(model, prompts())
    twin = make(model)
    twin.model.norm.weight.data.neg_()
    check_replays(twin, prompts())
    check_replays(model, prompts())


def test_a_copy_keeps_a_subclass_of_a_packed_models_class():
    model = packed_model()
    model.__class__ = type("Extended", (type(model),), {})
    assert type(copy.deepcopy(model)) is type(model)


def test_a_call_that_starts_during_a_recording_shares_it(monkeypatch):
    model, is_recording = packed_model(), threading.Event()

    def pause():
        if torch.is_inference_mode_enabled() and not is_recording.is_set():
            is_recording.set()
            # Long enough for the other call to look at the model.
            time.sleep(1)

    calls = counting_calls(monkeypatch, model.model.rotary_emb, pause)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(model.generate, **prompts())
        assert is_recording.wait(60)
        assert torch.equal(model.generate(**prompts()), first.result())
    together = len(calls)
    model.generate(**prompts())
    assert len(calls) == together + 1
    calls.clear()
    packed_model().generate(**prompts())
    assert together == len(calls) + 1


CACHES = {
    "dynamic": lambda model: DynamicCache(config=model.config),
    "static": lambda model: StaticCache(model.config, 30),
    "quantized": lambda model: mq.QuantKVCache(model, 8, 8),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("storage", CACHES)
@pytest.mark.parametrize("role", ["logits_processor", "stopping_criteria", "streamer"])
def test_a_callback_finds_the_callers_cache_up_to_date(role, storage, device):
    model = packed_model("gemma3_text", head_dim=32).to(device)
    inputs = prompts(device=device) | {"max_new_tokens": 6}
    cache, lengths = CACHES[storage](model), []

    class Looking(Recorder):
        def __call__(self, ids, scores):
            self.put(ids)
            return scores if role == "logits_processor" else False

        def put(self, ids):
            super().put(ids)
            if len(self.calls) - (role == "streamer") > 3:
                lengths.append(int(copy.deepcopy(cache).get_seq_length()))

    callback = {role: Looking() if role == "streamer" else [Looking()]}
    found = generate(model, inputs, callback, {CACHE: cache})
    assert lengths == [10, 11, 12]
    assert mq.explain(model).reason == "its cache was used during the call"
    assert torch.equal(found, generate(model, inputs, {CACHE: CACHES[storage](model)}))


def test_a_cache_that_ended_early_has_contiguous_tensors():
    model, inputs = packed_model(), prompts(batch=1, padding=0)
    end = int(generate(model, inputs)[0, 10])
    for layer in check_replays(model, inputs, eos_token_id=end)[CACHE].layers:
        assert layer.keys.is_contiguous()
        assert layer.values.is_contiguous()


def test_the_least_of_several_lengths_ends_a_call():
    limits = [MaxLengthCriteria(15), MaxLengthCriteria(10)]
    model = packed_model()
    found = generate(model, prompts(), stopping_criteria=limits)
    assert torch.equal(found, eagerly(model, prompts(), stopping_criteria=limits))


def test_a_negative_padding_token_is_an_error_only_once_it_is_needed():
    model = packed_model()
    free = generate(model, prompts())
    unseen = next(token for token in range(160) if token not in free)
    assert torch.equal(generate(model, prompts(), pad_token_id=-1, eos_token_id=unseen), free)
    with pytest.raises(ValueError, match="pad_token_id is -1"):
        generate(model, prompts(), pad_token_id=-1, eos_token_id=int(free[0, 8]))


def test_a_step_is_recorded_at_the_last_of_a_models_positions():
    model = packed_model("gpt2", n_positions=8)
    model.transformer.wpe = torch.nn.Embedding(8, 64)
    check_replays(model, prompts(), 1e-3, max_new_tokens=2)


def test_a_vision_model_records_once_for_all_its_images(monkeypatch):
    text = {"vocab_size": 160, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 99, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    vision |= {"patch_size": 2, "temporal_patch_size": 1}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=159)
    model = fill_repeatably(transformers.Qwen2VLForConditionalGeneration(config).eval())
    mq.quantize_model(model, "bf16")
    calls = counting_calls(monkeypatch, model.model.language_model.rotary_emb)
    for side in (2, 3):
        ids = torch.tensor([[5, *[159] * side**2, 7, 8]])
        inputs = LOGITS | {"input_ids": ids, "mm_token_type_ids": (ids == 159).int()}
        inputs["image_grid_thw"] = torch.tensor([[1, 2 * side, 2 * side]])
        inputs["pixel_values"] = torch.linspace(-1, 1, 48 * side**2).view(-1, 12)
        expected = eagerly(model, inputs, max_new_tokens=6)
        calls.clear()
        found = generate(model, inputs, max_new_tokens=6)
        assert mq.explain(model).recorded
        torch.testing.assert_close(found.logits, expected.logits, atol=0.02, rtol=0)
    assert len(calls) == 1
