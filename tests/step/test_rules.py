"""Each rule gives its operator where it should, and a look-alike still gets the right answer."""

import pytest
import torch
import torch.nn.functional as F

import torch_metalq as mq
from tests.support.recording import check_replay

K = 64
X = (2, 1, K)
HEADS, ANGLES = (2, 3, 1, 16), (2, 1, 1, 16)
# The products' own rounding, which the rules may change.
PRODUCTS = {"bound": 1e-2}


def weight(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


GAIN, ROUTER = weight(K), weight(8, K)


def packed(rows=K, seed=0, bias=True):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return mq.QuantLinear.from_float(torch.nn.Linear(K, rows, bias), "q8_0")


def unit(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 0.3)


def turned(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: w * unit(x.float()).to(x.dtype),
        lambda x, w: (w * unit(x.float())).to(x.dtype),
        lambda x, w: (unit(x.float()) * (1.0 + w.float())).type_as(x),
        lambda x, w: (x.float() * (x.float().square().mean(-1, True) + 0.3) ** -0.5).type_as(x),
        lambda x, w: F.rms_norm(x, (K,), w, 0.3),
    ],
    ids=["llama", "gpt_oss", "gemma", "weightless", "aten"],
)
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_norm_is_one_launch(norm, dtype, bound):
    gain = GAIN.to(dtype)
    assert check_replay(lambda x: norm(x, gain), X, dtype=dtype, bound=bound) == {"rms_norm": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: unit(x, dim=0),
        lambda x, y: x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.3),
        lambda x, y: x * torch.rsqrt((x * y).abs().mean(-1, keepdim=True) + 0.3),
        lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).T + 0.3),
        lambda x, y: x.T * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.3),
        lambda x, y: x * torch.rsqrt(x[:, :32].pow(2).mean(-1, keepdim=True) + 0.3),
        lambda x, y: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.3) * x.add_(y),
    ],
    ids=["columns", "other", "product", "crossed", "transposed", "part", "changed"],
)
def test_what_only_looks_like_a_norm_is_not_taken_for_one(function):
    assert "rms_norm" not in check_replay(function, (K, K), (K, K))


def test_a_gain_that_varies_by_row_stays_outside_the_norm():
    calls = check_replay(lambda x, y: unit(x) * y, (4, K), (4, K))
    assert calls == {"rms_norm": 1, "_elementwise": 1}


GAINS = [weight(K, seed=seed) for seed in range(4)]
SCALAR = torch.tensor([0.7])


def test_the_norms_around_a_residual_sum_are_one_launch():
    def function(x, y, residual):
        both = GAINS[0] * unit(x) + GAINS[1] * unit(y)
        total = residual + GAINS[2] * unit(both)
        total *= SCALAR
        return total * (GAINS[3] * unit(total)).tanh()

    assert check_replay(function, X, X, X) == {"_norm_sum": 1, "_elementwise": 1}


@pytest.mark.parametrize(
    ("function", "norms"),
    [
        (lambda x, y: (n := unit(x)) * (n + y), 1),
        (lambda x, y: unit(x) + y[:1], 1),
        (lambda x, y: unit(x).T + y, 1),
        (lambda x, y: (unit(x) + y) * y[:, :1], 0),
        (lambda x, y: F.rms_norm(unit(x) + y, (K,), GAIN, 2.0), 1),
        (lambda x, y: y + unit(F.rms_norm(x, (K,), GAIN, 2.0) + unit(y)), 1),
        (lambda x, y: unit((unit(x) + y).index_fill_(0, torch.tensor([1]), 3.0)), 1),
    ],
    ids=["reused", "spread", "transposed", "by_row", "eps", "pair_eps", "changed"],
)
def test_a_norm_that_a_sum_cannot_take_stays_apart(function, norms):
    assert check_replay(function, (K, K), (K, K)).get("rms_norm", 0) == norms


def by_halves(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, dim=-1), cos[..., :8], sin[..., :8]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def in_part(x, cos, sin):
    part, cos, sin = x[..., :8], cos[:1, ..., :8], sin[:1, ..., :8]
    return torch.cat([part * cos + turned(part) * sin, x[..., 8:]], dim=-1)


