import math
import runpy
from dataclasses import replace
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.support.targets import DTYPES, every_geometry, parametrize
from torch_metalq._base.settings import source_dir
from torch_metalq._ops.joint_problem import JointProblem
from torch_metalq._ops.linear_problem import LinearProblem
from torch_metalq._ops.moe import MoeProblem
from torch_metalq._ops.norm import NormKind
from torch_metalq._ops.routing import Choices, ExpertMatrix
from torch_metalq._plan.problem import geometries_for, plan_for
from torch_metalq._plan.profiles import APPLE, HOPPER, NVIDIA, MatVec, Tiled
from torch_metalq._plan.source import metal_source

each_profile = parametrize("profile", [APPLE, NVIDIA, HOPPER])


def problem(tokens, rows, width, format="q4_0", dtype=torch.float16):
    format = mq.FORMATS[format]
    strides = (width, format.row_bytes(width))
    return LinearProblem(format, dtype, (tokens, rows), tokens, rows, width, *strides, False, True)


def without_splitting(geometry):
    if isinstance(geometry, Tiled):
        return replace(geometry, splits=1)
    return replace(geometry, sharers=1, simdgroups=1)


def with_fewer_rows(geometry):
    """Where registers are short. test_apple_forms.py has that."""
    return (replace(geometry, rows=rows) for rows in range(2, geometry.rows))


@each_profile
@settings(max_examples=300)
@given(
    tokens=st.integers(1, 20) | st.integers(1, 131072),
    rows=st.integers(1, 2000) | st.integers(1, 262144),
    blocks=st.integers(1, 256),
    format=st.sampled_from(list(mq.FORMATS)),
    dtype=st.sampled_from(DTYPES),
)
def test_plans_are_tested_ones_within_every_limit(profile, tokens, rows, blocks, format, dtype):
    asked = problem(tokens, rows, 256 * blocks, format, dtype)
    tested = {without_splitting(geometry) for geometry in every_geometry(profile)}
    if profile.registers:
        tested |= {without_splitting(g) for few in profile.few_tokens for g in with_fewer_rows(few)}
    chosen = asked.geometries(profile)[0]
    # test_fragment_kernels.py has those.
    tested |= set(profile.warpgroup_tiles)
    assert getattr(chosen, "units", None) == "fragments" or without_splitting(chosen) in tested

    plan = plan_for(asked, profile)
    for launch in plan.launches:
        assert launch.kernel.threads <= (512 if profile is HOPPER else 256)
        assert 0 < launch.groups * launch.kernel.threads < 2**32
    assert sum(4 * math.prod(scratch.shape) for scratch in plan.allocations[1:]) <= 20e6


@each_profile
def test_the_kernel_follows_the_shape(profile):
    def chosen(*shape):
        return problem(*shape).geometries(profile)[0]

    assert chosen(1, 128, 512) == profile.slim
    assert chosen(1, 132 * 512, 4096) == profile.one_token
    assert chosen(1, 4096, 14336).sharers > 1
    assert chosen(1, 4096, 4096, "bf16").sharers > 1
    assert all(isinstance(chosen(n, 4096, 4096 + 32), MatVec) for n in range(2, 9))
    assert chosen(9, 1024, 4096 + 32).splits > 1
    assert chosen(9, 1024, 4096).units == ("simdgroup" if profile is APPLE else "fragments")
    assert chosen(512, 14336, 4096) == (profile.warpgroup_tiles or profile.tiles)[-1]


def test_a_mat_vec_fills_hoppers_cores_evenly():
    # 512 threadgroups of 28 rows are four to a core, where 448 of 32 would leave some with three.
    assert problem(1, 14336, 4096).geometries(HOPPER)[0] == MatVec(1, 7, 4)
    assert problem(1, 4096, 14336).geometries(HOPPER)[0] == MatVec(1, 8, 4, sharers=4)


def test_a_norm_beside_wide_codes_takes_fewer_rows():
    def rows(format, norm):
        parts = (problem(1, 14336, 4096, "q4_k"), problem(1, 14336, 4096, format))
        return geometries_for(JointProblem(parts, "silu", norm), NVIDIA)[0].rows

    norm = NormKind(1e-5, one_plus=False)
    assert [rows("q4_k", norm), rows("q6_k", None), rows("q6_k", norm)] == [8, 8, 4]


