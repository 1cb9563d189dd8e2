"""`_residual_moe` is `moe` with the residual added in its last launch, on every target."""

from dataclasses import replace

import pytest
import torch

from tests.support.expert_cases import float_moe, product_bound, random_experts, random_routing
from tests.support.nvrtc_builds import HOPPER, CompileOnly, are_binaries
from tests.support.references import relative_error
from tests.support.targets import TARGETS, call_on, parametrize
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._device.candidates import TOKEN_RANGES
from torch_metalq._device.tuned import find_tuned
from torch_metalq._device.tuned_file import Tuned
from torch_metalq._ops import routing
from torch_metalq._ops.moe import residual_moe
from torch_metalq._plan.problem import plan_for
from torch_metalq._plan.profiles import APPLE, NVIDIA, PLAINEST_MAT_VEC

EXPERTS, HIDDEN = 12, 288


def random_layer(tokens, top_k, dtype=torch.float32):
    x, (ids, weights) = (
        torch.randn(tokens, HIDDEN).to(dtype),
        random_routing(tokens, top_k, EXPERTS),
    )
    return x, ids, weights, random_experts(EXPERTS, HIDDEN, 32)


def assert_is_right(target, *layer):
    x, scale = layer[0], -0.22
    term = scale * float_moe(*layer)
    residual = (torch.randn(x.shape) * term.std()).to(x.dtype)
    y = target.run("_residual_moe", *layer, residual, scale)
    assert (y.shape, y.dtype, y.is_contiguous()) == (x.shape, x.dtype, True)
    assert relative_error(y, residual + term) <= 2 * product_bound(target, x.dtype, len(x))


@parametrize("target", TARGETS)
@parametrize(
    "tokens, top_k, dtype",
    [(1, 8, torch.float16), (1, 3, torch.float32), (2, 11, torch.float32), (25, 2, torch.float32)],
)
def test_against_float64_with_a_dropped_entry(target, tokens, top_k, dtype):
    x, ids, weights, experts = random_layer(tokens, top_k, dtype)
    ids[0, 1] = -1
    assert_is_right(target, x, ids, weights, experts)


@parametrize("target", [target for target in TARGETS if target.profile])
def test_each_chunk_meets_its_own_part_of_the_residual(target, monkeypatch):
    monkeypatch.setattr(routing, "_MOST_CHUNK_ENTRIES", 4)
    layer = random_layer(5, 2)
    problem, _ = call_on("cpu", "_residual_moe", *layer, layer[0], -0.22).prepare()
    assert len(plan_for(problem, target.profile).launches) == 9
    assert_is_right(target, *layer)


@parametrize("target", TARGETS)
@parametrize("dtype, scale", [(torch.float32, 1.0), (torch.float16, 0.22), (torch.bfloat16, 0.22)])
def test_it_has_the_bits_of_moe_and_torchs_sum(target, dtype, scale):
    layer = random_layer(2, 11, dtype)
    plain = target.moe(*layer)
    residual = plain.flip(-1)
    y = target.run("_residual_moe", *layer, residual, scale)
    assert torch.equal(y, residual + plain * scale)


@parametrize("target", TARGETS)
def test_with_no_entries_it_is_a_copy_of_the_residual(target):
    residual = torch.randn(2, HIDDEN)
    y = target.run("_residual_moe", *random_layer(2, 0), residual)
    assert torch.equal(y, residual)
    assert y.data_ptr() != residual.data_ptr()


def test_it_takes_the_launches_and_the_tuned_geometry_of_moe():
    layer = random_layer(1, 4)
    call = call_on("cpu", "_residual_moe", *layer, layer[0])
    (problem, _), (plain, _) = call.prepare(), call.moe.prepare()
    assert plan_for(problem, APPLE).kernels[:-1] == plan_for(plain, APPLE).kernels[:-1]
    assert len(plan_for(problem, APPLE).launches) == 3
    tuned = Tuned(PLAINEST_MAT_VEC, None, 2.0, 1.0)
    assert find_tuned({(plain.product()[0], TOKEN_RANGES[0]): tuned}, problem, APPLE) is tuned


def test_a_residual_unlike_x_is_refused():
    layer = random_layer(2, 2)
    call = call_on("cpu", "_residual_moe", *layer, layer[0])
    residual_moe(*call.arguments)
    with pytest.raises(ValueError, match=rf"residual must have shape \[2, {HIDDEN}\]"):
        residual_moe(*replace(call, residual=call.x[:1]).arguments)
    with pytest.raises(TypeError, match="residual must have x's dtype"):
        residual_moe(*replace(call, residual=call.x.half()).arguments)


@pytest.mark.usefixtures("needs_nvrtc")
def test_it_compiles_for_nvidia():
    runtime, layer = CompileOnly(NVIDIA, HOPPER), random_layer(1, 2, torch.float16)
    ShaderBackend("cuda", runtime, NVIDIA).run(call_on("cpu", "_residual_moe", *layer, layer[0]))
    assert are_binaries(runtime.binaries)
