"""QuantMoE, alone and in place of a transformers model's experts."""

import copy
import functools
import pickle

import pytest
import torch
from transformers import StaticCache

import torch_metalq as mq
from tests.support.contract import in_float64, logits_bound, product_bounds
from tests.support.expert_cases import experts_from, float_moe, random_routing
from tests.support.models import (
    MOE_KINDS,
    decoded_twin,
    experts_of,
    moe_model,
)
from tests.support.references import CPU_BOUND, TILED_BOUNDS, relative_error
from tests.support.targets import DEVICES, compiler_for, parametrize, quick_compiler_for

each_device = parametrize("device", DEVICES)
IDS = torch.arange(3, 83, 2).view(2, 20)


@each_device
def test_from_float_takes_a_format_and_a_gate_for_each_part(device):
    gate_up, down = torch.randn(4, 64, 96), torch.randn(4, 96, 32)
    layer = mq.QuantMoE.from_float(gate_up, down, "Q4_0", down_format="q8_0", activation="gelu")
    packed = mq.quantize(gate_up, "q4_0"), mq.quantize(down, "q8_0")
    assert layer.formats == {"gate_up_proj": "q4_0", "down_proj": "q8_0"}
    assert all(map(torch.equal, layer.state_dict().values(), packed))

    x, (ids, weights) = torch.randn(6, 96), random_routing(6, 2, 4)
    experts = experts_from(packed[0], "q4_0", packed[1], "q8_0", "gelu")
    routed = [tensor.to(device) for tensor in (x, ids, weights)]
    y = layer.to(device)(*routed)
    assert relative_error(y, float_moe(x, ids, weights, experts)) <= 2e-2
    assert torch.equal(layer(*(t.view(2, 3, -1) for t in routed)), y.view(2, 3, -1))
    assert layer(*(t[:0] for t in routed)).shape == (0, 96)


def test_a_layer_survives_copies_casts_and_state_dicts():
    layer = mq.QuantMoE.from_float(torch.randn(4, 64, 96), torch.randn(4, 96, 32), "q4_0")
    routed = (torch.randn(6, 96), *random_routing(6, 2, 4))
    blank = mq.QuantMoE(4, 96, 32, format="q4_0")
    blank.load_state_dict(layer.state_dict())
    cast = copy.deepcopy(layer).type(torch.float16)
    assert (cast.down_proj.dtype, cast.down_proj.shape) == (torch.float16, (4, 96, 32))
    for other in (blank, cast, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(*routed), layer(*routed))
    with pytest.raises(RuntimeError, match="down_proj: saved as q4_0, but this layer is q8_0"):
        mq.QuantMoE(4, 96, 32, format="q4_0", down_format="q8_0").load_state_dict(
            layer.state_dict()
        )


@pytest.mark.parametrize(
    ("gate_up", "down", "message"),
    [
        ((4, 64, 96), (4, 32, 96), r"got \[4, 64, 96\] and \[4, 32, 96\]"),
        ((64, 96), (96, 32), r"must hold \[E, 2I, H\]"),
        ((4, 40, 96), (4, 96, 20), "multiple of 32, got 20"),
        ((1025, 64, 32), (1025, 32, 32), "from 1 to 1024 experts"),
    ],
)
def test_from_float_refuses_shapes_that_do_not_fit(gate_up, down, message):
    with pytest.raises(ValueError, match=message):
        mq.QuantMoE.from_float(torch.zeros(gate_up), torch.zeros(down), "q4_0")


def routers_of(model):
    return [m for name, m in model.named_modules() if name.endswith((".gate", ".router"))]


def assert_matches_twin(model, original):
    twin, calls, choices = in_float64(decoded_twin(original, model)), {}, {}

    def as_the_model_takes(tensors):
        return tuple((t.float() if t.is_floating_point() else t).to(model.device) for t in tensors)

    for module in experts_of(twin):
        module.register_forward_hook(lambda module, *call: calls.update({module: call}))
    # Every run takes the twin's first routing, so that rounding cannot turn a near tie.
    for ours, theirs in zip(routers_of(model), routers_of(twin), strict=True):
        theirs.register_forward_hook(lambda router, _, output: choices.setdefault(router, output))
        ours.register_forward_hook(lambda *_, router=theirs: as_the_model_takes(choices[router]))
    with torch.no_grad():
        expected = twin(IDS).logits
        for module, (inputs, output) in zip(experts_of(model), calls.values(), strict=True):
            assert isinstance(module, mq.QuantMoE)
            assert relative_error(module(*as_the_model_takes(inputs)), output) <= 2e-2
        bound = CPU_BOUND if model.device.type == "cpu" else TILED_BOUNDS[torch.float32]
        allowed = min(2e-2, logits_bound(twin, product_bounds(model, bound), IDS))
        assert relative_error(model(IDS.to(model.device)).logits, expected) <= allowed


@each_device
@parametrize("kind", MOE_KINDS)
def test_each_family_matches_its_decoded_twin(device, kind):
    original = moe_model(kind)
    model = copy.deepcopy(original)
    # Latent attention chains extra products, each of which adds the CPU's rounding.
    overrides = {"experts.down_proj": "q8_0"} | ({"*_b_proj": "f16"} if "deepseek" in kind else {})
    report = mq.quantize_model(model, "q4_0", overrides=overrides)

    assert list(model.state_dict()) == list(original.state_dict())
    left = [layer.skipped for layer in report.layers if layer.format is None]
    assert left == ["a router, where a small error would change the choice of experts"] * 2
    for ours, theirs in zip(experts_of(model), experts_of(original), strict=True):
        assert ours.formats == {"gate_up_proj": "q4_0", "down_proj": "q8_0"}
        assert ours.gate_up_proj.shape == theirs.gate_up_proj.shape
        assert ("gate=silu" in repr(ours)) == (kind != "gpt_oss")
    assert_matches_twin(pickle.loads(pickle.dumps(model)).to(device), original)


