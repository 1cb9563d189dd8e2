"""The CPU's kernels for the packed cache, on every instruction set."""

import pytest
import torch

from tests.doubles.cpu_driver import on_every_target
from tests.doubles.cpu_driver.cases import assert_same_bits
from tests.kernels import test_cache_kernels as cache_suite
from tests.support.cache_cases import empty_cache
from torch_metalq._backends import Scoring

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
def test_the_packed_cache(driver, size, widths, per_coordinate, group, dtype):
    layout = (size, widths, per_coordinate, group, dtype)
    cache_suite.test_append_stores_the_nearest_levels_at_each_vectors_norm(driver, *layout)
    # Full to its last slot, so that the sanitizer sees a read beyond it.
    keep = torch.arange(131)[None] >= 70
    cache = cache_suite.filled(empty_cache(1, 2, 77, size, widths, per_coordinate), 131, keep)
    queries = (2 * torch.randn(1, 2, 2 * group + 1, size)).to(dtype)[:, :, 1:].transpose(1, 2)
    sinks = torch.randn(2 * group).to(dtype)
    cache_suite.assert_attention_is_right(driver, cache, queries[:, :, :1], window=77)
    cache_suite.assert_attention_is_right(driver, cache, queries, sinks, window=50, softcap=3.0)


def test_the_packed_cache_with_extreme_vectors(driver):
    cache_suite.test_zero_tiny_huge_and_bad_vectors(driver)
    cache_suite.test_a_query_that_sees_only_padding_gives_zeros(driver)
    cache_suite.test_a_bad_key_spoils_only_the_queries_that_see_it(driver)


@pytest.mark.parametrize(("length", "tokens"), [(3100, 1), (2050, 23), (70, 70)])
def test_attention_in_pieces_has_the_same_bits_on_any_threads(driver, length, tokens):
    # In the longest, the whole first piece is padding.
    keep = torch.arange(length)[None] >= length - 2000
    cache = cache_suite.filled(empty_cache(1, 1, length, 16), length, keep)
    queries, sinks = 3 * torch.randn(1, 3, tokens, 16), 8 + torch.randn(3)
    y = cache_suite.assert_attention_is_right(driver, cache, queries, sinks)
    assert_same_bits(driver.kv_attention(cache, queries, sinks, Scoring(0.25), threads=1), y)
    assert_same_bits(driver.kv_attention(cache, queries, sinks, Scoring(0.25), threads=5), y)


def test_the_read_benchmarks_kernels(driver):
    cache_suite.test_the_read_benchmarks_kernels_add_up_every_value(driver, 32)
