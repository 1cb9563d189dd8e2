"""`torch-metalq eval`, and the importance flags that it shares with `generate`."""

import json
import re
import sys

import pytest

from tests.support import imatrix
from tests.support.command import run
from tests.support.models import real_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    imatrix.model_of("granitemoe").save_pretrained(folder)
    real_tokenizer().save_pretrained(folder)
    (folder / "text").write_text(imatrix.TEXT, encoding="utf-16")
    (folder / "other").write_text(imatrix.TEXT * 6)
    (folder / "empty").touch()
    return folder


@pytest.fixture
def evaluate(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda flags: run(capsys, "eval", ".", "--text", "text", *flags.split())


def test_the_table_the_json_and_the_plot(evaluate, tmp_path):
    flags = "--format Q4_0 q8_0 q4_k_m q4_0 --window-tokens 40"
    status, out, err = evaluate(f"{flags} --json --plot {tmp_path}/plot.svg")
    assert (status, "Scoring q8_0: 100%" in err) == (0, True)
    report = json.loads(out)
    exact, (q4_0, q8_0, recipe) = report["float"], report["results"]
    assert (report["windows"], exact["mean_kl"], exact["bits_per_weight"]) == (2, 0, 32)
    assert 0 < q8_0["mean_kl"] < recipe["mean_kl"] < q4_0["mean_kl"]
    assert q4_0["bits_per_weight"] == pytest.approx(4.5, abs=0.03)
    assert q4_0["bytes"] / exact["bytes"] == pytest.approx(q4_0["bits_per_weight"] / 32)
    assert (q4_0["notes"], recipe["notes"]) == (
        [],
        ["13 matrices in another format, to fit the width"],
    )
    assert "q4_k_m" in (tmp_path / "plot.svg").read_text()

    row = rf"q4_0 +[\d.]+ kB +4\.5\d +{q4_0['perplexity']:.2f} +{q4_0['mean_kl']:.4f} +[\d.]+%\n"
    assert re.search(row, evaluate("--format q4_0 --window-tokens 40")[1])


def test_kv_bits_adds_a_row_for_each_cache(evaluate, tmp_path, monkeypatch):
    status, _, err = evaluate("--kv-bits 8,4")
    assert (status, "multiple of 16, up to 256, or is 512; got 8" in err, "Running" in err) == (
        1,
        True,
        False,
    )

    imatrix.model_of("llama", head_dim=32).save_pretrained(tmp_path)
    real_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(imatrix.TEXT)
    monkeypatch.chdir(tmp_path)
    # Windows no longer than the prompt, which must attend through the codes too.
    flags = "--window-tokens 30 --windows 1 --kv-bits"
    report = json.loads(evaluate(f"{flags} 8 8,4 4 --json")[1])
    rows = report["results"]
    assert [(r["format"], r["kv_bits"]) for r in rows] == [
        ("float32", bits) for bits in ([8, 8], [8, 4], [4, 4])
    ]
    assert 0 == report["float"]["mean_kl"] < rows[0]["mean_kl"] < rows[1]["mean_kl"]
    assert rows[1]["mean_kl"] != rows[2]["mean_kl"]
    out = evaluate(f"{flags} 8,4 --format q8_0")[1]
    labels = [line.split("  ")[0] for line in out.splitlines()[2:]]
    assert labels == ["float32", "float32, KV 8,4", "q8_0", "q8_0, KV 8,4"]


def test_both_kinds_of_importance_reach_both_commands(evaluate, capsys):
    def divergence(flags):
        out = evaluate(f"--format q4_0 --window-tokens 40 --windows 1 --json {flags}")[1]
        return json.loads(out)["results"][0]["mean_kl"]

    sources = ["--calibrate other", f"--imatrix {imatrix.FOLDER}/granitemoe.gguf"]
    assert len({divergence(flags) for flags in ["", *sources]}) == 3

    generate = ["generate", ".", "Hi", "--max-new-tokens", "1"]
    status, _, err = run(capsys, *generate, "--calibrate", "other")
    assert (status, "Calibrating: 100%" in err, "q4_k_m weights" in err) == (0, True, True)
    assert "left in float" not in err
    status, _, err = run(capsys, *generate, "--imatrix", str(imatrix.FOLDER / "llama.gguf"))
    assert (status, "match no matrix: blk.0.ffn_down.weight" in err) == (0, True)


@pytest.mark.parametrize(
    ("flags", "message", "loads"),
    [
        ("--text empty", "empty is empty", False),
        ("--text absent", "No such file or directory: 'absent'", False),
        ("--text model.safetensors", "model.safetensors is a binary file", False),
        ("--calibrate empty", "empty is empty", False),
        ("--imatrix text", "text is not an imatrix file", False),
        ("--imatrix text --calibrate text", "not allowed with", False),
        ("--format q4_k_l", "recipes are iq2_m", False),
        ("--window-tokens 1", "a whole number above 1", False),
        ("--kv-bits 8,2", "expected 4 or 8", False),
        ("--plot plot", "end it in .png", False),
        ("--plot absent/plot.png", "there is no folder absent", False),
        ("--text text", "text: the text is too short: it has 101 tokens", True),
        ("--text other --calibrate text", "text: the text is too short", True),
    ],
)
def test_bad_input_gets_one_clear_error(evaluate, flags, message, loads):
    status, out, err = evaluate(flags)
    assert (status != 0, out, "Loading" in err) == (True, "", loads)
    assert message in err


def test_a_missing_matplotlib_is_reported_before_any_work(evaluate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    status, _, err = evaluate("--plot plot.png")
    assert (status, "Loading" in err) == (1, False)
    assert "pip install -U matplotlib" in err
