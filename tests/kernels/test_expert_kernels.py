"""The numeric contract of `moe` and `grouped_linear`, on every target and through every plan."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.expert_cases import (
    ACTIVATIONS,
    assert_grouped_is_right,
    assert_moe_is_right,
    float_moe,
    product_bound,
    random_experts,
    random_routing,
    random_stack,
)
from tests.support.references import bits, long_width, relative_error, width_of
from tests.support.targets import (
    CPU_TARGETS,
    DTYPES,
    TARGETS,
    UNLIKE_FORMATS,
    Experts,
    every_expert_geometry,
    parametrize,
    plans,
)

FORMATS = list(mq.FORMATS)
ID_DTYPES = [torch.int64, torch.int32]


def on_every_plan(names, *axes, every_format):
    cases = []
    for target in TARGETS:
        profile = target.profile
        geometries = every_expert_geometry(profile) if profile else [None]
        main = [profile.expert_mat_vec, profile.expert_tiles[0]] if profile else [None]
        for geometry, format, *rest in plans(geometries, main * every_format, *axes):
            # A format meets the other main geometry as the down of the format before it.
            is_its_turn = geometry == main[FORMATS.index(format) % len(main)]
            if is_its_turn or format in UNLIKE_FORMATS or not target.is_rationed:
                cases.append((target, geometry, format, *rest))
    return parametrize(f"target, geometry, format, {names}", cases)


# With up to eight experts, one token takes the mat-vec and 37 are sorted into tiles.
on_both_paths = parametrize("target, tokens", [(t, n) for t in TARGETS for n in (1, 37)])


@pytest.mark.slow
@on_every_plan("dtype, activation", DTYPES, list(ACTIVATIONS), every_format=True)
@settings(max_examples=4)
@given(
    tokens=st.integers(1, 45),
    top_k=st.integers(1, 3),
    experts=st.integers(3, 5),
    groups=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    seed=st.integers(0, 2**31),
)
def test_moe_by_each_plan_on_ragged_shapes(
    target, geometry, format, dtype, activation, tokens, top_k, experts, groups, seed
):
    torch.manual_seed(seed)
    # Down takes the next format, so that each one serves in both places.
    formats = (format, FORMATS[(FORMATS.index(format) + 1) % len(FORMATS)])
    hidden, inner = map(width_of, groups, formats)
    if geometry and max(hidden, inner) >= 256:
        # Large blocks make large layers, which the simulator is slow over.
        tokens = 1 + tokens % (geometry.tokens + 2)
    if target.name == "cpu":
        # Rounding activations has a bounded error only over many outputs.
        tokens = max(tokens, 256 // min(hidden, inner))
    layer = random_experts(experts, hidden, inner, formats, activation)
    x, (ids, weights) = (
        torch.randn(tokens, hidden).to(dtype),
        random_routing(tokens, top_k, experts),
    )
    y = assert_moe_is_right(target, x, ids, weights, layer, geometry)
    assert torch.equal(bits(y), bits(target.moe(x, ids, weights, layer, geometry)))


@on_every_plan("dtype, id_dtype", DTYPES, ID_DTYPES, every_format=False)
def test_grouped_linear_by_each_plan_across_tile_edges(target, geometry, format, dtype, id_dtype):
    tokens = geometry.tokens + 18 if geometry else 70
    rows = max(61, geometry.rows + 3) if geometry else 61
    width = long_width(geometry, format) if hasattr(geometry, "sharers") else width_of(5, format)
    packed, bias = random_stack(4, rows, width, format), torch.randn(4, rows).to(dtype)
    ids = torch.randint(-1, 5, (tokens, 2), dtype=id_dtype)
    ids[:, 0] = 2
    shared, own = torch.randn(tokens, width).to(dtype), torch.randn(tokens, 2, width).to(dtype)
    assert_grouped_is_right(target, shared, ids, packed, format, bias, geometry)
    assert_grouped_is_right(target, own, ids, packed, format, None, geometry)


@on_both_paths
def test_unquantised_experts_of_any_width(target, tokens):
    layer = random_experts(4, 100, 21, ("f16", "bf16"))
    assert_moe_is_right(target, torch.randn(tokens, 100), *random_routing(tokens, 2, 4), layer)


@on_both_paths
@parametrize("id_dtype, weight_dtype", list(zip(ID_DTYPES, DTYPES[1:], strict=True)))
def test_every_token_on_the_same_experts(target, tokens, id_dtype, weight_dtype):
    # More entries than a byte counts, in a layer whose other experts are idle.
    tokens = 1 if tokens == 1 else 300
    layer, x = random_experts(8, 64, 32), torch.randn(tokens, 64)
    for choice in ([5], [7, 0], [3, 3]):
        ids = torch.tensor(choice, dtype=id_dtype).expand(tokens, -1)
        assert_moe_is_right(target, x, ids, torch.rand(ids.shape).to(weight_dtype), layer)


@on_both_paths
def test_an_id_out_of_range_drops_its_entry(target, tokens):
    layer, x = random_experts(4, 64, 32), torch.randn(tokens, 64)
    kept, weights = random_routing(tokens, 2, 4)
    dropped = torch.tensor([-1, 4, 2**32, 2**32 + 1, -(2**63)]).expand(tokens, -1)
    spoiled = torch.cat([weights, torch.full(dropped.shape, torch.nan)], dim=1)
    assert_moe_is_right(target, x, torch.cat([kept, dropped], dim=1), spoiled, layer)
    assert not target.moe(x, dropped, spoiled[:, 2:], layer).any()


@parametrize("target", TARGETS)
def test_the_most_experts_and_a_large_k(target):
    layer, x = random_experts(1024, 32, 32), torch.randn(9, 32)
    ids, weights = random_routing(9, 40, 1024)
    ids[:, 0] = 1023
    for geometry in [None, *(target.profile.expert_tiles[:1] if target.profile else [])]:
        assert_moe_is_right(target, x, ids, weights, layer, geometry)


@parametrize("target", TARGETS)
def test_a_prompt_of_several_chunks_has_every_row_written(target):
    # The shaders' chunks end at 32,768 entries. Most are dropped, to spare the simulator.
    tokens, layer = 4201, random_experts(3, 32, 32)
    ids, weights = torch.randint(48, (tokens, 8)), torch.rand(tokens, 8)
    x = torch.randn(tokens, 40)[:, :32]
    assert_moe_is_right(target, x, ids, weights, layer)
    assert_grouped_is_right(target, x, ids, layer.down, "q4_0")
    assert_grouped_is_right(target, torch.randn(tokens, 8, 32), ids, layer.down, "q4_0")


def test_a_prompt_of_several_chunks_on_the_cpu():
    layer, x = random_experts(5, 2048, 32), torch.randn(1100, 2048)
    assert_moe_is_right(CPU_TARGETS[0], x, *random_routing(1100, 4, 5), layer)


def test_the_cpus_bits_depend_on_neither_threads_nor_batch():
    layer, x = random_experts(7, 256, 96), torch.randn(150, 256)
    ids, weights = random_routing(150, 3, 7)
    cpu, threads = CPU_TARGETS[0], torch.get_num_threads()
    together = cpu.moe(x, ids, weights, layer)
    try:
        for count in (1, 3, 5):
            torch.set_num_threads(count)
            assert torch.equal(cpu.moe(x[:40], ids[:40], weights[:40], layer), together[:40])
            assert torch.equal(cpu.moe(x[:1], ids[:1], weights[:1], layer), together[:1])
    finally:
        torch.set_num_threads(threads)


@parametrize("target", TARGETS)
def test_no_tokens_and_no_choices(target):
    layer = random_experts(4, 64, 32)
    for tokens, top_k in [(0, 2), (3, 0)]:
        x, (ids, weights) = torch.randn(tokens, 64), random_routing(tokens, top_k, 4)
        assert torch.equal(target.moe(x, ids, weights, layer), torch.zeros(tokens, 64))
        assert target.grouped_linear(x, ids, layer.gate_up, "q4_0").shape == (tokens, top_k, 64)
    ids = torch.zeros(3, 2, dtype=torch.int64)
    assert target.grouped_linear(x, ids, layer.gate_up[:, :0], "q4_0").shape == (3, 2, 0)


@on_both_paths
def test_views_of_every_operand(target, tokens):
    whole = random_experts(9, 64, 32)
    ids, weights = random_routing(tokens, 4, 4)
    views = [
        (torch.randn(64, tokens).T, slice(1, 5)),
        (torch.randn(tokens * 64 + 1)[1:].view(tokens, 64), slice(1, None, 2)),
    ]
    for x, some in views:
        layer = whole._replace(gate_up=whole.gate_up[some], down=whole.down[some])
        assert_moe_is_right(target, x, ids[:, 1::2], weights[:, 1:3], layer)
        bias = torch.randn(21, 4).T
        assert_grouped_is_right(target, x, ids[:, 1:], layer.gate_up[:, 3:24], "q4_0", bias)


@on_both_paths
@parametrize("dtype, activation", [(torch.bfloat16, "gelu_tanh"), (torch.float32, "gelu")])
def test_one_huge_activation_stays_finite(target, tokens, dtype, activation):
    x = torch.randn(tokens, 96)
    x[-1, 37] = 1e5
    for gate in ("silu", activation):
        layer = random_experts(4, 96, 64, activation=gate)
        assert_moe_is_right(target, x.to(dtype), *random_routing(tokens, 2, 4), layer)


@parametrize("target", TARGETS)
@parametrize("activation", ACTIVATIONS)
def test_each_gate_is_torchs_at_every_size(target, activation):
    # Value i is gated by itself, times the last one; down is the identity.
    x = torch.cat([torch.linspace(-12, 12, 251), torch.tensor([-200, -90, 90, 200, 1])])[None]
    identity, last = torch.eye(256), torch.eye(256)[-1].expand(256, -1)
    gate_up, down = (mq.quantize(w[None], "f16") for w in (torch.cat([identity, last]), identity))
    layer = Experts(gate_up, mq.FORMATS["f16"], down, mq.FORMATS["f16"], activation)
    y = target.moe(x, torch.tensor([[0]]), torch.ones(1, 1), layer)
    torch.testing.assert_close(
        y.double(), ACTIVATIONS[activation](x.double()), rtol=1e-5, atol=2e-6
    )


@parametrize("target", TARGETS)
@parametrize("tokens", [2, 37])
def test_a_bad_token_spoils_only_itself(target, tokens):
    layer, x = random_experts(4, 96, 64), torch.randn(tokens, 96)
    ids, weights = random_routing(tokens, 2, 4)
    clean = target.moe(x, ids, weights, layer)
    x[0, 95] = torch.nan
    y = target.moe(x, ids, weights, layer)
    assert y[0].isnan().all()
    assert torch.equal(y[1:], clean[1:])


@on_both_paths
def test_parity_with_float16_torch(target, tokens):
    layer, x = random_experts(4, 256, 96), torch.randn(tokens, 256).half()
    ids, weights = random_routing(tokens, 2, 4)
    expected = float_moe(x, ids, weights.half(), layer, torch.float16)
    y = target.moe(x, ids, weights.half(), layer)
    assert relative_error(y, expected.double()) <= 2 * product_bound(target, x.dtype, tokens)


@on_both_paths
def test_an_expert_beyond_four_gigabytes(target, tokens):
    # Only the pages that hold these rows are ever touched.
    packed, x = random_stack(5, 16, 64, "q4_0"), torch.randn(tokens, 64)
    stride = 2**26 + 64
    storage = torch.empty(80 * stride, dtype=torch.uint8, device=target.device)
    spread = storage.as_strided(packed.shape, (16 * stride, stride, 1)).copy_(packed)
    ids = torch.tensor([4, 0]).expand(tokens, -1)
    y = assert_grouped_is_right(target, x, ids, packed, "q4_0")
    assert torch.equal(target.grouped_linear(x, ids, spread, "q4_0"), y)
