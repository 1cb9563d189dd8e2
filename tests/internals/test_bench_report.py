"""`bench all` at small sizes, on a scripted clock: its report, and what survives a mishap."""

import json
import sys
from xml.etree import ElementTree

import pytest
import torch

from tests.support.command import run
from torch_metalq._measure import kernels, suite
from torch_metalq._measure.kernels import MoeShape, Setup, bench_linear

pytestmark = pytest.mark.slow

ALL = ("bench", "all", "--device", "cpu", "--rotate-mb", "1")
KINDS = ["read_rate", "tokens", "formats", "large", "moe", "kv_read", "kv_attention"]
PICTURES = ["bandwidth-by-format.svg", "speedup-by-tokens.svg"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Every timing makes its first call. Ours takes 1 ms a token, and torch's linear 2 ms."""

    def seconds_per_call(calls, device):
        call = calls[0]
        call()
        if getattr(call, "func", None) is torch.nn.functional.linear:
            return 2e-3
        return 1e-3 * (len(call.args[0]) if getattr(call, "args", None) else 1)

    sizes = suite.Sizes(
        [(32, 256)],
        [1, 4],
        ["q4_0"],
        ["q4_k", "bf16"],
        (64, 256),
        MoeShape(4, 256, 256, 2),
        [1],
        [8],
    )
    monkeypatch.setattr(suite, "CPU", sizes)
    monkeypatch.setattr(kernels, "read_rate", lambda *_: 1e12)
    monkeypatch.setattr(kernels, "seconds_per_call", seconds_per_call)


def saved(folder):
    report = json.loads((folder / "report.json").read_text())
    return {part["kind"]: part for part in report["parts"]}, (folder / "report.md").read_text()


def test_the_report_and_its_pictures(capsys, tmp_path):
    status, out, err = run(capsys, *ALL, "--plot", "--output", str(tmp_path))
    assert (status, out.strip()) == (0, str(tmp_path / "report.md")), err
    assert "[7/7]" in err
    found, text = saved(tmp_path)
    assert list(found) == KINDS
    assert all(part["status"] == "done" and part["results"] for part in found.values())
    assert "torch-metalq bench all --plot --rotate-mb 1 --device cpu\n" in text
    assert f"- torch: {torch.__version__}\n" in text
    assert "| 32x256 | 4 | metalq q4_0 | float32 | 4000.0 | 0.0 | 0% | 0.50x |" in text
    assert "slower in 1 of 2 cases, at worst 0.50x" in text
    for name, label in zip(PICTURES, ("best read rate, 1,000 GB/s", "q4_0, float32"), strict=True):
        assert f"]({name})" in text
        assert label in ElementTree.parse(tmp_path / name).getroot().itertext()
        assert (tmp_path / name).stat().st_size < 50_000


def test_pictures_can_be_drawn_later_and_elsewhere(capsys, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        status, _, err = run(capsys, *ALL, "--plot", "--output", str(first))
        assert status == 1
        assert "pip install -U matplotlib" in err
        assert not first.exists()
        assert run(capsys, *ALL, "--output", str(first))[0] == 0
    again = ("bench", "all", "--from", str(first), "--plot", "--output", str(second))
    assert run(capsys, *again)[0] == 0
    assert sorted(path.name for path in second.glob("*.svg")) == PICTURES
    assert saved(second)[0] == saved(first)[0]


@pytest.mark.parametrize(
    ("error", "status", "outcome", "later"),
    [
        (RuntimeError("no room"), 1, "failed", "done"),
        (KeyboardInterrupt(), 130, "interrupted", "not run"),
    ],
)
def test_a_mishap_loses_only_its_part(capsys, tmp_path, monkeypatch, error, status, outcome, later):
    on_disk = []

    def fail(*_):
        on_disk.append(saved(tmp_path)[0]["large"]["status"])
        raise error

    monkeypatch.setattr(suite, "bench_moe", fail)
    assert run(capsys, *ALL, "--output", str(tmp_path))[0] == status
    found, text = saved(tmp_path)
    assert [part["status"] for part in found.values()] == [*["done"] * 4, outcome, later, later]
    assert f"**{outcome.capitalize()}.**" in text
    assert str(error) in text
    assert on_disk == ["done"]


def test_a_model_is_the_last_part(capsys, tmp_path):
    model = ("--shape", "tiny", "--format", "q8_0", "--contenders", "eager", "--rounds", "1")
    workload = ("--prompt-tokens", "4", "--new-tokens", "2")
    status, _, err = run(capsys, *ALL, *model, *workload, "--output", str(tmp_path))
    assert status == 0, err
    found, text = saved(tmp_path)
    assert list(found) == [*KINDS, "model"]
    assert "| eager | q8_0 |" in text


def test_each_type_of_activation_is_set_against_one_baseline():
    dtypes, cpu = [torch.float16, torch.bfloat16], torch.device("cpu")
    results = bench_linear(Setup(cpu, dtypes, 1), (8, 32), [1], ["q4_0"])
    assert [(r["kernel"], r["dtype"], r["speedup_over_bf16"]) for r in results] == [
        ("torch bf16", "bfloat16", 1),
        ("torch float32", "float32", 1),
        ("metalq q4_0", "float16", 2),
        ("metalq q4_0", "bfloat16", 2),
    ]
