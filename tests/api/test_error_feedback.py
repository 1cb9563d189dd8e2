"""`calibration=`, on models in memory and on checkpoints."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import torch_metalq as mq
from tests.support.calibrating import TEXT, Letters
from tests.support.families import tiny_family, with_telling_weights
from tests.support.gemma4 import float_gemma4
from tests.support.hybrids import float_hybrid
from tests.support.image_models import byte_tokenizer
from tests.support.models import formats_of, moe_model, tiny_model
from tests.support.targets import DEVICES, parametrize

# Few distinct tokens, so that even a random model's inputs are correlated.
_IDS = torch.randint(3, 15, (12, 48), generator=torch.Generator().manual_seed(0))
WINDOWS, HELD_OUT = _IDS[:8], _IDS[8:]

MODELS = {
    "llama": lambda: with_telling_weights(tiny_model()),
    "gpt2": lambda: tiny_family("gpt2"),
    "mixtral": lambda: moe_model("mixtral"),
    "gpt_oss": lambda: moe_model("gpt_oss"),
    "llama4": lambda: moe_model("llama4_text"),
    "deepseek_v3": lambda: moe_model("deepseek_v3"),
    "qwen3.5": lambda: float_hybrid("qwen3_5_moe_text"),
    "nemotron_h": lambda: float_hybrid("nemotron_h"),
    "falcon_h1": lambda: tiny_family("falcon_h1"),
    "mamba": lambda: tiny_family("mamba"),
    "gemma4": lambda: float_gemma4("e2b", is_multimodal=True).eval(),
}


class Recorded:
    """A tokenizer whose text is `WINDOWS`."""

    bos_token_id = None

    def encode(self, text, **_):
        return WINDOWS.flatten().tolist()


def packed_copy(model, format="q4_0", **settings):
    packed = copy.deepcopy(model)
    mq.quantize_model(packed, format, **settings)
    return packed


def error(packed, original):
    with torch.no_grad():
        found, exact = (m(HELD_OUT.to(m.device)).logits.cpu().float() for m in (packed, original))
    return (found - exact).square().mean()


def assert_same_weights(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key].cpu(), theirs[key].cpu())] == []


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer({}).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore:a packed layer's .weight", "ignore:the importance has no")
@parametrize("kind", MODELS)
def test_it_beats_importance_and_gives_the_same_bytes_from_a_checkpoint(kind, tmp_path, capsys):
    original = MODELS[kind]()
    importance = mq.calibrate(original, Recorded(), "", window_tokens=WINDOWS.shape[1])
    # Rounding a random table is an error that nothing can make up for.
    tables = [n for n, m in original.named_modules() if isinstance(m, torch.nn.Embedding)]
    weighed = packed_copy(original, skip=tables, importance=importance)
    calibrated = packed_copy(original, skip=tables, calibration=WINDOWS)
    assert error(calibrated, original) < 0.7 * error(weighed, original)
    assert not any("forward" in vars(m) for m in calibrated.modules() if hasattr(m, "packed"))

    folder = saved(original, tmp_path)
    loaded, _ = mq.load(folder, "q4_0", "cpu", calibration=WINDOWS)
    assert "loaded whole" not in capsys.readouterr().err
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same_weights(loaded, packed_copy(whole, calibration=WINDOWS))


@parametrize("device", DEVICES)
@parametrize("kind", ["llama", "mixtral"])
def test_it_runs_on_each_device(kind, device, tmp_path):
    original = MODELS[kind]().to(torch.bfloat16)
    settings = {"skip": ["embed_tokens"], "calibration": WINDOWS[:3]}
    plain = error(packed_copy(original, skip=settings["skip"]), original)
    in_memory = packed_copy(copy.deepcopy(original).to(device), **settings)
    loaded, _ = mq.load(saved(original, tmp_path), "q4_0", device, **settings)
    for model in (in_memory, loaded):
        assert {p.device.type for p in model.parameters()} == {device}
        assert error(model.cpu(), original) < 0.8 * plain


def test_a_later_layer_makes_up_for_an_earlier_ones_error():
    original = MODELS["llama"]()
    settings = {"overrides": {"up_proj": "q4_0"}, "calibration": WINDOWS}
    skip = ["embed_tokens", "self_attn", "gate_proj"]
    followed = packed_copy(original, "q8_0", skip=skip, **settings)
    alone = packed_copy(original, "q8_0", skip=[*skip, "down_proj"], **settings)
    assert error(followed, original) < 0.9 * error(alone, original)


def test_an_experts_second_matrix_makes_up_for_its_firsts_error():
    original = moe_model("mixtral", num_hidden_layers=1)
    settings = {"skip": ["embed_tokens", "self_attn"], "calibration": WINDOWS}
    followed = packed_copy(original, "q8_0", overrides={"gate_up_proj": "q4_0"}, **settings)
    alone = copy.deepcopy(followed).dequantize()
    alone.model.layers[0].mlp.experts.down_proj = original.model.layers[0].mlp.experts.down_proj
    assert error(followed, original) < 0.9 * error(alone, original)


def test_experts_that_are_modules_of_their_own_each_get_all_their_tokens():
    class Routed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(16, 64)
            self.experts = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))
            self.last = torch.nn.Linear(64, 64)

        def forward(self, ids):
            return self.last(self.experts[ids[0, 0]](self.table(ids)))

    original, windows = Routed(), WINDOWS.clone()
    windows[:, 0] = torch.arange(len(windows)) % 2
    together = packed_copy(original, calibration=windows)
    for expert in range(2):
        alone = packed_copy(original, calibration=windows[expert::2])
        assert torch.equal(together.experts[expert].packed, alone.experts[expert].packed)
    assert not torch.equal(together.last.packed, alone.last.packed)
    assert torch.equal(together.experts[2].packed, packed_copy(original).experts[2].packed)


def test_a_text_is_cut_into_windows_and_the_model_keeps_its_mode():
    model = tiny_model(max_position_embeddings=128, attention_dropout=0.5).train()
    from_text = packed_copy(model, calibration=TEXT, tokenizer=Letters())
    ids = torch.tensor(Letters().encode(TEXT)[:256]).view(2, 128)
    assert from_text.training
    assert_same_weights(from_text, packed_copy(model.eval(), calibration=ids))


def test_experts_that_see_few_tokens_or_none_are_no_worse_than_with_importance():
    original = moe_model("qwen3_moe", num_experts=32, num_hidden_layers=1)
    settings = {"skip": ["embed_tokens", "self_attn"]}
    few = packed_copy(original, calibration=WINDOWS[:1, :6], **settings)
    importance = mq.calibrate(original, Recorded(), "", windows=1, window_tokens=6)
    importance = {key: values for key, values in importance.items() if "experts" in key}
    weighed = packed_copy(original, importance=importance, **settings)
    exact, *others = (
        model.model.layers[0].mlp.experts
        for model in (original, few.dequantize(), weighed.dequantize())
    )
    for name, weight in exact.named_parameters():
        ours, theirs = ((each.get_parameter(name) - weight).square().sum((1, 2)) for each in others)
        assert ours.sum() < 1.02 * theirs.sum()
        assert (ours < 1.2 * theirs).all()


def test_after_an_interruption_the_model_runs_and_the_same_call_finishes():
    original = MODELS["llama"]()
    model = copy.deepcopy(original)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].mlp.register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        mq.quantize_model(model, "q4_0", calibration=WINDOWS)
    assert isinstance(model.model.layers[0].mlp.up_proj, mq.QuantLinear)
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.is_grad_enabled()
    plain = error(packed_copy(original), original)
    assert error(model, original) < plain

    report = mq.quantize_model(model, "q4_0", calibration=WINDOWS)
    assert set(formats_of(report).values()) == {"q4_0"}
    assert error(model, original) < plain


def test_a_checkpoint_that_cannot_be_read_by_parts_is_loaded_whole(tmp_path, capsys):
    model = tiny_model()
    folder = saved(model, tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    loaded, _ = mq.load(folder, "q4_0", "cpu", calibration=WINDOWS)
    assert "has no safetensors files, so its float model is loaded whole" in capsys.readouterr().err
    assert_same_weights(loaded, packed_copy(model, calibration=WINDOWS))


def test_a_head_that_differs_from_the_table_it_is_said_to_share_keeps_its_own_values(tmp_path):
    folder = saved(tiny_model(), tmp_path)
    weights = load_file(folder / "model.safetensors") | {"lm_head.weight": torch.randn(160, 64)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    loaded, _ = mq.load(folder, "q8_0", "cpu", calibration=WINDOWS)
    for name in ("lm_head", "model.embed_tokens"):
        found, exact = (
            mq.dequantize(loaded.get_submodule(name).packed, "q8_0"),
            weights[f"{name}.weight"],
        )
        assert (found - exact).norm() < 0.02 * exact.norm()


def test_the_calibrated_bytes_are_never_copied_with_the_config(tmp_path, monkeypatch):
    folder, copied = saved(MODELS["llama"](), tmp_path), []
    deepcopy = torch.Tensor.__deepcopy__

    def noting(tensor, memo):
        copied.append(tensor.dtype)
        return deepcopy(tensor, memo)

    monkeypatch.setattr(torch.Tensor, "__deepcopy__", noting)
    mq.load(folder, "q4_0", "cpu", calibration=WINDOWS[:1])
    assert torch.uint8 not in copied


def test_activations_that_overflow_are_named():
    model = tiny_model()
    model.model.layers[1].post_attention_layernorm.weight.data[3] = torch.inf
    with pytest.raises(ValueError, match=r"reach model.layers.1.mlp.gate_proj are not finite"):
        mq.quantize_model(model, "q4_0", calibration=WINDOWS)


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"calibration": TEXT}, ValueError, "needs the model's tokenizer"),
        ({"calibration": "Hi", "tokenizer": Letters()}, ValueError, "too short"),
        ({"calibration": [TEXT]}, TypeError, "a text, or a tensor of token ids, got list"),
        ({"calibration": WINDOWS.float()}, TypeError, "got torch.float32"),
        ({"calibration": WINDOWS[0]}, ValueError, r"\[windows, tokens\], got \[48\]"),
        ({"calibration": WINDOWS[:0]}, ValueError, r"got \[0, 48\]"),
        ({"calibration": WINDOWS.repeat(1, 50)}, ValueError, "exceeds this model's context"),
        ({"calibration": WINDOWS * 0 + 160}, ValueError, "the id 160, which this model lacks"),
        ({"calibration": WINDOWS, "importance": {}}, ValueError, "not both"),
    ],
)
def test_bad_calibration_is_refused_before_anything_changes(settings, kind, message):
    model = tiny_model()
    with pytest.raises(kind, match=message):
        mq.quantize_model(model, "q4_0", **settings)
    assert all(p.is_floating_point() for p in model.parameters())
