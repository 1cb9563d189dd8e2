"""The probe by which the macOS workflow tells a real GPU from a virtual one."""

from pathlib import Path

import pytest

from tests.support.fresh_mac import fresh_mac

pytestmark = pytest.mark.slow

run = fresh_mac

SCRIPT = Path(__file__).parents[2] / "scripts" / "probe_gpu.py"
PROBE = f"import runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"


def test_a_sound_gpu_passes(run):
    assert run(PROBE).stdout == "This GPU can run the kernels.\n"


@pytest.mark.parametrize(
    ("spoilt", "reason"),
    [
        ("inject('square', compile_error='no bfloat here')", "no bfloat here"),
        ("fake_mps.kernels_off()", "gets a small product wrong"),
        ("patch('torch.backends.mps.is_available', bool)", "no MPS device"),
    ],
)
def test_a_virtual_or_absent_gpu_does_not(run, spoilt, reason):
    program = f"from unittest.mock import patch\nwith {spoilt}: {PROBE}"
    assert reason in run(program, fails=True).stderr
