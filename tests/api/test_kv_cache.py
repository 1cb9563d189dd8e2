"""QuantKVCache in transformers' models, against the same models on their float cache."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import torch_metalq as mq
from tests.support.kv_models import (
    KINDS,
    error,
    feed,
    generate,
    make,
    on_real_devices,
    tokens,
)
from tests.support.models import CACHE, tiny_model
from tests.support.targets import DEVICES, compiler_for

on_every_device = pytest.mark.parametrize("device", DEVICES)
# Of logits. The 8-bit codes err by about 0.5%, and a wrong mask or position by tens of percent.
CLOSE = 0.03


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def float_logits(model, sequences, new):
    return model(sequences[:, :-1]).logits[:, -new:]


@on_every_device
@pytest.mark.parametrize("most", [None, 16])
@pytest.mark.parametrize("loop", [{}, {"custom_generate": mq.lean_generate}], ids=["own", "lean"])
def test_passing_the_cache_to_generate_is_all_it_takes(device, most, loop):
    model, ids = make(device=device), tokens(2, 9, device)
    cache = mq.QuantKVCache(model, 8, 8, max_cache_len=most)
    sequences, logits = generate(model, ids, cache, 4, **loop)
    assert 1e-4 < error(logits, float_logits(model, sequences, 4)) < CLOSE
    assert cache.get_seq_length() == 12


@on_every_device
def test_each_row_of_a_left_padded_batch_equals_its_unpadded_run(device):
    model, ids, pads = make("mistral", device), tokens(3, 12, device), [0, 5, 11]
    mask = (torch.arange(12) >= torch.tensor(pads)[:, None]).long().to(device)
    cache = mq.QuantKVCache(model, 8, 8)
    sequences, logits = generate(model, ids * mask, cache, 3, attention_mask=mask)
    for row, pad in enumerate(pads):
        own = mq.QuantKVCache(model, 8, 8)
        alone = generate(model, ids[row : row + 1, pad:], own, 3)
        assert sequences[row, pad:].equal(alone[0][0])
        # Far below the codes' own error, so both runs have the same mean and gain.
        assert error(logits[row], alone[1][0]) < 1e-3


@on_real_devices
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("exact_prompt", [True, False])
def test_turns_and_steps_follow_the_float_model(device, kind, exact_prompt):
    """Long enough to grow the cache and to wrap a ring, with padding in both turns."""
    model, ids = make(kind, device), tokens(2, 232, device)
    mask = torch.ones_like(ids)
    mask[1, :7] = mask[0, 82:85] = 0
    kept = mask.bool()
    expected = feed(model, None, ids, [232], mask)
    cache = mq.QuantKVCache(model, 8, 8, exact_prompt=exact_prompt)
    found = feed(model, cache, ids, [80, 1, 1, 148, 1, 1], mask)
    assert found.isfinite().all()
    for part in (slice(80), slice(80, 82), slice(82, 230), slice(230, None)):
        distance = error(found[:, part][kept[:, part]], expected[:, part][kept[:, part]])
        assert distance < 1e-5 if exact_prompt and part.stop == 80 else 1e-4 < distance < CLOSE


@on_real_devices
def test_a_large_offset_in_a_few_key_channels_costs_no_accuracy(device):
    def distance(offset):
        torch.manual_seed(0)
        model = make("qwen2", device, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
        for layer in model.model.layers:
            # As in real models, these are the channels that turn most slowly.
            layer.self_attn.k_proj.bias.view(2, 16)[:, [7, 14, 15]] = offset
        ids = tokens(1, 64, device)
        found = feed(model, mq.QuantKVCache(model, 4, 8), ids, [16, 48])
        return error(found[:, 16:], model(ids).logits[:, 16:])

    assert distance(300) < 1.25 * distance(0) < 0.2


@on_real_devices
def test_a_row_that_begins_after_the_first_chunk_is_centred_too(device):
    model = make("qwen2", device, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.view(2, 16)[:, [7, 14, 15]] = 300
    ids = tokens(2, 64, device)
    mask = torch.ones_like(ids)
    mask[1, :32] = 0
    expected = feed(model, None, ids, [64], mask)[:, 48:]
    found = feed(model, mq.QuantKVCache(model, 4, 8), ids, [16] * 4, mask)[:, 48:]
    assert error(found[1], expected[1]) < 2 * error(found[0], expected[0]) < 0.4
    mask[1, 31] = 1
    with pytest.warns(RuntimeWarning, match="began with a single token"):
        feed(model, mq.QuantKVCache(model, 4, 8), ids, [32] * 2, mask)


@on_real_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "autocast"])
def test_narrow_dtypes(device, dtype):
    model, ids = make("gpt_oss", device), tokens(1, 20, device)
    expected = model(ids).logits
    if dtype == "autocast":
        model = make(device=device)
        expected = model(ids).logits
    else:
        model = model.to(dtype)
    with torch.autocast(device, torch.bfloat16, enabled=dtype == "autocast"):
        found = feed(model, mq.QuantKVCache(model, 8, 8), ids, [10, 9, 1])
    assert error(found, expected) < 2 * CLOSE


@on_real_devices
@pytest.mark.parametrize("most", [None, 120])
def test_crop_reset_and_deepcopy(device, most):
    model, ids = make("gemma3_text", device), tokens(1, 110, device)
    cache = mq.QuantKVCache(model, max_cache_len=most)
    first = feed(model, cache, ids, [100])
    twin = copy.deepcopy(cache)
    expected = feed(model, cache, ids, [10], start=100)
    assert twin.get_seq_length() == 100
    assert feed(model, twin, ids, [10], start=100).equal(expected)
    for amount in (-10, 100):
        cache.crop(amount)
        assert feed(model, cache, ids, [10], start=100).equal(expected)

    cache.crop(-60)
    with pytest.raises(ValueError, match=r"cannot crop to 40 tokens.*back to 45"):
        cache.crop(-10)
    assert [layer.get_seq_length() for layer in cache.layers] == [50, 50]
    cache.reset()
    feed(model, cache, tokens(3, 5, device), [4, 1])
    cache.reset()
    assert feed(model, cache, ids, [100, 10]).equal(torch.cat([first, expected], 1))


@on_real_devices
@pytest.mark.parametrize("most", [None, 16])
def test_rows_are_reordered_selected_and_repeated(device, most):
    model, ids = make(device=device), tokens(3, 12, device)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    cache = mq.QuantKVCache(model, 8, 8, max_cache_len=most)
    feed(model, cache, ids, [11], mask)
    expected = feed(model, copy.deepcopy(cache), ids, [1], mask, 11)
    for method, argument, rows in [
        ("reorder_cache", torch.tensor([1, 1, 0]), [1, 1, 0]),
        ("batch_select_indices", torch.tensor([2, 1]), [2, 1]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ]:
        twin = copy.deepcopy(cache)
        getattr(twin, method)(argument)
        assert error(feed(model, twin, ids[rows], [1], mask[rows], 11), expected[rows]) < 1e-3


@on_real_devices
def test_beam_search_scores_its_sequences_as_the_float_model_does(device):
    model, ids = make(device=device), tokens(2, 8, device)
    settings = {"num_beams": 3, "max_new_tokens": 6, "length_penalty": 0.0, "output_scores": True}
    settings |= {"return_dict_in_generate": True, CACHE: mq.QuantKVCache(model, 8, 8)}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    exact = float_logits(model, output.sequences, 6).log_softmax(-1)
    exact = exact.gather(2, output.sequences[:, 8:, None]).sum((1, 2))
    assert error(output.sequences_scores, exact) < 0.01


@on_real_devices
def test_assisted_decoding_takes_back_wrong_guesses(device):
    model, ids = make("gemma3_text", device), tokens(1, 80, device)
    cache, assistant = mq.QuantKVCache(model, 8, 8), make(device=device)
    sequences, logits = generate(model, ids, cache, 8, assistant_model=assistant)
    assert error(logits, float_logits(model, sequences, 8)) < CLOSE
    assert cache.get_seq_length() == 87


@on_real_devices
def test_a_fused_packed_model_takes_a_second_turn_outside_inference_mode(device):
    model, lean = make(device=device), {"custom_generate": mq.lean_generate}
    mq.quantize_model(model, "q8_0")
    unfused = copy.deepcopy(model)
    mq.fuse(model)
    with torch.inference_mode():
        cache = mq.QuantKVCache(model, 8, 8)
        sequences, _ = generate(model, tokens(1, 8, device), cache, **lean)
    ids = torch.cat([sequences, tokens(1, 5, device)], 1)
    sequences, logits = generate(model, ids, cache, **lean)
    assert error(logits, float_logits(unfused, sequences, 6)) < 2 * CLOSE


@pytest.mark.slow
@on_real_devices
def test_a_fixed_size_compiles_whole_and_once(device):
    torch.compiler.reset()
    model, ids = make("gemma3_text", device), tokens(2, 74, device)
    expected = feed(model, mq.QuantKVCache(model, 8, 8), ids, [66] + [1] * 8)[:, 66:]
    counter = CompileCounterWithBackend(compiler_for(device))
    step = torch.compile(model, backend=counter, fullgraph=True)
    cache = mq.QuantKVCache(model, 8, 8, max_cache_len=74)
    for _ in range(2):
        cache.reset()
        feed(model, cache, ids, [66])
        steps = [step(ids[:, i : i + 1].clone(), **{CACHE: cache}).logits for i in range(66, 74)]
        assert error(torch.cat(steps, 1), expected) < 1e-3
        assert cache.get_seq_length() == 74
    assert counter.frame_count == 1
    # On a GPU it is a device-side assertion, which would end the process.
    if device == "cpu":
        with pytest.raises((RuntimeError, IndexError), match=r"is full|does not hold"):
            step(ids[:, :1].clone(), **{CACHE: cache})


def test_an_overflow_is_refused_and_harms_nothing():
    model, ids = make("mistral"), tokens(1, 8)
    cache = mq.QuantKVCache(model, max_cache_len=12)
    with pytest.raises(ValueError, match="holds 12 tokens, but this call may need 13"):
        generate(model, ids, cache, 6)
    cache.reset()
    feed(model, cache, ids, [8])
    with pytest.raises(ValueError, match="may need 13"):
        generate(model, ids[:, :2], cache, 4, attention_mask=torch.ones(1, 10, dtype=torch.long))
    cache.crop(8)
    with pytest.raises(ValueError, match="may need 16"):
        feed(model, cache, ids, [8])
    assert cache.get_seq_length() == 8


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_an_interrupt_harms_neither_the_model_nor_the_cache(kind):
    model, ids = make(kind), tokens(1, 10)
    before = model(ids).logits
    cache = mq.QuantKVCache(model)
    feed(model, cache, ids, [8])

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        feed(model, cache, ids, [1], start=8)
    assert model(ids).logits.equal(before)
    assert b"metalq" not in pickle.dumps(model)
    with pytest.raises(ValueError, match=r"interrupted call left 9 tokens.*8 in its last"):
        feed(model, cache, ids, [1], start=8)
    cache.crop(8)
    feed(model, cache, ids, [2], start=8)

    # As if interrupted between the cache and the function that it leads to.
    new = torch.ones(1, 2, 1, 16)
    for cut_short in (lambda: cache.get_mask_sizes(10, 0), lambda: cache.update(new, new, 0)):
        for mask in (None, torch.full((10, 10), -torch.inf).triu(1)[None, None]):
            expected = model(ids, attention_mask=mask).logits
            cut_short()
            assert model(ids, attention_mask=mask).logits.equal(expected)
        cache.crop(8)
        cut_short()
        assert error(feed(model, cache, ids, [2], start=8), before[:, 8:]) < 0.2


@pytest.mark.parametrize("held", [0, 6])
@pytest.mark.parametrize("layer", [0, 1])
def test_an_interrupt_in_a_kernel_leaves_no_token_half_stored(held, layer):
    class Interrupting(TorchDispatchMode):
        appends = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.appends += "kv_append" in func.name()
            if self.appends > layer:
                raise KeyboardInterrupt
            return func(*args, **kwargs or {})

    model, ids = make(), tokens(1, 10)
    cache = mq.QuantKVCache(model, 8, 8)
    if held:
        feed(model, cache, ids, [held])
    with pytest.raises(KeyboardInterrupt), Interrupting():
        feed(model, cache, ids, [2], start=held)
    if layer:
        with pytest.raises(ValueError, match=f"interrupted call left {held + 2} tokens"):
            feed(model, cache, ids, [2], start=held)
        cache.crop(-2 if held == 0 else held)
    found = feed(model, cache, ids, [10 - held], start=held)
    assert error(found, model(ids).logits[:, held:]) < CLOSE


def test_the_implementation_may_change_between_calls():
    model, ids = make(), tokens(1, 10)
    cache = mq.QuantKVCache(model, 8, 8)
    feed(model, cache, ids, [8])
    model.set_attn_implementation("eager")
    found = feed(model, cache, ids, [1, 1], start=8)
    output = model(ids, output_attentions=True)
    assert error(found, output.logits[:, 8:]) < CLOSE
    assert output.attentions[0].shape == (1, 4, 10, 10)


def test_a_model_and_its_cache_are_copied_together():
    model, ids = make(), tokens(1, 10)
    cache = mq.QuantKVCache(model, 8, 8)
    feed(model, cache, ids, [8])
    found = feed(*copy.deepcopy((model, cache)), ids, [2], start=8)
    assert found.equal(feed(model, cache, ids, [2], start=8))


@pytest.mark.parametrize("use", ["on the way", "on the side", "alone"])
def test_a_model_that_computes_on_cached_values_is_refused(use):
    class Meddling(torch.nn.Module):
        def __init__(self, usual):
            super().__init__()
            self.usual = usual

        def forward(self, hidden_states, attention_mask, **arguments):
            usual, cache = self.usual, arguments[CACHE]
            query = hidden_states.unflatten(-1, (4, 16)).transpose(1, 2)
            keys, values = cache.update(query[:, :2], query[:, 2:], usual.layer_idx)
            if use == "alone":
                return hidden_states + values.mean(), None
            attend = transformers.AttentionInterface()[usual.config._attn_implementation]
            keys = 2 * keys if use == "on the way" else keys
            output = attend(usual, query, keys, values, attention_mask)[0].flatten(2)
            return output + values.sum() if use == "on the side" else output, None

    model = make()
    for layer in model.model.layers:
        layer.self_attn = Meddling(layer.self_attn)
    with pytest.raises(ValueError, match="outside its attention function"):
        model(tokens(1, 4), **{CACHE: mq.QuantKVCache(model)})


@pytest.mark.parametrize("kind", ["doge", "diffllama", "jetmoe"])
def test_such_families_get_a_clear_error(kind):
    model = make(kind)
    with pytest.raises(ValueError, match="QuantKVCache"):
        model(tokens(1, 4), **{CACHE: mq.QuantKVCache(model)})


def test_a_long_prompt_gets_no_square_mask():
    class Measuring(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
            return result

    model, ids = make("mistral", num_hidden_layers=1), tokens(1, 4096)
    mask = (torch.arange(4096) > 2)[None]
    with Measuring() as measured:
        model.model(ids, attention_mask=mask, **{CACHE: mq.QuantKVCache(model)})
    assert 0 < measured.largest <= 4096**2 // 4


def test_threads_share_a_model_with_and_without_the_cache(monkeypatch):
    model, ids = make(), tokens(1, 10)

    def run(is_packed):
        cache = mq.QuantKVCache(model) if is_packed else transformers.DynamicCache()
        return feed(model, cache, ids, [8, 1, 1]).detach()

    expected, barrier = [run(True), run(True), run(False)], Barrier(3, timeout=60)
    for kind in (mq.QuantKVCache, transformers.DynamicCache):
        # All three look their attention function up while two are on the way to the cache's.
        def update(*args, usual=kind.update, **kwargs):
            result = usual(*args, **kwargs)
            barrier.wait()
            return result

        monkeypatch.setattr(kind, "update", update)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(run, [True, True, False]))
    assert all(error(a, b) < 1e-5 for a, b in zip(found, expected, strict=True))


def test_a_vision_model_is_served_unless_an_image_attends_both_ways():
    text = make("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), tokens(1, 10)
    types, cache = torch.zeros_like(ids), mq.QuantKVCache(model, 8, 8)
    sequences, logits = generate(model, ids, cache, 3, token_type_ids=types)
    assert error(logits, float_logits(model, sequences, 3)) < CLOSE
    types[:, 2:6] = 1
    with pytest.raises(ValueError, match="bidirectional blocks"):
        model(ids, token_type_ids=types, **{CACHE: mq.QuantKVCache(model)})


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("deepseek_v3", {"num_key_value_heads": 4}, "latent attention"),
        ("mamba", {}, "no keys and values|recurrent layers"),
        ("llama4_text", {}, "layers of type chunked_attention"),
        ("bloom", {}, "attention interface"),
        ("xlstm", {}, "attention interface|recurrent layers"),
        ("llama", {"head_dim": 24}, "multiple of 16, up to 256, or is 512; got 24"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(kind, settings, message):
    with torch.device("meta"):
        model = tiny_model(kind, **settings)
    with pytest.raises(ValueError, match=message):
        mq.QuantKVCache(model)


def test_an_encoder_decoder_is_refused():
    with torch.device("meta"):
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=1))
    with pytest.raises(ValueError, match="encoder-decoder"):
        mq.QuantKVCache(model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key_bits": 2}, "key_bits must be 4 or 8"),
        ({"value_bits": 4.0}, "value_bits must be 4 or 8"),
        ({"max_cache_len": 0}, "max_cache_len must be"),
        ({"seed": None}, "seed must be an int"),
        ({"centroids": torch.randn(16, 32)}, r"shape \[16\] or \[16, 16\]"),
        ({"centroids": torch.arange(16)}, "float tensor"),
        ({"centroids": torch.full((16,), torch.nan)}, "finite"),
        ({"model": torch.nn.Linear(1, 1)}, "needs a transformers model"),
    ],
)
def test_bad_arguments_are_refused(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mq.QuantKVCache(**{"model": make()} | settings)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.zeros(1, 1, 4, 10)}, "4D attention mask"),
        ({"attention_mask": torch.ones(1, 4)}, "mask covers 4 tokens, but the cache holds 6"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "bidirectional"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "packed sequences"),
        ({"input_ids": torch.ones(2, 4, dtype=torch.long)}, "batch of 1 on cpu, but got one of 2"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused_and_harms_nothing(inputs, message):
    model, ids = make(), tokens(1, 10)
    cache = mq.QuantKVCache(model, 8, 8)
    feed(model, cache, ids, [6])
    with pytest.raises(ValueError, match=message):
        model(**{"input_ids": ids[:, 6:], CACHE: cache} | inputs)
    assert error(feed(model, cache, ids, [4], start=6), model(ids).logits[:, 6:]) < CLOSE


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_cache_belongs_to_its_own_live_model(kind):
    model = make(kind)
    cache, other = mq.QuantKVCache(model), make(kind)
    for _ in ("with its usual attention", "with a cache of its own"):
        with pytest.raises(ValueError, match="made for another model"):
            other(tokens(1, 4), **{CACHE: cache})
        mq.QuantKVCache(other)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(cache)
