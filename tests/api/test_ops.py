"""The operators as PyTorch sees them: registration, checks, gradients, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_metalq as mq
from tests.support.references import (
    assert_opcheck_passes,
    exact_linear,
    random_weight,
    relative_error,
)
from tests.support.targets import BACKEND_NAMES, DEVICES, DTYPES, parametrize, sample

ops = torch.ops.metalq
each_device = parametrize("device", DEVICES)
needs_cuda = pytest.mark.skipif("cuda" not in DEVICES, reason="needs an NVIDIA GPU")


@pytest.mark.slow
@each_device
@parametrize("format, dtype, has_bias", sample(["q4_0", "bf16"], DTYPES, [False, True]))
def test_opcheck_linear(device, format, dtype, has_bias):
    packed = random_weight(24, 64, format).to(device)
    x = torch.randn(2, 3, 64, dtype=dtype, device=device, requires_grad=True)
    bias = torch.randn(24, dtype=dtype, device=device, requires_grad=True) if has_bias else None
    assert_opcheck_passes(ops.linear, (x, packed, format, bias))


@pytest.mark.slow
@each_device
def test_opcheck_row_ops(device):
    packed, ids = random_weight(24, 64, "q8_0").to(device), torch.tensor([[3, 1]], device=device)
    for op, arguments in [(ops.dequantize, ()), (ops.embedding, (ids,))]:
        assert_opcheck_passes(op, (*arguments, packed, "q8_0", torch.bfloat16))


@each_device
def test_each_device_has_its_own_kernels(device):
    assert mq.backend(device) == BACKEND_NAMES[device]
    x, packed = torch.randn(3, 64), random_weight(24, 64, "q4_0")
    y = ops.linear(x.to(device), packed.to(device), "Q4_0")
    assert relative_error(y.cpu(), exact_linear(x, packed, "q4_0")) <= 1e-2


def bad_calls(device):
    x, ids = torch.ones(2, 64, device=device), torch.tensor([0], device=device)
    packed, bias = torch.zeros(8, 36, dtype=torch.uint8, device=device), x[0, :8]
    elsewhere, f32 = "cpu" if device != "cpu" else "meta", torch.float32
    return [
        (ops.linear, (x[:, :32], packed, "q4_0"), ValueError, r"\[2, 32\].*K = 64"),
        (ops.linear, (x[0, 0], packed, "q4_0"), ValueError, r"x has shape \[\]"),
        (ops.linear, (x.long(), packed, "q4_0"), TypeError, "x must be float32.*int64"),
        (ops.linear, (x.byte(), packed, "q4_0"), TypeError, "x must be float32.*uint8"),
        (ops.linear, (x, packed.float(), "q4_0"), TypeError, "must be uint8.*quantize"),
        (ops.linear, (x, packed[:, :35], "q4_0"), ValueError, "multiple of 18 bytes long, got 35"),
        (ops.linear, (x, packed, "q8_0"), ValueError, "multiple of 34 bytes"),
        (ops.linear, (x[:, :0], packed[:, :0], "q4_0"), ValueError, "positive multiple"),
        (ops.linear, (x, packed[0], "q4_0"), ValueError, r"\[rows, row_bytes\], got \[36\]"),
        (ops.linear, (x, packed, "q9"), ValueError, "unknown format 'q9'.*q4_0, .*q8_0"),
        (ops.linear, (x, packed, "q4_0", bias[:7]), ValueError, r"bias must have shape \[8\]"),
        (ops.linear, (x, packed, "q4_0", bias.half()), TypeError, "bias must have x's dtype"),
        (ops.linear, (x.to(elsewhere), packed, "q4_0"), ValueError, f"x is on {elsewhere}"),
        (ops.linear, (x, packed, "q4_0", bias.to(elsewhere)), ValueError, "bias is on"),
        (ops.dequantize, (packed, "q4_0", torch.int8), TypeError, "dtype must be float32"),
        (ops.dequantize, (packed[:, :20], "q4_0", f32), ValueError, "multiple of 18"),
        (ops.dequantize, (packed[0, 0], "q4_0", f32), ValueError, "got a scalar"),
        (ops.dequantize, (packed, "", f32), ValueError, "unknown format"),
        (ops.embedding, (ids.float(), packed, "q4_0", f32), TypeError, "int32 or int64"),
        (ops.embedding, (ids, packed[None], "q4_0", f32), ValueError, r"\[rows, row_bytes\]"),
        (ops.embedding, (ids.to(elsewhere), packed, "q4_0", f32), ValueError, "ids is on"),
    ]


@each_device
def test_bad_input_names_its_cause(device):
    # Loads the native kernels, which check for themselves.
    mq.backend(device)
    for op, arguments, error, message in bad_calls(device):
        with pytest.raises(error, match=message):
            op(*arguments)


@each_device
def test_calls_from_several_threads(device):
    packed = random_weight(200, 256, "q4_0").to(device)
    inputs = [torch.randn(1 + i % 12, 256, device=device) for i in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ops.linear(x, packed, "q4_0"), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert torch.equal(y, ops.linear(x, packed, "q4_0"))


@needs_cuda
@parametrize("tokens", [1, 6, 40])
def test_a_cuda_graph_replays_on_new_input(tokens):
    # No other test uses this pairing, so its kernel is also compiled during the capture.
    packed = random_weight(96, 2050, "f16").cuda()
    x = torch.zeros(tokens, 2050, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.linear(x, packed, "f16")
    x.normal_()
    graph.replay()
    assert torch.equal(y, ops.linear(x, packed, "f16"))


@needs_cuda
def test_launches_go_to_the_current_stream():
    packed, fresh = random_weight(96, 256, "q4_0").cuda(), torch.randn(1, 256, device="cuda")
    x, expected = torch.zeros_like(fresh), ops.linear(fresh, packed, "q4_0")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream the product would overtake this copy.
        torch.cuda._sleep(10**8)
        y = ops.linear(x.copy_(fresh), packed, "q4_0")
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@needs_cuda
@parametrize("tokens", [1, 4, 20])
def test_the_last_rows_of_a_weight_over_four_gigabytes(tokens):
    tail = random_weight(64, 16384, "q8_0")
    packed = tail.cuda().repeat(4096, 1)
    packed[:-64] = 0
    assert packed.nbytes > 2**32
    x = torch.randn(tokens, 16384)
    y = ops.linear(x.cuda(), packed, "q8_0").cpu()
    assert not y[:, :-64].any()
    assert relative_error(y[:, -64:], exact_linear(x, tail, "q8_0")) <= 2e-3
