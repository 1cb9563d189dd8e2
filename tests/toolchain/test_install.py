"""The package works once installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.models import SMOLLM2
from tests.support.tools import require_tool

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_generate_runs_from_an_install(source, repository, tmp_path):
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
    command = [venv / "bin" / "torch-metalq", "generate", SMOLLM2, "Why is the sky blue?"]
    result = run(*command, "--format", "q8_0", "--max-new-tokens", "12", cwd=tmp_path)
    assert "blue" in result.stdout
    assert "backend: reference" not in result.stderr
    assert "plain rounding" not in result.stderr
