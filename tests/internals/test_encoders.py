"""The block encoders, judged by what the gguf package decodes from their bytes."""

import os
import signal
import threading
import warnings

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import torch_metalq as mq
from tests.support.models import GRANITE
from tests.support.references import ggml_decode, ggml_encode, relative_error
from tests.support.targets import DEVICES, DTYPES, ENCODED_FORMATS, UNLIKE_FORMATS, parametrize
from torch_metalq._base.native_libraries import supported_isas
from torch_metalq._formats import encode, encoding, wants_importance
from torch_metalq._formats.native import load_encoders

pytestmark = pytest.mark.filterwarnings("ignore:iq2_.* without importance")

# The relative error of ggml's own encoders on `real_weight`.
GGML_ERRORS = {
    "q8_0": 0.0056, "q6_k": 0.0183, "q5_k": 0.0371, "q5_1": 0.0387, "q5_0": 0.0444,
    "q4_k": 0.0732, "iq4_nl": 0.0780, "iq4_xs": 0.0786, "q4_1": 0.0800, "q4_0": 0.0894,
    "mxfp4": 0.1164, "q3_k": 0.1547, "iq3_s": 0.1696, "iq3_xxs": 0.2168, "iq2_s": 0.2717,
    "q2_k": 0.3022, "iq2_xs": 0.3030, "iq2_xxs": 0.3491, "q2_0": 0.7256,
}  # fmt: skip
BLOCK_FORMATS = [name for name in ENCODED_FORMATS if mq.FORMATS[name].block_size > 1]
GRID_FORMATS = ["iq3_xxs", "iq3_s", "iq2_xxs", "iq2_xs", "iq2_s"]
AFFINE_FORMATS = ["q4_1", "q5_1", "q2_k", "q4_k", "q5_k"]

each_format = parametrize("format", BLOCK_FORMATS)


def round_trip(weight, format, importance=None):
    return ggml_decode(mq.quantize(weight, format, importance), format)


def uneven_importance(*shape):
    return (1.5 * torch.randn(shape)).exp()


@pytest.fixture(scope="module")
def real_weight():
    """The up projection of expert 0 in granite's layer 12."""
    with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as file:
        gate_up = file.get_slice("model.layers.12.block_sparse_moe.input_linear.weight")[0]
    return gate_up[512:].float()


def test_control_the_recorded_errors_belong_to_this_weight(real_weight):
    for format in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"):
        error = relative_error(ggml_decode(ggml_encode(real_weight, format), format), real_weight)
        assert round(error, 4) == GGML_ERRORS[format]


@each_format
def test_real_weights_lose_no_more_than_in_ggml(real_weight, format):
    error = relative_error(round_trip(real_weight, format), real_weight)
    print(f"{format}: {error:.4f}, and {GGML_ERRORS[format]:.4f} in ggml")
    assert error <= (0.96 if format == "q4_0" else 1.01) * GGML_ERRORS[format]


@each_format
def test_every_place_in_a_block_is_encoded_equally_well(format):
    """One misplaced bit would spoil a few places, which the overall error could hide."""
    weight = torch.randn(4096, mq.FORMATS[format].block_size)
    errors = (round_trip(weight, format) - weight).square().mean(0).sqrt()
    assert errors.max() < 1.2 * errors.median()


@each_format
def test_importance_lowers_the_weighted_error(real_weight, format):
    weight, importance = real_weight[:64], uneven_importance(1024)
    blind, even, informed = (
        relative_error(
            round_trip(weight, format, row) * importance.sqrt(), weight * importance.sqrt()
        )
        for row in (None, torch.ones(1024), importance)
    )
    # MXFP4 has only a power of two to choose.
    assert informed < (0.99 if format == "mxfp4" else 0.9) * min(blind, even)


@parametrize("format", AFFINE_FORMATS)
def test_a_column_that_meets_huge_activations_is_nearly_exact(format):
    weight, importance = torch.randn(512, 256), torch.ones(256)
    weight[:, 77] /= 100
    importance[77] = 1e7
    errors = (round_trip(weight, format, importance) - weight).square().mean(0).sqrt()
    assert errors[77] < 0.01 * errors.median()


@each_format
def test_even_importance_means_the_same_at_any_size(format):
    weight = torch.randn(8, 512)
    even = mq.quantize(weight, format, torch.ones(512))
    for size in (0, 1e-300, 1e300):
        importance = torch.full((512,), size, dtype=torch.float64)
        assert torch.equal(mq.quantize(weight, format, importance), even)


