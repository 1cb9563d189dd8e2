"""The settings of every test, and which tests a run takes.

TORCH_METALQ_FAKE_MPS=1 gives torch a fake MPS device and runs only the cases that use it. The fake
cannot be removed, and would be every other test's default device, so that is a run of its own.
"""

import gc
import os
import sys
from itertools import cycle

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
# Nor may they fill the user's cache of models, or push a model out of it.
os.environ["TORCH_METALQ_MODEL_CACHE"] = "0"

ON_THE_FAKE = bool(os.environ.get("TORCH_METALQ_FAKE_MPS"))
if ON_THE_FAKE:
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

# What uses one of these is slow: it builds for another processor, or reads a real model.
_SLOW_FIXTURES = {"driver", "needs_nvrtc", "real_weight"}


def pytest_addoption(parser):
    # scripts/sanitize.sh starts a sanitizer for each shard, which pytest-xdist cannot.
    parser.addoption("--shard", metavar="I/N", help="run every Nth chosen test, from the Ith")


def _has_parameter(item, name):
    return hasattr(item, "callspec") and name in item.callspec.id.split("-")


def _is_on_mps(item):
    is_marked = any(mark.name in ("mps", "fake_mps") for mark in item.iter_markers())
    return is_marked or _has_parameter(item, "mps")


def _belongs_in_this_run(item):
    from tests.support.targets import ON_APPLE_GPU, TEST_ALL

    if ON_THE_FAKE:
        # The simulator's own target has already forced each plan on the same shader text.
        return _is_on_mps(item) and (TEST_ALL or "each_plan" not in item.name)
    if ON_APPLE_GPU:
        return not item.get_closest_marker("fake_mps")
    return not _is_on_mps(item)


def _is_slow(item):
    builds = _has_parameter(item, "simulator") or item.get_closest_marker("portability")
    return builds or not _SLOW_FIXTURES.isdisjoint(item.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    from torch_metalq._base.collector import collector_paused

    with collector_paused():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _belongs_in_this_run(item)])
    items[:] = filter(_belongs_in_this_run, items)
    for item in filter(_is_slow, items):
        item.add_marker("slow")
    # Here pytest applies -k and -m.
    yield
    if shard := config.getoption("shard"):
        index, count = map(int, shard.split("/"))
        items[:] = items[index - 1 :: count]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if ON_THE_FAKE and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"No case may be skipped on the fake device. {report.longrepr}"
    return report


@pytest.fixture
def needs_nvrtc():
    """What it compiles stays in the product's own cache, by source, options and version."""
    from tests.support.tools import missing
    from torch_metalq._device import nvrtc

    if sys.platform != "linux":
        pytest.skip("NVRTC is tested on Linux")
    try:
        nvrtc.nvrtc_version()
    except (ImportError, RuntimeError):
        missing("NVRTC")


@pytest.fixture
def always_drafting(monkeypatch):
    """Every step checks a draft, of each size in turn, however long anything takes."""
    from torch_metalq._hf.generation.drafting.pace import Pace

    wanted = cycle((7, 2, 7, 1))
    monkeypatch.setattr(Pace, "best_guesses", lambda _, __, most: max(0, min(most, next(wanted))))


@pytest.fixture(autouse=True, scope="module")
def _nothing_compiled_yet():
    """Models share their wrappers' code, so earlier tests would use up dynamo's recompilations."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture(autouse=True, scope="module")
def _imports_frozen():
    """Or each full pass of the collector would visit a million objects that never die."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def short_prompts_replayed(monkeypatch):
    """Every device replays what NVIDIA's does, so that replays are tested on cheap prompts."""
    from torch_metalq._device import Device

    monkeypatch.setattr(Device, "most_eager_tokens", 16)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_warning_given_yet():
    """Or a test that expects none would pass because an earlier test had used it up."""
    from torch_metalq._base.settings import warn_once

    warn_once.cache_clear()
