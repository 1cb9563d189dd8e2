"""No change to a model, between calls or within one, makes its recorded step wrong."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import torch_metalq as mq
from tests.support.generating import Recorder, generate, prompts
from tests.support.replaying import (
    LOGITS,
    check_replays,
    eagerly,
    packed_model,
)
from tests.support.targets import DEVICES


def with_adapters(model):
    settings = {"r": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    model = get_peft_model(model, LoraConfig(**settings, init_lora_weights=False))
    model.add_adapter("other", LoraConfig(**settings, init_lora_weights=False, lora_alpha=32))
    return model.eval()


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
def test_a_module_that_no_replay_could_follow_runs_eagerly(module, reason):
    ours, theirs = packed_model(), packed_model()
    first_layer(ours).mlp.act_fn, first_layer(theirs).mlp.act_fn = module(), module()
    for _ in range(2):
        assert torch.equal(generate(ours, prompts()), eagerly(theirs, prompts()))
        assert reason in mq.explain(ours).reason


def test_a_replay_that_gives_other_logits_is_not_used(monkeypatch):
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
def test_a_change_in_the_middle_of_a_call_is_felt_at_the_next_step(change, device):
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
