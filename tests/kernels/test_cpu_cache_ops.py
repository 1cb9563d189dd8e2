"""The C++ kernels trust their arguments, so the cache's ops must refuse what Python would."""

import pytest
import torch

from tests.support.cache_cases import empty_cache
from torch_metalq._device import device_for
from torch_metalq._ops.cache import PackedCache

ops = torch.ops.metalq


@pytest.fixture
def cache():
    assert device_for(torch.device("cpu")).backend.name == "cpu"
    return empty_cache(2, 2, 8, 32)


def attend(cache, queries, sinks=None, window=0, softcap=0.0):
    return ops._kv_attention(*cache, queries, sinks, 1.0, window, softcap)


@pytest.mark.parametrize("name", PackedCache._fields)
def test_a_field_that_does_not_fit_is_named(cache, name):
    field, vectors = getattr(cache, name), torch.randn(2, 2, 1, 32)
    spoilt = [field[..., 1:].clone(), field.double()]
    if field.numel() > 1:
        spoilt.append(torch.stack([field, field], dim=-1)[..., 0])
    for bad in (cache._replace(**{name: tensor}) for tensor in spoilt):
        with pytest.raises((ValueError, TypeError), match=name):
            ops._kv_append(*bad, vectors, vectors, None)
        with pytest.raises((ValueError, TypeError), match=name):
            attend(bad, vectors)


def test_operands_that_do_not_fit_are_named(cache):
    x, nine = torch.randn(2, 2, 1, 32), torch.randn(2, 2, 9, 32)
    nibbles = torch.zeros(3, 16, dtype=torch.uint8)
    for message, call in [
        ("keys must have shape", lambda: ops._kv_append(*cache, x[:, :1], x[:, :1], None)),
        ("values must be", lambda: ops._kv_append(*cache, x, x.half(), None)),
        ("9 tokens do not fit", lambda: ops._kv_append(*cache, nine, nine, None)),
        ("keep must", lambda: ops._kv_append(*cache, x, x, torch.ones(2, 2, dtype=torch.bool))),
        ("queries must have shape", lambda: attend(cache, x[:1])),
        ("3 query heads", lambda: attend(cache, torch.randn(2, 3, 1, 32))),
        ("sinks must", lambda: attend(cache, x, torch.zeros(1))),
        ("negative", lambda: attend(cache, x, window=-1)),
        ("negative", lambda: attend(cache, x, softcap=-1.0)),
        ("got 31", lambda: ops._kv_read(torch.zeros(3, 31).half(), None)),
        ("rows must be", lambda: ops._kv_read(nibbles, None)),
        ("centroids must", lambda: ops._kv_read(nibbles, torch.zeros(16, 16))),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
