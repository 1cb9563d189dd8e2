"""What earlier releases stored still opens, and is the same model.

A stored model is held to four things, none of which pins one kernel's rounding:

1. its packed bytes and their formats are the same;
2. decoded by the gguf package and run in float64, it gives the stored logits to 1e-5, which
   catches a wrong config, name, tie or row order;
3. each of its products, on the float64 model's inputs, is within the numeric contract;
4. its logits are within what that contract allows this model: see `tests/support/contract.py`.

A pickle of a whole model also holds transformers' classes and their attributes. Those change,
so each end of the supported range has a pickle of its own, which must run there.
"""

import copy
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import torch_metalq as mq
from tests.support.contract import in_float64, logits_bound, product_bounds
from tests.support.models import decoded_twin
from tests.support.references import CPU_BOUND, relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE = FIXTURES / "release_25ea442"
IDS = torch.arange(3, 24).view(1, -1)
EXACT = 1e-5

pytestmark = pytest.mark.usefixtures("_without_gradients")


@pytest.fixture
def _without_gradients():
    with torch.no_grad():
        yield


def unpickle(name):
    return pickle.loads((RELEASE / "pickles" / f"{name}.pickle").read_bytes())


def formats_of(model):
    return {
        f"{name}.{parameter}".lstrip("."): format
        for name, module in model.named_modules()
        for parameter, format in (
            {"weight": module.format}
            if hasattr(module, "packed")
            else getattr(module, "formats", {})
        ).items()
    }


def assert_same_weights(module, name):
    """Returns the stored inputs and output."""
    path = RELEASE / "expected" / f"{name}.safetensors"
    state = load_file(path)
    output = state.pop("output")
    inputs = [state.pop(key) for key in sorted(state) if key.startswith("input")]
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)
    with safe_open(path, "pt") as file:
        assert formats_of(module) == file.metadata()
    return inputs, output


def float_model(config):
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    return AutoModelForCausalLM.from_config(config).eval()


def exact_twin(model):
    floats = {key: value for key, value in model.state_dict().items() if value.dtype != torch.uint8}
    blank = float_model(model.config)
    blank.load_state_dict(floats, strict=False)
    return in_float64(decoded_twin(blank, model))


def assert_computes(model, expected):
    twin, bounds, calls = exact_twin(model), product_bounds(model), {}
    allowed = logits_bound(twin, bounds, IDS)
    for name in bounds:
        twin.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: calls.update({name: (inputs, output)})
        )
    assert relative_error(twin(IDS).logits, expected) <= EXACT
    for name, bound in bounds.items():
        inputs, output = calls[name]
        inputs = [x.float() if x.is_floating_point() else x for x in inputs]
        assert relative_error(model.get_submodule(name)(*inputs), output) <= bound, name
    assert relative_error(model(IDS).logits, expected) <= allowed


def test_a_folder_of_format_version_1():
    folder = FIXTURES / "checkpoint_v1"
    model = AutoModelForCausalLM.from_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    assert all(torch.equal(model.state_dict()[key], value) for key, value in stored.items())
    expected = load_file(folder / "expected.safetensors")["logits"]
    assert_computes(model, expected)
    assert relative_error(model.dequantize()(IDS).logits, expected) < EXACT


def from_state_dict():
    model = float_model(AutoConfig.from_pretrained(RELEASE / "mixtral"))
    overrides = {"q_proj": "q4_0", "o_proj": "iq4_nl", "experts.gate_up_proj": "mxfp4"}
    mq.quantize_model(model, "q4_k_m", overrides=overrides)
    model.load_state_dict(torch.load(RELEASE / "mixtral_state_dict.pt", weights_only=True))
    return model


OPENERS = {
    "folder": lambda: AutoModelForCausalLM.from_pretrained(RELEASE / "mixtral"),
    "gguf": lambda: mq.load_gguf(RELEASE / "mixtral.gguf", dtype=torch.float32),
    "state_dict": from_state_dict,
}


@pytest.mark.parametrize("kind", OPENERS)
def test_a_model_with_experts(kind):
    model = OPENERS[kind]()
    _, expected = assert_same_weights(model, "mixtral")
    assert_computes(model, expected)


def test_stored_experts_can_be_streamed():
    config = mq.MetalQConfig(expert_budget="50%")
    folder = AutoModelForCausalLM.from_pretrained(RELEASE / "mixtral", quantization_config=config)
    file = mq.load_gguf(RELEASE / "mixtral.gguf", dtype=torch.float32, expert_budget="50%")
    resident = OPENERS["folder"]()(IDS).logits
    for model in (folder, file):
        assert torch.equal(model(IDS).logits, resident)
        assert mq.streaming_report(model).misses == 6


def test_a_state_dict_still_tells_formats_of_one_size_apart():
    model = from_state_dict()
    model.model.layers[0].self_attn.q_proj = mq.QuantLinear(64, 64, False, format="iq4_nl")
    with pytest.raises(RuntimeError, match="saved as q4_0, but this layer is iq4_nl"):
        model.load_state_dict(torch.load(RELEASE / "mixtral_state_dict.pt", weights_only=True))


