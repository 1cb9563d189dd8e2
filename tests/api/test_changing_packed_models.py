"""Whatever change a float model would feel, a packed one feels or refuses."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from transformers import CompileConfig

import torch_metalq as mq
from tests.support.models import TWIN_IDS, decoded_twin, experts_of, moe_model, tiny_model
from tests.support.references import ggml_decode, relative_error
from tests.support.targets import DEVICES

pytestmark = pytest.mark.filterwarnings("ignore:a packed layer's .weight was used")

REFUSAL = "cannot be changed in place|read-only"
MODES = [torch.no_grad, torch.inference_mode]
WRITES = {
    "row of data": lambda w: w.data[5].zero_(),
    "columns": lambda w: w[:, :32].mul_(0),
    "item of a row": lambda w: w[5].__setitem__(3, 1.0),
    "operator": lambda w: w[5:9].__iadd__(1),
    "init": lambda w: nn.init.normal_(w[5:9]),
    "orthogonal": nn.init.orthogonal_,
    "transpose": lambda w: w.T.zero_(),
    "chain": lambda w: w.detach().view(-1)[::2].data.unsqueeze(0).fill_(1),
    "reshape": lambda w: w.reshape(-1).zero_(),
    "idle conversions": lambda w: w[1].to(w.dtype).contiguous().zero_(),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "iteration": lambda w: next(iter(w)).zero_(),
    "diagonal": lambda w: w.diagonal().zero_(),
    "as integers": lambda w: w.view(torch.int32).zero_(),
    "copy": lambda w: w[0].copy_(w[1]),
    "out": lambda w: torch.add(w[0], 1, out=w[1]),
    "inplace flag": lambda w: F.relu(w[0], inplace=True),
    "foreach": lambda w: torch._foreach_mul_([w], 0.0),
    "foreach on rows": lambda w: torch._foreach_zero_([w[0], w[1]]),
    "renorm": lambda w: F.embedding(torch.tensor([1]), w, max_norm=0.01),
    "apply": lambda w: w.data[0].apply_(abs),
    "numpy": lambda w: w.detach().numpy().fill(0),
    "numpy of a row": lambda w: np.asarray(w.detach()[3]).fill(0),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("made", MODES)
@pytest.mark.parametrize("used", MODES)
def test_a_write_that_reaches_a_float_weight_is_refused(write, made, used):
    linear = nn.Linear(64, 24)
    layer, before = mq.QuantLinear.from_float(linear, "q8_0"), linear.weight.clone()
    with made():
        weight = layer.weight
    with used():
        WRITES[write](linear.weight)
        assert not torch.equal(linear.weight, before)
        with pytest.raises((RuntimeError, ValueError), match=REFUSAL):
            WRITES[write](weight)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_views_can_be_read_and_copies_changed(device, mode):
    layer = mq.QuantLinear.from_float(nn.Linear(64, 24, device=device), "q8_0")
    weight, decoded = layer.weight, ggml_decode(layer.packed.cpu(), "q8_0")
    copies = [
        lambda w: w[3:5].clone(),
        lambda w: w.T.contiguous(),
        lambda w: w.T.reshape(-1),
        lambda w: w[2].half(),
        lambda w: w[[1, 2]],
        lambda w: torch.cat([w[:1], w[4:].flip(0)]),
        lambda w: copy.deepcopy(w[1]),
        lambda w: pickle.loads(pickle.dumps(w[1].cpu())),
        lambda w: torch.from_numpy(w[1].cpu().numpy().copy()),
        lambda w: torch.tensor(w[1, 2:9].tolist()),
    ]
    with mode():
        for make in copies:
            assert torch.equal(make(weight).add_(1).cpu(), make(decoded).add_(1))
        assert weight[2, 3].item() == decoded[2, 3].item()


def test_a_float_layer_takes_values_from_a_packed_one_and_gradients_pass_a_slice():
    layer, other = mq.QuantLinear.from_float(nn.Linear(64, 24), "q8_0"), nn.Linear(64, 8)
    decoded, x = ggml_decode(layer.packed, "q8_0"), torch.randn(64, requires_grad=True)
    other.weight.data = layer.weight.data[:8]
    assert torch.equal(other.weight, decoded[:8])
    other.weight.data[:] = layer.weight.data[8:16]
    assert torch.equal(other.weight, decoded[8:16])
    (layer.weight[:8] @ x).sum().backward()
    torch.testing.assert_close(x.grad, decoded[:8].sum(0))


def merged(model, **settings):
    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    adapted = get_peft_model(model, config)
    try:
        adapted.merge_and_unload(**settings)
    finally:
        adapted.unload()


CHANGES = {
    "prune": lambda m: prune.l1_unstructured(m.lm_head, "weight", 0.5),
    "parametrise": lambda m: parametrize.register_parametrization(m.lm_head, "weight", nn.Tanh()),
    "weight norm": lambda m: parametrizations.weight_norm(m.lm_head),
    "delete": lambda m: delattr(m.lm_head, "weight"),
    "register": lambda m: m.lm_head.register_parameter("weight", nn.Parameter(torch.ones(160, 64))),
    "reset": lambda m: m.lm_head.reset_parameters(),
    "reset a table": lambda m: m.model.embed_tokens.reset_parameters(),
    "train": lambda m: m.lm_head.weight.requires_grad_(),
    "train by attribute": lambda m: setattr(m.lm_head.weight, "requires_grad", True),
    "max_norm": lambda m: setattr(m.model.embed_tokens, "max_norm", 0.1),
    "merge": merged,
    "safe merge": lambda m: merged(m, safe_merge=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_refused_change_leaves_the_model_as_it_was(change):
    model = tiny_model()
    mq.quantize_model(model, "q8_0")
    keys, logits = list(model.state_dict()), model(TWIN_IDS).logits
    with pytest.raises((RuntimeError, ValueError), match=f"{REFUSAL}|max_norm|q8_0 blocks"):
        CHANGES[change](model)
    assert list(model.state_dict()) == keys
    assert torch.equal(model(TWIN_IDS).logits, logits)


@pytest.mark.parametrize("skip", [(), "lm_head"])
def test_tying_and_a_padding_index_do_what_they_do_in_float(skip):
    model = tiny_model(tie_word_embeddings=False)
    original = copy.deepcopy(model)
    mq.quantize_model(model, "q8_0", skip)
    twin = decoded_twin(original, model)
    for each in (model, twin):
        each.model.embed_tokens.padding_idx = 5
        each.lm_head.weight = each.model.embed_tokens.weight
    assert relative_error(model(TWIN_IDS).logits, twin(TWIN_IDS).logits) <= 2e-2
    model.dequantize()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_weight_stored_the_other_way_round_is_not_taken():
    model = tiny_model("gpt2")
    mq.quantize_model(model, "q8_0")
    layer = mq.QuantLinear(64, 64, format="q8_0")
    with pytest.raises(ValueError, match="cannot take"):
        layer.weight = model.transformer.h[0].attn.c_proj.weight


GATE_CHANGES = {
    "another module": lambda e: setattr(e, "act_fn", nn.Tanh()),
    "added module": lambda e: e.add_module("act_fn", nn.ReLU()),
    "hook": lambda e: e.act_fn.register_forward_hook(lambda _, x, y: -y),
    "replaced forward": lambda e: setattr(e.act_fn, "forward", torch.cos),
    "attribute": lambda e: setattr(e.act_fn, "negative_slope", -1.0),
}


class Sloped(nn.Module):
    def __init__(self):
        super().__init__()
        self.negative_slope = 0.0

    def forward(self, x):
        return F.silu(x) + self.negative_slope * x.clamp(max=0)


@pytest.mark.parametrize("change", GATE_CHANGES)
@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
@pytest.mark.parametrize("when", ["before packing", "after packing", "before copying"])
def test_a_change_to_the_experts_gate_is_felt(change, kind, when):
    original = moe_model(kind, num_hidden_layers=1, num_experts_per_tok=4)
    experts_of(original)[0].act_fn = Sloped()
    model = copy.deepcopy(original)
    if when == "before packing":
        GATE_CHANGES[change](experts_of(model)[0])
    mq.quantize_model(model, "q8_0")
    if when != "before packing":
        assert "gate=silu" in repr(model)
        GATE_CHANGES[change](experts_of(model)[0])
    if when == "before copying":
        model = copy.deepcopy(model)
    twin = decoded_twin(original, model)
    unchanged = twin(TWIN_IDS).logits
    GATE_CHANGES[change](experts_of(twin)[0])
    expected = twin(TWIN_IDS).logits
    assert relative_error(model(TWIN_IDS).logits, expected) <= 2e-2
    assert relative_error(unchanged, expected) > 5e-2


def test_a_fused_block_feels_a_setting_of_its_activation():
    model, x = tiny_model(), 9 * torch.randn(3, 64)
    mlp = model.model.layers[0].mlp
    mlp.act_fn = Sloped()
    mq.quantize_model(model, "q8_0")
    plain = copy.deepcopy(mlp)
    mq.fuse(model)
    assert type(mlp) is not type(plain)
    mlp.act_fn.negative_slope = plain.act_fn.negative_slope = -1.0
    assert torch.equal(mlp(x), plain(x))


@pytest.fixture
def own_graphs():
    """torch keeps only a few graphs for one function, whichever tests made them."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.usefixtures("own_graphs")
