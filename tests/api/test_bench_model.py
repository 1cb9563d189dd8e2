"""`bench model`: its contenders and its arithmetic. Speeds are never judged."""

import json
import re
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.support.command import run
from tests.support.models import save_tiny_model
from tests.support.tools import missing

pytestmark = pytest.mark.slow

SHORT = ("--prompt-tokens", "8", "--new-tokens", "3", "--rounds", "2", "--device", "cpu")
SHORT += ("--rotate-mb", "1")
TINY = ("bench", "model", "--shape", "tiny", "--format", "q4_0", *SHORT)


def test_contenders_take_turns_and_are_reported(capsys):
    command = (*TINY, "--contenders", "eager", "fused", "float")
    status, out, err = run(capsys, *command, "--json")
    eager, fused, floating = json.loads(out)["results"]
    assert status == 0
    assert re.findall(r"round \d: (\w+)", err) == 2 * ["eager", "fused", "float"]
    assert (fused["weights"], floating["weights"]) == ("q4_0", "float32")
    matrices, norms = 320 * 64 + 2 * 64 * (2 * 96 + 3 * 96), 5 * 64 * 4
    for result, size in ((fused, matrices * 18 // 32 + norms), (floating, matrices * 4 + norms)):
        assert result["gb_per_s"] == pytest.approx(result["decode_tokens_per_s"] * size / 1e9)
        share = result["gb_per_s"] / json.loads(out)["read_gb_per_s"]
        assert result["share_of_read_rate"] == pytest.approx(share)
        assert result["peak_bytes"] > size
    assert 2 * 4 < fused["launches_per_token"] < eager["launches_per_token"]
    assert re.search(r"float +float32 +[\d.]+ +[\d.]+ +1\.00x", run(capsys, *command)[1])


def test_a_real_model_in_two_formats(tmp_path, capsys):
    command = ("bench", "model", save_tiny_model(tmp_path), *SHORT, "--json")
    _, out, _ = run(capsys, *command, "--format", "q4_0", "q8_0", "--contenders", "fused", "float")
    assert [r["weights"] for r in json.loads(out)["results"]] == ["q4_0", "q8_0", "float32"]


def test_a_failed_compile_spares_the_others(capsys, monkeypatch):
    def fail(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no such kernel")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    status, out, err = run(capsys, *TINY, "--contenders", "compiled", "fused")
    assert (status, "no such kernel" in err) == (1, True)
    assert re.findall(r"(?m)^(\w+) +q4_0", out) == ["fused"]


@pytest.mark.parametrize(("name", "module"), [("llama.cpp", "llama_cpp"), ("mlx", "mlx_lm")])
@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
def test_another_engine(name, module, shape, capsys):
    if find_spec(module) is None:
        missing(module)
    status, out, _ = run(capsys, *TINY, "--shape", shape, "--contenders", name, "--json")
    (result,) = json.loads(out)["results"]
    assert (status, result["contender"], len(result["decode_rounds"])) == (0, name, 2)


def test_the_report_has_the_checks_and_then_the_speeds(capsys, monkeypatch):
    if find_spec("llama_cpp") is None:
        missing("llama_cpp")
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    status, out, err = run(capsys, "report", "--shape", "tiny", "--device", "cpu")
    checks, speeds = out.split("Every check passed.")
    assert (status, "backend: cpu" in checks, "mlx is left out" in err) == (0, True, True)
    assert re.findall(r"(?m)^(\S+) +q4_k_m .*x .*\d% ", speeds) == ["plain", "llama.cpp"]


def test_the_report_refuses_a_missing_model_before_the_checks(capsys):
    status, out, err = run(capsys, "report", "./nowhere")
    assert (status, out, "there is no file or folder" in err) == (1, "", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "model --shape is required"),
        (["m", "--shape", "tiny"], "not allowed with"),
        (["--shape", "huge"], "llama-3-8b"),
        (["m", "--layers", "2"], "cannot change a real model"),
        (["./nowhere"], "there is no file or folder"),
        (["--shape", "tiny", "--prompt-tokens", "9000"], "context is 8192"),
        (["--shape", "tiny", "--contenders", "mlx"], "mlx-lm is not installed"),
    ],
)
def test_bad_input_gets_one_clear_error(arguments, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    status, out, err = run(capsys, "bench", "model", *arguments)
    assert (status != 0, out) == (True, "")
    assert message in err
