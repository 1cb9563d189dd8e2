"""Programs that each meet the fake MPS device in a new process, before any self-test."""

import os
import sys
import textwrap

import pytest

from tests.doubles import fake_mps
from tests.support.fork_server import run_forked
from tests.support.tools import missing

each_route = pytest.mark.parametrize("route", ["bridge", "compile_shader"])
PRELUDE = """
import sys, torch, torch_metalq as mq
from tests.doubles import fake_mps
from tests.support.expert_cases import float_moe, op_arguments, random_experts, random_routing
from tests.doubles.fake_mps import counters, inject
from tests.support.references import exact_linear, ggml_decode, random_weight, relative_error
from torch_metalq._base import native_libraries
from torch_metalq._base.native_build import NativeBuildError
fake_mps.install()
torch.manual_seed(0)

def linear(tokens=1, rows=40, width=64):
    x, packed = torch.randn(tokens, width), random_weight(rows, width, "q4_0")
    y = torch.ops.metalq.linear(x.to("mps"), packed.to("mps"), "q4_0")
    assert relative_error(y, exact_linear(x, packed, "q4_0")) <= 1e-5

def moe(tokens):
    x, experts = torch.randn(tokens, 64), random_experts(4, 64, 32)
    routing = random_routing(tokens, 2, 4)
    y = torch.ops.metalq.moe(*(t.to("mps") for t in (x, *routing)), *op_arguments(experts, "mps"))
    assert relative_error(y, float_moe(x, *routing, experts)) <= 2e-5

def replacing(old, new):
    def edit(source):
        assert old in source
        return source.replace(old, new)
    return edit

WRONG_OFFSET = replacing("-float(Fields::ZERO), x", "1 - float(Fields::ZERO), x")

def without_the_bridge(library):
    raise NativeBuildError("no compiler today")
"""


@pytest.fixture
def fresh_mac(tmp_path):
    """Runs a program in a new process. A test's processes share one cache of verdicts."""
    if sys.platform != "linux":
        pytest.skip("the fake device needs Linux")
    if tools := fake_mps.missing_tools():
        missing(", ".join(tools))

    def run(program, strict=False, fails=False, **settings):
        settings = {"cache": tmp_path, "strict": int(strict), **settings}
        environment = os.environ | {
            f"TORCH_METALQ_{name.upper()}": str(value) for name, value in settings.items()
        }
        result = run_forked(PRELUDE + textwrap.dedent(program), environment)
        assert result.returncode == int(fails), result.stdout + result.stderr
        return result

    return run


def warnings_of(result):
    return result.stderr.split("RuntimeWarning: ")[1:]
