"""What `make run` does before it installs anything, on a Mac that is played by shell scripts."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import require_tool

ROOT = Path(__file__).parents[2]


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def python(path, minor=13, machine="arm64"):
    """Runs `-c` as that Python would. Asked for a venv, it prints its own name."""
    pose = f"sys.version_info = (3, {minor}, 0); platform.machine = lambda: '{machine}'"
    run = f'exec "{sys.executable}" -S -c "import platform, sys; {pose}\n$2"'
    program(path, f'[ "$1" = -c ] && {run}\necho {path.name} "$@"')


@pytest.fixture
def mac(tmp_path):
    """The only folder on PATH."""
    for name, printed in {"uname": "Darwin", "sysctl": "1", "sw_vers": "14.5"}.items():
        program(tmp_path / "bin" / name, f"echo {printed}")
    program(tmp_path / "bin" / "xcode-select", "true")
    (tmp_path / "bin" / "rm").symlink_to(shutil.which("rm"))
    python(tmp_path / "bin" / "python3")
    return tmp_path / "bin"


def set_up(mac, **settings):
    command = [shutil.which("bash"), ROOT / "scripts" / "set-up.sh", "run"]
    return subprocess.run(
        command, cwd=mac.parent, env={"PATH": str(mac), **settings}, capture_output=True, text=True
    )


@pytest.mark.parametrize("minor", [11, 15])
def test_a_python_that_has_wheels_makes_the_venv(mac, minor):
    python(mac / "python3", minor)
    assert set_up(mac).stdout == "python3 -m venv .venv\n"


def test_another_python_is_looked_for(mac):
    python(mac / "python3", 9)
    python(mac / "python3.13", 13, "x86_64")
    python(mac / "python3.12", 12)
    assert set_up(mac).stdout == "python3.12 -m venv .venv\n"


def test_a_named_python_is_not_passed_over_in_silence(mac):
    python(mac / "mine", 10)
    result = set_up(mac, PYTHON="mine")
    assert result.stdout == "python3 -m venv .venv\n"
    assert "PYTHON=mine is not" in result.stderr


@pytest.mark.parametrize(
    ("tool", "its_python", "is_kept"),
    [
        ("pip", {}, True),
        ("pip", {"machine": "x86_64"}, False),
        ("pip", {"minor": 16}, False),
        ("activate", {}, False),
    ],
)
def test_only_a_venv_that_can_take_torch_is_kept(mac, tool, its_python, is_kept):
    venv = mac.parent / ".venv"
    program(venv / "bin" / tool, "true")
    python(venv / "bin" / "python", **its_python)
    result = set_up(mac)
    assert (result.returncode, venv.exists()) == (0, is_kept)
    assert result.stdout == ("" if is_kept else "python3 -m venv .venv\n")
    assert ("Replacing .venv" in result.stderr) != is_kept


def test_a_venv_that_is_only_half_made_is_removed(mac):
    program(mac / "python3", f'[ "$1" = -c ] && exit\n{shutil.which("mkdir")} .venv; exit 1')
    result = set_up(mac)
    assert (result.returncode, (mac.parent / ".venv").exists()) == (1, False)
    assert "could not make .venv" in result.stderr


def linux(folder, machine, minor):
    program(folder / "uname", f'[ "$1" = -m ] && echo {machine} || echo Linux')
    python(folder / "python3", minor, machine)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_linux_takes_the_pythons_of_its_own_torch(mac, machine):
    linux(mac, machine, 14)
    assert set_up(mac).stdout == "python3 -m venv .venv\n"


FAULTS = {
    "intel": (lambda mac: program(mac / "sysctl", "exit 1"), "Apple silicon is needed"),
    "macos_13": (lambda mac: program(mac / "sw_vers", "echo 13.7.1"), "Install macOS 14"),
    "rosetta": (lambda mac: python(mac / "python3", machine="x86_64"), "an arm64 Python"),
    "old_python": (lambda mac: python(mac / "python3", 10), "brew install python@3.13"),
    "new_python": (lambda mac: python(mac / "python3", 16), "from 3.11 to 3.15"),
    "linux_new_python": (lambda mac: linux(mac, "x86_64", 15), "from 3.11 to 3.14"),
    "linux_32_bits": (lambda mac: linux(mac, "armv7l", 13), "no wheel for armv7l"),
    "no_compiler": (lambda mac: program(mac / "xcode-select", "exit 2"), "xcode-select --install"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_machine_that_cannot_work_is_told_what_to_do(mac, fault):
    spoil, advice = FAULTS[fault]
    spoil(mac)
    result = set_up(mac)
    assert (result.returncode, result.stdout) == (1, "")
    assert advice in result.stderr


@pytest.mark.parametrize(
    ("system", "torch"), [("Darwin", "'torch>=2.14'"), ("Linux", "torch==2.13.0")]
)
def test_each_system_gets_its_torch(mac, system, torch):
    program(mac / "uname", f"echo {system}")
    command = [require_tool("make"), "--dry-run", "--always-make", "run"]
    result = subprocess.run(
        command, cwd=ROOT, env={"PATH": str(mac)}, capture_output=True, text=True
    )
    assert f"pip install -q {torch} " in result.stdout
