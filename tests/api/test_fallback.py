"""Without its kernels a device still works, and says so once."""

import os
import subprocess
import sys

import pytest

import torch_metalq as mq

pytestmark = pytest.mark.slow

PROGRAM = """
import torch, torch_metalq as mq
layer = torch.nn.Linear(64, 8)
packed, x = mq.QuantLinear.from_float(layer, "q8_0"), torch.randn(3, 64)
for _ in range(2):
    assert (packed(x) - layer(x)).norm() < 0.01 * layer(x).norm()
print(mq.backend("cpu"))
"""

ENCODING = """
import torch, torch_metalq as mq
weight = torch.randn(8, 256)
for format in {formats}:
    print(format, mq.quantize(weight, format).shape[1])
"""


def run_without_a_compiler(cache, strict, program=PROGRAM):
    settings = {
        "CXX": "no-such-compiler",
        "TORCH_METALQ_CACHE": cache,
        "TORCH_METALQ_STRICT": strict,
    }
    command = [sys.executable, "-W", "always", "-c", program]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.parametrize("off", ["0", "False"])
def test_no_compiler_means_the_pytorch_decoder_and_one_warning(tmp_path, off):
    result = run_without_a_compiler(str(tmp_path), strict=off)
    assert result.stdout == "reference\n", result.stderr
    assert result.stderr.count("is using the slow reference decoder") == 1
    assert "no-such-compiler" in result.stderr


def test_strict_mode_raises_instead(tmp_path):
    result = run_without_a_compiler(
        str(tmp_path), "1", "import torch_metalq as m; m.backend('cpu')"
    )
    assert result.returncode != 0
    assert "TORCH_METALQ_STRICT is set, so the slow reference decoder" in result.stderr


def test_no_compiler_means_plain_rounding_with_one_warning_and_no_other_formats(tmp_path):
    program = ENCODING.format(formats=["q4_0", "q8_0", "q4_0", "q4_k"])
    result = run_without_a_compiler(str(tmp_path), "0", program)
    assert result.stdout == "q4_0 144\nq8_0 272\nq4_0 144\n", result.stderr
    (warning,) = (line for line in result.stderr.splitlines() if "Warning: " in line)
    assert "is using plain rounding" in warning
    assert "no-such-compiler" in warning
    error = result.stderr.splitlines()[-1]
    assert "NativeBuildError: encoding q4_k needs native code: no C++ compiler" in error


def test_strict_mode_refuses_plain_rounding_but_not_casts(tmp_path):
    result = run_without_a_compiler(str(tmp_path), "1", ENCODING.format(formats=["f16", "q8_0"]))
    assert result.stdout == "f16 512\n"
    assert "TORCH_METALQ_STRICT is set, so plain rounding" in result.stderr


@pytest.mark.parametrize("device", ["cuda:99", "nonsense"])
def test_an_absent_device_is_named(device):
    with pytest.raises(ValueError, match=f"device '{device}' is not available"):
        mq.backend(device)
