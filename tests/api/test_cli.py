import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.command import run
from tests.support.models import SMOLLM2, save_tiny_model, tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("modèle à moi"))


@pytest.mark.slow
def test_the_readmes_command():
    command = [sys.executable, "-m", "torch_metalq", "generate", SMOLLM2, "Why is the sky blue?"]
    flags = ["--format", "q8_0", "--max-new-tokens", "40"]
    result = subprocess.run(command + flags, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # The third token is a tie within rounding.
    assert re.match(r"The sky (is |appears )?blue.*(scatter|light)", result.stdout, re.DOTALL)
    for line in (
        "(?s)Quantising to q8_0 as the weights load.*100%",
        "backend: (cpu|cuda|metal) ",
        # The float model is float32 on the CPU, and bfloat16 on a GPU.
        r"memory: +(538\.1|269\.0) MB -> 143\.0 MB",
        r"prefill: [\d.]+ tokens/s \(36 tokens\)",
        r"decode: +[\d.]+ tokens/s \(38 tokens\)",
    ):
        assert re.search(line, result.stderr), result.stderr


def test_sampling_flags(tiny, capsys):
    def answer(*flags):
        status, out, _ = run(capsys, "generate", tiny, "Hi", "--max-new-tokens", "8", *flags)
        assert status == 0
        return out

    greedy = answer()
    assert answer("--temperature", "0", "--top-p", "0.5") == greedy == answer("--top-k", "1")
    assert answer("--repetition-penalty", "9") != greedy
    sampled = [answer("--temperature", "1", "--min-p", "0.01", "--seed", s) for s in "112"]
    assert greedy != sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize("draft", ["lookup", "LOOKUP", "itself"])
def test_a_draft_keeps_the_answer_and_shows_its_acceptance(tiny, capsys, draft, always_drafting):
    command = ["generate", tiny, "Hi " * 20, "--max-new-tokens", "30", "--device", "cpu"]
    status, out, err = run(capsys, *command, "--draft", tiny if draft == "itself" else draft)
    assert (status, out) == run(capsys, *command)[:2]
    assert re.search(r"drafts:  \d+ of \d+ accepted \(\d+%\)", err), err


def test_a_draft_model_that_cannot_serve_is_refused(tiny, capsys, tmp_path):
    status, _, err = run(capsys, "generate", tiny, "Hi", "--draft", str(tmp_path / "none"))
    assert status != 0
    assert "there is no file or folder" in err
    other = save_tiny_model(tmp_path)
    tiny_model(vocab_size=352).save_pretrained(other)
    status, _, err = run(capsys, "generate", tiny, "Hi", "--draft", other)
    assert status != 0
    assert "has a vocabulary of 352 tokens" in err


def test_dtype_and_report(tiny, capsys):
    flags = ["--format", "Q4_0", "--dtype", "bf16", "--report", "--max-new-tokens", "1"]
    status, _, err = run(capsys, "generate", tiny, "Hi", "--device", "cpu", *flags)
    assert status == 0
    assert "backend: cpu (cpu, q4_0 weights, bfloat16 activations)" in err
    assert "model.layers.1.mlp.down_proj" in err
    assert "decode:  not measured" in err


def test_generate_fuses_unless_told_not_to(tiny, capsys, monkeypatch):
    # A recorded step is fused in either case.
    monkeypatch.setenv("TORCH_METALQ_RECORD", "0")

    def answer(*flags):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            status, out, _ = run(capsys, "generate", tiny, "Hi", "--max-new-tokens", "4", *flags)
        return status, out, any(e.name == "metalq::gated_linear" for e in profile.events())

    status, out, is_fused = answer()
    assert (status, is_fused) == (0, True)
    assert answer("--no-fuse") == (0, out, False)


def test_but_one_answer_that_is_replayed_does_not_wait_for_that(
    tiny, capsys, tmp_path, monkeypatch
):
    # The suite has this prompt replayed, and so fused.
    monkeypatch.undo()
    # As most models' does, this one leaves use_cache unset.
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert (
            run(capsys, "generate", str(folder), "Hi", "--max-new-tokens", "1", "--device", "cpu")[
                0
            ]
            == 0
        )
    names = {event.name for event in profile.events()}
    assert ("metalq::linear" in names, "metalq::gated_linear" in names) == (True, False)


def test_a_chat_replays_its_steps_with_or_without_the_compile_flag(tiny, capsys, monkeypatch):
    def chat(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd then?\n/clear\nWhy?"))
        status, out, err = run(capsys, "generate", tiny, "--max-new-tokens", "4", *flags)
        assert status == 0, err
        return (out, re.findall(r"\((\d+) tokens\)", err)), err

    monkeypatch.setattr(torch, "compile", None)
    replayed, err = chat("--report")
    assert re.search(r"recorded +yes\nlaunches a token +\d+\nleftovers +none", err)
    assert chat("--compile")[0] == replayed
    monkeypatch.setenv("TORCH_METALQ_RECORD", "0")
    eager, err = chat()
    assert (eager, "not recorded, because TORCH_METALQ_RECORD is 0" in err) == (replayed, True)


def test_a_chat_outlives_a_message_that_is_too_long(tiny, capsys, monkeypatch):
    lines = ["Hi", "", "word " * 200, "/clear", "Hi", "/exit", "unread"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    status, out, err = run(capsys, "generate", tiny, "--max-new-tokens", "4")
    assert (status, err.count("prefill:")) == (0, 2)
    assert "context of 128; /clear starts again" in err
    assert out[: len(out) // 2] == out[len(out) // 2 :]


def test_a_model_without_a_chat_template_continues_the_text(tmp_path, capsys):
    folder = save_tiny_model(tmp_path, template=False)
    status, _, err = run(capsys, "generate", folder, "Once upon", "--max-new-tokens", "3")
    assert status == 0
    assert "no chat template" in err
    assert re.search(r"prefill: .* \(2 tokens\)", err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "m", "Hi", "--format", "q3"], "known formats are q4_0"),
        (["generate", "m", "Hi", "--dtype", "int8"], "not float32, float16 or bfloat16"),
        (["generate", "m", "Hi", "--device", "cuda:99"], "'cuda:99' is not available"),
        (["generate", "m", "Hi", "--top-p", "2"], "a number from 0 to 1"),
        (["generate", "m", "Hi", "--temperature", "nan"], "a number from 0 up"),
        (["generate", "m", "Hi", "--max-new-tokens", "0"], "a whole number above 0"),
        (["generate", "m", " "], "the prompt is empty"),
        (["generate", "./nowhere", "Hi"], "there is no file or folder ./nowhere"),
        (["generate", __file__, "Hi"], "not a GGUF file"),
        (["generate", str(Path(__file__).parent), "Hi"], "config.json"),
        (["bench", "linear", "--shape", "64"], "expected ROWSxK"),
        (["bench", "linear", "--shape", "64x100"], "multiple of 32, got 100"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_gets_one_clear_error(arguments, message, capsys):
    status, out, err = run(capsys, *arguments)
    assert (status != 0, out) == (True, "")
    assert message in err


def test_bench_linear(capsys):
    command = ["bench", "linear", "--shape", "256x512", "--format", "q4_0", "--rotate-mb", "1"]
    command += ["--device", "cpu"]
    kernels = ("torch bf16", "torch float32", "torch int4", "metalq q4_0")
    status, out, _ = run(capsys, *command, "--tokens", "1", "9", "--json")
    report = json.loads(out)
    assert status == 0
    assert [(result["tokens"], result["kernel"]) for result in report["results"]] == [
        (tokens, name) for tokens in (1, 9) for name in kernels
    ]
    baseline, _, _, ours = report["results"][:4]
    microseconds, rate = ours["microseconds"], ours["gb_per_s"]
    assert rate == pytest.approx(256 * 288 / microseconds / 1e3)
    assert ours["share_of_read_rate"] == pytest.approx(rate / report["read_gb_per_s"])
    assert ours["speedup_over_bf16"] == pytest.approx(baseline["microseconds"] / microseconds)
    assert re.search(r"256x512 +1 +metalq q4_0", run(capsys, *command)[1])


def test_bench_moe(capsys):
    command = ["bench", "moe", "--experts", "4", "--hidden", "64", "--intermediate", "32"]
    command += ["--device", "cpu", "--rotate-mb", "1", "--tokens", "5"]
    status, out, _ = run(capsys, *command, "--top-k", "4", "--json")
    theirs, bare, ours = json.loads(out)["results"]
    assert (status, bare["kernel"], ours["kernel"]) == (0, "_grouped_mm alone", "metalq q4_0")
    microseconds = ours["microseconds"]
    assert ours["gb_per_s"] == pytest.approx(4 * 3 * 64 * 18 / microseconds / 1e3)
    assert ours["speedup_over_transformers"] == pytest.approx(theirs["microseconds"] / microseconds)
    assert re.search(r"5 +transformers bf16", run(capsys, *command, "--top-k", "2")[1])
    assert "there are only 4 experts" in run(capsys, *command)[2]


def test_the_example_runs(tiny, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "quantize_and_generate.py"
    monkeypatch.setattr(sys, "argv", [example.name, tiny])
    runpy.run_path(str(example), run_name="__main__")
    assert "15 of 15 matrices packed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "."], "holds a report already"),
        (["--from", "."], "is not a report of `bench all`: it lacks 'report_version'"),
        (["--from", ".", "--quick"], "times nothing"),
        (["--format", "q4_0"], "--format is for the model benchmark"),
        (["absent.gguf"], "absent.gguf"),
    ],
)
def test_mistakes_in_bench_all_show_before_any_timing(
    capsys, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.json").write_text("{}")
    status, _, err = run(capsys, "bench", "all", *flags)
    assert status == 1
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
