"""Each example, on a tiny model."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.models import save_tiny_model, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, model):
        monkeypatch.setattr(sys, "argv", [name, str(model)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_mixture_of_experts(run, tmp_path):
    save_tiny_model(tmp_path)
    tiny_model("granitemoe", vocab_size=49152, num_local_experts=4).save_pretrained(tmp_path)
    printed = run("mixture_of_experts.py", tmp_path)
    assert re.search(r"(?s)experts=4, gate_up_proj=q\d.*The sky is blue because.", printed)


@pytest.mark.slow
def test_compile_model(run, folder):
    eager, compiled = (line.split(": ", 1) for line in run("compile_model.py", folder).splitlines())
    assert (eager[0], compiled[0], eager[1]) == ("recorded", "compiled", compiled[1])


def test_lora(run, folder):
    printed = run("lora.py", folder)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0]
    assert "15 of 15 matrices packed" in printed
