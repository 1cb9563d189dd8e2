"""A PrefixCache computes only what earlier prompts did not, and never gives a stale result."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

import torch_metalq as mq
from tests.support.gemma4 import packed_gemma4
from tests.support.generating import Recorder, prompts
from tests.support.hybrids import packed_hybrid
from tests.support.models import CACHE, fill_repeatably, tiny_model
from tests.support.replaying import errors_by_step, packed_model, switching_model
from tests.support.targets import DEVICES

LOGITS = {"output_logits": True, "return_dict_in_generate": True}
MODELS = {
    "llama": lambda: packed_model(head_dim=32),
    "gemma4": lambda: packed_gemma4("e2b"),
    "qwen3_5": lambda: packed_hybrid("qwen3_5_text"),
    "lfm2": lambda: packed_hybrid("lfm2"),
}
# How far before a prompt's end its checkpoint is.
MARGIN = 32


def text(length, seed):
    return torch.randint(3, 160, (1, length), generator=torch.Generator().manual_seed(seed))


def ask(prefixes, model, ids, bound=5e-4, count=4, **settings):
    """Checks the logits against one uncached pass. Gives the tokens, and how many were reused."""
    ids = ids.to(model.device)
    unpadded = {"attention_mask": torch.ones_like(ids)}
    output = prefixes.generate(ids, max_new_tokens=count, **LOGITS, **unpadded | settings)
    assert errors_by_step(model, unpadded, output).mean() <= bound
    assert output.get(CACHE) is None
    return output.sequences.cpu(), mq.explain(model).cached_tokens


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_turns_that_change_continue_and_repeat_earlier_ones(kind, is_quantized):
    model, bound = MODELS[kind](), 0.1 if is_quantized else 5e-4
    make_cache = (lambda: mq.QuantKVCache(model, 8, 8)) if is_quantized else None
    prefixes, first = mq.PrefixCache(model, make_cache=make_cache), text(100, 0)
    assert ask(prefixes, model, first, bound, count=80)[1] == 0
    # Before the end of the prompt, and far behind the end of the reply.
    changed = torch.cat([first[:, :97], first[:, 97:98] - 1, text(50, 1)], 1)
    whole, reused = ask(prefixes, model, changed, bound)
    assert reused == (97 if kind == "llama" else 100 - MARGIN)
    longer = torch.cat([whole, text(40, 2)], 1)
    assert ask(prefixes, model, longer, bound)[1] == whole.shape[1] - 1
    assert ask(prefixes, model, longer, bound)[1] >= longer.shape[1] - MARGIN


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_conversations_share_an_opening_and_each_keeps_its_own_end(kind):
    model = MODELS[kind]()
    prefixes, opening = mq.PrefixCache(model), text(50, 0)
    starts = [torch.cat([opening, torch.tensor([[i]]), text(90, i)], 1) for i in range(3)]
    wholes, reused = zip(*(ask(prefixes, model, ids) for ids in starts), strict=True)
    # A recurrent model learns where they part from the second.
    assert reused == (0, 50 * (kind == "llama"), 50)
    for whole in wholes:
        assert ask(prefixes, model, torch.cat([whole, text(5, 9)], 1))[1] == 144


def check_like_generate(prefixes, fresh, ids, **settings):
    found = prefixes.generate(ids, max_new_tokens=3, **LOGITS, **settings)
    expected = fresh.generate(ids, max_new_tokens=3, **LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "first"), [("longrope", 15), ("dynamic", 25)])
def test_keys_that_a_longer_prompt_would_rotate_otherwise_are_not_reused(kind, first):
    prefixes = mq.PrefixCache(switching_model(kind))
    # Twice, since the first leaves other frequencies in a buffer, which looks like an edit.
    for seed in (2, 0):
        whole = prefixes.generate(text(first, seed), max_new_tokens=10, suppress_tokens=[0])
    check_like_generate(prefixes, switching_model(kind), torch.cat([whole, text(40, 1)], 1))


@pytest.mark.parametrize("is_packed", [False, True])
def test_drafts_in_transformers_own_loop_never_meet_a_reused_start(is_packed):
    model = packed_model() if is_packed else fill_repeatably(tiny_model(eos_token_id=None))
    drafting = {"assistant_early_exit": 1} if is_packed else {"prompt_lookup_num_tokens": 3}
    prefixes = mq.PrefixCache(model)
    prefixes.generate(text(20, 0), max_new_tokens=2)
    check_like_generate(prefixes, model, torch.cat([text(20, 0), text(9, 1)], 1), **drafting)


def test_padding_that_no_mask_shows_is_hidden_as_generate_hides_it():
    model, ids = packed_model(), prompts(20, batch=1)["input_ids"]
    check_like_generate(prefixes := mq.PrefixCache(model), model, ids)
    assert prefixes.nbytes == 0
    prefixes.generate(ids, max_new_tokens=2, eos_token_id=0)
    assert prefixes.nbytes > 0


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_the_least_recently_used_goes_when_memory_runs_out(kind):
    model = MODELS[kind]()
    ask(unlimited := mq.PrefixCache(model, "1GiB"), model, text(70, 0))
    most = int(2.5 * unlimited.nbytes)
    prefixes, reused = mq.PrefixCache(model, most), []
    for seed in (0, 1, 0, 2, 0, 1):
        reused.append(ask(prefixes, model, text(70, seed))[1] > 0)
        assert 0 < prefixes.nbytes <= most
    assert reused == [False, False, True, False, True, False]
    prefixes.clear()
    ask(tiny := mq.PrefixCache(model, 100), model, text(70, 0))
    assert (prefixes.nbytes, tiny.nbytes) == (0, 0)


def first_layer(model):
    return model.get_decoder().layers[0]


def swap_rows(packed):
    packed.data[:2] = packed.data[:2].flip(0)


CHANGES = {
    "norm": lambda m: first_layer(m).input_layernorm.weight.data[1::2].neg_(),
    "one_bit": lambda m: first_layer(m).mlp.up_proj.packed.data[3, 5].bitwise_xor_(128),
    "swapped_rows": lambda m: swap_rows(first_layer(m).mlp.up_proj.packed),
    "buffer": lambda m: m.get_decoder().rotary_emb.inv_freq.mul_(0.1),
    "attribute": lambda m: setattr(first_layer(m).self_attn, "scaling", 0.01),
    "adapter": lambda m: m.set_adapter("other"),
    "no_adapter": lambda m: m.base_model.disable_adapter_layers(),
    "move": lambda m: m.half().float(),
    "hook": lambda m: first_layer(m).mlp.register_forward_hook(lambda _, __, y: -y),
}


def with_adapters():
    settings = {"r": 8, "target_modules": ["k_proj"], "init_lora_weights": False}
    model = get_peft_model(packed_model(intermediate_size=2048), LoraConfig(**settings))
    model.add_adapter("other", LoraConfig(**settings))
    return model.eval()


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_forgets_everything(change):
    model, ids = with_adapters(), text(12, 0)
    prefixes = mq.PrefixCache(model)
    assert [ask(prefixes, model, ids, count=1)[1] for _ in range(2)] == [0, 11]
    CHANGES[change](model)
    assert ask(prefixes, model, ids, count=1)[1] == 0


def test_so_does_one_that_a_streamer_makes_and_that_is_then_undone():
    class Meddler(Recorder):
        def put(self, ids):
            model.set_adapter("other")

    model, ids = with_adapters(), text(12, 0)
    prefixes = mq.PrefixCache(model)
    prefixes.generate(ids, max_new_tokens=2, streamer=Meddler())
    model.set_adapter("default")
    assert [ask(prefixes, model, ids, streamer=Recorder())[1] for _ in range(2)] == [0, 11]


@pytest.mark.parametrize("device", DEVICES)
def test_the_checksum_runs_on_each_device(device):
    model = packed_model(num_hidden_layers=1, intermediate_size=2048).to(device)
    prefixes, ids = mq.PrefixCache(model), text(3, 0)
    assert [ask(prefixes, model, ids, count=1)[1] for _ in range(2)] == [0, 2]
    swap_rows(first_layer(model).mlp.up_proj.packed)
    assert ask(prefixes, model, ids, count=1)[1] == 0


@pytest.mark.parametrize("case", ["batch", "padding", "beams", "positions"])
def test_a_call_that_the_ids_do_not_describe_neither_reuses_nor_keeps(case):
    model = packed_model()
    inputs = prompts(batch=1 + (case == "batch"), padding=2 * (case == "padding"))
    inputs |= {"num_beams": 2} if case == "beams" else {}
    inputs |= {"position_ids": 3 * torch.arange(7)[None]} if case == "positions" else {}
    prefixes = mq.PrefixCache(model)
    ask(prefixes, model, inputs["input_ids"][:1], count=1)
    held = prefixes.nbytes
    assert torch.equal(prefixes.generate(**inputs), model.generate(**inputs))
    assert prefixes.nbytes == held > 0


def test_a_float_model_is_served_by_transformers_own_loop():
    model, ids = tiny_model("mistral", sliding_window=5, eos_token_id=None), text(70, 0)
    prefixes, lengths = mq.PrefixCache(model), []
    expected = model.generate(ids, max_new_tokens=9)
    assert torch.equal(prefixes.generate(ids, max_new_tokens=9), expected)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert torch.equal(prefixes.generate(ids, max_new_tokens=9), expected)
    lengths = [e.input_shapes[1][1] for e in profile.events() if e.name == "aten::embedding"]
    assert lengths == [MARGIN, *[1] * 8]


def test_bad_arguments_are_named():
    model = packed_model()
    with pytest.raises(TypeError, match="a model that generates, got str"):
        mq.PrefixCache("model")
    with pytest.raises(ValueError, match=r"max_bytes must be a number of bytes.*'50%'"):
        mq.PrefixCache(model, "50%")
    with pytest.raises(TypeError, match="make_cache must be a function, got DynamicCache"):
        mq.PrefixCache(model, make_cache=DynamicCache())
    with pytest.raises(ValueError, match=f"so {CACHE} cannot be given"):
        mq.PrefixCache(model).generate(text(3, 0), **{CACHE: DynamicCache()})
    with pytest.raises(TypeError, match="input_ids must be a tensor, got list"):
        mq.PrefixCache(model).generate([1, 2])