@pytest.mark.parametrize(
    ("function", "tables"),
    [
        (lambda x, cos, sin: x * cos + turned(x) * sin, 0),
        (lambda x, cos, sin: (y := x.transpose(1, 2)) * cos + sin * turned(y), 0),
        (in_part, 0),
        (by_halves, 2),
    ],
    ids=["whole", "tokens_first", "in_part", "by_halves"],
)
def test_a_rotation_is_one_launch(function, tables):
    calls = check_replay(function, HEADS, ANGLES, ANGLES)
    assert (calls.pop("rotary"), calls.pop("_elementwise", 0), calls) == (1, tables, {})


def embedded_heads_first(x, cos, sin, gain):
    x = gain * unit(x.transpose(1, 2))
    return x * cos[:, None] + turned(x) * sin[:, None]


def embedded_tokens_first(x, cos, sin, gain):
    x = gain * unit(x)
    return (x * cos[:, :, None] + turned(x) * sin[:, :, None]).transpose(1, 2)


def embedded_in_part(x, cos, sin, gain):
    part, rest = (gain * unit(x)).transpose(1, 2).chunk(2, dim=-1)
    return torch.cat([part * cos[:, None, :, :8] + turned(part) * sin[:, None, :, :8], rest], -1)


@pytest.mark.parametrize("embed", [embedded_heads_first, embedded_tokens_first, embedded_in_part])
@pytest.mark.parametrize(("tokens", "key_heads"), [(1, 2), (3, 2), (3, 1)])
def test_attention_takes_in_the_norms_and_the_rotation(embed, tokens, key_heads):
    length, keep, gain = torch.tensor([2]), torch.ones(2, 8, dtype=torch.bool), torch.randn(16)

    def attend(x, angles, key_cache, value_cache):
        queries, keys, values = x.split([4, key_heads, key_heads], dim=2)
        queries, keys = (embed(part, *angles, gain) for part in (queries, keys))
        state = (key_cache, value_cache, length, keep)
        return torch.ops.metalq._attention(
            queries, *state, 0.25, keys=keys, values=values.transpose(1, 2)
        )

    shapes = [(2, tokens, 4 + 2 * key_heads, 16), (2, 2, tokens, 16), *[(2, key_heads, 8, 16)] * 2]
    calls = check_replay(attend, *shapes)
    # Half of the angles are gathered.
    assert calls == {"_attention": 1} | ({"_elementwise": 2} if embed is embedded_in_part else {})
    assert (
        check_replay(lambda x, angles: embed(x, *angles, gain), (2, tokens, 4, 16), shapes[1])[
            "rotary"
        ]
        == 1
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cos, sin: x * cos + torch.cat([x[..., 8:], -x[..., :8]], -1) * sin,
        lambda x, cos, sin: (
            x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(3) * sin
        ),
        lambda x, cos, sin: x * cos + turned(x) * (x * sin),
        lambda x, cos, sin: x * cos + turned(x.flip(1)) * sin,
    ],
    ids=["backwards", "interleaved", "by_head", "other"],
)
def test_another_rotation_is_not_taken_for_ours(function):
    assert "rotary" not in check_replay(function, HEADS, ANGLES, ANGLES)


@pytest.mark.parametrize("shape", [(1, 1, K), X])
def test_a_decoder_layers_products_take_four_launches(shape):
    q, k, v, o, gate, up, down = (packed(seed=seed, bias=seed % 2) for seed in range(7))

    def layer(x):
        h = GAIN * unit(x)
        x = x + o(q(h) * k(h).tanh() + v(h)) * 0.5
        h = GAIN * unit(x)
        return torch.add(x, down(F.silu(gate(h)) * up(h)), alpha=0.25)

    calls = {"qkv_linear": 1, "_elementwise": 1, "residual_linear": 2, "gated_linear": 1}
    assert check_replay(layer, shape, **PRODUCTS) == calls


@pytest.mark.parametrize(
    ("last", "calls"),
    [("q8_0", {"_four_linear": 1}), ("q4_0", {"rms_norm": 1, "qkv_linear": 1, "linear": 1})],
)
def test_a_fourth_sibling_joins_if_it_has_the_format_of_the_third(last, calls):
    first, second, third = (packed(seed=seed, bias=seed % 2) for seed in range(3))
    fourth = mq.QuantLinear.from_float(torch.nn.Linear(K, K), last)

    def function(x):
        h = GAIN * unit(x)
        return first(h) * second(h).tanh() + third(h) - fourth(h)

    assert check_replay(function, X, **PRODUCTS) == calls | {"_elementwise": 1}


