import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# A fallback would let a broken backend pass on the reference decoder's results.
os.environ["TORCH_METALQ_STRICT"] = "1"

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
    # OpenMP threads spin while they wait, which starves the other workers. Two still race.
    torch.set_num_threads(2)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
