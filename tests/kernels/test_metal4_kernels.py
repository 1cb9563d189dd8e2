"""The matmul2d products meet the numeric contract in the simulator, in both lane layouts."""

import sys
from dataclasses import replace

import pytest
import torch

import torch_metalq as mq
from tests.doubles import simulator
from tests.support.expert_cases import float_moe, random_experts, random_routing
from tests.support.fused_cases import random_case
from tests.support.references import (
    TILED_BOUNDS,
    assert_linear_is_right,
    random_weight,
    relative_error,
    width_of,
)
from tests.support.targets import (
    DTYPES,
    ON_APPLE_GPU,
    SHADER_TARGETS,
    SimulatorRuntime,
    Target,
    parametrize,
    sample,
)
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._device.device import processor_name
from torch_metalq._device.matrix_units import why_unavailable
from torch_metalq._plan.profiles import APPLE, APPLE_TENSOR

UNITS = list(APPLE_TENSOR)
pytestmark = [pytest.mark.slow]
needs_simulator = pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs Linux")
if ON_APPLE_GPU:
    TARGETS = [target for target in SHADER_TARGETS if target.name == "mps"]
    pytestmark += [
        pytest.mark.skipif(bool(why_unavailable(processor_name())), reason="needs Metal 4")
    ]
else:
    TARGETS = [
        Target(
            f"layout{n}",
            "cpu",
            lambda n=n: ShaderBackend("metal", SimulatorRuntime(n), APPLE),
            APPLE,
        )
        for n in (0, 1)
    ]
each_mode_and_layout = parametrize("units, target", [(u, t) for u in UNITS for t in TARGETS])


@parametrize(
    "units, target, format, dtype",
    [
        *sample(UNITS, TARGETS, ["q4_0", "iq3_s", "bf16"], DTYPES),
        # Only the direct mode has decoding of its own.
        *(
            ("direct", TARGETS[i % len(TARGETS)], format, DTYPES[i % 3])
            for i, format in enumerate(mq.FORMATS)
        ),
    ],
)
def test_dense_products_of_ragged_shapes(units, target, format, dtype):
    tile = APPLE_TENSOR[units].tiles[-1]
    for tokens, rows, groups in [(67, 70, 9), (1, 3, 1)]:
        width = width_of(groups, format)
        x = torch.randn(tokens, width + 8).to(dtype)[:, :width]
        packed, bias = random_weight(rows, width, format), torch.randn(rows).to(dtype)
        assert_linear_is_right(target, x, packed, format, bias, tile)


@each_mode_and_layout
def test_a_ragged_k_and_a_split_one(units, target):
    tile = replace(APPLE_TENSOR[units].tiles[0], splits=3)
    for width in (7, 100):
        x = torch.randn(37, width).half()
        assert_linear_is_right(target, x, random_weight(61, width, "f16"), "f16", None, tile)


@each_mode_and_layout
def test_tokens_that_are_broadcast_far_apart_or_bad(units, target):
    tile, packed = APPLE_TENSOR[units].tiles[-1], random_weight(61, 96, "q4_0")
    far = torch.empty(2**31 + 96, dtype=torch.float16).as_strided((3, 96), (2**30, 1)).normal_()
    for x in (torch.randn(1, 96).half().expand(19, 96), far)[: 1 if ON_APPLE_GPU else 2]:
        assert_linear_is_right(target, x, packed, "q4_0", None, tile)
    x = torch.randn(19, 96).half()
    x[18, 5] = torch.nan
    y = target.linear(x, packed, "q4_0", None, tile)
    assert y[18].isnan().all()
    assert y[:18].isfinite().all()


@parametrize("units, target", [("staged", TARGETS[-1]), ("direct", TARGETS[0])])
def test_a_fused_prompt(units, target):
    case = random_case("gated_linear", torch.randn(37, 96).half(), "q4_0", norm="plain")
    case.assert_is_right(target, APPLE_TENSOR[units].tiles[-1])


