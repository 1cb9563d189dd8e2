import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import torch_metalq as mq
from tests.support.models import TWIN_IDS, assert_matches_twin, formats_of, tiny_model
from tests.support.references import relative_error
from tests.support.targets import DEVICES, compiler_for, parametrize, quick_compiler_for


@parametrize("device", DEVICES)
@parametrize("kind", ["llama", "qwen2", "gemma3_text"])
def test_every_matrix_is_packed_and_the_model_matches_its_decoded_twin(device, kind):
    original = tiny_model(kind).to(device)
    model = copy.deepcopy(original)
    report = mq.quantize_model(model, "q4_0")

    assert set(formats_of(report).values()) == {"q4_0"}
    assert list(model.state_dict()) == list(original.state_dict())
    assert model.dtype == torch.float32
    assert_matches_twin(model, original)
    assert_matches_twin(pickle.loads(pickle.dumps(model.cpu())).to(device), original)


@parametrize("device", DEVICES)
def test_a_tied_head_is_one_table_counted_once(device):
    model = tiny_model()
    before = sum(p.nbytes for p in model.parameters())
    report = mq.quantize_model(model, "q8_0")
    assert report.layers[0].tied == ("lm_head",)
    assert (report.layers[0].bytes_before, report.layers[0].bytes_after) == (160 * 256, 160 * 68)
    assert report.bytes_before == before
    assert report.bytes_after == sum(p.nbytes for p in model.parameters())

    model.tie_weights()
    model = copy.deepcopy(model).to(device, torch.float16)
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_two_parameters_over_one_tensor_and_one_module_under_two_names():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = nn.Parameter(first.weight.data)
    report = mq.quantize_model(nn.Sequential(first, second, first), "q4_0")
    assert first.packed is second.packed
    assert [(layer.name, layer.tied) for layer in report.layers] == [("0", ("1", "2"))]


def test_hooks_survive_and_a_bare_layer_is_a_model():
    layer, calls = nn.Linear(32, 4), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    mq.quantize_model(layer, "q4_0")
    layer(torch.ones(32))
    assert (type(layer), calls) == (mq.QuantLinear, [1])


def test_skip_and_overrides():
    model = tiny_model()
    report = mq.quantize_model(
        model,
        "q4_0",
        skip=["lm_head", "layers.0"],
        overrides={"down_proj": "Q8_0", "*_proj": "f16"},
    )
    formats = formats_of(report)
    assert formats["model.embed_tokens"] is formats["model.layers.0.mlp.down_proj"] is None
    assert formats["model.layers.1.mlp.down_proj"] == "q8_0"
    assert formats["model.layers.1.mlp.up_proj"] == "f16"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "skipped: matches 'lm_head' in `skip`" in str(report)

    with (
        pytest.warns(UserWarning, match="packed layers keep their format"),
        pytest.warns(UserWarning, match="'lm_haed' matches no layer"),
    ):
        again = mq.quantize_model(model, "q4_0", skip="lm_haed")
    assert formats_of(again)["model.embed_tokens"] == "q4_0"
    assert formats_of(again)["model.layers.1.mlp.down_proj"] == "q8_0"
    assert "already packed" in str(again)


class Custom(nn.Linear):
    pass


def test_the_report_says_why_a_matrix_stays_in_float():
    model = nn.ModuleDict({f"width_{k}": nn.Linear(k, 8) for k in (576, 896, 2688, 100)})
    model["moe"] = nn.ModuleDict({"gate": nn.Linear(32, 4), "experts": nn.Linear(32, 8)})
    model["custom"], model["conv"] = Custom(32, 8), nn.Conv1d(32, 8, 3)
    model["renormed"] = nn.Embedding(8, 32, max_norm=1)
    model["offloaded"] = nn.Linear(32, 8, device="meta")
    model["precise"] = nn.Linear(32, 8).double()
    model["table"], model["head"] = nn.Embedding(8, 32), Custom(32, 8)
    model["head"].weight = model["table"].weight
    report = mq.quantize_model(model, "q4_0")

    causes = {
        "width_100": "width, 100, does not fill q4_0's blocks of 32",
        "moe.gate": "a router",
        "custom": "(Custom)",
        "conv": "(Conv1d)",
        "renormed": "max_norm",
        "offloaded": "meta device",
        "precise": "float64",
        "table": "tied to head",
    }
    assert {name for name, format in formats_of(report).items() if not format} == causes.keys()
    lines = {line.split()[0]: line for line in str(report).splitlines()}
    assert all(cause in lines[name] for name, cause in causes.items())
    assert lines["width_576"].split() == [
        "width_576",
        "8",
        "x",
        "576",
        "q4_0",
        "18.4",
        "kB",
        "2.6",
        "kB",
    ]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
def test_a_bad_weight_is_named_and_the_model_is_left_as_it_was(value):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = value
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj\.weight holds"):
        mq.quantize_model(model, "q4_0")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_an_id_out_of_range_leaves_the_model_usable():
    model = tiny_model()
    mq.quantize_model(model, "q8_0")
    before = model(TWIN_IDS).logits
    with pytest.raises(IndexError, match="160"):
        model(TWIN_IDS + 20)
    assert torch.equal(model(TWIN_IDS).logits, before)


def test_a_model_that_casts_activations_to_its_weights_dtype():
    config = transformers.T5Config(
        vocab_size=160, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4
    )
    original = transformers.T5ForConditionalGeneration(config).eval()
    model = copy.deepcopy(original)
    mq.quantize_model(model, "q8_0")
    assert isinstance(model.encoder.block[0].layer[1].DenseReluDense.wo, mq.QuantLinear)
    assert_matches_twin(model, original, input_ids=TWIN_IDS, decoder_input_ids=TWIN_IDS)


@pytest.mark.slow
@parametrize("device", DEVICES)
def test_the_patched_model_compiles_whole(device):
    # Gemma's embedding is a subclass, and reads self.weight.dtype.
    for kind, compiler in (("llama", compiler_for), ("gemma3_text", quick_compiler_for)):
        model = tiny_model(kind, num_hidden_layers=1).to(device)
        # Under a norm of all ones, q4_0 embeddings lie on ties of the CPU's rounding to int8, and
        # the last bit of the norm, which the compiler may change, would decide them.
        model.model.layers[0].input_layernorm.weight.data.uniform_(0.5, 1.5)
        mq.quantize_model(model, "q4_0")
        compiled = torch.compile(model, fullgraph=True, backend=compiler(device))
        ids = TWIN_IDS.to(device)
        with torch.no_grad():
            compiled(ids)
            with torch.profiler.profile() as profile:
                logits = compiled(ids).logits
            assert relative_error(logits, model(ids).logits) <= 1e-2
        called = {event.name for event in profile.events()}
        assert "metalq::linear" in called
        assert "metalq::dequantize" not in called


@pytest.mark.slow
def test_a_compiled_model_has_the_eager_ones_gradients():
    model = tiny_model(num_hidden_layers=1)
    mq.quantize_model(model, "q8_0")
    norm = model.model.layers[0].input_layernorm.weight
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(run(TWIN_IDS, labels=TWIN_IDS).loss, norm) for run in (compiled, model)
    ]
    torch.testing.assert_close(*grads)