@each_format
def test_columns_of_no_importance_stay_recognisable(format):
    weight, importance = torch.randn(64, 768), torch.zeros(768)
    importance[256:288] = 1
    importance[512::7] = 1
    patchy, even = (round_trip(weight, format, row) for row in (importance, torch.ones(768)))
    assert torch.equal(patchy[:, :256], even[:, :256])
    assert relative_error(patchy, weight) < 2 * relative_error(even, weight)


def test_each_matrix_of_a_stack_has_its_own_importance():
    weight, importance = torch.randn(2, 3, 5, 256), uneven_importance(2, 256, 3).mT
    packed = mq.quantize(weight, "q4_k", importance)
    shared = mq.quantize(weight, "q4_k", importance[1, 2])
    for i in range(2):
        for j in range(3):
            assert torch.equal(packed[i, j], mq.quantize(weight[i, j], "q4_k", importance[i, j]))
            assert torch.equal(packed[i, j], shared[i, j]) == ((i, j) == (1, 2))


@pytest.mark.parametrize(
    ("importance", "error", "message"),
    [
        ([1.0] * 64, TypeError, "must be a float tensor, got list"),
        (torch.ones(64, dtype=torch.int64), TypeError, "must be a float tensor, got torch.int64"),
        (torch.ones(32), ValueError, r"shape \[64\] or \[3, 64\], got \[32\]"),
        (torch.ones(3, 4, 64), ValueError, r"got \[3, 4, 64\]"),
        (torch.tensor(1.0), ValueError, r"got \[\]"),
        (torch.ones(64, device="meta"), ValueError, "meta tensor"),
        (torch.full((64,), torch.nan), ValueError, "NaN or infinite"),
        (torch.full((3, 64), torch.inf), ValueError, "NaN or infinite"),
        (torch.linspace(-1e-9, 1, 64), ValueError, "negative"),
    ],
)
@parametrize("format", ["q4_0", "f16"])
def test_bad_importance(format, importance, error, message):
    with pytest.raises(error, match=f"importance.*{message}"):
        mq.quantize(torch.ones(3, 4, 64), format, importance)


@each_format
def test_only_iq2_without_importance_warns(format):
    weight, row = torch.randn(1, 256), mq.FORMATS[format]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        encode(weight, row)
        mq.quantize(weight, format, torch.ones(256))
        assert not caught
        mq.quantize(weight, format)
    expected = format in ("iq2_xxs", "iq2_xs", "iq2_s")
    assert wants_importance(row) == expected
    assert [warning.filename for warning in caught] == [__file__] * expected


def test_ternary_weights_are_exact_in_q2_0():
    scales = torch.logspace(-6, 4, 200).half().float().unsqueeze(1)
    weight = torch.randint(-1, 2, (200, 256)) * scales
    weight[:, :64].clamp_(min=0)
    weight[:, 64:128].clamp_(max=0)
    assert torch.equal(round_trip(weight, "q2_0"), weight)
    assert torch.equal(round_trip(weight, "q2_0", uneven_importance(256)), weight)


@parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"])
def test_what_ggml_decoded_is_encoded_exactly(real_weight, format):
    weight = ggml_decode(ggml_encode(real_weight, format), format)
    assert torch.equal(round_trip(weight, format), weight)


@each_format
def test_encoding_again_loses_little(real_weight, format):
    once = round_trip(real_weight[:64], format)
    share = 0.15 if format in AFFINE_FORMATS else 0.02
    assert relative_error(round_trip(once, format), once) < share * GGML_ERRORS[format]


@each_format
def test_zeros_and_values_too_small_to_hold_decode_as_next_to_nothing(format):
    sizes = torch.tensor([0, 1e-44, 1e-38, 1e-30, 1e-20, 1e-12]).view(-1, 1)
    for weight in (sizes * torch.randn(6, 256), sizes.expand(-1, 256)):
        errors = (round_trip(weight, format) - weight).abs()
        assert (errors <= weight.abs().amax(1, keepdim=True)).all()


@each_format
def test_constant_blocks(format):
    weight = torch.tensor([0.01, -0.3, 1, -1, 5e3]).view(-1, 1).expand(-1, 256)
    # MXFP4's levels are up to a third apart.
    tolerance = 0.2 if format == "mxfp4" else 0.005
    torch.testing.assert_close(round_trip(weight, format), weight, rtol=tolerance, atol=0)


@each_format
def test_the_error_holds_from_subnormal_scales_to_the_largest(format):
    weight = torch.randn(64, 256)
    weight /= weight.abs().amax(1, keepdim=True)
    for size in (1e-3, 1, mq.FORMATS[format]._largest):
        error = relative_error(round_trip(size * weight, format), size * weight)
        assert error < 1.05 * GGML_ERRORS[format]


