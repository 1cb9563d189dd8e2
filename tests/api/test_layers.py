"""QuantLinear and QuantEmbedding as modules."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_metalq as mq
from tests.support.references import ggml_decode, relative_error
from tests.support.targets import DEVICES, ENCODED_FORMATS, parametrize


def packed_linear(format="q4_0"):
    return mq.QuantLinear.from_float(nn.Linear(64, 24), format)


@parametrize("device", DEVICES)
@parametrize("format", ENCODED_FORMATS)
@parametrize("bias", [False, True])
def test_linear_from_float(device, format, bias):
    linear = nn.Linear(256, 24, bias, device=device).eval()
    before = copy.deepcopy(linear.state_dict())
    layer = mq.QuantLinear.from_float(linear, format.upper())

    assert isinstance(layer, nn.Linear)
    assert (layer.in_features, layer.out_features, layer.training) == (256, 24, False)
    assert f"format={format}" in repr(layer)
    x = torch.randn(2, 3, 256, device=device)
    decoded = ggml_decode(layer.packed.cpu(), format).to(device)
    assert relative_error(layer(x), F.linear(x, decoded, linear.bias)) <= 1e-2
    layer.half()
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)


@parametrize("device", DEVICES)
def test_embedding_from_float(device):
    embedding = nn.Embedding(50, 64, padding_idx=3, dtype=torch.bfloat16, device=device)
    layer = mq.QuantEmbedding.from_float(embedding, "q8_0")
    ids = torch.tensor([[49, 3], [0, 7]], device=device)
    table = ggml_decode(mq.quantize(embedding.weight.cpu(), "q8_0"), "q8_0").to(device)
    assert (isinstance(layer, nn.Embedding), layer.padding_idx) == (True, 3)
    assert torch.equal(layer(ids), table[ids].bfloat16())
    assert torch.equal(layer.float()(ids), table[ids])


def through_torch_save(layer):
    stream = io.BytesIO()
    torch.save(layer, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def through_state_dict(layer, device="cpu", assign=False):
    blank = mq.QuantLinear(64, 24, device=device, format="q4_0")
    blank.load_state_dict(layer.state_dict(), assign=assign)
    return blank


TRIPS = {
    "half": lambda layer: layer.half(),
    "to_bfloat16": lambda layer: layer.to(torch.bfloat16),
    "type": lambda layer: layer.type(torch.float16),
    "there_and_back": lambda layer: layer.to(DEVICES[-1], torch.float16).cpu(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "torch_save": through_torch_save,
    "state_dict": through_state_dict,
    "assigned_state_dict": lambda layer: through_state_dict(layer, "meta", assign=True),
}


@parametrize("trip", TRIPS)
def test_the_packed_bytes_survive(trip):
    layer, x = packed_linear(), torch.randn(3, 64)
    packed, y = layer.packed.clone(), layer(x)
    layer = TRIPS[trip](layer)

    assert layer.state_dict()["weight"].dtype == torch.uint8
    assert torch.equal(layer.state_dict()["weight"], packed)
    assert layer.weight.dtype == layer.bias.dtype
    assert relative_error(layer(x.to(layer.weight.dtype)), y.double()) <= 2e-2


def test_a_state_dict_of_another_kind_is_refused_and_changes_nothing():
    layer = packed_linear("f16")
    before = copy.deepcopy(layer.state_dict())
    for other, message in [
        (packed_linear("bf16"), "saved as bf16, but this layer is f16"),
        (nn.Linear(128, 24), r"cannot take torch.float32 \[24, 128\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(other.state_dict())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_a_pickle_names_nothing_that_may_move():
    layers = [packed_linear(), mq.QuantEmbedding(4, 32, format="q8_0")]
    assert b"torch_metalq._" not in pickle.dumps([*layers, mq.quantize_model(layers[0], "q4_0")])


def test_weight_looks_like_the_float_weight():
    layer = packed_linear()
    weight, x = layer.weight, torch.randn(2, 64)
    assert (weight.dtype, weight.shape, weight.device) == (x.dtype, (24, 64), x.device)
    assert torch.equal(F.linear(x, weight, layer.bias), layer(x))

    decoded = ggml_decode(layer.packed, "q4_0")
    with pytest.warns(RuntimeWarning, match="decodes a float copy"):
        assert torch.equal(weight.T[3:5], decoded.T[3:5])
    assert weight.tolist() == decoded.tolist()
    assert torch.equal(copy.deepcopy(weight), decoded)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.add_(1),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: setattr(weight, "data", torch.zeros(24, 64)),
        lambda weight: torch.ones(24, 64, out=weight),
        nn.init.normal_,
    ],
)
def test_writing_to_weight_raises_rather_than_being_lost(write):
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        write(packed_linear().weight)


def test_a_float_weight_cannot_be_assigned():
    with pytest.raises(ValueError, match="q4_0 blocks"):
        packed_linear().weight = nn.Parameter(torch.ones(24, 64))


def test_under_autocast():
    layer, x = packed_linear(), torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x @ torch.eye(64))
    assert y.dtype == torch.bfloat16
    assert relative_error(y, layer(x).double()) <= 2e-2


class Doubling(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize(
    ("kind", "source", "error", "message"),
    [
        (mq.QuantLinear, nn.Linear(100, 4), ValueError, "multiple of 32, got 100"),
        (mq.QuantLinear, nn.Linear(32, 4).double(), TypeError, "got torch.float64"),
        (mq.QuantLinear, nn.Embedding(4, 32), TypeError, "expected an nn.Linear"),
        (mq.QuantEmbedding, nn.Linear(32, 4), TypeError, "expected an nn.Embedding"),
        (mq.QuantEmbedding, nn.Embedding(4, 32, max_norm=1), ValueError, "max_norm"),
        (mq.QuantEmbedding, Doubling(4, 32), TypeError, "forward method of its own"),
    ],
)
def test_from_float_refuses(kind, source, error, message):
    with pytest.raises(error, match=message):
        kind.from_float(source, "q4_0")


def test_integer_activations_never_pass():
    with pytest.raises(TypeError, match=r"got torch\.uint8"):
        packed_linear()(torch.ones(2, 64, dtype=torch.uint8))