def test_hooks_added_after_a_compiled_call_run_at_every_step():
    model, calls = tiny_model(num_hidden_layers=1), []
    mq.quantize_model(model, "q8_0")
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": "static"}
    settings["compile_config"] = CompileConfig(backend="eager", mode=None)
    model.generate(TWIN_IDS, custom_generate=mq.lean_generate, **settings)
    mlp = model.model.layers[0].mlp
    for register in (mlp.register_forward_hook, mlp.up_proj.register_forward_pre_hook):
        with register(lambda *_: calls.append(1)):
            model.generate(TWIN_IDS, custom_generate=mq.lean_generate, **settings)
    assert len(calls) == 8


@pytest.mark.usefixtures("own_graphs")
@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
def test_an_unchanged_gate_stays_fused_in_a_pickle_and_a_graph(activation):
    model = moe_model("mixtral", num_hidden_layers=1, hidden_act=activation)
    mq.quantize_model(model, "q8_0")
    experts = pickle.loads(pickle.dumps(experts_of(model)[0]))
    inputs, graphs = (torch.randn(2, 64), torch.tensor([[0], [1]]), torch.ones(2, 1)), []
    run = torch.compile(experts, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    assert torch.equal(run(*inputs), experts_of(model)[0](*inputs))
    assert "metalq.moe" in graphs[0]
    experts.act_fn = nn.Tanh()
    assert torch.equal(run(*inputs), experts(*inputs))
