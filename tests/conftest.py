import os
import sys

# A thread that spins while it waits starves the one that it waits for, if workers share the cores.
# OpenMP reads this as torch is imported, here and in every child.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

# A fallback would let a broken backend pass on the reference decoder's results.
os.environ["TORCH_METALQ_STRICT"] = "1"
# The tests name the plans that they expect, which a user's tuned profile would change.
os.environ["TORCH_METALQ_TUNING"] = "0"

# test_on_fake_mps.py starts a second pytest with this set, because the fake cannot be removed.
if os.environ.get("TORCH_METALQ_FAKE_MPS"):
    from tests.doubles import fake_mps

    fake_mps.install()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The other workers need the other cores. Two threads still race.
    torch.set_num_threads(2)


def pytest_addoption(parser):
    parser.addoption("--shard", metavar="I/N", help="run every Nth chosen test, from the Ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("shard"):
        index, count = map(int, shard.split("/"))
        items[:] = items[index - 1 :: count]


@pytest.fixture
def needs_nvrtc():
    """What it compiles stays in the product's own cache, by source, options and version."""
    from tests.support.tools import missing
    from torch_metalq._backends import nvrtc

    if sys.platform != "linux":
        pytest.skip("NVRTC is tested on Linux")
    try:
        nvrtc.nvrtc_version()
    except (ImportError, RuntimeError):
        missing("NVRTC")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_warning_given_yet():
    """Or a test that expects none would pass because an earlier test had used it up."""
    from torch_metalq._base.settings import warn_once

    warn_once.cache_clear()
