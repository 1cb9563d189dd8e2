"""The studies that run as `python -m`, at their smallest. Speeds are never judged."""

import json
import re
import sys

import pytest
import torch

from tests.support.gguf_fixtures import fixture
from tests.support.models import save_tiny_model
from torch_metalq._measure import drafting, eviction, loading, memory, scaling, streaming, training

MODEL = str(fixture("granitemoe"))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def output_of(monkeypatch, capsys):
    def output_of(study, *arguments):
        monkeypatch.setattr(sys, "argv", [study.__name__, *arguments])
        study.main()
        return capsys.readouterr().out

    return output_of


@on_linux
def test_growth_counts_memory_that_is_freed_again():
    size = 200_000_000

    def run():
        held = torch.ones(size, dtype=torch.uint8)
        for _ in range(5):
            held.add_(1)

    assert memory.resident_growth(run) == pytest.approx(size, rel=0.2)
    assert memory.unmapped_growth(run) == pytest.approx(size, rel=0.2)


def test_a_new_process_does_not_start_at_its_parents_peak():
    held = torch.ones(600_000_000, dtype=torch.uint8)
    assert memory.in_new_process(memory.peak_bytes) < memory.peak_bytes() - held.nbytes / 2


def test_eviction_on_a_cycle_that_defeats_recency(output_of, tmp_path):
    torch.save([(0, torch.tensor([[call % 8]])) for call in range(80)], tmp_path / "trace")
    out = output_of(eviction, MODEL, "--trace", str(tmp_path / "trace"))
    assert "1 layers of 8 experts; 80 decoded tokens" in out
    assert re.search(r"least recently used( +0\.0%){4}", out)
    assert re.search(r"Belady's bound +0\.0%( +[1-9]\d\.\d%){3}", out)


def test_scaling_names_what_grows_faster_than_its_work(output_of, monkeypatch):
    monkeypatch.setattr(scaling, "_TOKENS", 1)
    monkeypatch.setattr(scaling, "_EXPERTS", 8)
    monkeypatch.setattr(scaling, "_LEAST_SCRATCH", 2**40)
    seconds = iter([1, 10, 1, 20, 1, 1, 1, 2])
    monkeypatch.setattr(scaling, "seconds_per_call", lambda *_: next(seconds))
    out = output_of(scaling, "--device", "cpu")
    assert re.findall(r"(?m)\w+$", out)[-4:] == ["met", "MISSED", "met", "MISSED"]


def test_loading_a_gguf_file(output_of, monkeypatch):
    monkeypatch.setattr(loading, "in_new_process", lambda measure: measure())
    assert re.search(r"loading +[\d.]+ s.*\npeak +\d+ MB", output_of(loading, MODEL))


@on_linux
def test_packing_while_loading(output_of, tmp_path):
    assert re.search(
        r"s on \d+ threads; peak \d+ MB", output_of(loading, save_tiny_model(tmp_path))
    )


def test_streaming_reads_less_with_a_larger_budget(output_of, monkeypatch, tmp_path):
    monkeypatch.setattr(streaming, "in_new_process", lambda measure: measure())
    monkeypatch.setattr(streaming, "_SHARES", ("50%", "100%"))
    out = output_of(streaming, MODEL, "--rounds", "1", "--json", str(tmp_path / "out"))
    warm = json.loads((tmp_path / "out").read_text())["tokens_per_s"]["warm"]
    assert f"warm cache   {warm:.1f} tokens/s" in out
    half, whole = map(float, re.findall(r"(?m)^ *\d+% +([\d.]+)%", out))
    assert half < whole


def test_drafting_gives_the_same_text_on_each_task(output_of, monkeypatch, tmp_path):
    monkeypatch.setattr(drafting, "_CONTEXT", 20)
    monkeypatch.setattr(drafting, "_NEW_TOKENS", 12)
    monkeypatch.setattr(drafting, "TASKS", {"copy": "a b a b a b"})
    flags = ("--format", "q8_0", "--rounds", "1", "--json", str(tmp_path / "out"))
    output_of(drafting, save_tiny_model(tmp_path / "model"), *flags, "--device", "cpu")
    report = json.loads((tmp_path / "out").read_text())
    assert [step["tokens"] for step in report["steps"]] == [1, 2, 4, 8]
    assert [(task["task"], task["is_same"]) for task in report["tasks"]] == [("copy", True)]


def test_training_counts_the_weights_in_its_peak(output_of, tmp_path):
    flags = ("--shape", "tiny-moe", "--tokens", "24", "--rounds", "1", "--format", "q4_0")
    printed = output_of(training, *flags, "--device", "cpu", "--json", str(tmp_path / "out"))
    assert re.search(r"q4_0 .* ms .*\nbfloat16 .* ms +1.00x", printed)
    packed, usual = json.loads((tmp_path / "out").read_text())["results"]
    assert packed["peak_bytes"] > packed["weight_bytes"] < usual["weight_bytes"] / 2
