"""The numeric contract of the fused operators, on every target and through every plan."""

from dataclasses import replace

import pytest
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

import torch_metalq as mq
from tests.support.fused_cases import NORMS, OPS, exact_norm, random_case, random_norm
from tests.support.linear_cases import TOKEN_COUNTS, VIEWS
from tests.support.references import MAT_VEC_BOUNDS, bits, long_width, relative_error
from tests.support.targets import (
    CPU_TARGETS,
    DTYPES,
    SHADER_TARGETS,
    TARGETS,
    TEST_ALL,
    every_geometry,
    parametrize,
    sample,
)
from torch_metalq._ops.gates import GATES

FORMATS = list(mq.FORMATS)


def forced_plans(profile):
    """(op, geometry, formats, dtype, norm, activation). Each format serves beside two others."""
    mixes = [tuple((FORMATS * 2)[i : i + 3]) for i in range(len(FORMATS))]
    if TEST_ALL:
        cases = sample(OPS, every_geometry(profile) if profile else [None], mixes)
    elif profile is None:
        cases = [(op, None, mix) for op in OPS for mix in [*mixes, "q4_0"]]
    else:
        shared = replace(profile.one_token, sharers=8, simdgroups=8)
        few = replace(profile.few_tokens[-1], sharers=2)
        tiles = [profile.tiles[-1], replace(profile.tiles[0], splits=3)]
        cases = [(op, g, "q4_0") for op in OPS for g in (profile.slim, shared, few, *tiles)]
        cases += [("qkv_linear", profile.one_token, mix) for mix in mixes[::3]]
        cases += [("gated_linear", profile.one_token, mix) for mix in mixes[::2]]
        cases += [(op, g, ("iq3_s", "bf16", "iq4_nl")) for op in OPS for g in (few, tiles[1])]
    return [
        (*case, DTYPES[i % 3], NORMS[(i + i // 3 + 1) % 3], list(GATES)[i // 2 % 3])
        for i, case in enumerate(cases)
    ]


@pytest.mark.slow
@parametrize(
    "target, op, geometry, formats, dtype, norm, activation",
    [
        (target, *case)
        for target in SHADER_TARGETS + CPU_TARGETS
        for case in forced_plans(target.profile)
    ],
)
def test_each_plan_across_tile_edges_and_a_long_k(
    target, op, geometry, formats, dtype, norm, activation
):
    tokens = geometry.tokens + 1 if geometry else 7
    rows = (max(61, geometry.rows + 3) if geometry else 61, 19, 5)
    x = (2 * torch.randn(tokens, long_width(geometry, "q4_k"))).to(dtype)
    case = random_case(op, x, formats, rows, norm, activation)
    y = case.assert_is_right(target, geometry)
    assert torch.equal(bits(y), bits(case.run(target, geometry)))


on_every_path = parametrize(
    "target, op, tokens", [(t, op, n) for t in TARGETS for op in OPS for n in TOKEN_COUNTS]
)


@on_every_path
def test_awkward_sizes_and_every_choice_of_biases(target, op, tokens):
    shapes = [(96, (259, 1, 2)), (576, (130, 64, 64)), (32, (200, 8, 0))]
    for (width, rows), biased in zip(shapes, [(), (1,), (0, 1, 2)], strict=True):
        x = torch.randn(tokens, width)
        random_case(op, x, "q4_0", rows, "plain", biased=biased).assert_is_right(target)


@parametrize("target", TARGETS)
@parametrize("op, tokens", [("qkv_linear", 1), ("gated_linear", 3), ("qkv_linear", 19)])
def test_unquantised_rows_of_any_width(target, op, tokens):
    for width in (7, 100):
        case = random_case(op, torch.randn(tokens, width), ["f16", "bf16", "f16"], norm="plain")
        case.assert_is_right(target)


@parametrize("target", TARGETS)
@parametrize("op", OPS)
def test_views_of_x(target, op):
    for view in VIEWS.values():
        random_case(op, view(torch.randn), "q4_0", norm="plain").assert_is_right(target)


def shifted(tensor):
    """The same values, one element into their storage."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def spread(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


@on_every_path
def test_views_of_the_other_operands(target, op, tokens):
    x = torch.randn(tokens, 96)
    case = random_case(op, x, ["q4_0", "bf16", "q4_0"], norm="plain", biased=(0, 1, 2))
    y = case.assert_is_right(target)
    for view in (shifted, spread):
        other = case.but(
            parts=[p._replace(packed=view(p.packed), bias=view(p.bias)) for p in case.parts],
            norm=case.norm and case.norm._replace(weight=view(case.norm.weight)),
            residual=view(case.residual),
        )
        torch.testing.assert_close(other.run(target), y)
    if op == "residual_linear":
        case.but(residual=case.residual[:1].expand(tokens, -1)).assert_is_right(target)
        case.but(residual=case.residual.repeat(1, 2)[:, :61]).assert_is_right(target)


@parametrize("target", TARGETS)
@parametrize("op", OPS)
def test_empty_products(target, op):
    rows = 85 if op == "qkv_linear" else 61
    no_tokens = random_case(op, torch.randn(2, 0, 96), "q4_0", norm="plain")
    assert no_tokens.run(target).shape == (2, 0, rows)
    assert random_case(op, torch.randn(2, 96), "q4_0", (0, 0, 0)).run(target).shape == (2, 0)


@on_every_path
def test_a_bad_token_spoils_only_itself(target, op, tokens):
    case = random_case(op, torch.randn(tokens, 96), "q4_0", norm="plain")
    clean, x = case.run(target), case.x.clone()
    x[-1, 95] = torch.nan
    y = case.but(x=x).run(target)
    assert y[-1].isnan().all()
    assert torch.equal(y[:-1], clean[:-1])


@parametrize("target", TARGETS)
@parametrize("tokens", TOKEN_COUNTS)
def test_a_norm_brings_any_size_of_half_into_range(target, tokens):
    # Neither these squares, nor their products with the norm's weight, fit a half.
    large = (torch.rand(tokens, 96) * 65000).half()
    case = random_case("qkv_linear", large, "q4_0", norm="plain")
    case.but(norm=case.norm._replace(weight=case.norm.weight * 30)).assert_is_right(target)
    small = (torch.randn(tokens, 96) * 1e-6).half()
    case.but(x=small, norm=case.norm._replace(eps=1e-14)).assert_is_right(target)


NORM_VIEWS = {
    "rows": lambda make: make(3, 4096),
    "ragged": lambda make: make(2, 5, 2501),
    "vector": lambda make: make(1),
    "heads_of_a_slice": lambda make: make(2, 3, 640)[..., 128:512].unflatten(-1, (3, 128)),
    "transposed_heads": lambda make: make(2, 3, 5, 80).transpose(1, 2),
    "odd_offset": lambda make: make(3, 97)[:, 1:],
    "columns": lambda make: make(64, 3).T,
    "five_dimensions": lambda make: make(2, 2, 3, 2, 64)[:, :, 1:],
}


@parametrize("target", TARGETS)
@parametrize("kind, dtype", [("plain", DTYPES[0]), ("one_plus", DTYPES[1]), ("plain", DTYPES[2])])
def test_rms_norm(target, kind, dtype):
    for name, view in NORM_VIEWS.items():
        x = view(lambda *shape: torch.randn(shape).to(dtype))
        norm = random_norm(kind, x.shape[-1], dtype)
        y = target.run("rms_norm", x, norm)
        assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, dtype, True), name
        assert relative_error(y, exact_norm(x, norm)) <= MAT_VEC_BOUNDS[dtype], name
    assert target.run("rms_norm", x[:0], norm).shape == x[:0].shape


@parametrize("target", TARGETS)
@parametrize("dtype", DTYPES)
def test_rotary_equals_transformers(target, dtype):
    for size, turned, tokens, sequences in [(128, 128, 1, 1), (80, 20, 7, 2), (2, 2, 3, 1)]:
        wide = torch.randn(2, tokens, 5 * size + 1).to(dtype)
        x = wide[..., 1 : 3 * size + 1].unflatten(-1, (3, size)).transpose(1, 2)
        cos, sin = torch.randn(2, sequences, turned, tokens).to(dtype).mT
        exact, _ = apply_rotary_pos_emb(x.double(), x.double(), cos.double(), sin.double())
        for view in (x, spread(x)):
            y = target.run("rotary", view, cos, sin)
            assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, dtype, True)
            assert relative_error(y, exact) <= MAT_VEC_BOUNDS[dtype]
    assert target.run("rotary", x[:, :, :0], cos[:, :0], sin[:, :0]).shape == (2, 3, 0, 2)
