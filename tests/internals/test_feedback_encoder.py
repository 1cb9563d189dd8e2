"""Error feedback on one matrix, against float64 algebra and the gguf package's decoding."""

import pytest
import torch

import torch_metalq as mq
from tests.support.references import ggml_decode
from tests.support.targets import DEVICES, parametrize
from torch_metalq._formats.feedback import FeedbackEncoder

SEARCHED = [name for name, format in mq.FORMATS.items() if format._largest and not format._dtype]


def inputs(width):
    """Correlated, and with columns of different sizes."""
    shared = torch.randn(2048, 24) @ torch.randn(24, width) / 4
    return (shared + 0.3 * torch.randn(2048, width)) * (0.5 + torch.rand(width))


def encoded(weight, name, hessian, drift=None):
    decoded = torch.empty_like(weight)
    packed = FeedbackEncoder(mq.FORMATS[name], hessian, drift).encode(weight, decoded)
    torch.testing.assert_close(decoded.cpu(), ggml_decode(packed, name).float())
    return packed, decoded.cpu()


@parametrize("name", SEARCHED)
def test_every_format_at_least_halves_the_error_of_its_outputs(name):
    x, weight = inputs(512), torch.randn(19, 512)
    hessian = x.T @ x / len(x)
    alone = ggml_decode(mq.quantize(weight, name, hessian.diagonal()), name).float()
    errors = [
        ((q - weight) @ x.T).square().sum() for q in (encoded(weight, name, hessian)[1], alone)
    ]
    assert errors[0] < errors[1] / 2


@parametrize("name", ["iq2_s", "q2_k"])
def test_the_gain_undoes_the_shrinking_of_the_outputs(name):
    x, weight = torch.randn(1024, 256), torch.randn(256, 256)
    encoder, exact = FeedbackEncoder(mq.FORMATS[name], x.T @ x / len(x)), weight @ x.T

    def share_kept(gain):
        rounded = ggml_decode(encoder.encode(weight, gain=gain), name).float() @ x.T
        return float((rounded * exact).sum() / exact.square().sum())

    assert share_kept(1.0) < 0.96
    assert share_kept(encoder.unshrinking_gain(weight)) == pytest.approx(1, abs=0.01)
    assert encoder.unshrinking_gain(0 * weight) == 1


@parametrize("device", DEVICES)
def test_each_code_is_the_nearest_to_the_best_value_given_those_before_it(device):
    x, weight = inputs(320), torch.randn(5, 320)
    exact = x + 0.05 * x.roll(1, 1)
    hessian, drift = x.T @ x / len(x), x.T @ (exact - x) / len(x)
    packed, decoded = encoded(weight.to(device), "q4_0", hessian.to(device), drift.to(device))

    scales = packed.view(5, 10, 18)[..., :2].contiguous().view(torch.float16)[..., 0].double()
    blocks = hessian.diagonal().view(10, 32).sum(1).argsort(descending=True)
    order = torch.arange(320).view(10, 32)[blocks].flatten()
    products, owed = x.double().T @ x.double(), x.double().T @ exact.double() @ weight.double().T
    for turn, column in enumerate(order):
        done, free = order[:turn], order[turn:]
        rest = owed[free] - products[free][:, done] @ decoded.double().T[done]
        best = torch.linalg.solve(products[free][:, free], rest)[0]
        scale = scales[:, column // 32]
        assert ((best / scale).clamp(-8, 7) - decoded[:, column] / scale).abs().max() < 0.501


@parametrize("device", DEVICES)
def test_coupled_rows_make_up_for_each_other(device):
    x, gradients, weight = inputs(256), inputs(100), torch.randn(100, 256)
    hessian, coupling = x.T @ x / len(x), gradients.T @ gradients / len(gradients)
    encoder, decoded = FeedbackEncoder(mq.FORMATS["q4_k"], hessian.to(device)), 0 * weight
    packed = encoder.encode_coupled(weight, coupling.to(device), decoded)
    torch.testing.assert_close(decoded, ggml_decode(packed, "q4_k").float())
    errors = [
        (gradients @ (q - weight) @ x.T).square().sum()
        for q in (decoded, encoded(weight, "q4_k", hessian)[1])
    ]
    assert errors[0] < errors[1] / 2


@parametrize("name", ["q4_0", "q4_k", "iq2_xs"])
@pytest.mark.parametrize("is_zero", [False, True])
def test_a_singular_hessian_gives_what_its_diagonal_does_as_importance(name, is_zero):
    x, weight = torch.randn(3, 256) * (not is_zero), torch.randn(4, 256)
    hessian = x.T @ x
    alone = mq.quantize(weight, name, hessian.diagonal())
    found, expected = encoded(weight, name, hessian)[1], ggml_decode(alone, name).float()
    if name != "q4_k":
        torch.testing.assert_close(found, expected)
    # With feedback, this format tries more multipliers.
    errors = [(q - weight).square() @ (hessian.diagonal() + is_zero) for q in (found, expected)]
    assert (errors[0] <= 1.0001 * errors[1]).all()


def test_a_rows_bytes_depend_on_no_other_row(monkeypatch):
    x, weight = inputs(64), torch.randn(1030, 64)
    whole = encoded(weight, "q4_1", x.T @ x)[0]
    monkeypatch.setattr("torch_metalq._formats.feedback._CHUNK_VALUES", 1)
    assert torch.equal(encoded(weight, "q4_1", x.T @ x)[0], whole)


def test_without_a_compiler_it_says_that_it_only_rounds(monkeypatch):
    monkeypatch.setattr("torch_metalq._formats.encoding._entry_point", lambda: "no compiler")
    monkeypatch.setenv("TORCH_METALQ_STRICT", "0")
    weight = torch.randn(4, 64)
    with pytest.warns(match="plain rounding"):
        packed, _ = encoded(weight, "q4_0", torch.eye(64))
    assert torch.equal(packed, mq.quantize(weight, "q4_0"))
