"""Encoding into the packed key-value cache, and attention over it, on every target."""

import pytest
import torch

from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.cases import assert_same_bits
from tests.support.cache_cases import decoded, empty_cache, exact_attention
from tests.support.references import MAT_VEC_BOUNDS, bits, relative_error
from tests.support.targets import TARGETS, move, parametrize
from torch_metalq._formats.kv_tables import HEAD_SIZES, gaussian_centroids, hadamard_rotation
from torch_metalq._ops.attention import Scoring
from torch_metalq._ops.cache import READ_BLOCK, KvAppend, PackedCache

each_target = parametrize("target", TARGETS)
# Size, bits, a table for each coordinate, query heads for each key head, dtype.
LAYOUTS = [
    (128, (8, 4), False, 4, torch.float32),
    (64, (4, 4), False, 3, torch.bfloat16),
    (80, (4, 8), True, 1, torch.float16),
    (96, (8, 8), False, 2, torch.float32),
    (256, (8, 4), False, 7, torch.float16),
    (256, (4, 4), True, 4, torch.float32),
    (16, (8, 4), True, 2, torch.float32),
    (512, (8, 4), True, 3, torch.float32),
]
each_layout = parametrize("size, widths, per_coordinate, group, dtype", LAYOUTS)


def append(target, cache, keys, values, keep=None):
    cache = PackedCache(*(move(field.clone(), target.device) for field in cache))
    length = target.run("_kv_append", cache, keys, values, keep)
    return PackedCache(*(field.cpu() for field in cache))._replace(length=length)


def filled(cache, tokens, keep=None, keys=None):
    """By the reference, which is quick, a token at a time where the cache wraps round."""
    batch, heads, capacity, _ = cache.scales.shape
    random = torch.randn(2, batch, heads, tokens, cache.rotation.shape[-1])
    keys, values = random[0] if keys is None else keys, random[1]
    for first in range(0, tokens, capacity):
        part = slice(first, first + capacity)
        kept = None if keep is None else keep[:, part]
        length = KvAppend(*cache, keys[:, :, part], values[:, :, part], kept).reference()
        cache = cache._replace(length=length)
    return cache


def assert_attention_is_right(target, cache, queries, sinks=None, window=0, softcap=0.0):
    scoring = Scoring(queries.shape[-1] ** -0.5, window, softcap)
    y = target.run("_kv_attention", cache, queries, sinks, scoring)
    exact = exact_attention(queries, *decoded(cache), sinks, scoring)
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, queries.dtype, True)
    assert relative_error(y, exact) <= MAT_VEC_BOUNDS[queries.dtype]
    return y


def test_each_centroid_is_the_mean_of_the_normal_values_nearest_to_it():
    values = torch.special.ndtri((torch.arange(2_000_000).double() + 0.5) / 2_000_000)
    centroids = gaussian_centroids().double()
    cells = torch.bucketize(values, (centroids[1:] + centroids[:-1]) / 2)
    means = torch.bincount(cells, values) / torch.bincount(cells)
    torch.testing.assert_close(means, centroids, atol=1e-4, rtol=0)


@parametrize("size", HEAD_SIZES)
def test_the_rotation_is_a_seeded_hadamard_matrix(size):
    forward, back = hadamard_rotation(size, seed=3)
    torch.testing.assert_close(forward @ back, torch.eye(size))
    torch.testing.assert_close(forward.abs(), torch.full((size, size), size**-0.5))
    assert torch.equal(forward, hadamard_rotation(size, seed=3)[0])
    assert not torch.equal(forward, hadamard_rotation(size, seed=4)[0])


