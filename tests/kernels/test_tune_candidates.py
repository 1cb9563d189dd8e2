"""Every geometry that tuning may choose can be built, and is right."""

import os
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.nvrtc_builds import AMPERE, CompileOnly, are_binaries
from tests.support.targets import Poisoning, SimulatorRuntime, parametrize
from torch_metalq import FORMATS
from torch_metalq._device.backends import ShaderBackend, try_example
from torch_metalq._device.candidates import TOKEN_RANGES, candidates_for, own_geometry
from torch_metalq._ops.operator import TUNED, problem_of
from torch_metalq._plan.problem import Matrix, Product, plan_for
from torch_metalq._plan.profiles import APPLE, APPLE_TENSOR, HOPPER, NVIDIA, MatVec, Tiled

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="these compilers need Linux")
PROFILES = [APPLE, *APPLE_TENSOR.values(), NVIDIA, HOPPER]


def products(format, dtype):
    wide, tall = Matrix(FORMATS[format], 1024, 4096), Matrix(FORMATS[format], 4096, 1024)
    yield Product("linear", dtype, (wide,))
    yield Product("qkv", dtype, (tall, *[tall._replace(rows=256)] * 2))
    yield Product("gated", dtype, (wide, wide))
    yield Product("moe", dtype, (wide._replace(rows=2048), tall), 32, 4)


def sampled(profile):
    """Each shape of tile, dense and routed, or else the largest; and the largest mat-vec."""
    found = {}
    for dtype in (torch.bfloat16, torch.float32):
        # This format has the largest codebook.
        dense, *_, moe = products("iq2_s", dtype)
        for product in (dense, replace(moe, kind="grouped", matrices=moe.matrices[:1])):
            for tokens in TOKEN_RANGES:
                for each in candidates_for(product, tokens, profile):
                    shape = replace(each, splits=1, busy_groups=0) if type(each) is Tiled else each
                    found[product, shape] = None
    tiles = [case for case in found if type(case[1]) is Tiled]
    mat_vecs = [case for case in found if type(case[1]) is MatVec]
    if not os.environ.get("TORCH_METALQ_TEST_ALL"):
        staged = [case for case in tiles if case[1].units == profile.tiles[0].units]
        tiles = [max(staged, key=lambda case: (case[1].tokens + case[1].rows) * case[1].depth)]
    if profile.tiles[0].units != "simdgroup":
        return tiles
    return [*tiles, max(mat_vecs, key=lambda case: case[1].tokens * case[1].rows * case[1].sharers)]


@parametrize("profile", PROFILES)
@parametrize("dtype", [torch.float32, torch.bfloat16])
def test_candidates_keep_to_the_shaders_limits(profile, dtype):
    for product in products("q4_k", dtype):
        for tokens in TOKEN_RANGES:
            offered = candidates_for(product, tokens, profile)
            usual = [own_geometry(product, n, profile) for n in tokens]
            assert len(offered) > 1
            assert any(geometry in offered for geometry in usual)
            if dtype == torch.float32 and isinstance(usual[0], MatVec):
                assert all(isinstance(geometry, MatVec) for geometry in offered)
            for geometry in (each for each in offered if isinstance(each, MatVec)):
                assert geometry.tokens * geometry.rows <= 32
                assert geometry.threads <= 256
                assert geometry.simdgroups % geometry.sharers == 0
                assert not product.experts or (geometry.tokens, geometry.rows % 2) == (1, 0)


def test_kernels_may_change_at_other_token_counts_than_the_planners():
    linear, *_, moe = products("q4_k", torch.float16)
    for product, tokens in ((linear, 4), (linear, 16), (moe, 16), (moe, 64)):
        (span,) = (span for span in TOKEN_RANGES if span.most == tokens)
        kinds = {isinstance(each, MatVec) for each in candidates_for(product, span, APPLE)}
        assert kinds == {True, False}


@pytest.mark.slow
@needs_linux
@parametrize("profile", [APPLE, *APPLE_TENSOR.values()])
def test_apples_candidates_are_right_in_the_simulator(profile):
    for product, geometry in sampled(profile):
        backend = ShaderBackend("metal", Poisoning(SimulatorRuntime()), profile, geometry)
        problem = problem_of(product, 1)
        outcome = try_example(TUNED[product.kind], problem, geometry, backend, torch.device("cpu"))
        assert outcome.passed, (product, geometry, outcome)


@pytest.mark.usefixtures("needs_nvrtc")
def test_nvidias_candidates_compile():
    for product, geometry in sampled(NVIDIA):
        runtime = CompileOnly(NVIDIA, AMPERE)
        plan = plan_for(problem_of(product, 1), NVIDIA, geometry)
        distinct = {launch.kernel: launch for launch in plan.launches if launch.kernel.headers}
        runtime.launch(replace(plan, launches=tuple(distinct.values())), ())
        assert are_binaries(runtime.binaries), (product, geometry)
