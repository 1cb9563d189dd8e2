"""Attention over latents on every target, against float64 keys and values that were expanded."""

import pytest
import torch
import torch.nn.functional as F

from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.cases import assert_same_bits
from tests.support.nvrtc_builds import HOPPER, CompileOnly, are_binaries
from tests.support.references import MAT_VEC_BOUNDS, ggml_decode, relative_error
from tests.support.targets import DEVICES, DTYPES, TARGETS, TEST_ALL, move, parametrize
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._formats import FORMATS
from torch_metalq._formats.samples import random_packed
from torch_metalq._ops.latent_attention import LatentAttention, LatentSizes, latent_attention
from torch_metalq._plan.profiles import NVIDIA

driver = on_every_target

F32, F16, BF16 = DTYPES
SMALL = LatentSizes(batch=2, tokens=1, heads=3, key=20, rotary=8, latent=32, value=36)
# DeepSeek's, but for the number of heads.
REAL = LatentSizes(batch=1, tokens=1, heads=2, key=128, rotary=64, latent=512, value=128)


def random_call(sizes, length, capacity, dtype=F32, format="bf16", keep=None):
    """Each slot that must not be read holds NaN. The vectors are views, aligned as their dtype."""
    batch, tokens, heads, key, rotary, latent, value = sizes
    keep = torch.ones(batch, capacity, dtype=torch.bool) if keep is None else keep
    is_held = (keep & (torch.arange(capacity) < length))[:, None, :, None]
    caches = (
        torch.randn(batch, 1, capacity, width).where(is_held, torch.nan).to(dtype)
        for width in (latent, rotary)
    )
    widths = (1, heads * (key + rotary), latent, rotary)
    _, queries, *token = torch.randn(batch, tokens, sum(widths)).to(dtype).split(widths, -1)
    return LatentAttention(
        *queries.unflatten(2, (heads, key + rotary)).transpose(1, 2).split((key, rotary), -1),
        *(x[:, None] for x in token),
        *(*caches, torch.tensor([length]), keep),
        *(random_packed(FORMATS[format], (heads * (key + value), latent)), format),
        scale=2 * (key + rotary) ** -0.5,
    )


def with_options(call, angles_dtype, parts_pairs):
    """A norm and a rotation. No two of the angles are alike."""
    sizes, dtype = call.sizes, call.queries.dtype
    angles = 3 * torch.randn(sizes.batch, sizes.tokens, sizes.rotary)
    call.cos, call.sin = (
        table.to(angles_dtype)[..., : sizes.rotary // 2] for table in (angles.cos(), angles.sin())
    )
    call.norm_weight, call.norm_eps = torch.randn(sizes.latent).to(dtype), 0.25
    call.parts_pairs = call.norm_one_plus = parts_pairs
    return call


def rotated(call, x):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

    x = x.double().contiguous()
    if call.cos is None:
        return x
    cos, sin = call.cos.double(), call.sin.double()
    if call.parts_pairs:
        return apply_rotary_pos_emb_interleave(x, x, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))[0]
    pairs = torch.view_as_complex(x.unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)[:, None]).flatten(3)


def exact_attention(call):
    """Over caches that hold the tokens."""
    sizes, weight = call.sizes, ggml_decode(call.packed, call.format).double()
    queries = torch.cat([call.queries.double(), rotated(call, call.rotary_queries)], -1)
    out = torch.zeros(sizes.batch, sizes.tokens, sizes.heads, sizes.value, dtype=torch.float64)
    for row, token in torch.ones(out.shape[:2]).nonzero().tolist():
        slots = call.keep[row, : int(call.length) + token + 1].nonzero()[:, 0]
        both = F.linear(call.latent_cache[row, 0, slots].double(), weight)
        keys, values = both.unflatten(1, (sizes.heads, -1)).split((sizes.key, sizes.value), -1)
        shared = call.rotary_cache[row, 0, slots, None].double().expand(-1, sizes.heads, -1)
        scores = torch.einsum("hd,phd->hp", queries[row, :, token], torch.cat([keys, shared], -1))
        out[row, token] = torch.einsum("hp,phd->hd", (call.scale * scores).softmax(-1), values)
    return out


