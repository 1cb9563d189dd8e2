"""The package works once installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.models import SMOLLM2
from tests.support.serving import NAME, WEATHER, chat_tokenizer, save_chat_model, serving
from tests.support.tools import require_tool
from torch_metalq._base.settings import cache_dir

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
_LOADING = """
import sys, torch_metalq as mq
print(mq.__path__[0])
for model, _ in (mq.load(sys.argv[1], "q8_0"), mq.load(sys.argv[2])):
    print(model.model.layers[0].mlp.up_proj.format)
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def repository(tmp_path):
    """The working tree as a fresh git repository, so that uncommitted work is tested too."""
    git, copy = require_tool("git"), tmp_path / "repository"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so")
    shutil.copytree(ROOT, copy, ignore=ignored)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        run(git, *arguments, cwd=copy)
    return copy


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def keep_models_in(folder, monkeypatch):
    """A cache of its own for models, which borrows the native builds."""
    folder.mkdir()
    (builds := cache_dir() / "native").mkdir(parents=True, exist_ok=True)
    (folder / "native").symlink_to(builds)
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(folder))
    monkeypatch.delenv("TORCH_METALQ_MODEL_CACHE")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_run_from_an_install(source, repository, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    if source == "wheel":
        # By way of the source distribution, in an isolated environment that has no torch.
        run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*-py3-none-any.whl")
    else:
        requirement = f"git+{repository.as_uri()}"
    venv = tmp_path / "a venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    run(*pip, "install", "--no-deps", requirement, cwd=tmp_path)
    shutil.rmtree(repository)
    # Borrows the dependencies. A folder named in a .pth file does not bring its editable installs.
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib") + os.linesep)

    for folder in ("shaders", "csrc"):
        assert files_in(site / "torch_metalq" / f"_{folder}") == files_in(ROOT / folder)
    program = venv / "bin" / "torch-metalq"
    command = [program, "generate", SMOLLM2, "Why is the sky blue?", "--format", "q8_0"]
    keep_models_in(tmp_path / "cache", monkeypatch)
    result = run(*command, "--max-new-tokens", "12", cwd=tmp_path)
    assert "blue" in result.stdout
    assert "backend: reference" not in result.stderr
    assert "plain rounding" not in result.stderr
    assert f"{SMOLLM2}  q8_0" in run(program, "cache", cwd=tmp_path).stdout

    awq = ROOT / "tests" / "fixtures" / "foreign" / "awq"
    folder = shutil.copytree(awq, tmp_path / "awq")
    chat_tokenizer().save_pretrained(folder)
    result = run(venv / "bin" / "python", "-c", _LOADING, SMOLLM2, folder, cwd=tmp_path)
    assert result.stdout.splitlines() == [str(site / "torch_metalq"), "q8_0", "q5_0"]
    assert "Quantising" not in result.stderr

    with serving(save_chat_model(tmp_path / "chat.gguf"), program=[program]) as (client, _):
        messages, tools = (
            [{"role": "user", "content": "Hi"}],
            [{"type": "function", "function": WEATHER}],
        )
        reply = client.chat.completions.create(model=NAME, messages=messages, tools=tools)
    assert reply.choices[0].message.tool_calls[0].function.name == "weather"
