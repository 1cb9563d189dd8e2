"""The shaders compile for NVIDIA GPUs. NVRTC needs no GPU, so this runs everywhere on Linux."""

from dataclasses import replace

import pytest
import torch

import torch_metalq as mq
from tests.support.cache_cases import empty_cache
from tests.support.expert_cases import random_experts, random_routing
from tests.support.float_attention_cases import Shape, random_call
from tests.support.fused_cases import OPS, random_case
from tests.support.nvrtc_builds import (
    AMPERE,
    HOPPER,
    TURING,
    CompileOnly,
    are_binaries,
    compile_linear,
)
from tests.support.references import random_weight
from tests.support.targets import (
    DTYPES,
    UNLIKE_FORMATS,
    Projection,
    Target,
    call_on,
    every_expert_geometry,
    linear_plans,
    parametrize,
    sample,
)
from torch_metalq._device import nvrtc
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._device.cuda_runtime import first_reads
from torch_metalq._ops.attention import Scoring
from torch_metalq._plan.profiles import APPLE, NVIDIA

pytestmark = pytest.mark.usefixtures("needs_nvrtc")


@pytest.mark.portability
@parametrize("geometry, format, dtype", linear_plans(NVIDIA))
def test_every_plan_compiles(geometry, format, dtype):
    assert are_binaries(compile_linear(NVIDIA, HOPPER, geometry, format, dtype))


@pytest.mark.parametrize("groups", [1, 7, 896])
@pytest.mark.parametrize("sizes", [[34], [10**9], [9_437_184, 2_883_584, 210, 4096]])
def test_what_a_kernel_reads_ahead_is_aligned_and_within_its_matrices(sizes, groups):
    matrices = [(8, 10**6), *((2**40 * (i + 1), size) for i, size in enumerate(sizes))]
    reads = first_reads(matrices, groups)
    asked = {at: size * groups for at, size in zip(reads[::2], reads[1::2], strict=True) if size}
    assert len(reads) == 6
    assert all(number % 16 == 0 for number in reads)
    assert all(size <= dict(matrices)[at] for at, size in asked.items())
    assert sum(asked.values()) == pytest.approx(min(3e6, sum(sizes)), abs=3 * 16 * groups)


@parametrize("geometry", [NVIDIA.unquantised, NVIDIA.tiles[-1]])
def test_ragged_rows_compile_for_the_oldest_gpu_with_these_primitives(geometry):
    assert are_binaries(compile_linear(NVIDIA, AMPERE, geometry, "bf16", width=100))


@parametrize("geometry", [APPLE.one_token, APPLE.few_tokens[0], *APPLE.tiles])
@parametrize("dtype", DTYPES)
def test_the_portable_text_compiles_for_older_gpus(geometry, dtype):
    assert are_binaries(compile_linear(APPLE, TURING, geometry, dtype=dtype))


@parametrize("format, dtype", sample(UNLIKE_FORMATS, DTYPES))
def test_row_kernels_compile(format, dtype):
    runtime = CompileOnly(NVIDIA, HOPPER)
    backend = ShaderBackend("cuda", runtime, NVIDIA)
    packed = random_weight(2, 256, format)
    backend.run(call_on("cpu", "dequantize", packed, mq.FORMATS[format], dtype))
    backend.run(call_on("cpu", "embedding", torch.tensor([0]), packed, mq.FORMATS[format], dtype))
    assert are_binaries(runtime.binaries)


@pytest.mark.portability
@parametrize(
    "profile, geometry, format, dtype",
    [
        (profile, *case)
        for profile, formats in ((NVIDIA, ["q4_0", "bf16"]), (APPLE, ["q8_0"]))
        for case in sample(every_expert_geometry(profile), formats, [torch.float16])
    ],
)
def test_expert_kernels_compile(profile, geometry, format, dtype):
    runtime = CompileOnly(profile, HOPPER if profile is NVIDIA else TURING)
    backend = ShaderBackend("cuda", runtime, profile, geometry)
    experts = random_experts(4, 64, 32, (format, format), "gelu")
    x, (ids, weights) = torch.zeros(3, 64, dtype=dtype), random_routing(3, 2, 4)
    backend.run(call_on("cpu", "moe", x, ids, weights, experts))
    backend.run(
        call_on("cpu", "grouped_linear", x, ids, experts.gate_up, experts.gate_up_format, None)
    )
    slots, results = torch.arange(4, dtype=torch.int32), x.new_empty(3, 2, 64)
    backend.run(call_on("cpu", "_moe_wave", results, x, ids, slots, experts, len(x)))
    backend.run(call_on("cpu", "_grouped_wave", results, x, ids, slots, Projection(*experts[:2])))
    backend.run(call_on("cpu", "_moe_combine", results, ids, weights, 4, dtype))
    assert are_binaries(runtime.binaries)