@each_target
@each_layout
def test_append_stores_the_nearest_levels_at_each_vectors_norm(
    target, size, widths, per_coordinate, group, dtype
):
    before = filled(empty_cache(2, 2, 9, size, widths, per_coordinate), 7)
    # Laid out as a model's are, and wrapping round.
    keys, values = torch.randn(2, 4, 2, 2, size).to(dtype).permute(2, 0, 3, 1, 4)
    keep = torch.tensor([[True, False, True, True], [True] * 4])
    cache = append(target, before, keys, values, keep)
    assert cache.length.tolist() == [11]
    for old, new in zip(before[:3], cache[:3], strict=True):
        assert torch.equal(old[:, :, 2:7], new[:, :, 2:7])

    *found, is_padding = (part[:, :, 7:] for part in decoded(cache))
    assert torch.equal(is_padding, ~keep[:, None].expand(2, 2, 4))
    mean, gain = cache.key_mean[:, :, None], cache.key_gain[:, :, None]
    pairs = [((found[0] - mean) * gain, (keys - mean) * gain), (found[1], values)]
    for side, (width, (stored, given)) in enumerate(zip(widths, pairs, strict=True)):
        stored, given = (
            v[~is_padding].double() @ cache.rotation[0].double() for v in (stored, given)
        )
        torch.testing.assert_close(stored.norm(dim=-1), given.norm(dim=-1), rtol=1e-5, atol=0)
        levels = stored / cache.scales[:, :, [7, 8, 0, 1], side][~is_padding][:, None]
        if width == 8:
            assert (levels - 127 * given / given.abs().amax(-1, keepdim=True)).abs().max() < 0.501
        else:
            standard = given / given.square().mean(-1, keepdim=True).sqrt()
            nearest = (standard[..., None] - cache.centroids.view(16, -1).T).abs().amin(-1)
            assert ((levels - standard).abs() - nearest).max() < 1e-4


@each_target
def test_the_distortion_of_gaussian_vectors(target):
    vectors = torch.randn(2, 1, 1, 200, 128)
    cache = append(target, empty_cache(1, 1, 200, 128, plain=True), *vectors)
    keys, values, _ = decoded(cache)
    assert relative_error(values, vectors[1]) ** 2 <= 0.0100
    assert relative_error(keys, vectors[0]) ** 2 <= 0.0001


@each_target
def test_zero_tiny_huge_and_bad_vectors(target):
    sizes = torch.tensor([0, 1e-25, 1e33, torch.nan, torch.inf, torch.nan])
    vectors = torch.randn(2, 1, 1, 6, 128) * sizes[:, None]
    keep = torch.arange(6)[None] < 5
    cache = append(target, empty_cache(1, 1, 6, 128, plain=True), *vectors, keep)
    for stored, given in zip(decoded(cache)[:2], vectors, strict=True):
        stored, given = stored[0, 0], given[0, 0]
        assert not stored[0].any()
        assert max(relative_error(stored[i], given[i]) for i in (1, 2)) < 0.15
        assert not stored[3:5].isfinite().any()
        assert stored[5].isfinite().all()


@each_target
@each_layout
def test_attention_equals_float64_over_the_decoded_cache(
    target, size, widths, per_coordinate, group, dtype
):
    keep = torch.arange(333) >= torch.tensor([[0], [170]])
    cache = filled(empty_cache(2, 2, 400, size, widths, per_coordinate), 333, keep)
    queries = (2 * torch.randn(2, 2 * group, 1, size)).to(dtype)
    y = assert_attention_is_right(target, cache, queries)
    assert torch.equal(bits(y), bits(assert_attention_is_right(target, cache, queries)))
    # Laid out as a model's are.
    queries = (2 * torch.randn(2, 2, 2 * group + 1, size)).to(dtype)[:, :, 1:].transpose(1, 2)
    sinks = (4 + torch.randn(2 * group)).to(dtype)
    assert_attention_is_right(target, cache, queries, sinks, window=200, softcap=3.0)


@each_target
@parametrize("length", [1, 2, 63, 64, 65, 257, 1100])
def test_lengths_across_the_edges_of_splits(target, length):
    cache = filled(empty_cache(1, 1, 1100, 128), length)
    assert_attention_is_right(target, cache, torch.randn(1, 4, 1, 128), softcap=50.0)


@each_target
@parametrize("size", [1e-12, 1e12])
@parametrize("tokens", [1, 9])
def test_queries_and_keys_keep_their_range(target, size, tokens):
    cache = filled(
        empty_cache(1, 1, 40, 128, plain=True), 40, keys=torch.randn(1, 1, 40, 128) / size
    )
    assert_attention_is_right(target, cache, torch.randn(1, 4, tokens, 128) * size)


