"""The arithmetic of `bench kv`, on a scripted clock."""

import json

import pytest
import torch

from tests.support.cache_cases import decoded
from tests.support.command import run
from torch_metalq._measure import kernels

SMALL = ("bench", "kv", "--heads", "4", "--kv-heads", "2", "--head-dim", "32", "--rotate-mb", "1")


def time_as(monkeypatch, *seconds):
    """Makes the first call of each timing, and gives it the next of `seconds`."""
    remaining = iter(seconds)

    def seconds_per_call(calls, device):
        assert calls[0]().isfinite().all()
        return next(remaining)

    monkeypatch.setattr(kernels, "seconds_per_call", seconds_per_call)


@pytest.mark.parametrize(("gather_seconds", "passed"), [(7, True), (9, False)])
def test_the_gate_and_the_speedups(capsys, monkeypatch, gather_seconds, passed):
    # In the same bytes the gather finds four times as many values.
    time_as(monkeypatch, *[1, gather_seconds, 6, 3, 2] * 2)
    command = (*SMALL, "--tokens", "1000", "--dtype", "float16")
    report = json.loads(run(capsys, *command, "--json")[1])
    assert report["gate"]["gather_share"] == pytest.approx(4 / gather_seconds, rel=0.05)
    assert report["gate"]["passed"] is passed
    assert [(r["kernel"], r["cache_bytes"], r["speedup_over_sdpa"]) for r in report["results"]] == [
        ("SDPA enable_gqa", 2000 * 128, 0.5),
        ("SDPA folded", 2000 * 128, 1),
        ("metalq 8,4", 2000 * (32 + 16 + 8), 1.5),
    ]
    assert ("Gate passed" if passed else "Gate FAILED") in run(capsys, *command)[1]


def test_an_empty_cache_is_a_no_op(capsys, monkeypatch):
    time_as(monkeypatch, 1, 1)
    status, out, _ = run(capsys, *SMALL, "--tokens", "0", "--json")
    assert (status, json.loads(out)["results"]) == (0, [])


def test_the_contenders_compute_the_same_attention():
    cache = kernels.KvShape(6, 2, 32, 8, 4).random_cache(300, torch.device("cpu"))
    keys, values = (part.float() for part in decoded(cache)[:2])
    assert all(0.9 < part.std() < 1.2 for part in (keys, values))
    queries = torch.randn(1, 6, 1, 32)
    ours = torch.ops.metalq._kv_attention(*cache, queries, None, 32**-0.5, 0, 0.0)
    for sdpa in (kernels.grouped_sdpa, kernels.folded_sdpa):
        torch.testing.assert_close(sdpa(queries, keys, values).flatten(), ours.flatten())
