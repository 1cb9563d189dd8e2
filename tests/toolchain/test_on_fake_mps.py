"""Runs the suite's tests for "mps" on the fake device, in a second pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doubles import fake_mps
from tests.support.targets import TEST_ALL
from tests.support.tools import missing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fake device needs Linux")

# Few groups, because each pytest spends long on its imports and on its first torch.compile.
GROUPS = {
    "kernels": "linear_kernels row_kernels expert_kernels wave_kernels fused_kernels cache_kernels",
    "operators": "mps probes tune ops expert_ops fused_ops",
    "models": "layers quantize_model moe_layers fuse generation kv_cache other_models lora",
    "files": "pretrained conversion gguf_load gguf_save streaming streaming_arena streaming_faults",
}


@pytest.mark.parametrize("group", GROUPS)
def test_the_mps_cases_pass(group, tmp_path):
    if tools := fake_mps.missing_tools():
        missing(", ".join(tools))
    tests = Path(__file__).parents[1]
    files = [next(tests.glob(f"*/test_{name}.py")) for name in GROUPS[group].split()]
    # The simulator's own target has already forced each plan on the same shader text.
    chosen = "mps" if TEST_ALL else "mps and not each_plan"
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'child'}", "-k", chosen]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        cwd=Path(__file__).parent,
        env=os.environ | {"TORCH_METALQ_FAKE_MPS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed, (?!\d+ skipped)|\d+ passed in", result.stdout), result.stdout
