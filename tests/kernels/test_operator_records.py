"""What each operator's record gives the self-test and `torch-metalq doctor`."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.command import main
from tests.support.targets import DEVICES, DTYPES, ON_APPLE_GPU, TEST_ALL, parametrize
from torch_metalq._device import device_for
from torch_metalq._device.backends import Backend, ShaderBackend, try_example
from torch_metalq._device.device import Selection
from torch_metalq._ops.activated import finished_by
from torch_metalq._ops.attention import AttentionProblem, Scoring
from torch_metalq._ops.cache import AppendProblem, CacheLayout, ReadProblem
from torch_metalq._ops.choosing import ChooseProblem, Sampling
from torch_metalq._ops.dense import TransposedProblem
from torch_metalq._ops.elementwise import ElementwiseProblem, Operand
from torch_metalq._ops.float_attention_problem import FloatAttentionProblem, Heads
from torch_metalq._ops.float_linear import FloatLinearProblem
from torch_metalq._ops.gated_delta import GatedDeltaProblem
from torch_metalq._ops.gated_norm import GatedNormProblem
from torch_metalq._ops.gates import GATES
from torch_metalq._ops.grouped import GroupedProblem, TransposedGroupedProblem
from torch_metalq._ops.joint_problem import JointProblem
from torch_metalq._ops.latent_attention import LatentProblem, LatentSizes, Rotation
from torch_metalq._ops.linear_problem import LinearProblem, Residual
from torch_metalq._ops.moe import MoeProblem
from torch_metalq._ops.norm import NormKind, NormProblem
from torch_metalq._ops.norm_sum import NormSumProblem
from torch_metalq._ops.operator import OPERATORS
from torch_metalq._ops.rotary import RotaryProblem
from torch_metalq._ops.router import SCORINGS, Biasing, RouteProblem
from torch_metalq._ops.routing import Choices, ExpertMatrix, Slots
from torch_metalq._ops.rows import RowsProblem
from torch_metalq._ops.short_conv import ShortConvProblem
from torch_metalq._ops.state_space import StateSpaceProblem
from torch_metalq._ops.waves import CombineProblem, WaveProblem
from torch_metalq._plan.launch import Allocation
from torch_metalq._plan.operands import StridedRows
from torch_metalq._plan.problem import geometries_for, plan_for
from torch_metalq._plan.profiles import APPLE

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
    routed = (choices, dtype, m.width, 1)
    table = RowsProblem(m.format, dtype, (tokens, m.width), 9, m.stride, m.wide, None)
    dense, ids = Operand(dtype, (m.outputs, 1)), Operand(id_dtype, (1, 0))
    qkv = (linear, replace(other, rows=pick(0, 8)), other)
    biasing = pick(None, Biasing(pick(*DTYPES)))
    return {
        "_elementwise": ElementwiseProblem(
            "x1 take0 1e-05 add", pick("", "sum", "max"), shape, 1, dense, (dense, ids)
        ),
        "_grouped_wave": WaveProblem(*routed, (down,), False, 3 * tokens),
        "_moe_wave": WaveProblem(*routed, (gate_up, down), False, 3 * tokens),
        "_choose": ChooseProblem(dtype, tokens, m.width, 0, sampling=pick(None, Sampling())),
        "_moe_combine": CombineProblem(choices, dtype, pick(*DTYPES), m.outputs),
        "_attention": FloatAttentionProblem(
            dtype,
            Heads(pick(1, 64), 2, pick(1, 2, 3, 7, 16), pick(8, 80, 192, 512), pick(8, 128)),
            *(pick(70, 9000), 9000, Scoring(1.0, pick(0, 70))),
            tokens=pick(1, tokens),
            wide=pick(False, True),
        ),
        "_latent_attention": replace(
            LatentProblem.typical(
                m.format, dtype, LatentSizes(2, tokens, 20, 192, 64, pick(256, 512), 256), 9000
            ),
            rotation=pick(None, Rotation(pick(*DTYPES), pick(False, True))),
        ),
        "_kv_append": AppendProblem(cache, dtype, heads, heads, False),
        "_kv_attention": AttentionProblem(cache, dtype, heads, False, 1.0, pick(0, 70), 0.0),
        "_kv_read": ReadProblem(tokens, cache.size, pick(False, True)),
        "_short_conv": ShortConvProblem(dtype, (2, tokens, m.width), pick(1, 3, 8)),
        "_gated_norm": GatedNormProblem(dtype, shape, rows, rows, m.wide, pick(False, True)),
        "_gated_delta": GatedDeltaProblem(dtype, pick(*DTYPES), rows, rows, pick(8, 128, 136), 64),
        "_state_space_step": StateSpaceProblem(dtype, pick(*DTYPES), (tokens, 8, 64, 128), 2),
        "linear": linear,
        "residual_linear": replace(linear, residual=Residual(0, 1.0)),
        "qkv_linear": JointProblem(qkv, None, pick(None, norm)),
        "_four_linear": JointProblem((*qkv, other), None, pick(None, norm)),
        "gated_linear": JointProblem((linear, other), pick(*GATES), pick(None, norm)),
        "rms_norm": NormProblem(dtype, shape, rows, m.wide, norm),
        "_activated_linear": finished_by(pick(*GATES), linear, 0),
        "_norm_sum": NormSumProblem(
            Allocation((tokens, pick(8, 2048)), dtype),
            norm,
            pick((), ("x_weight", "other", "other_weight")) + pick((), ("next_weight", "normed")),
        ),
        "rotary": RotaryProblem(dtype, rows, 32, 0),
        "dequantize": table,
        "embedding": replace(table, id_dtype=id_dtype),
        "grouped_linear": GroupedProblem(*routed, (m,), False),
        "_transposed_linear": TransposedProblem(**vars(linear)),
        "_transposed_grouped": TransposedGroupedProblem(*routed, (m,), False),
        "moe": MoeProblem(*routed, (matrix(pick(*GATES)), m), pick(*DTYPES)),
        "_residual_moe": MoeProblem(*routed, (matrix(pick(*GATES)), m), pick(*DTYPES), 0.5),
        "_float_linear": FloatLinearProblem(
            *(dtype, pick(*DTYPES), Allocation(shape, pick(*DTYPES)), tokens, pick(8, 72, m.width)),
            *(0, pick(False, True), False, pick(None, norm)),
        ),
        "_route": RouteProblem(
            *(dtype, pick(*DTYPES), tokens, pick(8, 1000), 4),
            *("sigmoid" if biasing else pick(*SCORINGS), pick(False, True)),
            *(biasing, pick(None, *DTYPES), 1.0, *pick((1, 1), (4, 2) if biasing else (1, 1))),
        ),
    }


class Idle:
    def launch(self, plan, operands):
        pass


WITH_KERNELS = [name for name, operator in OPERATORS.items() if not operator.is_composite]


def assert_example_vouches_for(operator, problem, geometry):
    idle = try_example(operator, problem, geometry, ShaderBackend("metal", Idle(), APPLE), CPU)
    assert idle.kernels == plan_for(problem, APPLE, geometry).kernels
    assert not idle.passed
    assert try_example(operator, problem, geometry, Backend(), CPU).passed


@parametrize("name", WITH_KERNELS)
@settings(max_examples=12)
@given(by_name=problems())
def test_an_example_runs_the_kernels_it_vouches_for_and_can_tell_right_from_idle(name, by_name):
    for geometry in geometries_for(by_name[name], APPLE):
        assert_example_vouches_for(OPERATORS[name], by_name[name], geometry)


@parametrize("name", WITH_KERNELS)
def test_each_operator_has_cases_with_sound_examples(name):
    cases = list(OPERATORS[name].cases(mq.FORMATS["q4_0"], torch.float16, APPLE))
    assert cases
    for _, problem, geometry in cases:
        OPERATORS[name].example(problem, geometry).check()
        assert_example_vouches_for(OPERATORS[name], problem, geometry)
        # A caller's settings must not break the self-test.
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            idle = ShaderBackend("metal", Idle(), APPLE)
            assert try_example(OPERATORS[name], problem, geometry, idle, CPU).kernels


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
    assert any(line.split()[:4] == ["format", "dtype", "decode", "gather"] for line in lines)
    assert all(len(row) == 16 and row[2:4] == ["exact", "exact"] for row in rows)
    header = next(" ".join(line.split()) for line in lines if line.startswith("dtype"))
    for label in ("cache append", "cache attention", "greedy", "sampling", "norm", "rotary"):
        assert label in header
    assert lines[-1] == "Every check passed."


class SlightlyOff(Backend):
    def _run(self, call):
        return call.reference() * (1.001 if call.name == "moe" else 1)


@pytest.mark.parametrize(
    ("chosen", "failure"),
    [
        (Selection(SlightlyOff(), "a test"), "cpu, MoE few, q4_0, float32: a relative"),
        (Selection(Backend(), "no compiler", True), "cpu: no compiler"),
    ],
)
def test_doctor_fails_on_a_wrong_result_or_a_fallback(chosen, failure, capsys, monkeypatch):
    monkeypatch.setattr(device_for(CPU), "_selection", chosen)
    assert main(["doctor", "--device", "cpu", "--format", "q4_0"]) == 1
    assert f"Failures:\n{failure}" in capsys.readouterr().out