@each_format
def test_blocks_full_of_the_largest_value_stay_finite_and_near(format):
    signs = torch.stack([torch.ones(256), -torch.ones(256), torch.randn(256).sign()])
    weight = mq.FORMATS[format]._largest * signs
    # Few entries of a grid are large throughout, and some grids force a wrong sign.
    bound = 0.55 if format in GRID_FORMATS else 0.2
    for decoded, row in zip(round_trip(weight, format), weight, strict=True):
        assert relative_error(decoded, row) < bound


# A grid has no zero, so it can reach an outlier only by inflating all the neighbours.
@parametrize("format", [name for name in BLOCK_FORMATS if name not in GRID_FORMATS])
def test_an_outlier_is_not_clipped(format):
    weight = torch.randn(256, 256)
    outliers = 100 * torch.randn(256).sign()
    weight.diagonal().copy_(outliers)
    decoded = round_trip(weight, format).diagonal()
    assert relative_error(decoded, outliers) < (0.1 if format == "mxfp4" else 0.02)


@parametrize("format", [*AFFINE_FORMATS, "q4_0", "q5_0", "iq4_nl"])
def test_without_importance_the_largest_and_smallest_values_are_favoured(format):
    weight = torch.randn(1024, 256)
    favoured = weight.abs() < 0.05 if format in AFFINE_FORMATS else weight.abs() > 3
    guessed, even = (
        (round_trip(weight, format, row) - weight)[favoured].norm()
        for row in (None, torch.ones(256))
    )
    assert guessed < 0.9 * even


@each_format
def test_a_row_depends_on_neither_threads_nor_chunks_nor_other_rows(format, monkeypatch):
    weight, importance = torch.randn(67, 768), uneven_importance(768)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        whole = mq.quantize(weight, format, importance)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setattr(encoding, "_NATIVE_CHUNK_VALUES", 5 * 768)
    assert torch.equal(mq.quantize(weight[1:], format, importance), whole[1:])
    assert torch.equal(mq.quantize(weight[40], format, importance), whole[40])


@pytest.mark.portability
def test_every_vector_width_gives_the_same_bytes(monkeypatch):
    if "avx512" not in supported_isas():
        pytest.skip("this processor has one vector width with fused multiply-add")
    weight, importance = torch.randn(21, 512), uneven_importance(512)
    wide = [mq.quantize(weight, format, importance) for format in BLOCK_FORMATS]
    narrow = load_encoders("avx2")
    monkeypatch.setattr(encoding, "_entry_point", lambda: narrow)
    for format, packed in zip(BLOCK_FORMATS, wide, strict=True):
        assert torch.equal(mq.quantize(weight, format, importance), packed), format


@pytest.mark.portability
def test_the_portable_build_is_as_accurate(real_weight, monkeypatch):
    weight = real_weight[:32]
    best = [relative_error(round_trip(weight, format), weight) for format in BLOCK_FORMATS]
    portable = load_encoders("generic")
    monkeypatch.setattr(encoding, "_entry_point", lambda: portable)
    errors = [relative_error(round_trip(weight, format), weight) for format in BLOCK_FORMATS]
    assert errors == pytest.approx(best, rel=1e-3)


@parametrize("format", UNLIKE_FORMATS)
@parametrize("device", DEVICES)
@parametrize("dtype", DTYPES)
def test_any_device_dtype_and_strides(format, device, dtype):
    weight, importance = torch.randn(3, 257, 5).to(dtype), uneven_importance(3, 256).to(dtype)
    view = weight.to(device).requires_grad_()[:, 1:].mT
    packed = mq.quantize(view, format, importance.to(device))
    assert packed.device.type == device
    plain = weight.detach()[:, 1:].mT.float().contiguous()
    assert torch.equal(packed.cpu(), mq.quantize(plain, format, importance.float()))


@parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2])
def test_other_float_types(dtype):
    weight = torch.randn(3, 256).to(dtype)
    assert torch.equal(mq.quantize(weight, "q6_k"), mq.quantize(weight.float(), "q6_k"))


def test_the_default_device_does_not_matter():
    weight, importance = torch.randn(3, 256), uneven_importance(256)
    with torch.device("meta"):
        packed = mq.quantize(weight, "iq4_xs", importance)
        assert mq.quantize(torch.ones(3, 256), "iq4_xs", torch.ones(256)).shape == (3, 136)
    assert torch.equal(packed, mq.quantize(weight, "iq4_xs", importance))


def test_ctrl_c_gets_through_between_chunks(monkeypatch):
    native, chunks = encoding._entry_point(), []

    def interrupted(*arguments):
        if not chunks:
            threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
        chunks.append(native(*arguments))
        return True

    monkeypatch.setattr(encoding, "_entry_point", lambda: interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mq.quantize(torch.randn(1024).expand(100 * 1024, -1), "iq3_s")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(chunks) < 50
