"""Text from a file stays text wherever it is written, and a user's text may be in any encoding."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_metalq as mq
from tests.support.command import run
from tests.support.gguf_fixtures import altered, fixture, tensor_source
from tests.support.models import save_tiny_model

CODES = "\x1b]0;t\x07\x9b\r\u202e"
SHOWN = r"\x1b]0;t\x07\x9b\r\u202e"
SHORT = ("--max-new-tokens", "2")
REPORT = Path(__file__).parents[1] / "fixtures" / "release_25ea442" / "bench" / "report.json"


def with_template(folder, template):
    return str(altered("llama", folder / "a.gguf", {"tokenizer.chat_template": template}))


def svg_texts(path):
    return ["".join(e.itertext()) for e in ElementTree.parse(path).iterfind(".//{*}text")]


def test_an_error_line_and_its_traceback(tmp_path, capsys, monkeypatch):
    path = with_template(tmp_path, "{{ raise_exception('" + SHOWN + "') }}")
    status, _, err = run(capsys, "generate", path, "Hi")
    assert (status, SHOWN in err) == (1, True)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(Exception, match="]0;t") as raised:
        run(capsys, "--traceback", "generate", path, "Hi")
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert SHOWN in capsys.readouterr().err.partition("Traceback")[2]


def test_a_file_name_among_bad_arguments(capsys):
    assert SHOWN in run(capsys, "inspect", "a", CODES)[2]


def test_names_in_the_librarys_errors_and_reports(tmp_path):
    path = altered("llama", tmp_path / "a.gguf", add=[tensor_source(f"{CODES}\n", torch.ones(1))])
    with pytest.raises(ValueError, match="nothing in the model takes") as raised:
        mq.load_gguf(path)
    assert rf"{SHOWN}\n" in str(raised.value)
    report = mq.quantize_model(torch.nn.ModuleDict({CODES: torch.nn.Linear(32, 32)}), "q8_0")
    assert SHOWN in repr(report)


def test_an_answer_keeps_its_script_and_loses_its_codes(capsys, monkeypatch):
    prose = "\u0645\u06cc\u200c\u062e \U0001f469\u200d\U0001f467\u3000\xa0\t\r\n"
    decode = "transformers.PreTrainedTokenizerFast.decode"
    monkeypatch.setattr(decode, lambda *_, **__: f"{CODES}{prose}")
    _, out, _ = run(capsys, "generate", str(fixture("llama")), "Hi", "--max-new-tokens", "1")
    assert out == f"{SHOWN}{prose}\n"


def test_another_librarys_log_in_an_ascii_locale(tmp_path):
    folder = Path(save_tiny_model(tmp_path))
    file = folder / "model.safetensors"
    save_file(load_file(file) | {f"\u5149{CODES}": torch.ones(1)}, file, {"format": "pt"})
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "torch_metalq", "generate", folder, "\u5149".encode(), *SHORT]
    result = subprocess.run(command, capture_output=True, env=os.environ | locale)
    assert result.returncode == 0, result.stderr
    assert rf"\u5149{SHOWN}".encode() in result.stderr
    assert b"Windows-1252" not in result.stderr


def test_a_stored_report_in_markdown_and_pictures(tmp_path, capsys):
    odd = f"$\\no$ <b>|[a](b){CODES}\udcff\n# x"
    report = json.loads(REPORT.read_bytes())
    report["machine"]["device"], report["command"] = odd, f"```\n{odd}"
    for part in report["parts"]:
        part.update(title=odd, status="failed", errors=[odd])
        for row in part["results"]:
            row["kernel"] = row.get("kernel", "").replace("q4_0", "$\\no$|\x1b")
    (tmp_path / "report.json").write_text(json.dumps(report))
    status, _, err = run(capsys, "bench", "all", "--from", str(tmp_path), "--plot")
    assert status == 0, err
    lines = (tmp_path / "report.md").read_bytes().decode().split("\n")
    assert all(line.isprintable() and line != "# x" for line in lines)
    assert lines[0].startswith(r"# torch-metalq on \$\\no\$ \<b\>\|\[a\](b)\\x1b")
    assert (lines[2], lines[4]) == ("~~~sh", "~~~")
    assert any(r"| metalq \$\\no\$\|\\x1b |" in line for line in lines)
    assert r"$\no$|\x1b" in svg_texts(tmp_path / "bandwidth-by-format.svg")


@pytest.mark.filterwarnings("ignore:.*layout")
def test_a_models_name_in_the_table_and_picture_of_eval(tmp_path, capsys):
    source, name = save_tiny_model(tmp_path / "float"), "$\\no$\x1b\udce9.gguf"
    assert run(capsys, "quantize", source, str(tmp_path / name))[0] == 0
    (tmp_path / "text").write_text("The rays of light. " * 20)
    flags = ["--text", str(tmp_path / "text"), "--window-tokens", "8", "--windows", "1"]
    flags += ["--reference", source, "--plot", str(tmp_path / "a.svg")]
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        status, out, err = run(capsys, "eval", str(tmp_path / name), *flags)
    assert status == 0, err
    shown = r"$\no$\x1b\udce9.gguf"
    assert all(shown in where for where in (out, err, svg_texts(tmp_path / "a.svg")))


@pytest.mark.parametrize("given", ["caf\xe9", "caf\udce9", "caf\udcc3\udca9"])
def test_prompts_in_any_encoding_reach_the_model(given, tmp_path, capsys):
    path = with_template(tmp_path, "{{ raise_exception(messages | join('+', 'content')) }}")
    err = run(capsys, "generate", path, "--system", given, given)[2]
    assert "caf\xe9+" in err
    assert ("Windows-1252" in err) == (given == "caf\udce9")
    assert run(capsys, "generate", path, given)[2].endswith(": caf\xe9\n")


def test_a_chat_outlives_bytes_that_are_not_text(capsys, monkeypatch):
    lines = [b"\xef\xbb\xbfcaf\xc3\xa9\r", b"\x81", "Hi".encode("utf-16"), b"caf\xe9"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\n".join(lines)), "utf-8"))
    status, out, err = run(capsys, "generate", str(fixture("llama")), *SHORT)
    assert (status, err.count("prefill:"), err.count("; give it as UTF-8")) == (0, 2, 2)
    assert out[: len(out) // 2] == out[len(out) // 2 :]


def test_closed_streams(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "standard input is closed" in run(capsys, "generate", "m")[2]
    monkeypatch.setattr(sys, "stdout", None)
    assert run(capsys, "inspect", str(fixture("llama")))[0] == 0


def test_a_system_prompt_that_the_template_drops(tmp_path, capsys):
    def warns(template):
        path = with_template(tmp_path, template)
        return (
            "ignores the system" in run(capsys, "generate", path, "a", "--system", "b", *SHORT)[2]
        )

    assert warns("{{ messages[-1].content }}")
    assert not warns("{{ messages | join(' ', 'content') }}")


@pytest.mark.skipif(sys.platform == "darwin", reason="its file systems take only UTF-8 names")
def test_a_folder_whose_name_is_not_utf8(tmp_path, capsys):
    source, folder = save_tiny_model(tmp_path / "float"), str(tmp_path / "caf\udce9")
    results = [run(capsys, "quantize", source, f"{folder}2")]
    shutil.copytree(source, folder)
    results += [run(capsys, "inspect", folder), run(capsys, "generate", folder, "Hi", *SHORT)]
    for status, _, err in results:
        assert status == 0 or re.search(r"error: .*caf.* is not valid UTF-8", err), err
