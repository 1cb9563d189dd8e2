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
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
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


@pytest.mark.slow
def test_lora(run, folder, tmp_path):
    chats = (EXAMPLES / "lighthouse.jsonl").read_text().splitlines()[:60]
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    printed = run("lora.py", folder, tmp_path / "chats.jsonl", tmp_path / "tuned.gguf")
    base, adapter, file = map(float, re.findall(r"held-out loss .*: (\S+)", printed))
    assert base - file > 0.9 * (base - adapter) > 0
    assert (tmp_path / "tuned.gguf").is_file()
