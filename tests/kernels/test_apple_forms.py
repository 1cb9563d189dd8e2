"""The forms of the products that differ among Apple's GPUs, and how a Mac comes by its own."""

from dataclasses import replace
from itertools import product as every

import pytest
import torch

from tests.support.fresh_mac import each_route, fresh_mac
from tests.support.references import assert_linear_is_right, ggml_decode, random_weight, width_of
from tests.support.targets import SHADER_TARGETS, TEST_ALL, parametrize, sample
from torch_metalq import FORMATS
from torch_metalq._device.apple_gpus import FIRST_WITH_BFLOAT, apple_profile, is_at_least
from torch_metalq._ops.dense import Linear
from torch_metalq._ops.joint import QkvLinear
from torch_metalq._plan.problem import plan_for
from torch_metalq._plan.profiles import APPLE, NVIDIA, MatVec, Tiled

run = fresh_mac

MAC_TARGETS = [target for target in SHADER_TARGETS if target.profile is APPLE]
OTHER_MAC = apple_profile(subnormal_halves=False, native_bfloat=True)
BLOCK_FORMATS = [name for name, format in FORMATS.items() if format.block_size > 1]
GEOMETRIES = [APPLE.one_token, APPLE.few_tokens[0], APPLE.tiles[-1]]


def with_profile(target, profile):
    def make_backend():
        return replace(target.make_backend(), profile=profile, choose=None)

    return replace(target, make_backend=make_backend, profile=profile)


def kernel_of(profile, dtype, tokens, format="q4_0", operator=Linear, geometry=None):
    problem = operator.typical(operator.typical_product(FORMATS[format], dtype), tokens)
    return next(each for each in plan_for(problem, profile, geometry).kernels if each.headers)


@parametrize("target", MAC_TARGETS)
@parametrize("geometry", GEOMETRIES if TEST_ALL else GEOMETRIES[:2])
@parametrize("format", BLOCK_FORMATS)
def test_codes_read_as_halves_give_each_of_ggmls_values(target, geometry, format):
    width = max(64, FORMATS[format].block_size)
    packed = random_weight(4, width, format)
    y = target.linear(torch.eye(width, dtype=torch.float16), packed, format, None, geometry)
    assert torch.equal(y, ggml_decode(packed, format).T.half())


@parametrize("target", MAC_TARGETS)
@parametrize("tokens", [1, 2])
def test_halves_serve_a_large_mean_and_tiny_activations(target, tokens):
    packed, x = random_weight(61, 1024, "q4_0"), torch.randn(tokens, 1024)
    assert_linear_is_right(target, (x + 30).half(), packed, "q4_0")
    assert_linear_is_right(target, (x * 1e-28).bfloat16(), packed, "q4_0")


@parametrize("target", MAC_TARGETS)
@parametrize(
    "geometry, format, dtype",
    sample(GEOMETRIES, FORMATS if TEST_ALL else ["q4_k", "iq3_s"], [torch.float16, torch.bfloat16]),
)
def test_the_other_forms_meet_the_contract(target, geometry, format, dtype):
    width = width_of(9, format)
    x, packed = torch.randn(geometry.tokens + 1, width).to(dtype), random_weight(67, width, format)
    assert_linear_is_right(with_profile(target, OTHER_MAC), x, packed, format, None, geometry)


def test_the_profile_decides_the_form():
    def shape(profile, dtype):
        return kernel_of(profile, dtype, 512).arguments[1]

    assert shape(APPLE, torch.bfloat16).startswith("TileShape<ByHalves<Q4_0>, bfloat, true, float,")
    assert shape(OTHER_MAC, torch.bfloat16).startswith("TileShape<Q4_0, bfloat, true, bfloat,")
    assert shape(APPLE, torch.float16).startswith("TileShape<ByHalves<Q4_0>, half, true, half,")
    # In float32 it would be too shallow for its threads to share.
    narrow = kernel_of(APPLE, torch.bfloat16, 512, geometry=Tiled(32, 32, 64, 16, 16))
    assert "bfloat, true, bfloat" in narrow.instance
    assert shape(APPLE, torch.float32).startswith("TileShape<Q4_0, float, true, float,")


def test_rows_are_cut_to_the_registers_whoever_chose_them():
    def rows(format, tokens, profile=APPLE, **options):
        return kernel_of(profile, torch.float16, tokens, format, **options).arguments[-3]

    assert [rows(format, 4) for format in ("q4_0", "q4_k", "q3_k")] == [5, 4, 3]
    assert [rows(format, 4, operator=QkvLinear) for format in ("q4_0", "q4_k")] == [4, 4]
    tall = MatVec(tokens=1, rows=8, simdgroups=2)
    assert [rows(format, 1, geometry=tall) for format in ("q4_0", "q3_k")] == [8, 4]
    assert rows("q4_0", 1, geometry=tall, operator=QkvLinear) == 4
    assert rows("q3_k", 1, NVIDIA, geometry=tall) == 8


def test_several_matrices_take_a_tile_where_one_alone_would():
    for profile, tokens in every((APPLE, NVIDIA), range(1, 10)):
        one, three = (
            kernel_of(profile, torch.bfloat16, tokens, operator=each).family
            for each in (Linear, QkvLinear)
        )
        assert three == f"qkv_{one}"


def test_bfloat16_is_native_from_the_m3():
    chips = ["Apple M1 Max", "Apple M2", "Apple M3 Pro", "Apple M10", "Apple A18 Pro", "a GPU"]
    found = [is_at_least(chip, FIRST_WITH_BFLOAT) for chip in chips]
    assert found == [False, False, True, True, True, False]


PROBED = """
from torch_metalq._device import device_for
FLUSHING = replacing(
    "return float((bit & 16) == 0 ? pair.x : pair.y);",
    "const float read = float((bit & 16) == 0 ? pair.x : pair.y);"
    "return read < 6.1e-5f ? 0.0f : read;",
)
with inject("ByHalves", edit=FLUSHING if {flushes} else None):
    x, packed = torch.randn(1, 256).half(), random_weight(40, 256, "q4_k")
    y = torch.ops.metalq.linear(x.to("mps"), packed.to("mps"), "q4_k")
assert relative_error(y, exact_linear(x, packed, "q4_k")) <= 2e-3
device = device_for(y.device)
print(device.backend.profile.subnormal_halves, counters().dispatches)
if {flushes}:
    assert "as integers, which is slower" in device.examine_afresh([])
"""


@pytest.mark.slow
@each_route
def test_a_gpu_that_flushes_halves_gets_the_other_form_and_is_asked_again(run, route):
    def outcome(flushes):
        return run(PROBED.format(flushes=flushes), strict=True, mps_route=route).stdout.split()

    # The probe, the kernel's self-test and the product; in the end, both verdicts are on disk.
    assert outcome(flushes=True) == ["False", "3"]
    assert outcome(flushes=False) == ["True", "3"]
    assert outcome(flushes=False) == ["True", "1"]


@pytest.mark.slow
def test_an_aborted_probe_raises_and_the_next_call_gets_the_kernels(run):
    program = """
import pytest
from tests.doubles import fake_mps
with fake_mps.aborting(), pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
    mq.backend("mps")
from torch_metalq._device import device_for, present_device
print(mq.backend("mps"), device_for(present_device("mps")).backend.profile.subnormal_halves)
"""
    result = run(program)
    assert (result.stdout, result.stderr) == ("metal True\n", "")
