"""Without its kernels a device still works, and says so once."""

import os
import subprocess
import sys

import pytest

import torch_metalq as mq

PROGRAM = """
import torch, torch_metalq as mq
layer = torch.nn.Linear(64, 8)
packed, x = mq.QuantLinear.from_float(layer, "q8_0"), torch.randn(3, 64)
for _ in range(2):
    assert (packed(x) - layer(x)).norm() < 0.01 * layer(x).norm()
print(mq.backend("cpu"))
"""


def run_without_a_compiler(cache, strict):
    settings = {
        "CXX": "no-such-compiler",
        "TORCH_METALQ_CACHE": cache,
        "TORCH_METALQ_STRICT": strict,
    }
    command = [sys.executable, "-W", "always", "-c", PROGRAM]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def test_no_compiler_means_the_pytorch_decoder_and_one_warning(tmp_path):
    result = run_without_a_compiler(str(tmp_path), strict="0")
    assert result.stdout == "reference\n", result.stderr
    assert result.stderr.count("is using the slow PyTorch decoder") == 1
    assert "no-such-compiler" in result.stderr


def test_strict_mode_raises_instead(tmp_path):
    result = run_without_a_compiler(str(tmp_path), strict="1")
    assert result.returncode != 0
    assert "TORCH_METALQ_STRICT is set" in result.stderr


@pytest.mark.parametrize("device", ["cuda:99", "nonsense"])
def test_an_absent_device_is_named(device):
    with pytest.raises(ValueError, match=f"device '{device}' is not available"):
        mq.backend(device)
