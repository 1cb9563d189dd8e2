import os

# A thread that spins while it waits starves the one that it waits for, if workers share the cores.
# OpenMP reads this as torch is imported, here and in every child.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

# A fallback would let a broken backend pass on the reference decoder's results.
os.environ["TORCH_METALQ_STRICT"] = "1"
# The tests name the plans that they expect, which a user's tuned profile would change.
os.environ["TORCH_METALQ_TUNING"] = "0"

# test_on_fake_mps.py starts a second pytest with this set, because the fake cannot be removed.
if os.environ.get("TORCH_METALQ_FAKE_MPS"):
    from tests import fake_mps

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


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