@each_target
def test_a_later_turn_carries_its_softmax_from_chunk_to_chunk(target):
    # Several tiles of queries. Later keys score ever higher.
    keys = torch.randn(1, 1, 1100, 16) + torch.linspace(-3, 3, 1100)[:, None]
    cache = filled(empty_cache(1, 1, 1100, 16, per_coordinate=True), 1100, keys=keys)
    assert_attention_is_right(target, cache, torch.randn(1, 2, 270, 16) + 1)


@each_target
@parametrize("tokens", [1, 19])
def test_scores_that_keep_rising_fade_the_earlier_sums(target, tokens):
    # Enough heads that a split is several rounds long, and each passes the last one's largest.
    keys = torch.randn(1, 40, 700, 16) + torch.linspace(-12, 12, 700)[:, None]
    cache = filled(empty_cache(1, 40, 700, 16, per_coordinate=True), 700, keys=keys)
    assert_attention_is_right(target, cache, torch.randn(1, 80, tokens, 16) + 1)


@each_target
@each_layout
def test_a_prompt_that_follows_a_cache(target, size, widths, per_coordinate, group, dtype):
    # The ring has wrapped round, and the second row's first queries see only padding.
    keep = torch.arange(333) >= torch.tensor([[0], [315]])
    cache = filled(empty_cache(2, 1, 230, size, widths, per_coordinate), 333, keep)
    queries = (2 * torch.randn(2, 21, group + 1, size)).to(dtype)[:, :, 1:].transpose(1, 2)
    y = assert_attention_is_right(target, cache, queries, window=210)
    assert not y[1, :3].any()
    sinks = (4 + torch.randn(group)).to(dtype)
    assert_attention_is_right(target, cache, queries, sinks, window=5, softcap=3.0)


@each_target
@parametrize("length", [90, 101, 1234])
def test_a_sliding_window_wraps_round(target, length):
    cache = filled(empty_cache(1, 2, 100, 128), length)
    assert_attention_is_right(target, cache, torch.randn(1, 8, 3, 128), window=98)
    assert_attention_is_right(target, cache, torch.randn(1, 8, 3, 128), window=1)


@each_target
def test_a_query_that_sees_only_padding_gives_zeros(target):
    keys = torch.randn(1, 1, 5, 128).index_fill(2, torch.tensor([0, 1]), torch.nan)
    cache = filled(empty_cache(1, 1, 8, 128), 5, torch.arange(5)[None] >= 2, keys)
    y = assert_attention_is_right(target, cache, torch.randn(1, 4, 5, 128))
    assert not y[:, :2].any()


@each_target
@parametrize("tokens, field", [(6, 0), (12, 0), (6, 1), (12, 1)])
def test_a_bad_vector_spoils_only_the_queries_that_see_it(target, tokens, field):
    vectors = torch.randn(2, 2, 1, tokens, 128)
    vectors[field, 0, 0, 4, 7] = torch.nan
    cache = empty_cache(2, 1, 14, 128)
    cache = cache._replace(length=KvAppend(*cache, *vectors, None).reference())
    y = target.run("_kv_attention", cache, torch.randn(2, 4, tokens, 128), None, Scoring(0.1))
    assert y[0, 4:].isnan().all()
    assert y[0, :4].isfinite().all()
    assert y[1].isfinite().all()


@each_target
def test_an_empty_cache_and_no_tokens_are_no_ops(target):
    cache, nothing = empty_cache(1, 1, 8, 128), torch.randn(1, 1, 0, 128)
    assert append(target, cache, nothing, nothing).length.tolist() == [0]
    queries = torch.randn(1, 4, 1, 128)
    assert not target.run("_kv_attention", cache, queries, None, Scoring(1.0)).any()
    assert target.run("_kv_attention", cache, queries[:, :, :0], None, Scoring(1.0)).numel() == 0


