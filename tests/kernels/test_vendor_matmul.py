"""Long prompts through a decoded weight and torch's matmul. The simulator stands in for CUDA."""

import sys
from dataclasses import replace

import pytest
import torch

import torch_metalq as mq
from tests.support.fused_cases import NORMS, OPS, random_case
from tests.support.references import assert_linear_is_right, random_weight
from tests.support.targets import (
    SHADER_TARGETS,
    SimulatorRuntime,
    Target,
    call_on,
    parametrize,
    sample,
)
from torch_metalq._device import vendor_matmul
from torch_metalq._device.cuda_runtime import replaying
from torch_metalq._device.vendor_matmul import vendor_serves
from torch_metalq._ops.dense import Linear
from torch_metalq._plan.profiles import APPLE, HOPPER, NVIDIA

TOKENS = 260
DTYPES = [torch.float16, torch.bfloat16]
TARGETS = [target for target in SHADER_TARGETS if target.profile.shader_tokens]
if sys.platform == "linux":
    profile = replace(APPLE, shader_tokens=NVIDIA.shader_tokens)
    TARGETS.append(
        Target(
            "simulator",
            "cpu",
            lambda: vendor_matmul.VendorMatmulBackend("cuda", SimulatorRuntime(), profile),
            profile,
        )
    )


def narrow_sums():
    return [getattr(torch.backends.cuda.matmul, name) for name in vendor_matmul._NARROW_SUMS]


@pytest.fixture
def products(monkeypatch):
    """For each call of torch's matmul: the weight's rows, and whether sums were in float32."""
    seen = []
    monkeypatch.setattr(vendor_matmul, "_MOST_WARPGROUP_WORK", 0)

    def watched(product):
        def call(*operands, out):
            seen.append((operands[-1].shape[1], not any(narrow_sums())))
            return product(*operands, out=out)

        return call

    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, watched(getattr(torch, name)))
    return seen


def test_which_prompts_it_serves():
    def serves(profile, tokens, format="q4_k", dtype=torch.half, width=4096, rows=65536):
        return vendor_serves(profile, [mq.FORMATS[format]], dtype, width, tokens, rows)

    assert [serves(NVIDIA, 128), serves(NVIDIA, 129)] == [False, True]
    assert [serves(HOPPER, 256), serves(HOPPER, 257)] == [False, True]
    assert [serves(HOPPER, tokens, rows=4096) for tokens in (2048, 2049)] == [False, True]
    assert serves(NVIDIA, 512, rows=32)
    assert serves(HOPPER, 129, "q4_0", width=576)
    assert serves(HOPPER, 512, "bf16", torch.bfloat16)
    assert not serves(HOPPER, 512, "bf16")
    assert not serves(HOPPER, 512, dtype=torch.float32)
    assert not serves(APPLE, 8192)


@pytest.mark.slow
@parametrize("target", TARGETS)
@parametrize("dtype, has_bias", sample(DTYPES, [False, True]))
def test_a_large_weight_goes_in_chunks(target, dtype, has_bias, products, monkeypatch):
    monkeypatch.setattr(vendor_matmul, "_MOST_DECODED_BYTES", 1)
    x = torch.randn(2, TOKENS // 2, 2 * 96).to(dtype)[..., ::2]
    bias, before = torch.randn(515).to(dtype) if has_bias else None, narrow_sums()
    assert_linear_is_right(target, x, random_weight(515, 96, "q4_0"), "q4_0", bias)
    assert products == [(256, True), (256, True), (3, True)]
    assert narrow_sums() == before
    assert any(before)


@pytest.mark.slow
@parametrize("target", TARGETS)
@parametrize("op, dtype, norm", sample(OPS, DTYPES, NORMS))
def test_fused_products(target, op, dtype, norm, products):
    x = torch.randn(TOKENS, 256).to(dtype)
    case = random_case(op, x, ["q4_k", "q8_0", "q6_k"], rows=(61, 0, 5), norm=norm)
    case.assert_is_right(target)
    assert len(products) == sum(len(part.packed) > 0 for part in case.parts)


@pytest.mark.slow
@parametrize("target", TARGETS)
@parametrize("has_bias", [False, True])
def test_a_repeated_call_skips_planning_and_gives_the_same_bits(target, has_bias, products):
    planned = []

    def kernel(*arguments):
        planned.append(arguments)
        return target.backend().run(Linear(*arguments))

    linear = replaying(kernel)
    for _ in range(3):
        x = torch.randn(TOKENS // 2, 2, 96).half().transpose(0, 1)
        bias = torch.randn(61).half() if has_bias else None
        call = call_on(target.device, "linear", x, random_weight(61, 96, "q4_0"), "q4_0", bias)
        assert torch.equal(linear(*call.arguments), target.backend().run(call))
    assert (len(planned), products) == (1, [(61, True)] * 6)


@pytest.mark.slow
@parametrize("target", TARGETS)
def test_a_bad_token_spoils_only_itself(target):
    x, packed = torch.randn(TOKENS, 96).half(), random_weight(61, 96, "q4_0")
    clean = target.linear(x, packed, "q4_0")
    x[0, 7] = torch.nan
    y = target.linear(x, packed, "q4_0")
    assert y[0].isnan().all()
    assert torch.equal(y[1:], clean[1:])
