"""The self-test's tiny cases, and `torch-metalq doctor`, which runs them too."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.command import main
from tests.support.targets import DEVICES, DTYPES, ON_APPLE_GPU, TEST_ALL, parametrize
from torch_metalq._backends import selection
from torch_metalq._backends.probes import probe_for, run_probe
from torch_metalq._backends.reference import ReferenceBackend
from torch_metalq._backends.shader import ShaderBackend
from torch_metalq._plan import (
    APPLE,
    GATES,
    AppendProblem,
    AttentionProblem,
    CacheLayout,
    Choices,
    CombineProblem,
    ExpertMatrix,
    GroupedProblem,
    JointProblem,
    LinearProblem,
    MoeProblem,
    NormKind,
    NormProblem,
    ReadProblem,
    Residual,
    RotaryProblem,
    RowsProblem,
    Slots,
    StridedRows,
    WaveProblem,
    geometries_for,
    plan_for,
)

CPU = torch.device("cpu")


@st.composite
def problems(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    def matrix(activation=None):
        format = pick(*mq.FORMATS.values())
        wide, width = format.block_size > 1 or pick(True, False), pick(256, 4096, 32768)
        return ExpertMatrix(
            format, pick(64, 4096), width, format.row_bytes(width), wide, activation
        )

    dtype, id_dtype = pick(*DTYPES), pick(torch.int32, torch.int64)
    tokens, m = pick(1, 2, 5, 8, 9, 64, 9000), matrix()
    choices, shape = Choices(tokens, pick(1, 8), pick(8, 128), id_dtype), (tokens, m.outputs)
    linear = LinearProblem(
        m.format, dtype, shape, *shape, m.width, m.width, m.stride, False, m.wide
    )
    other = replace(linear, format=pick(*mq.FORMATS.values())) if m.wide else linear
    norm = NormKind(1e-5, pick(False, True))
    rows = StridedRows((1, 2, tokens), (0, 0, m.width), pick(64, m.width))
    cache = CacheLayout(2, 999, pick(64, 80, 256), pick(4, 8), pick(4, 8), pick(False, True))
    heads = StridedRows((1, 2 * pick(1, 2, 3, 16), tokens), (0, 0, 0), cache.size)
    gate_up, down = (replace(part, slots=Slots(5, 1 << 30)) for part in (matrix(pick(*GATES)), m))
    return pick(
        WaveProblem(choices, dtype, m.width, 1, pick((down,), (gate_up, down)), False, 3 * tokens),
        CombineProblem(choices, dtype, pick(*DTYPES), m.outputs),
        AppendProblem(cache, dtype, heads, heads, False),
        AttentionProblem(cache, dtype, heads, False, 1.0, pick(0, 70), 0.0),
        ReadProblem(tokens, cache.size, pick(False, True)),
        replace(linear, residual=pick(None, Residual(0, 1.0))),
        JointProblem((linear, replace(other, rows=pick(0, 8)), other), None, pick(None, norm)),
        JointProblem((linear, other), pick(*GATES), pick(None, norm)),
        NormProblem(dtype, shape, rows, m.wide, norm),
        RotaryProblem(dtype, rows, 32, 0),
        RowsProblem(m.format, dtype, (tokens, m.width), 9, m.stride, m.wide, pick(None, id_dtype)),
        GroupedProblem(choices, dtype, m.width, 1, m, False),
        MoeProblem(choices, dtype, m.width, pick(*DTYPES), matrix(pick(*GATES)), m),
    )


class Idle:
    def launch(self, plan, operands):
        pass


@settings(max_examples=160)
@given(problems())
def test_a_probe_runs_the_kernels_it_vouches_for_and_can_tell_right_from_idle(problem):
    for geometry in geometries_for(problem, APPLE):
        probe = probe_for(problem, geometry)
        idle = run_probe(probe, ShaderBackend("metal", Idle(), APPLE, geometry), CPU)
        assert idle.kernels == plan_for(problem, APPLE, geometry).kernels
        assert not idle.passed
        assert run_probe(probe, ReferenceBackend(), CPU).passed


@parametrize("device", DEVICES)
def test_doctor_checks_each_family_format_and_dtype(device, capsys):
    formats = ["q4_k", "iq2_xs", "bf16"] if device == "cpu" else ["iq4_nl"]
    if device == "mps" and not (ON_APPLE_GPU or TEST_ALL):
        # The fake device has compiled these kernels for other tests.
        formats = ["q4_0"]
    assert main(["doctor", "--device", device, "--format", *formats]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ["torch", torch.__version__] in [line.split() for line in lines]
    rows = [line.split() for line in lines if line.split(" ")[0] in formats]
    assert len(rows) == len(formats) * len(DTYPES)
    assert all(len(row) == 14 and row[-2:] == ["exact", "exact"] for row in rows)
    assert ["dtype", "rotary", "cache", "append", "cache", "attention"] in map(str.split, lines)
    assert lines[-1] == "Every check passed."


class SlightlyOff(ReferenceBackend):
    def moe(self, *arguments):
        return super().moe(*arguments) * 1.001


@pytest.mark.parametrize(
    ("chosen", "failure"),
    [
        (selection.Selection(SlightlyOff(), "a test"), "cpu, MoE few, q4_0, float32: a relative"),
        (selection.Selection(ReferenceBackend(), "no compiler", True), "cpu: no compiler"),
    ],
)
def test_doctor_fails_on_a_wrong_result_or_a_fallback(chosen, failure, capsys, monkeypatch):
    monkeypatch.setitem(selection._selections, CPU, chosen)
    assert main(["doctor", "--device", "cpu", "--format", "q4_0"]) == 1
    assert f"Failures:\n{failure}" in capsys.readouterr().out
