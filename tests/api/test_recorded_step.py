"""A plain `generate` replays a recorded step, and no change or interruption makes it wrong."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, StaticCache

import torch_metalq as mq
from tests.support.generating import LEAN, STATIC, Recorder, generate, prompts
from tests.support.gguf_fixtures import NAMES as GGUF_FILES
from tests.support.gguf_fixtures import fixture
from tests.support.models import CACHE, real_tokenizer, tiny_model
from tests.support.references import relative_error
from tests.support.replaying import GGUF_KINDS, LOGITS, check_replays, errors_by_step, packed_model
from tests.support.targets import DEVICES


def is_recorded_if_it_can_be(report):
    """transformers 5.17 replaces a long rotary embedding's frequencies at every step."""
    is_oldest = transformers.__version__.startswith("5.17.")
    return report.recorded or (is_oldest and "(long_inv_freq)" in report.reason)


GPUS = [device for device in DEVICES if device != "cpu"]


@pytest.fixture
def eagerly(monkeypatch):
    """`generate` in transformers' own loop."""

    def run(model, *settings, **more):
        with monkeypatch.context() as patch:
            patch.setenv("TORCH_METALQ_RECORD", "0")
            output = generate(model, *settings, **more)
            assert mq.explain(model).reason == "TORCH_METALQ_RECORD is 0"
            return output

    return run