def test_the_tokenizer_of_a_gguf():
    ids = mq.load_gguf_tokenizer(RELEASE / "mixtral.gguf")("The rays of light").input_ids
    assert ids == [1, 38, 0, 44, 39, 38, 29, 58, 47, 11, 38, 48, 42, 55, 44, 40]


def operators_called(model):
    with torch.profiler.profile() as profile:
        model(IDS[:, :1])
    return {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("name", "file", "written_under"),
    [
        ("llama", "llama_fused.pt", "5.27.1"),
        ("mixtral", "mixtral_fused.pt", "5.27.1"),
        ("mixtral", "mixtral_fused_5.17.pt", "5.17.0"),
    ],
)
def test_a_pickle_of_a_fused_model(name, file, written_under, tmp_path):
    transformers = pytest.importorskip("transformers", minversion=written_under)
    model = torch.load(RELEASE / file, weights_only=False)
    _, expected = assert_same_weights(model, name)
    # transformers' later attention needs an attribute, `_kernel_funcs`, that the oldest's lacks.
    if written_under != "5.17.0" or transformers.__version__ == written_under:
        assert "metalq::qkv_linear" in operators_called(model)
        assert_computes(model, expected)
    model.save_pretrained(tmp_path)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), name)


@pytest.mark.parametrize(
    ("name", "kind", "bound"),
    [
        ("QuantLinear", mq.QuantLinear, CPU_BOUND),
        ("QuantLinear_conv1d", torch.nn.Module, CPU_BOUND),
        ("QuantEmbedding", mq.QuantEmbedding, 0),
        ("QuantEmbedding_gemma3", mq.QuantEmbedding, 0),
        ("QuantMoE", mq.QuantMoE, 2 * CPU_BOUND),
        ("QuantMoE_gpt_oss", mq.QuantMoE, 2 * CPU_BOUND),
    ],
)
def test_a_pickle_of_a_layer(name, kind, bound):
    layer = unpickle(name)
    inputs, expected = assert_same_weights(layer, name)
    assert isinstance(layer, kind)
    assert relative_error(layer(*inputs), expected) <= bound
    assert torch.equal(pickle.loads(pickle.dumps(layer))(*inputs), layer(*inputs))


def test_a_pickle_of_a_format():
    # This one names a private module, `torch_metalq._formats.table`, which must keep resolving.
    format = unpickle("Format")
    assert isinstance(format, mq.Format)
    assert (format.name, format.ggml_type, format.bits_per_weight) == ("q4_k", 12, 4.5)
    assert (format.block_size, format.block_bytes) == (256, 144)
    assert (format.row_bytes(512), format.row_width(288)) == (288, 512)
    assert repr(format) == repr(mq.FORMATS["q4_k"])


def test_a_pickle_of_a_config():
    config = unpickle("MetalQConfig")
    assert isinstance(config, mq.MetalQConfig)
    assert (
        config.to_dict() == mq.MetalQConfig("q5_k_m", ["lm_head"], {"down_proj": "q8_0"}).to_dict()
    )
    assert (config.expert_budget, config.importance["w"].tolist()) == ("4GB", [1, 2])


def test_pickles_of_the_reports():
    layer = mq.LayerReport("0", (8, 64), "q5_0", 2048, 352, instead_of="q4_k")
    assert unpickle("LayerReport") == layer

    packing = unpickle("QuantizationReport")
    assert packing == mq.QuantizationReport((layer, packing.layers[1]), 2368, 672)
    assert "skipped: its width, 8" in repr(packing)

    steps = ("norm + qkv", "rotary", "output + residual", "norm + gate + up", "down + residual")
    fusion = unpickle("FusionReport")
    assert fusion == mq.FusionReport({"model.layers.0": steps, "model.norm": ("norm",)}, {})
    assert fusion.summary() == "2 modules fused, 0 left alone"

    streaming = unpickle("StreamingReport")
    assert streaming == mq.StreamingReport(98304, 98304, hits=6, misses=6, bytes_read=44544)
    assert streaming.hit_rate == 0.5


@pytest.mark.slow
def test_a_report_of_bench_all(tmp_path):
    stored = RELEASE / "bench"
    command = ["bench", "all", "--from", stored, "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "torch_metalq", *command], check=True)

    def figures(folder):
        return json.loads((folder / "report.json").read_bytes())

    def table_rows(folder):
        # Brackets are shown alike with a backslash and without.
        lines = re.sub(r"\\(?=[][])", "", (folder / "report.md").read_text("utf-8")).splitlines()
        return [[cell.strip() for cell in line.split("|")] for line in lines if "|" in line]

    assert figures(tmp_path) == figures(stored)
    assert table_rows(tmp_path) == table_rows(stored) != []
