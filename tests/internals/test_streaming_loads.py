"""Loading with an expert budget, under lowered limits and with the reads watched."""

import re
import warnings

import pytest
import torch

import torch_metalq as mq
from tests.support.arenas import buffers_of_at_most
from tests.support.gguf_fixtures import fixture
from tests.support.models import tiny_model
from tests.support.streamed import (
    LEAST,
    PAGE,
    WHOLE,
    load_folder,
    logits,
    resident,
    sharded_folder,
)
from tests.support.targets import DEVICES, parametrize
from torch_metalq._device import device_for
from torch_metalq._gguf import GgufFile

folder = sharded_folder


@parametrize("device", DEVICES)
def test_every_budget_gives_the_resident_logits(folder, device):
    expected = logits(resident(folder, device))
    for budget in range(LEAST, WHOLE + 2 * PAGE, PAGE):
        with buffers_of_at_most(5 * PAGE if budget // PAGE % 2 else 1 << 30):
            model = load_folder(folder, budget, device)
            assert torch.equal(logits(model), expected), budget
        assert mq.streaming_report(model).arena_bytes <= budget


def test_loading_reads_no_expert_and_warns_of_nothing(folder, monkeypatch):
    names, read_into = [], GgufFile.read_into
    monkeypatch.setattr(GgufFile, "read_into", lambda *a: (names.append(a[1]), read_into(*a)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [mq.load_gguf(fixture("olmoe"), expert_budget="50%"), load_folder(folder, "50%")]
    assert [w.message for w in caught if w.category is UserWarning] == []
    assert {"exps" in name for name in names} == {False}
    for model in models:
        assert {p.dim() for p in model.parameters()} == {1, 2}
        assert mq.streaming_report(model).bytes_read == 0


@parametrize("device", DEVICES)
def test_a_model_too_large_for_its_device_is_given_a_budget_that_works(
    device, tmp_path, monkeypatch
):
    model = tiny_model("granitemoe", num_local_experts=128, num_experts_per_tok=2)
    mq.quantize_model(model, "f16")
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(type(device_for(torch.device(device))), "memory", lambda self: 6 * 10**6)
    for load in (lambda: resident(tmp_path, device), lambda: load_folder(tmp_path, "90%", device)):
        with pytest.raises(torch.OutOfMemoryError, match=r"has 6.0 MB.*--expert-budget") as caught:
            load()
    budget = re.search(r'expert_budget="(\w+)"', str(caught.value))[1]
    assert mq.streaming_report(load_folder(tmp_path, budget, device)).arena_bytes > 2 * 10**6

    monkeypatch.setattr(type(device_for(torch.device(device))), "memory", lambda self: 1000)
    with pytest.raises(torch.OutOfMemoryError, match="No expert budget would"):
        mq.load_gguf(fixture("olmoe"), device=device)


@pytest.mark.mps
def test_a_mac_is_held_to_what_metal_recommends(tmp_path, monkeypatch):
    model = tiny_model("granitemoe", num_local_experts=128, num_experts_per_tok=2)
    mq.quantize_model(model, "f16")
    model.save_pretrained(tmp_path)
    resident(tmp_path, "mps")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 5 * 10**6)
    resident(tmp_path, "cpu")
    with pytest.raises(torch.OutOfMemoryError, match=r"mps has 5.0 MB") as caught:
        resident(tmp_path, "mps")
    budget = re.search(r'expert_budget="(\w+)"', str(caught.value))[1]
    assert mq.streaming_report(load_folder(tmp_path, budget, "mps")).arena_bytes > 2 * 10**6


def test_running_out_of_memory_while_loading_suggests_a_budget(monkeypatch):
    def exhausted(*_):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")

    monkeypatch.setattr(GgufFile, "read_into", exhausted)
    with pytest.raises(torch.OutOfMemoryError, match=r"ran out of memory.*expert_budget="):
        mq.load_gguf(fixture("olmoe"))
    with pytest.raises(RuntimeError, match=r"9 GB\)$"):
        mq.load_gguf(fixture("qwen3"))
