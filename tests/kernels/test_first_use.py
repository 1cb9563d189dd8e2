"""What a Mac compiles for a first reply and for `doctor`, and how much of that in turn."""

import re

import pytest
import torch

import torch_metalq as mq
from tests.support.command import main
from tests.support.fresh_mac import fresh_mac
from torch_metalq._cli import doctor
from torch_metalq._device import device_for
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._device.device import Selection
from torch_metalq._device.program import Replayer
from torch_metalq._plan.profiles import APPLE

run = fresh_mac

# Within `meeting(n)`, the first n compilations end only if all are inside Metal at once.
MEETING = """
import itertools, threading
from contextlib import contextmanager
from tests.support.models import tiny_model
from torch_metalq._device import runtime
runtime._cores = lambda: 8
# This compiles the one kernel that probes the GPU.
mq.backend("mps")

@contextmanager
def meeting(parties):
    barrier, arrivals = threading.Barrier(parties, timeout=60), itertools.count()
    def wait(source):
        if next(arrivals) < parties:
            barrier.wait()
        return source
    with inject(".", edit=wait):
        yield
    assert next(arrivals) >= parties

def packed(kind="llama", **settings):
    model = tiny_model(kind, **settings)
    mq.quantize_model(model, "q4_0")
    return model.to("mps")

# Few enough to run eagerly.
ids = torch.arange(3, 19)[None].to("mps")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "making",
    [
        "model = packed()",
        "model = packed(); mq.fuse(model)",
        "model = packed('mixtral', num_local_experts=4)",
    ],
    ids=["plain", "fused", "experts"],
)
def test_a_first_prompts_kernels_are_compiled_side_by_side_before_it_runs(run, making):
    program = f"""
{making}
from torch_metalq._hf import compat
prefill = compat.prefill

def counted(*arguments):
    before = counters()
    outputs = prefill(*arguments)
    print((counters() - before).compiles)
    return outputs

compat.prefill = counted
with meeting(3):
    reply = model.generate(ids, max_new_tokens=1, do_sample=False)
assert reply[0, -1].item() == model(ids, logits_to_keep=1).logits.argmax().item()
"""
    assert run(MEETING + program, strict=True).stdout == "0\n"


@pytest.mark.slow
def test_a_prompt_is_rehearsed_once_and_is_served_even_if_that_fails(run):
    program = """
model, calls = packed(), []
forward = type(model.model).forward

def needing_a_cache(self, **arguments):
    calls.append(arguments["use_cache"])
    assert arguments["use_cache"]
    return forward(self, **arguments)

type(model.model).forward = needing_a_cache
for _ in range(2):
    model.generate(ids, max_new_tokens=1, do_sample=False)
print(calls)
"""
    assert run(MEETING + program, strict=True).stdout == "[False, True, True]\n"


@pytest.mark.slow
def test_a_self_test_compiles_its_plan_side_by_side(run):
    run(MEETING + "with meeting(3): moe(19)", strict=True)


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_still_compile(run):
    program = """
        import os, threading, concurrent.futures.thread
        def late():
            threading.main_thread().join()
            moe(19)
            print("served", flush=True)
        threading.Thread(target=late).start()
        threading._shutdown()
    """
    assert run(program, strict=True).stdout == "served\n"


class Noting:
    """A runtime that notes what it is asked to compile."""

    compiles_on_any_thread, replayer = False, Replayer()

    def __init__(self):
        self.kernels = set()

    def compile(self, launch):
        self.kernels.add(launch.kernel)

    def launch(self, plan, operands):
        raise AssertionError("nothing may run")


def compiled_by_doctor(monkeypatch, *flags):
    backend = ShaderBackend("metal", Noting(), APPLE)
    monkeypatch.setattr(device_for(torch.device("cpu")), "_selection", Selection(backend, "a test"))
    monkeypatch.setattr(doctor, "_check", lambda *_: ("exact", None))
    assert main(["doctor", "--device", "cpu", *flags]) == 0
    return backend.runtime.kernels


def test_a_plain_doctor_has_every_family_and_format_in_a_tenth_of_the_kernels(monkeypatch):
    sample, whole = compiled_by_doctor(monkeypatch), compiled_by_doctor(monkeypatch, "--all")
    assert whole == compiled_by_doctor(monkeypatch, "--format", *mq.FORMATS)
    assert sample < whole
    assert 10 * len(sample) < len(whole)
    assert {kernel.family for kernel in sample} == {kernel.family for kernel in whole}
    assert {k.headers for k in sample if k.family == "qmv"} == {
        k.headers for k in whole if k.family == "qmv"
    }
    assert any(re.match("qmm<.*bfloat", kernel.instance) for kernel in sample)


def test_a_plain_doctor_says_that_it_took_a_sample(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line.split(" ")[0] in mq.FORMATS]
    assert [row[0] for row in rows] == list(mq.FORMATS)
    assert {row[1] for row in rows} == {"float32", "float16", "bfloat16"}
    assert all(len(row) == 16 and row.count("-") == 12 for row in rows)
    assert "doctor --all" in lines[-2]
    assert lines[-1] == "Every check passed."
