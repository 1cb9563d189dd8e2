import math
from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metalq as mq
from tests.targets import DTYPES, every_geometry, parametrize
from torch_metalq._plan import (
    APPLE,
    NVIDIA,
    LinearProblem,
    MatVec,
    Tiled,
    choose_geometry,
    metal_source,
    plan_linear,
)

each_profile = parametrize("profile", [APPLE, NVIDIA])


def problem(tokens, rows, width, format="q4_0", dtype=torch.float16):
    format = mq.FORMATS[format]
    strides = (width, format.row_bytes(width))
    return LinearProblem(format, dtype, (tokens, rows), tokens, rows, width, *strides, False, True)


def without_splitting(geometry):
    if isinstance(geometry, Tiled):
        return replace(geometry, splits=1)
    return replace(geometry, sharers=1, simdgroups=1)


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
    assert without_splitting(choose_geometry(asked, profile)) in tested

    plan = plan_linear(asked, profile)
    for launch in plan.launches:
        assert launch.kernel.threads <= 256
        assert 0 < launch.groups * launch.kernel.threads < 2**32
    assert sum(4 * math.prod(scratch.shape) for scratch in plan.allocations[1:]) <= 20e6


@each_profile
def test_the_kernel_follows_the_shape(profile):
    def chosen(*shape):
        return choose_geometry(problem(*shape), profile)

    assert chosen(1, 128, 512) == profile.slim
    assert chosen(1, 65536, 4096) == profile.one_token
    assert chosen(1, 4096, 14336).sharers > 1
    assert chosen(1, 4096, 4096, "bf16").sharers > 1
    assert all(isinstance(chosen(n, 4096, 4096), MatVec) for n in range(2, 9))
    assert chosen(9, 1024, 4096).splits > 1
    assert chosen(512, 14336, 4096) == profile.tiles[-1]


def test_plans_are_cached_and_printable():
    plan = plan_linear(problem(1, 4096, 4096), APPLE)
    assert plan is plan_linear(problem(1, 4096, 4096), APPLE)
    assert str(plan) == "qmv<CodeProduct<Q4_0>, half, true, 1, 4, 2, 1>: 512 x 64 threads"


def test_metal_source_needs_no_file_and_no_nvidia_text():
    for launch in plan_linear(problem(9, 64, 4096), APPLE).launches:
        source = metal_source(launch.kernel)
        assert source.isascii()
        assert '#include "' not in source
        assert "asm" not in source