def run(target, call):
    """The result, and the call as it was left."""
    caches = {name: getattr(call, name).clone() for name in call.writes}
    moved = LatentAttention(**vars(call) | caches).map(lambda x: move(x, target.device))
    # A driver has no backend.
    attend = getattr(target, "latent_attention", None) or target.backend().run
    return attend(moved).cpu(), moved.map(torch.Tensor.cpu)


def assert_is_right(target, call):
    (y, after), bound = run(target, call), MAT_VEC_BOUNDS[call.queries.dtype]
    latents, new = call.latents.double(), slice(call.length, call.length + call.sizes.tokens)
    if call.norm_weight is not None:
        gain = call.norm_weight.double() + call.norm_one_plus
        latents = F.rms_norm(latents, gain.shape, gain, call.norm_eps)
    for name, exact in zip(call.writes, (latents, rotated(call, call.rotary_keys)), strict=True):
        found, expected = getattr(after, name), getattr(call, name).clone()
        assert relative_error(found[:, :, new], exact) <= bound
        expected[:, :, new] = found[:, :, new]
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    exact = exact_attention(after)
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, call.queries.dtype, True)
    # Each head by itself, so that none can hide among the others.
    assert ((y - exact).norm(dim=-1) <= bound * exact.norm(dim=-1)).all()


@parametrize("target", TARGETS)
@parametrize("length, capacity", [(0, 1), (0, 40), (15, 40), (16, 40), (39, 40), (1100, 1200)])
def test_any_length_within_the_cache(target, length, capacity):
    assert_is_right(target, random_call(SMALL, length, capacity))


@parametrize("target", TARGETS)
@parametrize(
    "dtype, format, angles_dtype, parts_pairs",
    [(BF16, "q4_k", BF16, True), (F16, "iq3_s", F32, False), (F32, "bf16", F32, True)],
)
def test_the_real_sizes_with_a_norm_and_a_rotation(
    target, dtype, format, angles_dtype, parts_pairs
):
    call = random_call(REAL, 70, 80, dtype, format)
    assert_is_right(target, with_options(call, angles_dtype, parts_pairs))


@parametrize("target", [target for target in TARGETS if not target.is_rationed])
@parametrize("format", FORMATS)
def test_every_format(target, format):
    sizes = SMALL._replace(latent=512 if TEST_ALL else 256)
    assert_is_right(target, random_call(sizes, 20, 24, F32, format))


@parametrize("target", TARGETS)
@parametrize("sizes", [SMALL._replace(tokens=5), LatentSizes(1, 18, 20, 67, 40, 288, 7)])
def test_several_tokens_each_see_those_before_them(target, sizes):
    for length in (0, 30):
        assert_is_right(target, with_options(random_call(sizes, length, 48), F32, length == 0))


@parametrize("target", TARGETS)
def test_padding_is_never_read_and_a_query_that_sees_nothing_gives_zeros(target):
    keep = torch.rand(3, 64) < 0.5
    keep[0, :35] = keep[1, :51] = False
    assert_is_right(target, random_call(SMALL._replace(batch=3, tokens=2), 50, 64, keep=keep))


def test_each_instruction_set_with_any_number_of_threads(driver):
    assert_is_right(driver, with_options(random_call(REAL, 70, 71, BF16, "q4_k"), BF16, True))
    call = random_call(SMALL._replace(tokens=3), 500, 503, keep=torch.rand(2, 503) < 0.9)
    assert_is_right(driver, call)
    assert_same_bits(driver.latent_attention(call, 7), driver.latent_attention(call, 1))


@parametrize("target", TARGETS)
def test_scores_that_keep_rising_fade_what_came_before(target):
    call = random_call(SMALL, 60, 64)
    call.rotary_cache[..., 0] = torch.arange(64) / 4
    call.rotary_queries[:, :, 0, 0] = torch.tensor([-12.0, 12.0, 0.0])
    assert_is_right(target, call)


