"""The CPU kernels on every instruction set, through a driver that needs no torch."""

import itertools
import math
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import torch_metalq as mq
from tests import test_cache_kernels as cache_suite
from tests.cache_cases import empty_cache
from tests.expert_cases import ACTIVATIONS, float_moe, random_experts, random_routing
from tests.macos.once import made_once
from tests.references import ggml_decode
from tests.tools import require_tool
from torch_metalq._backends import Scoring
from torch_metalq._formats import CODEBOOK_NAMES, codebook
from torch_metalq._native import source_dir
from torch_metalq._native.isa import compile_flags, supported_isas
from torch_metalq._plan import READ_BLOCK

DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of FloatType

FORMATS = list(mq.FORMATS)
QUANTISED = [format for format in FORMATS if mq.FORMATS[format].block_size > 1]

# Where a block has its float16 factors, if not one at its start, and their relative sizes. A second
# factor centres the codes on zero, as an encoder would.
FACTORS = {
    "q4_1": {0: 1, 2: -7.5},
    "q5_1": {0: 1, 2: -15.5},
    "q2_k": {80: 1, 82: 1.5},
    "q3_k": {108: 1},
    "q4_k": {0: 1, 2: 7.5},
    "q5_k": {0: 1, 2: 15.5},
    "q6_k": {208: 1},
}


@dataclass(frozen=True)
class Target:
    isa: str
    compiler: str = "c++"
    flags: tuple[str, ...] = ()
    emulated_cpu: str | None = None


def targets():
    native = supported_isas()
    found = {isa: Target(isa) for isa in native}
    sanitize = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    found["sanitized"] = Target(native[0], flags=sanitize)
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        gcc = "aarch64-linux-gnu-g++"
        # A Cortex-A53 has no dot-product instruction, so one that slips in is fatal.
        found["neon"] = Target("neon", gcc, ("-static",), "cortex-a53")
        found["neon_dotprod"] = Target("neon_dotprod", gcc, ("-static",), "cortex-a76")
        # A Mac compiles with clang.
        cross = ("-static", "--target=aarch64-linux-gnu")
        found["neon_dotprod_clang"] = Target("neon_dotprod", "clang++-19", cross, "cortex-a76")
    return found


TARGETS = targets()


def raw_bytes(tensor):
    if tensor is None or tensor.numel() == 0:
        return b""
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@dataclass
class Weight:
    format: str
    packed: torch.Tensor
    values: torch.Tensor  # as the gguf package decodes them

    @classmethod
    def of(cls, format, packed):
        return cls(format, packed, ggml_decode(packed, format))

    def product(self, x, bias=None):
        return x.double() @ self.values.double().T + (0 if bias is None else bias.double())


def matrix_fields(packed, width, row_gap=0):
    spaced = torch.nn.functional.pad(packed, (0, row_gap), value=0xFF)
    without_last_gap = raw_bytes(spaced)[: spaced.numel() - row_gap]
    return without_last_gap, *spaced.shape[-2:], width


def stack_fields(packed, format, width):
    return format.name, *matrix_fields(packed, width), packed[0].numel()


def rows_fields(view):
    """The memory from a view's first value to its last, and where its rows lie in that."""
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    layout = (torch.tensor(numbers[:-1]) for numbers in (view.shape, view.stride()))
    return view.as_strided((span,), (1,)), *layout, view.dim() - 1


def cache_fields(cache):
    return (
        *(*cache.scales.shape[:3], cache.rotation.shape[-1]),
        *itertools.chain(*((codes, codes.shape[-1]) for codes in cache[:2])),
        *(cache.scales, int(cache.length), cache.rotation, cache.centroids),
        *(cache.centroids.dim() - 1, cache.key_mean, cache.key_gain),
    )


class Norm(NamedTuple):
    weight: torch.Tensor | None = None
    eps: float = 1e-6
    one_plus: int = 0

    def exact(self, x):
        if self.weight is None:
            return x.double()
        weight = self.weight.double() + self.one_plus
        return torch.nn.functional.rms_norm(x.double(), weight.shape, weight, self.eps)


NO_NORM = Norm()