@parametrize(
    "kind, activation, gate",
    [
        ("mixtral", "gelu", "gelu"),
        ("mixtral", "gelu_new", "gelu_tanh"),
        ("mixtral", "gelu_10", "own"),
        ("mixtral", "relu2", "own"),
        ("llama4_text", "relu", "own"),
    ],
)
def test_a_gate_is_fused_only_if_it_is_the_same_function(kind, activation, gate):
    original = moe_model(kind, hidden_act=activation)
    model = copy.deepcopy(original)
    mq.quantize_model(model, "q8_0")
    assert f"gate={gate}" in experts_of(model)[0].extra_repr().split(", ")
    assert_matches_twin(model, original)


def test_experts_are_packed_whole_or_left_with_a_reason():
    def reasons(model, **options):
        report = mq.quantize_model(model, "q4_0", **options)
        assert not isinstance(experts_of(model)[0], mq.QuantMoE)
        assert model(IDS).logits.isfinite().all()
        return [layer.skipped for layer in report.layers if ".experts." in layer.name][:2]

    partner = "down_proj of these experts stays in float"
    assert reasons(moe_model("mixtral"), skip=["down_proj"])[0] == partner
    first, second = reasons(moe_model("mixtral", intermediate_size=40))
    assert (first, "width, 40," in second) == (partner, True)


def with_own_forward(kind, forward):
    """Why each matrix of experts stays in float, once `forward` wraps their class's method."""
    model = moe_model(kind, num_hidden_layers=1)
    [experts] = experts_of(model)
    base = type(experts)

    # As a decorator would leave it, with the name and signature of the method that it wraps.
    @functools.wraps(base.forward)
    def wrapper(self, *args):
        return forward(base.forward, self, *args)

    experts.__class__ = type("Own", (base,), {"forward": wrapper})
    report = mq.quantize_model(model, "q8_0")
    return [layer.skipped for layer in report.layers if ".experts." in layer.name]


@parametrize("kind", ["mixtral", "llama4_text"])
@parametrize(
    "forward",
    [
        lambda usual, m, *args: 2 * usual(m, *args),
        lambda usual, m, x, *args: usual(m, x.relu(), *args),
        lambda usual, m, *args: usual(m, *args) / 2 if m.training else usual(m, *args),
    ],
)
def test_experts_that_compute_something_else_stay_in_float(kind, forward):
    first, second = with_own_forward(kind, forward)
    assert "(Own)" in first
    assert "(Own)" in second


@parametrize("kind", ["mixtral", "llama4_text"])
def test_experts_are_known_by_what_they_do_under_any_name(kind):
    assert with_own_forward(kind, lambda usual, *args: usual(*args)) == [None, None]


def test_a_bad_expert_weight_leaves_the_model_as_it_was():
    model = moe_model("gpt_oss")
    experts_of(model)[-1].down_proj.data[3, 5, 7] = torch.inf
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj holds NaN"):
        mq.quantize_model(model, "q4_0")
    assert all(parameter.is_floating_point() for parameter in model.parameters())


def test_a_second_call_leaves_packed_experts_alone():
    model = moe_model("gpt_oss")
    first, second = (mq.quantize_model(model, format) for format in ("q8_0", "Q8_0"))
    assert [(m.shape, m.format) for m in second.layers] == [
        (m.shape, m.format) for m in first.layers
    ]


@pytest.mark.slow
@each_device
@parametrize("kind", ["granitemoe", "qwen3_moe", "gpt_oss"])
def test_the_patched_model_compiles_whole(device, kind):
    model = moe_model(kind, num_hidden_layers=1).to(device)
    mq.quantize_model(model, "q4_0")
    backend = {
        "granitemoe": compiler_for(device),
        "qwen3_moe": quick_compiler_for(device),
        "gpt_oss": "aot_eager",
    }[kind]
    compiled, ids = torch.compile(model, fullgraph=True, backend=backend), IDS.to(device)
    with torch.no_grad():
        errors = (compiled(ids).logits - (expected := model(ids).logits)).norm(dim=-1)
    assert (errors / expected.norm(dim=-1)).median() <= 1e-2


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs an NVIDIA GPU")
@parametrize("kind", ["granitemoe", "qwen3_moe"])
@torch.no_grad()
def test_a_cuda_graph_replays_a_decode_step(kind):
    model = moe_model(kind).to("cuda", torch.float16)
    mq.quantize_model(model, "q4_0")
    ids = IDS[:1].cuda()
    token, position = ids[:, :1].clone(), torch.tensor([[0]], device="cuda")
    mask = torch.zeros(1, 1, 1, 32, dtype=torch.bool, device="cuda")

    def step(cache):
        inputs = {"position_ids": position, "attention_mask": mask, "past_key_values": cache}
        return model(token, **inputs).logits

    def advance(index):
        token.copy_(ids[:, index : index + 1])
        position.fill_(index)
        mask[..., index] = True

    eager, captured = (StaticCache(config=model.config, max_cache_len=32) for _ in range(2))
    advance(0)
    for cache in (eager, captured):
        step(cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step(captured)
    for index in range(1, 6):
        advance(index)
        graph.replay()
        assert torch.equal(logits, step(eager))