def test_a_formula_takes_the_shape_in_which_its_operand_was_gathered():
    def gated(x, both):
        return x * both.chunk(2, dim=-1)[1].reshape(x.shape).sigmoid()

    assert check_replay(gated, (2, 1, 24), (2, 1, 3, 16)) == {"_elementwise": 1}


def test_a_shared_expert_with_a_gate_adds_three_products_and_one_formula():
    experts = mq.QuantMoE.from_float(weight(8, 64, K), weight(8, K, 32), "q8_0")
    gate, up, down = (packed(seed=seed) for seed in range(3))

    def block(x):
        h = GAIN * unit(x)
        shared = down(F.silu(gate(h)) * up(h))
        weights, ids = softmax_first(F.linear(h, ROUTER))
        return x + (experts(h, ids, weights) + F.linear(h, ROUTER[:1]).sigmoid() * shared)

    once = dict.fromkeys(("gated_linear", "linear", "_route", "moe", "_elementwise"), 1)
    assert check_replay(block, (2, K), **PRODUCTS) == once | {"_float_linear": 2}


def test_the_halves_of_one_product_are_gated_in_either_order():
    both = packed(2 * K)
    for order in (1, -1):

        def gated(x, order=order):
            gate, up = both(x).chunk(2, dim=-1)[::order]
            return up * F.gelu(gate, approximate="tanh")

        assert check_replay(gated, X, **PRODUCTS) == {"gated_linear": 1}


def test_a_product_is_activated_with_a_factor_from_elsewhere():
    gate = packed()
    calls = check_replay(lambda x, y: F.silu(gate(x)) * y[:, :, 1], X, (2, 1, 3, K), **PRODUCTS)
    assert calls == {"_activated_linear": 1}
    calls = check_replay(lambda x, y: F.silu(gate(x)) * y, X, (2, 1, 1), **PRODUCTS)
    assert calls == {"linear": 1, "_elementwise": 1}


def test_a_product_that_is_needed_twice_is_not_computed_twice():
    gate, up = packed(seed=1), packed(seed=2)

    def function(x):
        first, second = gate(x), up(x)
        return torch.cat([F.silu(first) * second, x + second])

    assert check_replay(function, X, **PRODUCTS).keys() == {"qkv_linear", "_elementwise"}


def test_products_are_not_joined_across_a_write_to_their_input():
    first, second = packed(seed=1), packed(seed=2)

    def function(x):
        y = first(x)
        x[..., :8] = 1
        return y * second(x)

    assert check_replay(function, X, **PRODUCTS)["linear"] == 2


def test_a_residual_is_read_when_the_sum_is_taken_and_a_products_input_before():
    linear = packed()

    def function(x, residual):
        y = linear(x)
        x[..., :8] = 0
        return residual + y

    assert "residual_linear" not in check_replay(function, X, X, **PRODUCTS)


def softmax_first(logits):
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(3)
    weights /= weights.sum(-1, keepdim=True)
    return weights, ids


def scaled_by_expert(logits):
    weights, ids = softmax_first(logits)
    return weights * GAIN[:8][ids], ids


