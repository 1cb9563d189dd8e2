"""The products that carry a gradient back through packed weights."""

from dataclasses import replace

import pytest
import torch

import torch_metalq as mq
from tests.support.expert_cases import float_grouped, random_routing, random_stack
from tests.support.linear_cases import VIEWS
from tests.support.nvrtc_builds import HOPPER, CompileOnly, are_binaries
from tests.support.references import (
    TILED_BOUNDS,
    ggml_decode,
    random_weight,
    relative_error,
    width_of,
)
from tests.support.targets import (
    DEVICES,
    DTYPES,
    SHADER_TARGETS,
    TEST_ALL,
    call_on,
    parametrize,
)
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._plan.bodies import can_transpose
from torch_metalq._plan.profiles import NVIDIA

# Only the decoder differs among formats, and the forward products try each.
FORMATS = ["q4_0", "q4_k", "q6_k", "iq3_s", "nvfp4_scaled", "f16", "bf16"]


def cases(tiles_of):
    """Each tile, format and dtype. A GPU has the time for every combination."""
    found = []
    for target in SHADER_TARGETS:
        tiles = [replace(tile, units="transposed") for tile in tiles_of(target.profile)]
        formats = list(mq.FORMATS) if TEST_ALL else FORMATS
        for i, format in enumerate(formats):
            for j, tile in enumerate(tiles):
                dtype = DTYPES[(i + j // 2) % 3]
                is_nvidias = target.profile.primitives == "nvidia"
                is_chosen = not target.is_rationed or i % len(tiles) == j
                if is_chosen and can_transpose(mq.FORMATS[format], dtype, is_nvidias):
                    found.append((target, tile, format, dtype))
    return parametrize("target, tile, format, dtype", found)


def shapes(tile, format):
    """Rows and columns that end within a step and within a tile, and some that do not."""
    ragged = width_of(tile.rows // 32 + 1, format)
    return [(1, ragged), (3 * tile.depth + 5, ragged), (2 * tile.depth, width_of(1, format))]


def assert_is_right(y, exact, dtype):
    assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, dtype, True)
    assert relative_error(y, exact) <= TILED_BOUNDS[dtype]


@cases(lambda profile: [*profile.tiles, replace(profile.tiles[0], splits=3)])
def test_dense_by_each_plan(target, tile, format, dtype):
    for rows, width in shapes(tile, format):
        packed = random_weight(rows, width - 3 * (format == "f16"), format)
        for tokens in (1, tile.tokens + 3):
            grad = torch.randn(tokens, rows).to(dtype)
            y = target.run("_transposed_linear", grad, packed, format, geometry=tile)
            assert_is_right(y, grad.double() @ ggml_decode(packed, format).double(), dtype)


@cases(lambda profile: profile.expert_tiles)
def test_by_expert_by_each_plan(target, tile, format, dtype):
    ids = random_routing(tile.tokens + 9, 2, 3)[0]
    ids[::5, 1], ids[3, 0] = -1, 3
    for rows, width in shapes(tile, format):
        packed = random_stack(3, rows, width - 3 * (format == "f16"), format)
        for leading in (ids.shape, ids.shape[:1]):
            grad = torch.randn(*leading, rows).to(dtype)
            y = target.run("_transposed_grouped", grad, ids, packed, format, geometry=tile)
            exact = float_grouped(grad, ids, ggml_decode(packed, format).double().mT)
            assert_is_right(y, exact, dtype)
            assert not y[(ids < 0) | (ids > 2)].any()


@parametrize("target", SHADER_TARGETS)
def test_a_gradient_may_have_any_layout_or_be_empty(target):
    packed = random_weight(96, 64, "q4_0")
    for view in VIEWS.values():
        grad = view(lambda *shape: torch.randn(shape).half())
        y = target.run("_transposed_linear", grad, packed, "q4_0")
        assert_is_right(y, grad.double() @ ggml_decode(packed, "q4_0").double(), torch.half)
    assert target.run("_transposed_linear", grad[:0], packed, "q4_0").shape == (0, 64)
    assert not target.run("_transposed_linear", grad[:, :0], packed[:0], "q4_0").any()


@parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [5, 300])
def test_repeated_and_second_gradients_are_right_by_either_route(device, tokens):
    packed = random_weight(45, 64, "q4_0")
    weight = ggml_decode(packed, "q4_0").double()
    for _ in range(3):
        x, grad = (torch.randn(tokens, n).half().to(device).requires_grad_() for n in (64, 45))
        y = torch.ops.metalq.linear(x, packed.to(device), "q4_0")
        (first,) = torch.autograd.grad(y, x, grad, create_graph=True)
        assert relative_error(first, grad.cpu().double() @ weight) <= TILED_BOUNDS[torch.half]
        (second,) = torch.autograd.grad(first, grad, x)
        assert relative_error(second, x.cpu().double() @ weight.T) <= TILED_BOUNDS[torch.half]


def test_they_compile_for_nvidia_except_in_float32(needs_nvrtc):
    runtime, packed = CompileOnly(NVIDIA, HOPPER), random_stack(2, 8, 256, "q4_k")
    backend, grad = ShaderBackend("cuda", runtime, NVIDIA), torch.zeros(200, 8).bfloat16()
    backend.run(call_on("cpu", "_transposed_linear", grad, packed[0], "q4_k"))
    ids = torch.zeros(200, 1, dtype=torch.int64)
    backend.run(call_on("cpu", "_transposed_grouped", grad, ids, packed, "q4_k"))
    assert are_binaries(runtime.binaries)
    with pytest.raises(ValueError, match="cannot transpose a float32 tile"):
        backend.run(call_on("cpu", "_transposed_linear", grad.float(), packed[0], "q4_k"))