def test_crowded_simdgroups_share_k_only_while_all_can_run_at_once():
    def sharers(rows):
        parts = tuple(problem(1, count, 4096, "q6_k") for count in (rows, rows // 4, rows // 4))
        joint = JointProblem(parts, None, NormKind(1e-5, one_plus=False))
        return geometries_for(joint, NVIDIA)[0].sharers

    assert [sharers(4096), sharers(2048), sharers(1024)] == [1, 2, 4]


def test_long_rows_are_shared_on_nvidia_alone():
    long, short = problem(1, 28672, 8192), problem(1, 28672, 4096)
    assert [p.geometries(HOPPER)[0].sharers for p in (long, short)] == [2, 1]
    assert long.geometries(APPLE)[0].sharers == 1


def test_plans_are_cached_and_printable():
    plan = plan_for(problem(1, 4096, 4096), APPLE)
    assert plan is plan_for(problem(1, 4096, 4096), APPLE)
    kernel = "qmv<CodeProduct<ByHalves<Q4_0>>, KeepSum, half, true, 1, 4, 2, 1>"
    assert str(plan) == f"{kernel}: 512 x 64 threads"


def test_metal_source_needs_no_file_and_no_nvidia_text():
    for launch in plan_for(problem(9, 64, 4096), APPLE).launches:
        source = metal_source(launch.kernel)
        assert source.isascii()
        assert '#include "' not in source
        assert "asm" not in source


def moe_problem(tokens, experts, top_k, hidden, inner, dtype=torch.float16):
    format = mq.FORMATS["q4_0"]
    gate_up = ExpertMatrix(format, inner, hidden, format.row_bytes(hidden), True, "silu")
    down = ExpertMatrix(format, hidden, inner, format.row_bytes(inner), True)
    choices = Choices(tokens, top_k, experts, torch.int64)
    return MoeProblem(choices, dtype, hidden, top_k, (gate_up, down), dtype)


@each_profile
@settings(max_examples=200)
@given(
    tokens=st.integers(1, 20) | st.integers(1, 262144),
    experts=st.integers(1, 1024),
    top_k=st.integers(1, 16),
    sizes=st.tuples(st.integers(1, 256), st.integers(1, 512)),
    dtype=st.sampled_from(DTYPES),
)
def test_moe_plans_have_bounded_scratch_and_grids(profile, tokens, experts, top_k, sizes, dtype):
    plan = plan_for(moe_problem(tokens, experts, top_k, *(32 * n for n in sizes), dtype), profile)
    for launch in plan.launches:
        assert launch.kernel.threads <= (512 if profile is HOPPER else 256)
        assert 0 < launch.groups * launch.kernel.threads < 2**32
    scratch = sum(math.prod(a.shape) * a.dtype.itemsize for a in plan.allocations[1:])
    assert scratch <= 129 << 20


@each_profile
@parametrize("experts, top_k", [(8, 2), (32, 8), (128, 8)])
def test_a_few_tokens_take_three_launches_and_no_sort(profile, experts, top_k):
    def families(tokens):
        plan = plan_for(moe_problem(tokens, experts, top_k, 2048, 768), profile)
        return [launch.kernel.family for launch in plan.launches]

    for tokens in (1, 2, 8):
        assert families(tokens) == ["gather_qmv", "gather_qmv", "moe_combine"]
    assert families(512) == ["moe_count", "moe_place", "gather_qmm", "gather_qmm", "moe_combine"]


def test_apples_compiler_is_given_every_kernel_family(tmp_path):
    script = runpy.run_path(Path(__file__).parents[2] / "scripts" / "write_shaders.py")
    script["main"](tmp_path, "iq4_nl")
    written = [path.name for path in (tmp_path / "3").iterdir()]
    for family in source_dir("shaders").glob("*.metal"):
        assert any(name.startswith(f"{family.stem}_") for name in written), family
    for version, expected in [("3", False), ("4", True)]:
        texts = [path.read_text() for path in (tmp_path / version).iterdir()]
        assert {"matmul2d_descriptor" in text for text in texts} == {expected}