class Driver:
    device = "cpu"

    def __init__(self, process):
        self.process = process
        tables = [(name.encode(), codebook(name)) for name in CODEBOOK_NAMES]
        self._send(len(tables), *itertools.chain(*tables))

    def linear(self, x, weight, bias=None, threads=1, row_gap=0):
        return self.fused(x, [(weight, bias)], threads=threads, row_gap=row_gap)

    def fused(self, x, parts, norm=NO_NORM, gate="", residual=None, scale=1, threads=1, row_gap=0):
        fields = [len(x), x, *norm, gate or "none", residual, scale, len(parts)]
        for weight, bias in parts:
            fields += [weight.format, *matrix_fields(weight.packed, x.shape[1], row_gap), bias]
        rows = sum(len(weight.packed) for weight, _ in parts) // (2 if gate else 1)
        return self._request("linear", (len(x), rows), x.dtype, threads, *fields)

    def dequantize(self, weight, dtype, ids=None, threads=1, row_gap=0):
        count, width = len(weight.packed if ids is None else ids), weight.values.shape[1]
        fields = (weight.format, *matrix_fields(weight.packed, width, row_gap), ids, count)
        return self._request("dequantize", (count, width), dtype, threads, *fields)

    def moe(self, x, ids, weights, experts, threads):
        gate_up, gate_up_format, down, down_format, activation = experts
        fields = (
            *(ids, *ids.shape, len(down)),
            *stack_fields(gate_up, gate_up_format, x.shape[1]),
            *stack_fields(down, down_format, gate_up.shape[1] // 2),
            *(activation, x, weights),
        )
        return self._request("moe", x.shape, x.dtype, threads, *fields)

    def rms_norm(self, x, norm, threads=1):
        fields = (*rows_fields(x), x.shape[-1], *norm)
        return self._request("rms_norm", x.shape, x.dtype, threads, *fields)

    def rotary(self, x, cos, sin, threads=1):
        fields = (*rows_fields(x), *rows_fields(cos), *rows_fields(sin), x.shape[-1], cos.shape[-1])
        return self._request("rotary", x.shape, x.dtype, threads, *fields)

    def run(self, op, *arguments):
        """As a target of the cache's suite."""
        return getattr(self, op)(*arguments)

    def kv_append(self, cache, keys, values, keep):
        fields = (*cache_fields(cache), *rows_fields(keys), *rows_fields(values), keep)
        self._send("kv_append", DTYPES.index(keys.dtype), 3, 0, *fields)
        for stored in cache[:3]:
            stored.copy_(self._receive(stored.shape, stored.dtype))
        return cache.length + keys.shape[2]

    def kv_attention(self, cache, queries, sinks, scoring, threads=2):
        fields = (*cache_fields(cache), *rows_fields(queries), sinks, *scoring)
        shape = queries.transpose(1, 2).shape
        return self._request("kv_attention", shape, queries.dtype, threads, *fields)

    def kv_read(self, rows, centroids):
        size = rows.shape[1] * (1 if centroids is None else 2)
        shape = (-(-len(rows) // READ_BLOCK), size)
        return self._request("kv_read", shape, torch.float32, 2, rows, centroids, len(rows), size)

    def _send(self, *fields):
        for field in fields:
            if isinstance(field, str | int | float):
                self.process.stdin.write(f"{field}\n".encode())
            else:
                buffer = field if isinstance(field, bytes) else raw_bytes(field)
                self.process.stdin.write(b"%d\n" % len(buffer) + buffer)
        self.process.stdin.flush()

    def _request(self, op, shape, dtype, threads, *fields):
        self._send(op, DTYPES.index(dtype), threads, math.prod(shape), *fields)
        return self._receive(shape, dtype)

    def _receive(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        reply = self.process.stdout.read(size)
        assert len(reply) == size, f"the driver ended with status {self.process.wait()}"
        return torch.frombuffer(bytearray(reply), dtype=dtype).view(shape)


def build_driver(target, program):
    kernels = source_dir("csrc") / "cpu"
    subprocess.run(
        [
            require_tool(target.compiler),
            *compile_flags(target.isa, sys.platform),
            *target.flags,
            *("-std=c++17", "-Werror", "-pthread", f"-I{kernels}"),
            *(source for source in kernels.glob("*.cpp") if source.name != "ops.cpp"),
            Path(__file__).parent / "cpu_driver" / "driver.cpp",
            *("-o", program),
        ],
        check=True,
    )


@pytest.fixture(scope="module", params=TARGETS)
def driver(request, tmp_path_factory):
    """Built once for all of a run's workers."""
    target = TARGETS[request.param]
    emulator = []
    if target.emulated_cpu:
        emulator = [require_tool("qemu-aarch64"), "-cpu", target.emulated_cpu]
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    folder = made_once(
        run / f"cpu-driver-{request.param}", lambda folder: build_driver(target, folder / "driver")
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*emulator, folder / "driver"], **pipes) as process:
        yield Driver(process)
    assert process.returncode == 0


def random_blocks(format, rows, width):
    layout = mq.FORMATS[format]
    shape = (rows, -(-width // layout.block_size), layout.block_bytes)
    return torch.randint(256, shape, dtype=torch.uint8)


def with_moderate_scales(format, blocks):
    if format == "mxfp4":
        blocks[..., 0] = torch.randint(119, 122, blocks.shape[:2])
    else:
        signs = torch.randint(2, (*blocks.shape[:2], 1)) * 2 - 1
        scales = signs * (1 + torch.rand(signs.shape)) / 512
        for offset, size in FACTORS.get(format, {0: 1}).items():
            blocks[..., offset : offset + 2] = (size * scales).half().view(torch.uint8)
    return Weight.of(format, blocks.flatten(1))


def random_weight(format, rows, width):
    """Random bytes with moderate scales, in rows of at least `width` values."""
    if format in QUANTISED:
        return with_moderate_scales(format, random_blocks(format, rows, width))
    dtype = torch.float16 if format == "f16" else torch.bfloat16
    return Weight.of(format, torch.randn(rows, width).to(dtype).view(torch.uint8))


def random_tokens(count, weight):
    return torch.randn(count, weight.values.shape[1])


def relative_error(result, reference, dim=None):
    return (result.double() - reference).norm(dim=dim) / reference.norm(dim=dim)


def error_bound(format, dtype=torch.float32):
    if format in QUANTISED:
        return 1e-2
    return 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps


def assert_same_bits(result, expected):
    """Tells the two zeros apart, but not one NaN from another."""
    assert torch.equal(result.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert raw_bytes(result[numbers]) == raw_bytes(expected[numbers])


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_equals_ggml(driver, format):
    for (rows, width), dtype in itertools.product([(1, 1), (5, 99), (37, 576), (3, 4609)], DTYPES):
        weight = random_weight(format, rows, width)
        expected = weight.values.to(dtype)
        assert_same_bits(driver.dequantize(weight, dtype, threads=2), expected)
        ids = torch.randint(rows, (7,))
        assert_same_bits(driver.dequantize(weight, dtype, ids, row_gap=3), expected[ids])


@pytest.mark.parametrize("format", QUANTISED)
def test_any_bytes_decode_as_in_ggml(driver, format):
    """Every entry of a grid, and scales that are zero, subnormal, huge, infinite or NaN."""
    blocks = random_blocks(format, 16, 64 * mq.FORMATS[format].block_size)
    for offset in FACTORS.get(format, [0]):
        for row, factor in enumerate([0.0, -0.0, 2**-24]):
            blocks[row, :, offset : offset + 2] = torch.tensor([factor]).half().view(torch.uint8)
    blocks[-4:, :, 0] = torch.arange(256).view(4, 64)  # MXFP4's exponent
    weight = Weight.of(format, blocks.flatten(1))
    assert_same_bits(driver.dequantize(weight, torch.float32), weight.values)


@pytest.mark.parametrize("format", QUANTISED)
def test_whole_panels_end_with_their_tensor(driver, format):
    """Partial panels are copied, so only whole ones show the sanitizer a read beyond a block."""
    weight = random_weight(format, 32, 1)
    x = random_tokens(3, weight)
    result = driver.linear(x, weight)
    assert relative_error(result, weight.product(x)) < error_bound(format)
    assert_same_bits(driver.linear(x[:1], weight), result[:1])


@pytest.mark.parametrize("format", ["f16", "bf16", "q4_0"])
def test_every_sixteen_bit_pattern_converts_exactly(driver, format):
    """As weights and as scales: zeros, subnormals, ties, overflow, infinities and NaNs."""
    packed = torch.arange(-(2**15), 2**15).short().view(torch.uint8).view(-1, 2)
    if format == "q4_0":
        codes = torch.randint(256, (len(packed), 16), dtype=torch.uint8)
        packed = torch.cat([packed, codes], dim=1)
    weight = Weight.of(format, packed.view(64, -1))
    for dtype in DTYPES:
        assert_same_bits(driver.dequantize(weight, dtype), weight.values.to(dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_ragged_products_meet_the_contract(driver, format):
    shapes = [(1, 250, 1), (1, 61, 96), (2, 47, 7), (3, 65, 577), (65, 33, 100), (130, 3, 31)]
    for index, ((tokens, rows, width), dtype) in enumerate(itertools.product(shapes, DTYPES)):
        weight = random_weight(format, rows, width)
        x = random_tokens(tokens, weight).to(dtype)
        bias = torch.randn(rows).to(dtype) if index % 2 else None
        result = driver.linear(x, weight, bias, threads=2, row_gap=index % 4)
        error = relative_error(result, weight.product(x, bias))
        assert error < error_bound(format, dtype), (tokens, rows, width, dtype)


@pytest.mark.parametrize("format", QUANTISED)
def test_integer_sums_are_exact_even_at_their_largest(driver, format):
    """Activations that int8 holds exactly leave no error for a saturated sum to hide in."""
    blocks = random_blocks(format, 40, 256)
    for row, byte in enumerate([0x00, 0x77, 0x7F, 0x80, 0xFF]):
        blocks[row] = byte
    weight = with_moderate_scales(format, blocks)
    x = torch.randint(-127, 128, (4, 256)).float()
    x[0], x[1], x[2:, ::32] = 127, -127, 127
    assert relative_error(driver.linear(x, weight), weight.product(x), dim=1).max() < 1e-5


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q2_k"])
def test_outliers_do_not_drown_their_neighbours(driver, format):
    weight = random_weight(format, 256, 1024)
    x = random_tokens(6, weight)
    # One scale for 32 values alone leaves an error above 1% in the first three.
    x[0, ::32] = 60
    x[1, 5::256] = -200
    x[2] = x[2] * (torch.arange(1024) < 32) + 100 * (torch.arange(1024) == 9)
    x[3:] = torch.distributions.StudentT(2.0).sample((3, 1024))
    assert relative_error(driver.linear(x, weight), weight.product(x), dim=1).max() < 1e-2


@pytest.mark.parametrize("format", ["q4_0", "q2_k", "mxfp4", "f16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_activations_keep_their_range(driver, format, dtype):
    weight = random_weight(format, 128, 256)
    magnitudes = torch.tensor([1e-37, 1e-25, 1e5, 1e25, 1e36, 0])
    x = (random_tokens(len(magnitudes), weight) * magnitudes[:, None]).to(dtype)
    result = driver.linear(x, weight)
    errors = relative_error(result[:-1], weight.product(x[:-1]), dim=1)
    assert errors.max() < error_bound(format, dtype)
    assert not result[-1].any()


@pytest.mark.parametrize(
    ("exponent", "magnitude"), [(0, 1e30), (1, 1e3), (250, 1e-3), (250, 1e-30)]
)
def test_mxfp4_weights_keep_their_range(driver, exponent, magnitude):
    blocks = random_blocks("mxfp4", 128, 256)
    blocks[..., 0] = exponent
    weight = Weight.of("mxfp4", blocks.flatten(1))
    for tokens in (1, 3):
        x = magnitude * random_tokens(tokens, weight)
        assert relative_error(driver.linear(x, weight), weight.product(x)) < 1e-2


@pytest.mark.parametrize("format", ["q4_0", "q2_k", "bf16"])
def test_nan_and_infinity_stay_in_their_token(driver, format):
    weight = random_weight(format, 37, 99)
    for dtype, poison in itertools.product(DTYPES, [math.nan, math.inf, -math.inf]):
        x = random_tokens(5, weight).to(dtype)
        expected = driver.linear(x, weight)
        x[1, 0] = x[3, -1] = poison
        expected[[1, 3]] = math.nan
        assert_same_bits(driver.linear(x, weight), expected)


@pytest.mark.parametrize("format", ["q4_0", "q4_k", "q6_k", "iq2_xs", "mxfp4", "bf16"])
def test_bits_depend_on_neither_threads_nor_other_tokens(driver, format):
    weight = random_weight(format, 150, 512)
    x = torch.distributions.StudentT(3.0).sample((70, 512))
    expected = driver.linear(x, weight)
    for threads in (2, 3, 7):
        assert_same_bits(driver.linear(x, weight, threads=threads), expected)
    for tokens in (slice(0, 1), slice(33, 37), slice(6, 70)):
        assert_same_bits(driver.linear(x[tokens], weight, threads=2), expected[tokens])


@pytest.mark.parametrize(
    ("format", "inner", "activation", "dtype", "bound"),
    [
        ("q4_0", 96, "silu", torch.bfloat16, 2e-2),
        ("f16", 21, "gelu", torch.float32, 2e-5),
        ("f16", 37, "gelu_tanh", torch.float32, 2e-5),
    ],
)
def test_a_layer_of_experts(driver, format, inner, activation, dtype, bound):
    experts = random_experts(4, 64, inner, (format, format), activation)
    # A fifth of the ids name no expert, and each expert gets more than one run.
    x, (ids, weights) = (5 * torch.randn(130, 64)).to(dtype), random_routing(130, 3, 5)
    y, exact = driver.moe(x, ids, weights, experts, threads=3), float_moe(x, ids, weights, experts)
    assert (y - exact).norm() <= bound * exact.norm()


def random_parts(formats, rows, width, dtype):
    """Every other matrix has a bias."""
    weights = [
        random_weight(format, max(n, 1), width) for format, n in zip(formats, rows, strict=True)
    ]
    return [
        (Weight(w.format, w.packed[:n], w.values[:n]), None if i % 2 else torch.randn(n).to(dtype))
        for i, (w, n) in enumerate(zip(weights, rows, strict=True))
    ]


@pytest.mark.parametrize(
    ("formats", "rows"),
    [
        (("q4_0", "q4_0", "q4_0"), (96, 32, 32)),
        (("q4_0", "q8_0", "q4_1"), (37, 1, 50)),  # alike but for the shift of their codes
        (("q4_k", "f16", "q6_k"), (50, 19, 33)),
        (("q6_k", "bf16", "f16"), (0, 45, 3)),
    ],
)
def test_products_side_by_side_have_the_bits_of_separate_ones(driver, formats, rows):
    for tokens, dtype in zip((1, 3, 66), DTYPES, strict=True):
        parts = random_parts(formats, rows, 256, dtype)
        x = torch.distributions.StudentT(3.0).sample((tokens, 256)).to(dtype)
        apart = [driver.linear(x, weight, bias) for weight, bias in parts if len(weight.packed)]
        assert_same_bits(driver.fused(x, parts, threads=3), torch.cat(apart, dim=1))


@pytest.mark.parametrize(
    ("formats", "width", "gate", "bound"),
    [
        (("q4_0", "q6_k"), 256, "silu", 2e-2),
        (("f16", "bf16"), 77, "gelu", 2e-5),
        (("f16", "f16"), 3, "gelu_tanh", 2e-5),
    ],
)
def test_a_gate_after_a_norm(driver, formats, width, gate, bound):
    parts = random_parts(formats, (133, 133), width, torch.float32)
    x, norm = 30 * torch.randn(66, width), Norm(torch.randn(width), 100.0, width % 2)
    x[5, -1] = math.nan
    gates, ups = (weight.product(norm.exact(x), bias) for weight, bias in parts)
    exact = ups * ACTIVATIONS[gate](gates)
    y = driver.fused(x, parts, norm, gate, threads=3)
    assert torch.equal(y.isnan(), exact.isnan())
    assert relative_error(y.nan_to_num(), exact.nan_to_num()) < bound
    assert_same_bits(driver.fused(x[-1:], parts, norm, gate, threads=2), y[-1:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_residual_takes_a_scaled_product(driver, dtype):
    for format, tokens in [("q4_0", 1), ("bf16", 66)]:
        ((weight, bias),) = parts = random_parts([format], [133], 96, dtype)
        x, residual = random_tokens(tokens, weight).to(dtype), torch.randn(tokens, 133).to(dtype)
        y = driver.fused(x, parts, residual=residual, scale=0.22, threads=2)
        exact = residual + 0.22 * weight.product(x, bias)
        assert relative_error(y, exact) < error_bound(format, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_norm_of_strided_rows(driver, dtype):
    for width in (1, 37, 128):
        x = torch.randn(2, 40, 5, width + 3).to(dtype)[:, :, 1:4, 2:-1].transpose(0, 1)
        norm = Norm(torch.randn(width).to(dtype), 0.25, width % 2)
        y = driver.rms_norm(x, norm, threads=2)
        assert relative_error(y, norm.exact(x)) < error_bound("f16", dtype)


def test_the_norm_takes_values_whose_squares_are_out_of_range(driver):
    x = torch.randn(4, 99) * torch.tensor([1e-35, 1e-22, 1e22, 1e36])[:, None]
    norm = Norm(torch.randn(99), eps=0.0)
    assert relative_error(driver.rms_norm(x, norm), norm.exact(x), dim=1).max() < 1e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rotating_strided_heads(driver, dtype):
    for batch, size, rotated in [(1, 64, 64), (2, 81, 42), (2, 2, 2)]:
        x = torch.randn(2, 23, 5, size).to(dtype)[:, :, 1:4].transpose(1, 2)
        cos, sin = torch.randn(batch, 23, 2, rotated).to(dtype).unbind(2)
        exact = x.double()
        first, second = exact[..., :rotated].chunk(2, dim=-1)
        turned = torch.cat([-second, first], dim=-1)
        exact[..., :rotated] = exact[..., :rotated] * cos[:, None] + turned * sin[:, None]
        y = driver.rotary(x, cos, sin, threads=2)
        assert relative_error(y, exact) < error_bound("f16", dtype)


@pytest.mark.parametrize(
    ("size", "widths", "per_coordinate", "group", "dtype"),
    [
        (128, (8, 4), False, 4, torch.float32),
        (48, (4, 8), False, 3, torch.float32),
        (80, (4, 4), True, 1, torch.float16),
        (32, (8, 4), True, 2, torch.bfloat16),
        (16, (4, 4), False, 7, torch.float32),
    ],
)
def test_the_packed_cache(driver, size, widths, per_coordinate, group, dtype):
    layout = (size, widths, per_coordinate, group, dtype)
    cache_suite.test_append_stores_the_nearest_levels_at_each_vectors_norm(driver, *layout)
    # Full to its last slot, so that the sanitizer sees a read beyond it.
    keep = torch.arange(131)[None] >= 70
    cache = cache_suite.filled(empty_cache(1, 2, 77, size, widths, per_coordinate), 131, keep)
    queries = (2 * torch.randn(1, 2, 2 * group + 1, size)).to(dtype)[:, :, 1:].transpose(1, 2)
    sinks = torch.randn(2 * group).to(dtype)
    cache_suite.assert_attention_is_right(driver, cache, queries[:, :, :1], window=77)
    cache_suite.assert_attention_is_right(driver, cache, queries, sinks, window=50, softcap=3.0)


def test_the_packed_cache_with_extreme_vectors(driver):
    cache_suite.test_zero_tiny_huge_and_bad_vectors(driver)
    cache_suite.test_a_query_that_sees_only_padding_gives_zeros(driver)
    cache_suite.test_a_bad_key_spoils_only_the_queries_that_see_it(driver)


@pytest.mark.parametrize(("length", "tokens"), [(3100, 1), (2050, 23), (70, 70)])
def test_attention_in_pieces_has_the_same_bits_on_any_threads(driver, length, tokens):
    # In the longest, the whole first piece is padding.
    keep = torch.arange(length)[None] >= length - 2000
    cache = cache_suite.filled(empty_cache(1, 1, length, 16), length, keep)
    queries, sinks = 3 * torch.randn(1, 3, tokens, 16), 8 + torch.randn(3)
    y = cache_suite.assert_attention_is_right(driver, cache, queries, sinks)
    assert_same_bits(driver.kv_attention(cache, queries, sinks, Scoring(0.25), threads=1), y)
    assert_same_bits(driver.kv_attention(cache, queries, sinks, Scoring(0.25), threads=5), y)


def test_the_read_benchmarks_kernels(driver):
    cache_suite.test_the_read_benchmarks_kernels_add_up_every_value(driver, 32)