def by_groups(logits, groups=2, best=2, filling=-torch.inf, weigh_biased=False):
    scores = (0.1 * logits).sigmoid()
    merits = scores + GAIN[:8]
    sums = merits.view(-1, groups, 8 // groups).topk(best)[0].sum(-1)
    marks = torch.zeros_like(sums).scatter_(1, sums.topk(1)[1], 1)
    mask = marks[..., None].expand(-1, -1, 8 // groups).reshape(-1, 8)
    ids = merits.masked_fill(~mask.bool(), filling).topk(3)[1]
    weights = (merits if weigh_biased else scores).gather(1, ids)
    weights /= weights.sum(-1, keepdim=True) + 0.1
    return weights * 2.5, ids


def by_groups_best(logits, score=torch.softmax, rank=torch.max, filling=0.0):
    scores = score(0.1 * logits, -1)
    ranks = rank(scores.view(-1, 4, 2), -1).values
    marks = torch.zeros_like(ranks).scatter_(1, ranks.topk(2)[1], 1)
    mask = marks[..., None].expand(-1, -1, 2).reshape(-1, 8)
    weights, ids = scores.masked_fill(~mask.bool(), filling).topk(3)
    return weights * 2.5, ids


@pytest.mark.parametrize(
    "change",
    [{"score": lambda x, _: x - 1}, {"rank": torch.min}, {"filling": 0.13}],
    ids=["negative", "worst", "filling"],
)
def test_nor_is_one_by_each_groups_best(change):
    assert "scatter_" in check_replay(lambda x: by_groups_best(x, **change)[0], (5, 8))


@pytest.mark.parametrize("change", [{"best": 3}, {"filling": 0.0}, {"weigh_biased": True}], ids=str)
def test_another_choice_by_groups_is_not_taken_for_ours(change):
    assert "gather" in check_replay(lambda x: by_groups(x, **change)[0], (5, 8))


@pytest.mark.parametrize(
    "choose",
    [
        softmax_first,
        lambda logits: logits.softmax(-1).topk(3),
        lambda logits: ((top := logits.float().topk(3)).values.softmax(-1), top.indices),
        lambda logits: (0.1 * logits).sigmoid().topk(3),
        scaled_by_expert,
        by_groups,
        lambda logits: by_groups(logits, groups=1),
        by_groups_best,
    ],
    ids=["mixtral", "olmoe", "granite", "sigmoid", "gemma4", "deepseek", "glm", "deepseek_v2"],
)
def test_a_block_of_experts_takes_a_router_and_one_call(choose):
    experts = mq.QuantMoE.from_float(weight(8, 64, K), weight(8, K, 32), "q8_0")

    def block(x):
        h = GAIN * unit(x)
        weights, ids = choose(F.linear(h, ROUTER))
        return x + experts(h, ids, weights)

    calls = check_replay(block, (2, K), **PRODUCTS)
    assert calls.pop("_elementwise", 0) <= 1
    assert calls == {"_float_linear": 1, "_route": 1, "_residual_moe": 1}


def test_a_float_product_takes_the_norm_and_the_number_before_it():
    calls = check_replay(lambda x: F.linear(unit(x) * GAIN * 0.3, ROUTER, GAIN[:8]), (2, K))
    assert calls == {"_float_linear": 1}


def test_a_routers_weights_stay_as_they_are_for_another_reader():
    def function(x):
        top = x.topk(3)
        return torch.cat([top.values.softmax(-1), top.values, top.indices.float()], dim=-1)

    assert check_replay(function, (2, 8))["_route"] == 1


def test_formulas_merge_and_keep_their_rounding():
    def function(x, y):
        z = (x * 3 + y).bfloat16()
        return torch.where(z.float() == x * 3 + y, 0, z.clamp(-1, 1).float() - (x * 3 + y))

    assert check_replay(function, (3, 5), (5,)) == {"_elementwise": 1}


def test_a_floor_is_a_formula():
    assert check_replay(lambda x: (3 * x).floor(), (3, 5)) == {"_elementwise": 1}


def as_complex(x):
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: as_complex(x) * as_complex(y)[:1],
        lambda x, y: as_complex(x) * (torch.polar(y[:, :3], y[:, 3:]) * 0.5),
        lambda x, y: (z := torch.polar(x.T, y.T)).T[:, 1:] * z[1:, 2],
        lambda x, y: as_complex(torch.stack([x, y], -1).flatten(1)[:, 2:]) * 2,
    ],
    ids=["product", "polar", "strided", "stacked"],
)
def test_complex_numbers_are_formulas(function):
    calls = check_replay(lambda *xy: torch.view_as_real(function(*xy)), (5, 6), (5, 6))
    assert calls.keys() == {"_elementwise"}


def test_a_complex_number_that_was_changed_is_read_as_it_then_is():
    def function(x, y):
        z = torch.polar(x, y)
        torch.view_as_real(z)[1] = 3
        return torch.view_as_real(z * z * 2j)

    assert check_replay(function, (5, 6), (5, 6))["mul"] == 1


def test_an_operator_that_we_lack_stays_a_call():
    calls = check_replay(lambda x: (x * 2).cumsum(-1).sort(0).values + 1, (4, 100))
    assert calls == {"_elementwise": 2, "cumsum": 1, "sort": 1}


def test_a_float_table_is_looked_up_by_our_kernel():
    table = weight(10, K)
    calls = check_replay(lambda x: F.embedding((x > 0).long() * 7, table) * 2, (2, 3))
    assert calls == {"_elementwise": 1}