def with_adapters(model):
    settings = {"r": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    model = get_peft_model(model, LoraConfig(**settings, init_lora_weights=False))
    model.add_adapter("other", LoraConfig(**settings, init_lora_weights=False, lora_alpha=32))
    return model.eval()


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_a_gguf_architecture_leaves_no_aten_operator(kind):
    model = packed_model(kind)
    # The cache starts with room for 512, and a window wraps many times on the way.
    check_replays(model, prompts(), max_new_tokens=520)
    assert mq.explain(model).leftovers == ()
    check_replays(model, prompts(1, batch=1, padding=0))
    assert mq.explain(model).leftovers == ()


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_and_replays_as_shaders(kind, device):
    # A prompt this short takes the mat-vec, which is exact where a tile rounds to 16 bits.
    model, inputs = packed_model(kind), prompts(2, padding=1) | {"max_new_tokens": 6}
    on_gpu = copy.deepcopy(model).to(device)
    output = generate(on_gpu, prompts(2, padding=1, device=device), LOGITS, max_new_tokens=6)
    assert errors_by_step(model, inputs, output).max() <= 2e-4
    assert (mq.explain(on_gpu).recorded, mq.explain(on_gpu).leftovers) == (True, ())


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("kind", "each"), [("llama", 5), ("qwen3", 5), ("granitemoe", 6)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_takes_few_launches(kind, each, dtype, is_fused):
    # In float32 the experts' scaled residual stays apart, to keep the bits of streamed experts.
    each += (kind, dtype) == ("granitemoe", torch.float32)
    counts = []
    for layers in (1, 2):
        model = packed_model(kind, "q4_0", num_hidden_layers=layers).to(dtype)
        if is_fused:
            mq.fuse(model)
        generate(model, prompts())
        counts.append(mq.explain(model).launches)
    assert (counts[1] - counts[0], counts[0] - each <= 8) == (each, True)


@pytest.mark.parametrize(
    ("kind", "settings", "leftover"),
    [
        ("gpt2", {}, "aten::native_layer_norm"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_L_cache": 9}, None),
        ("llama4_text", {"num_local_experts": 4, "attention_chunk_size": 8}, None),
    ],
)
def test_an_operator_that_we_lack_stays_a_call(kind, settings, leftover):
    model = packed_model(kind, **settings)
    check_replays(model, prompts(), 1e-3, max_new_tokens=260)
    leftovers = mq.explain(model).leftovers
    assert leftover in leftovers if leftover else leftovers


@pytest.mark.parametrize("name", GGUF_FILES)
def test_a_gguf_file_is_replayed_as_it_is_loaded(name):
    model = mq.load_gguf(fixture(name), device="cpu")
    generate(model, prompts(), input_ids=prompts()["input_ids"] % 32, eos_token_id=None)
    report = mq.explain(model)
    # One file has heads of 12, and our attention reads 8 values at a time.
    has_odd_heads = name == "gemma3"
    assert is_recorded_if_it_can_be(report)
    assert bool(report.leftovers) == has_odd_heads


def test_a_window_that_is_larger_than_the_cache_at_first():
    model = packed_model("mistral", sliding_window=520, num_hidden_layers=1)
    check_replays(model, prompts(), max_new_tokens=530)
    assert mq.explain(model).leftovers == ()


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


def test_a_pipeline_with_stop_strings_and_a_streamer(eagerly):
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
def test_a_seed_gives_transformers_own_samples(choice, device, eagerly):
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
        ({"prompt_lookup_num_tokens": 2}, "assisted generation runs in"),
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


def first_layer(model):
    return model.model.layers[0]


CHANGES = {
    "in_place": lambda m: first_layer(m).input_layernorm.weight.data.mul_(3),
    "new_data": lambda m: setattr(m.model.norm.weight, "data", torch.randn(64)),
    "packed_bytes": lambda m: first_layer(m).mlp.down_proj.packed.data.zero_(),
    "new_bias": lambda m: setattr(m.lm_head, "bias", torch.nn.Parameter(9 * torch.randn(160))),
    "new_module": lambda m: setattr(first_layer(m).mlp, "act_fn", torch.nn.Tanh()),
    "fewer_layers": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "attribute": lambda m: setattr(first_layer(m).self_attn, "scaling", 0.01),
    "buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(0.1),
    "class": lambda m: setattr(first_layer(m).mlp.act_fn, "__class__", torch.nn.Identity),
    "fused": lambda m: (mq.fuse(m), m.model.norm.weight.data.neg_()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_felt(change):
    model = packed_model()
    before = check_replays(model, prompts())
    CHANGES[change](model)
    assert not torch.allclose(
        check_replays(model, prompts()).logits[1], before.logits[1], atol=0.01
    )


def test_a_patched_class_is_felt(monkeypatch):
    model = packed_model()
    check_replays(model, prompts())
    monkeypatch.setattr(type(first_layer(model).mlp), "forward", lambda self, x: x.sin())
    check_replays(model, prompts())


def test_another_dtype_batch_or_mode_gets_its_own_recording():
    model = packed_model()
    for batch in (2, 1, 3, 2):
        check_replays(model, prompts(batch=batch))
        with torch.inference_mode():
            check_replays(model, prompts(batch=batch, padding=0))
    check_replays(model.half(), prompts(), 2e-2)


@pytest.mark.parametrize("kind", ["after", "before", "global", "replaced"])
def test_a_hook_runs_at_every_step_for_as_long_as_it_is_there(kind):
    model, calls = packed_model(), []
    mlp = first_layer(model).mlp
    check_replays(model, prompts())

    def hook(module, *_):
        calls.extend([1] * (module is mlp))

    if kind == "replaced":
        mlp.forward = lambda x: (hook(mlp), type(mlp).forward(mlp, x))[1]
    adders = {"after": mlp.register_forward_hook, "before": mlp.register_forward_pre_hook}
    adders["global"] = torch.nn.modules.module.register_module_forward_hook
    handle = adders[kind](hook) if kind in adders else None
    try:
        generate(model, prompts())
    finally:
        handle.remove() if handle else delattr(mlp, "forward")
    assert (len(calls), mq.explain(model).recorded) == (12, False)
    assert ("hook" if handle else "layers.0.mlp has had") in mq.explain(model).reason
    check_replays(model, prompts())


class Counting(torch.nn.Module):
    """Its first steps are all alike."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 8 else -x


class CountingInATensor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1).cos()


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Counting, r"changes its own attributes at each step (calls)"),
        (CountingInATensor, "keeps state in a tensor of its own"),
        (Branching, "reads a tensor's value on the host"),
        (torch.nn.Dropout, "draws random numbers"),
    ],
)
def test_a_module_that_no_replay_could_follow_runs_eagerly(module, reason, eagerly):
    ours, theirs = packed_model(), packed_model()
    first_layer(ours).mlp.act_fn, first_layer(theirs).mlp.act_fn = module(), module()
    for _ in range(2):
        assert torch.equal(generate(ours, prompts()), eagerly(theirs, prompts()))
        assert reason in mq.explain(ours).reason


def test_a_replay_that_gives_other_logits_is_not_used(monkeypatch, eagerly):
    model, calls = packed_model(), iter(range(1000))
    # Alike in the two recorded steps, which follow the prompt, and unlike afterwards.
    monkeypatch.setattr(type(model.model.norm), "forward", lambda _, x: x * (next(calls) < 15) - 1)
    with pytest.raises(RuntimeError, match="a replay of its step gave other logits"):
        generate(model, prompts())
    calls = iter(range(1000))
    monkeypatch.setenv("TORCH_METALQ_STRICT", "0")
    with pytest.warns(RuntimeWarning, match="is using eager decoding"):
        generate(model, prompts())
    assert not mq.explain(model).recorded


def test_adapters_are_replayed_and_each_switch_is_felt():
    model = with_adapters(packed_model())
    seen = [check_replays(model, prompts())]
    assert mq.explain(model).leftovers == ()
    model.set_adapter("other")
    seen.append(check_replays(model, prompts()))
    with model.disable_adapter():
        seen.append(check_replays(model, prompts()))
    first_layer(model.base_model.model).mlp.down_proj.set_scale("other", 9)
    seen.append(check_replays(model, prompts()))
    assert len({round(float(output.logits[1].sum()), 2) for output in seen}) == len(seen)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", ["adapter", "hook"])
def test_a_change_in_the_middle_of_a_call_is_felt_at_the_next_step(change, device, eagerly):
    class Meddler(Recorder):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def put(self, ids):
            super().put(ids)
            if len(self.calls) == 4 and change == "adapter":
                self.model.set_adapter("other")
            elif len(self.calls) == 4:
                self.model.lm_head.register_forward_hook(lambda _, __, y: -y)

    ours = with_adapters(packed_model("mistral", num_hidden_layers=1)).to(device)
    theirs, inputs = copy.deepcopy(ours), prompts(device=device) | {"max_new_tokens": 6}
    found = generate(ours, inputs, LOGITS, streamer=Meddler(ours))
    assert mq.explain(ours).reason == "the model was changed during the call"
    expected = eagerly(theirs, inputs, LOGITS, streamer=Meddler(theirs))
    if device == "mps":
        # There transformers' own loop tells a streamer of each token a step late.
        assert not torch.allclose(found.logits[3], generate(theirs, inputs, LOGITS).logits[2])
    else:
        torch.testing.assert_close(found.logits, expected.logits, atol=0.05, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("storage", ["dynamic", "bare", "static", "small_static"])
def test_a_cache_comes_back_as_transformers_would_leave_it(storage, device, eagerly):
    model = packed_model("gemma3_text").to(device)
    inputs = prompts(2 if storage == "small_static" else 7, padding=1, device=device)
    inputs["max_new_tokens"] = 3 if storage == "small_static" else 6
    make = {
        "dynamic": lambda: DynamicCache(config=model.config),
        "bare": DynamicCache,
        "static": lambda: StaticCache(model.config, 20),
        "small_static": lambda: StaticCache(model.config, 4),
    }[storage]
    ours, theirs = make(), make()
    # With an end token, a GPU has run one step too far by the time that the host knows.
    free = eagerly(model, inputs)
    end = {} if storage == "small_static" else {"eos_token_id": free[:, -2].tolist()}
    ids = generate(model, inputs, end, {CACHE: ours})
    assert mq.explain(model).recorded
    assert torch.equal(ids, eagerly(model, inputs, end, {CACHE: theirs}))
    assert int(ours.get_seq_length()) == int(theirs.get_seq_length()) == ids.shape[1] - 1
    for own, other in zip(ours.layers, theirs.layers, strict=True):
        assert type(own) is type(other)
        # Padding's own keys are of no account, and a static cache's spare slots are never read.
        held = slice(1, ids.shape[1] - 1)
        for name in ("keys", "values"):
            found, expected = (getattr(layer, name)[:, :, held] for layer in (own, other))
            torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_a_returned_cache_carries_on_by_hand_and_in_another_call(kind):
    settings = {"layer_types": ["conv", "full_attention"]} if kind == "lfm2" else {}
    model, inputs = packed_model(kind, **settings), prompts(batch=1, padding=0)
    with torch.inference_mode(kind != "lfm2"):
        first = check_replays(model, inputs)
    cache = copy.deepcopy(first[CACHE])
    by_hand = model(first.sequences[:, -1:], **{CACHE: first[CACHE]}).logits
    torch.testing.assert_close(by_hand, model(first.sequences).logits[:, -1:], atol=1e-3, rtol=0)
    ids = torch.cat([first.sequences, inputs["input_ids"][:, :3]], dim=1)
    check_replays(
        model, inputs | {"input_ids": ids, "attention_mask": ids * 0 + 1}, **{CACHE: cache}
    )


def test_a_cache_that_fills_is_an_error_and_keeps_what_it_holds():
    model = packed_model()
    cache = StaticCache(model.config, 10)
    with pytest.raises(ValueError, match="holds 10 tokens, and is full"):
        generate(model, prompts(), {CACHE: cache})
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize("device", DEVICES)
def test_an_interrupt_leaves_the_cache_at_the_last_token_that_was_seen(device):
    class Interrupting(Recorder):
        def put(self, ids):
            super().put(ids)
            if len(self.calls) == 5:
                raise KeyboardInterrupt

    model = packed_model("mistral", num_hidden_layers=1).to(device)
    inputs = prompts(batch=1, padding=0, device=device) | {"max_new_tokens": 6}
    whole, cache = generate(model, inputs), DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        generate(model, inputs, {CACHE: cache}, streamer=Interrupting())
    assert cache.get_seq_length() == 7 + 3
    ids = whole[:, : 7 + 4]
    rest = generate(
        model, {CACHE: cache}, input_ids=ids, attention_mask=ids * 0 + 1, max_new_tokens=2
    )
    assert torch.equal(rest, whole)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("most", [None, 300])
def test_a_quantized_cache_is_replayed(most, device, eagerly):
    model = packed_model("gemma3_text", head_dim=32).to(device)
    inputs = prompts(device=device) | {"max_new_tokens": 4 if device == "mps" else 200}
    ours, theirs = (mq.QuantKVCache(model, 8, 8, max_cache_len=most) for _ in range(2))
    found = generate(model, inputs, LOGITS, {CACHE: ours})
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())
    assert ours.get_seq_length() == found.sequences.shape[1] - 1

    def forced(ids, scores):
        return scores.scatter(1, found.sequences[:, ids.shape[1], None], 1e9)

    expected = eagerly(model, inputs, LOGITS, {CACHE: theirs}, logits_processor=[forced])
    # A code may fall to the other side of a rounding, which is far less than what packing costs.
    apart = relative_error(torch.stack(found.logits), torch.stack(expected.logits))
    assert apart <= errors_by_step(model, inputs, found).mean() / 3


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("phi3", GGUF_KINDS["phi3"]["rope_parameters"] | {"original_max_position_embeddings": 12}),
        ("llama", {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}),
    ],
)
def test_a_rotary_embedding_that_changes_with_the_length(kind, rope, eagerly):
    sizes = {"original_max_position_embeddings": 12, "max_position_embeddings": 48}
    sizes = sizes if kind == "phi3" else {"max_position_embeddings": 12}
    ours, theirs = (packed_model(kind, rope_parameters=dict(rope), **sizes) for _ in range(2))
    for count in (4, 12, 4):
        inputs = prompts(batch=1, padding=0) | LOGITS | {"max_new_tokens": count}
        # In transformers 5.17 Phi-3's cached loop loses its context where the embedding changes.
        uncached = {"use_cache": kind != "phi3"}
        found, expected = generate(ours, inputs), eagerly(theirs, inputs | uncached)
        torch.testing.assert_close(found.logits, expected.logits, atol=5e-3, rtol=0)
        assert is_recorded_if_it_can_be(mq.explain(ours)) or (kind, count) == ("llama", 12)


def test_threads_that_share_a_model_each_get_their_own_tokens(eagerly):
    model = packed_model("gemma3_text")
    calls = [prompts(5 + i, batch=1 + i % 2) | {"max_new_tokens": 60} for i in range(6)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: model.generate(**inputs), calls))
    assert mq.explain(model).recorded
    assert all(map(torch.equal, found, (eagerly(model, inputs) for inputs in calls)))
    assert model.config._attn_implementation == "sdpa"


def test_a_second_call_records_nothing_and_runs_no_python_in_a_step(monkeypatch):
    model, calls = packed_model(), []
    mlp, forward = type(first_layer(model).mlp), type(first_layer(model).mlp).forward
    monkeypatch.setattr(mlp, "forward", lambda *a: (calls.append(1), forward(*a))[1])
    generate(model, prompts())
    calls.clear()
    generate(model, prompts(20), max_new_tokens=600)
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