@each_target
@parametrize(
    "length, tokens, window",
    [(9, 1, 0), (9, 8, 0), (20, 2, 8), (2, 3, 0), (-5, 1, 0), (2**40, 1, 0)],
)
def test_a_position_that_the_cache_lacks_is_never_passed_over(target, length, tokens, window):
    cache = filled(empty_cache(1, 1, 8, 128), 8)._replace(length=torch.tensor([length]))
    arguments = (cache, torch.randn(1, 4, tokens, 128), None, Scoring(1.0, window))
    if target.profile:
        assert target.run("_kv_attention", *arguments).isnan().all()
    else:
        with pytest.raises(IndexError, match="8 slots"):
            target.run("_kv_attention", *arguments)


@each_target
@parametrize("size", [80, 128])
def test_the_read_benchmarks_kernels_add_up_every_value(target, size):
    cache = empty_cache(1, 1, READ_BLOCK + 5, size, per_coordinate=True, plain=True)
    unit = torch.eye(size).expand(2, -1, -1)
    rows = torch.tensor([READ_BLOCK + 5])
    _, values, _ = decoded(
        cache._replace(scales=torch.ones_like(cache.scales), length=rows, rotation=unit)
    )
    halves = values[0, 0].half()
    for arguments, exact in (
        ((cache.value_codes[0, 0], cache.centroids), values[0, 0]),
        ((halves, None), halves.double()),
    ):
        sums = torch.stack([part.sum(0) for part in exact.split(READ_BLOCK)])
        assert relative_error(target.run("_kv_read", *arguments), sums) <= 1e-5
    assert target.run("_kv_read", halves[:0], None).shape == (0, size)


# The rest runs the CPU's kernels on every instruction set.
driver = on_every_target


@pytest.mark.parametrize(
    ("size", "widths", "per_coordinate", "group", "dtype"),
    [
        (128, (8, 4), False, 4, torch.float32),
        (48, (4, 8), False, 3, torch.float32),
        (80, (4, 4), True, 1, torch.float16),
        (32, (8, 4), True, 2, torch.bfloat16),
        (16, (4, 4), False, 7, torch.float32),
    ],
)
def test_each_instruction_set_appends_and_attends(
    driver, size, widths, per_coordinate, group, dtype
):
    layout = (size, widths, per_coordinate, group, dtype)
    test_append_stores_the_nearest_levels_at_each_vectors_norm(driver, *layout)
    # Full to its last slot, so that the sanitizer sees a read beyond it.
    keep = torch.arange(131)[None] >= 70
    cache = filled(empty_cache(1, 2, 77, size, widths, per_coordinate), 131, keep)
    queries = (2 * torch.randn(1, 2, 2 * group + 1, size)).to(dtype)[:, :, 1:].transpose(1, 2)
    sinks = torch.randn(2 * group).to(dtype)
    assert_attention_is_right(driver, cache, queries[:, :, :1], window=77)
    assert_attention_is_right(driver, cache, queries, sinks, window=50, softcap=3.0)


def test_each_instruction_set_takes_extreme_vectors(driver):
    test_zero_tiny_huge_and_bad_vectors(driver)
    test_a_query_that_sees_only_padding_gives_zeros(driver)
    test_a_bad_vector_spoils_only_the_queries_that_see_it(driver, 6, 0)


@pytest.mark.parametrize(("length", "tokens"), [(3100, 1), (2050, 23), (70, 70)])
def test_attention_in_pieces_has_the_same_bits_on_any_threads(driver, length, tokens):
    # In the longest, the whole first piece is padding.
    keep = torch.arange(length)[None] >= length - 2000
    cache = filled(empty_cache(1, 1, length, 16), length, keep)
    queries, sinks = 3 * torch.randn(1, 3, tokens, 16), 8 + torch.randn(3)
    y = assert_attention_is_right(driver, cache, queries, sinks)
    assert_same_bits(driver.kv_attention(cache, queries, sinks, Scoring(0.25), threads=1), y)
    assert_same_bits(driver.kv_attention(cache, queries, sinks, Scoring(0.25), threads=5), y)


def test_each_instruction_set_runs_the_read_benchmarks_kernels(driver):
    test_the_read_benchmarks_kernels_add_up_every_value(driver, 32)
