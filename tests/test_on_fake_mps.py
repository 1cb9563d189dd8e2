"""Runs the suite's tests for "mps" on the fake device, in a second pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import fake_mps
from tests.tools import missing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fake device needs Linux")

FILES = [
    "test_mps.py test_probes.py",
    "test_ops.py test_expert_ops.py",
    "test_layers.py test_quantize_model.py test_moe_layers.py",
    "test_linear_kernels.py test_row_kernels.py",
    "test_expert_kernels.py",
    "test_wave_kernels.py",
    "test_fused_kernels.py test_fused_ops.py",
    "test_fuse.py test_generation.py",
    "test_cache_kernels.py test_kv_cache.py",
    "test_pretrained.py test_other_models.py test_lora.py test_conversion.py",
    "test_gguf_load.py test_gguf_save.py",
    "test_streaming.py",
    "test_streaming_arena.py test_streaming_faults.py",
    "test_tune.py",
]


@pytest.mark.parametrize("files", FILES)
def test_the_mps_cases_pass(files, tmp_path):
    if tools := fake_mps.missing_tools():
        missing(", ".join(tools))
    # The simulator's own target has already forced each plan on the same shader text.
    chosen = "mps" if os.environ.get("TORCH_METALQ_TEST_ALL") else "mps and not each_plan"
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'child'}", "-k", chosen]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files.split()],
        cwd=Path(__file__).parent,
        env=os.environ | {"TORCH_METALQ_FAKE_MPS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ passed, (?!\d+ skipped)|\d+ passed in", result.stdout), result.stdout