@each_mode_and_layout
@parametrize(
    "index, formats, dtype", [(0, ("q4_0", "f16"), DTYPES[1]), (1, ("q4_k", "q8_0"), DTYPES[2])]
)
def test_experts_with_ragged_tiles(units, target, index, formats, dtype):
    hidden, inner = width_of(3, formats[0]), 45 if formats[1] == "f16" else 96
    experts = random_experts(3, hidden, inner, formats)
    x, (ids, weights) = torch.randn(70, hidden).to(dtype), random_routing(70, 2, 3)
    ids[:, 0], ids[::5, 1] = 1, -1
    y = target.moe(x, ids, weights, experts, APPLE_TENSOR[units].expert_tiles[index])
    assert relative_error(y, float_moe(x, ids, weights, experts)) <= 2 * TILED_BOUNDS[dtype]


KERNEL = """
#include <metal_stdlib>
#include <metal_tensor>
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
using namespace metal;
using namespace mpp::tensor_ops;
kernel void k(device half* x [[buffer(0)]], device float* y [[buffer(1)]],
              uint lane [[thread_index_in_simdgroup]]) {
  matmul2d<matmul2d_descriptor(16, 32, 32, false, true, false), execution_simdgroup> op;
  using Rows = tensor<device half, dextents<int32_t, 2>, tensor_inline>;
  auto left = Rows(x, dextents<int32_t, 2>(32, 16), array<int, 2>({1, 32}));
  auto right = op.get_right_input_cooperative_tensor<half, half, float>();
  auto sums = op.get_destination_cooperative_tensor<Rows, remove_addrspace_t<decltype(right)>, float>();
  for (uint16_t i = 0; i < right.get_capacity(); ++i) {
    const auto index = right.get_multidimensional_index(i);
    right[i] = half(index[0] == index[1]);
    y[512 + index[1] * 32 + index[0]] = float(lane);
  }
  op.run(left, right, sums);
  for (uint16_t i = 0; i < sums.get_capacity(); ++i) {
    y[sums.get_multidimensional_index(i)[1] * 32 + sums.get_multidimensional_index(i)[0]] = sums[i];
  }
}
"""  # noqa: E501


def run_kernel(source, x, lane_layout=0):
    y = torch.full((48, 32), torch.nan)
    simulator.compile_kernel(source, "k", lane_layout=lane_layout).run(1, 32, [x, y])
    return y[:16], y[16:]


@needs_simulator
def test_the_stand_in_has_two_layouts():
    x = torch.randn(16, 32).half()
    (first, along_k), (second, along_n) = (run_kernel(KERNEL, x, layout) for layout in (0, 1))
    assert torch.equal(first, x.float())
    assert torch.equal(second, x.float())
    assert along_k[0, :5].tolist() == [0, 0, 0, 0, 1]
    assert along_n[0, 0] == along_n[1, 0] != along_n[0, 1]


@needs_simulator
@parametrize(
    "old, new, message",
    [
        ("(16, 32, 32,", "(8, 24, 32,", "one of them of 16"),
        ("(16, 32, 32,", "(16, 32, 24,", "a static K"),
        ("<half, half, float>", "<half, bfloat, float>", "the inputs have one type"),
        ("remove_addrspace_t<decltype(right)>", "decltype(right)", "no address space"),
        ("tensor<device half", "tensor<const device half", "not const"),
        ("op.run(", "auto copy = right; op.run(", "deleted constructor"),
    ],
)
def test_the_stand_in_refuses_what_apples_compiler_is_known_to(old, new, message):
    with pytest.raises(simulator.CompileError, match=message):
        simulator.compile_kernel(KERNEL.replace(old, new), "k")


@needs_simulator
def test_a_static_k_reads_past_the_edge():
    source = KERNEL.replace("(32, 16), array<int, 2>({1, 32})", "(24, 16), array<int, 2>({1, 24})")
    with pytest.raises(simulator.KernelFault):
        run_kernel(source, torch.randn(16, 24).half())