@parametrize("target", TARGETS)
def test_scores_that_no_exponential_could_hold(target):
    call = random_call(SMALL, 60, 64)
    # The same for every position, so that each weight is still well defined.
    call.rotary_cache[..., 0] = call.rotary_keys[..., 0] = 16
    call.rotary_queries[:, :, 0, 0] = torch.tensor([-32.0, 32.0, 0.0])
    y, after = run(target, call)
    assert relative_error(y, exact_attention(after)) <= 1e-4


@parametrize("target", TARGETS)
@parametrize("length, positions", [(-1, 9), (7, 9), (6, 7), (2**32, 9), (2**63 - 1, 9)])
def test_tokens_that_do_not_fit_are_not_written(target, length, positions):
    call = random_call(SMALL._replace(tokens=2), 8, 8)
    call.length, call.keep = torch.tensor([length]), torch.ones(2, positions, dtype=torch.bool)
    if target.profile is None:
        with pytest.raises(IndexError, match=f"2 tokens from position {length} do not fit"):
            run(target, call)
        return
    y, after = run(target, call)
    assert y.isnan().all()
    assert all(torch.equal(getattr(after, name), getattr(call, name)) for name in call.writes)


@parametrize("target", TARGETS)
def test_an_empty_batch(target):
    assert run(target, random_call(SMALL._replace(batch=0), 3, 8))[0].shape == (0, 1, 3, 36)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queries": torch.ones(2, 3, 1, 20).double()}, "queries must be float32"),
        ({"queries": torch.ones(2, 3, 20)}, "queries must have 4 dimensions"),
        ({"queries": torch.ones(2, 5, 1, 20)}, "168 rows cannot make values"),
        ({"queries": torch.ones(2, 3, 1, 56)}, "168 rows cannot make values"),
        ({"rotary_queries": torch.ones(2, 3, 2, 8)}, r"must have shape \[2, 3, 1, 8\]"),
        ({"latents": torch.ones(2, 1, 1, 32).half()}, "latents must be torch.float32"),
        ({"rotary_keys": torch.ones(2, 3, 1, 8)}, r"rotary_keys must have shape \[2, 1, 1, 8\]"),
        ({"latent_cache": torch.ones(2, 1, 8, 64)}, "rows hold 32 values, and a latent 64"),
        ({"rotary_cache": torch.ones(2, 1, 8, 72)}, "got 32 and 72"),
        ({"rotary_cache": torch.ones(2, 1, 9, 8)}, r"rotary_cache must have shape \[2, 1, 8, 8\]"),
        ({"rotary_cache": torch.ones(2, 1, 8, 8).mT}, "must be contiguous"),
        ({"length": torch.ones(1).int()}, "length must be torch.int64"),
        ({"keep": torch.ones(1, 8).bool()}, r"keep must have shape \[2, 8\]"),
        ({"norm_weight": torch.ones(8)}, r"norm_weight must have shape \[32\]"),
        ({"cos": torch.ones(2, 1, 4)}, "must be given together"),
        ({"parts_pairs": True}, "parts_pairs needs them"),
        ({"cos": torch.ones(2, 1, 4), "sin": torch.ones(2, 1, 8)}, "sin must have shape"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = random_call(SMALL, 3, 8)
    latent_attention(*good.arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        latent_attention(**vars(good) | change)


@parametrize("device", DEVICES)
def test_the_schema_says_what_is_written(device):
    call = random_call(SMALL, 3, 4).map(lambda x: x.nan_to_num().to(device))
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(latent_attention, call.arguments, test_utils=checks)


@pytest.mark.usefixtures("needs_nvrtc")
def test_it_compiles_for_nvidia():
    runtime = CompileOnly(NVIDIA, HOPPER)
    call = with_options(random_call(REAL, 3, 4, BF16, "q4_k"), F32, False)
    ShaderBackend("cuda", runtime, NVIDIA).run(call)
    assert are_binaries(runtime.binaries)
