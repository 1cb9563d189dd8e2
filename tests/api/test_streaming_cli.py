"""`--expert-budget`."""

import json
import re

import pytest

from tests.support.command import main
from tests.support.gguf_fixtures import fixture
from tests.support.models import tiny_model

MODEL = str(fixture("granitemoe"))
GENERATE = ["generate", MODEL, "the light", "--max-new-tokens", "4", "--temperature", "0"]
BENCH = ["bench", "model", MODEL, "--prompt-tokens", "4", "--new-tokens", "2", "--rounds", "1"]


def test_generate_gives_the_same_answer_and_reports(capsys):
    assert main(GENERATE) == 0
    expected = capsys.readouterr()
    assert "hit rate" not in expected.err
    assert main([*GENERATE, "--expert-budget", "50%", "--report"]) == 0
    found = capsys.readouterr()
    assert found.out == expected.out
    assert re.search(
        r"experts: 65.5 kB of 131.1 kB in memory, [\d.]+% hit rate, .* read", found.err
    )
    assert "experts.down_proj" in found.err


@pytest.mark.slow
def test_bench_model_reports_the_hit_rate(capsys):
    assert main([*BENCH, "--expert-budget", "40kb", "--contenders", "eager", "fused"]) == 0
    assert re.search(r"hit rate +read", capsys.readouterr().out)
    assert main([*BENCH, "--expert-budget", "100%", "--contenders", "eager", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert (result["hit_rate"], result["bytes_read"]) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*GENERATE, "--expert-budget", "1kb"], "the minimum is 32768 bytes"),
        ([*GENERATE, "--expert-budget", "1G", "--format", "q4_0"], "cannot go with --format"),
        ([*BENCH, "--expert-budget", "1G", "--contenders", "float"], "cannot keep to an expert"),
        (["bench", "model", "--shape", "tiny-moe", "--expert-budget", "1G"], "with --shape"),
    ],
)
def test_what_cannot_work_is_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_float_model_must_be_packed_first(tmp_path, capsys):
    tiny_model("granitemoe").save_pretrained(tmp_path)
    assert main(["generate", str(tmp_path), "hello", "--expert-budget", "1G"]) == 1
    assert "save this model once with `torch-metalq quantize`" in capsys.readouterr().err


def test_a_budget_that_makes_no_sense_is_a_usage_error(capsys):
    with pytest.raises(SystemExit):
        main([*GENERATE, "--expert-budget", "plenty"])
    assert "such as 4GB" in capsys.readouterr().err
