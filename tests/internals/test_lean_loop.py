"""The parts of the lean loop that only a GPU takes, run on the CPU."""

import pytest

from tests.support.generating import PaceCases
from torch_metalq._hf.generation import handover


class TestRunningAhead(PaceCases):
    @pytest.fixture(autouse=True)
    def _running_ahead(self, monkeypatch):
        monkeypatch.setattr(handover.Handover, "is_asynchronous", True)