@parametrize("op", OPS)
@parametrize("geometry", [NVIDIA.one_token, replace(NVIDIA.tiles[0], splits=2)])
def test_fused_kernels_compile(op, geometry):
    runtime = CompileOnly(NVIDIA, HOPPER)
    target = Target("nvrtc", "cpu", lambda: ShaderBackend("cuda", runtime, NVIDIA))
    x = torch.zeros(1, 256, dtype=torch.bfloat16)
    random_case(op, x, ["q4_k", "q4_k", "iq4_xs"], norm="plain").run(target, geometry)
    target.run("rotary", x[None, None], x[None], x[None])
    assert are_binaries(runtime.binaries)


@parametrize(
    "profile, capability, size, per_coordinate",
    [(NVIDIA, HOPPER, 128, False), (NVIDIA, AMPERE, 80, True), (APPLE, TURING, 512, True)],
)
def test_cache_kernels_compile(profile, capability, size, per_coordinate):
    runtime = CompileOnly(profile, capability)
    backend = ShaderBackend("cuda", runtime, profile)
    cache = empty_cache(1, 1, 8, size, per_coordinate=per_coordinate)
    x = torch.ones(1, 4, 1, size, dtype=torch.float16)
    backend.run(call_on("cpu", "_kv_attention", cache, x.repeat(1, 1, 8, 1), None, Scoring(1.0)))
    backend.run(call_on("cpu", "_kv_append", cache, x[:, :1], x[:, :1], None))
    backend.run(call_on("cpu", "_kv_attention", cache, x, None, Scoring(1.0)))
    backend.run(call_on("cpu", "_kv_read", x[0, 0].half(), None))
    assert are_binaries(runtime.binaries)


@parametrize("profile, capability", [(NVIDIA, HOPPER), (APPLE, TURING)])
def test_choosing_kernels_compile(profile, capability):
    runtime = CompileOnly(profile, capability)
    logits, chosen = torch.zeros(1, 9, dtype=torch.bfloat16), torch.zeros(2, 1, dtype=torch.int64)
    for noise in (None, torch.ones(1, 9)):
        call = call_on("cpu", "_choose", logits, chosen, None, -1, noise)
        ShaderBackend("cuda", runtime, profile).run(call)
    assert are_binaries(runtime.binaries)


@parametrize("profile, capability", [(NVIDIA, HOPPER), (APPLE, TURING)])
def test_float_attention_compiles(profile, capability):
    runtime = CompileOnly(profile, capability)
    for tokens in (1, 4):
        call = random_call(Shape(8, 2, 128, 128), torch.bfloat16, 5, capacity=8192, tokens=tokens)
        ShaderBackend("cuda", runtime, profile).run(call)
    assert len(runtime.binaries) == 5
    assert are_binaries(runtime.binaries)


def test_a_compile_error_carries_the_compilers_message():
    with pytest.raises(RuntimeError, match=r'identifier "nonsense" is undefined'):
        nvrtc.compile_cubin("__global__ void f() { nonsense; }", "f", HOPPER)


def test_binaries_come_from_disk_unless_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path))
    compiled, real_compile = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *args: compiled.append(1) or real_compile(*args))
    first = compile_linear(NVIDIA, HOPPER, NVIDIA.slim)
    assert (compile_linear(NVIDIA, HOPPER, NVIDIA.slim), len(compiled)) == (first, 1)

    (stored,) = (tmp_path / "cuda").iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert (compile_linear(NVIDIA, HOPPER, NVIDIA.slim), len(compiled)) == (first, 2)
    assert compile_linear(NVIDIA, AMPERE, NVIDIA.slim) != first


def test_an_unwritable_cache_costs_only_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path / "file"))
    with pytest.warns(RuntimeWarning, match="cannot write to its cache"):
        assert are_binaries(compile_linear(NVIDIA, HOPPER, NVIDIA.slim))
