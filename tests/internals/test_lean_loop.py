"""The parts of the lean loop that only a GPU takes, run on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.generating import PaceCases
from torch_metalq._hf.generation import attention, handover


class TestRunningAhead(PaceCases):
    @pytest.fixture(autouse=True)
    def _running_ahead(self, monkeypatch):
        monkeypatch.setattr(handover.Handover, "is_asynchronous", True)


def test_the_gpus_form_of_attention_equals_sdpa():
    query, key, value = torch.randn(2, 3, 4, 8), *torch.randn(2, 2, 3, 20, 8)
    mask = torch.rand(2, 1, 1, 20) > 0.4
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)
    torch.testing.assert_close(attention._in_parts(query, key, value, mask, 0.3), expected)
