"""A packed gated delta net runs on our kernels, and gives what transformers' own code gives."""

import copy
import pickle
from collections import Counter

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache, StaticCache

import torch_metalq as mq
from tests.support.generating import generate, prompts
from tests.support.hybrids import DELTA_NET_KINDS, float_hybrid, packed_hybrid
from tests.support.models import CACHE
from tests.support.references import relative_error
from tests.support.targets import DEVICES

KIND, BOUND = "qwen3_5_text", 2e-4
NET = "model.layers.0.linear_attn"
STEPS = ("convolution", "delta rule", "gated norm")


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


@torch.no_grad()
def logits_of(model, inputs, **settings):
    """And whether they came from transformers' own code, which convolves through ATen."""
    given = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}
    with Operators() as seen:
        logits = model(**given, **settings).logits
    return logits.cpu(), bool(seen.names.keys() & {"convolution", "conv1d"})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", DELTA_NET_KINDS)
def test_a_prompt_takes_our_kernels_with_no_switch(kind, device):
    # More tokens would take NVIDIA's tiles, which keep 11 bits of a float32.
    inputs = prompts(3, batch=1, padding=1) if device == "cuda" else prompts(7, padding=3)
    model = packed_hybrid(kind).to(device)
    (found, is_theirs), (exact, was_theirs) = (
        logits_of(m, inputs, use_cache=False) for m in (model, float_hybrid(kind))
    )
    assert (is_theirs, was_theirs) == (False, True)
    kept = inputs["attention_mask"].bool()
    assert relative_error(found[kept], exact[kept]) <= BOUND


@pytest.mark.parametrize(
    "make",
    [lambda config: DynamicCache(config=config), lambda c: StaticCache(config=c, max_cache_len=90)],
    ids=["growing", "static"],
)
def test_a_cache_may_pass_between_our_kernels_and_transformers_code(make):
    models, inputs = (packed_hybrid(KIND), float_hybrid(KIND)), prompts(80, padding=1)
    (exact, _), cache, start = logits_of(models[1], inputs), make(models[0].config), 0
    for turn, end in enumerate((2, 3, 70, 75, 76, 80)):
        part = {"input_ids": inputs["input_ids"][:, start:end]}
        part["attention_mask"] = inputs["attention_mask"][:, :end]
        found, _ = logits_of(models[turn % 2], part, **{CACHE: cache})
        assert relative_error(found[:, -1], exact[:, end - 1]) <= BOUND
        assert cache.get_seq_length() == end
        start = end


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 3}, {"prefill_chunk_size": 3}, {"cache_implementation": "static"}],
    ids=["greedy", "beams", "chunks", "static"],
)
def test_generate_gives_the_float_models_tokens(settings):
    found, exact = (
        generate(make(KIND), prompts(), settings, disable_compile=True)
        for make in (packed_hybrid, float_hybrid)
    )
    assert torch.equal(found, exact)


def test_a_returned_cache_holds_what_transformers_own_would():
    ours, theirs = (
        generate(make(KIND), prompts(), return_dict_in_generate=True)[CACHE].layers[0]
        for make in (packed_hybrid, float_hybrid)
    )
    held = [name for name, value in vars(theirs).items() if "tensor(" in repr(value)]
    assert "recurrent_states" in held
    for name in held:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=1e-4, rtol=0)


def test_a_cache_that_keeps_its_past_is_left_to_transformers():
    model, inputs = packed_hybrid(KIND), prompts()
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()
    assert logits_of(model, inputs, **{CACHE: cache})[1]
    assert cache.layers[0].conv_states[0].shape[-1] == inputs["input_ids"].shape[1]


@pytest.mark.parametrize("kind", [KIND, "qwen3_next"])
def test_gradients_are_those_of_the_float_model(kind):
    ids, found = prompts(padding=0)["input_ids"], []
    for model in (packed_hybrid(kind), float_hybrid(kind)):
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        net = model.get_submodule(NET)
        own = (net.A_log, net.dt_bias, net.conv1d.weight, net.norm.weight)
        found.append([p.grad for p in (*own, model.model.layers[0].input_layernorm.weight)])
    assert max(map(relative_error, *found)) <= 1e-3


def test_a_hook_on_its_norm_is_called_and_reported():
    model, calls = packed_hybrid(KIND), []
    assert mq.fuse(model).fused[NET] == STEPS
    hook = model.get_submodule(NET).norm.register_forward_hook(lambda *_: calls.append(1))
    assert (logits_of(model, prompts())[1], calls) == (True, [1])
    assert "hooks" in mq.fuse(model).left[NET]
    hook.remove()
    assert not logits_of(model, prompts())[1]


@pytest.mark.parametrize(
    "settings",
    [{"hidden_act": "gelu"}, {"linear_key_head_dim": 20}, {"linear_conv_kernel_dim": 9}],
    ids=["activation", "heads", "taps"],
)
def test_one_that_the_kernels_do_not_serve_keeps_its_own_code(settings):
    model = packed_hybrid(KIND, **settings)
    found, is_theirs = logits_of(model, prompts(padding=0))
    assert is_theirs
    assert NET in mq.fuse(model).left
    exact, _ = logits_of(float_hybrid(KIND, **settings), prompts(padding=0))
    assert relative_error(found, exact) <= BOUND


def test_copies_and_saved_models_keep_the_kernels_and_dequantizing_drops_them(tmp_path):
    model = packed_hybrid(KIND)
    model.save_pretrained(tmp_path)
    usual, expected = type(float_hybrid(KIND)), logits_of(model, prompts())[0]
    copies = (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    for other in (*copies, usual.from_pretrained(tmp_path)):
        found, is_theirs = logits_of(other, prompts())
        assert torch.equal(found, expected)
        assert not is_theirs
    assert b"metalq" not in pickle.dumps(model.dequantize().get_submodule(NET))


def test_adapters_train_and_then_generate_on_our_kernels():
    targets = ["in_proj_qkv", "in_proj_a", "out_proj"]
    model = peft.get_peft_model(packed_hybrid(KIND), peft.LoraConfig(r=2, target_modules=targets))
    ids, optimizer = prompts(padding=0)["input_ids"], torch.optim.Adam(model.parameters(), 0.02)
    losses = []
    for _ in range(3):
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    found, is_theirs = logits_of(model.eval(), prompts(padding=0))
    assert not is_theirs
    assert relative_error(found, model(ids).logits.detach()) <= BOUND
    generate(model, prompts())
    assert (mq.explain(model).recorded, mq.explain(model).leftovers) == (True, ())


@pytest.mark.slow
@torch.no_grad()
def test_a_step_compiles_as_one_graph_and_writes_its_state():
    model, ids = packed_hybrid(KIND), prompts(batch=1, padding=0)["input_ids"]
    cache = {CACHE: StaticCache(config=model.config, max_cache_len=16)}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    model(ids[:, :-2], **cache)
    found = torch.cat(
        [compiled(token.clone(), **cache).logits for token in ids[:, -2:].split(1, 1)], 1
    )
    assert relative_error(found, model(ids).logits[:, -2:]) <= BOUND


def test_autocast_is_left_to_transformers():
    with torch.autocast("cpu"):
        found, is_theirs = logits_of(packed_hybrid(KIND), prompts(padding=0))
    assert is_theirs
    assert relative_error(found, logits_of(float_hybrid(KIND), prompts(padding=0))[0]) <= 0.1
