"""`size=`, `--size` and `--dry-run`."""

import copy
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import torch_metalq as mq
from tests.support.calibrating import TEXT, windows_of
from tests.support.command import run
from tests.support.families import tiny_config
from tests.support.hybrids import float_hybrid
from tests.support.image_models import byte_tokenizer
from tests.support.latents import float_latent_model
from tests.support.models import CACHE, MOE_SIZES, SMOLLM2, tiny_model
from tests.support.mtp import save_with_head

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}


def formats_of(report):
    return {layer.name: layer.format for layer in report.layers}


def size_as(model, format):
    return mq.quantize_model(copy.deepcopy(model), format).bytes_after


def divergence(model, exact, ids):
    with torch.no_grad():
        found, expected = (each(ids).logits.double().log_softmax(-1) for each in (model, exact))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


@pytest.mark.parametrize("like", ["q3_k", "q4_k_m", "q6_k"])
def test_a_size_is_filled_and_not_passed(like):
    model = tiny_model(**WIDE, tie_word_embeddings=False)
    size = size_as(model, like)
    report = mq.quantize_model(model, size=size)
    assert 0.98 * size <= sum(p.nbytes for p in model.parameters()) == report.bytes_after <= size
    bits = {name: mq.FORMATS[f].bits_per_weight for name, f in formats_of(report).items()}
    assert bits["lm_head"] > bits["model.layers.0.mlp.up_proj"]


def test_skips_and_overrides_hold_and_count():
    model = tiny_model(**WIDE)
    rules = {"skip": iter(["layers.0.mlp.up_proj"]), "overrides": {"q_proj": "q2_k"}}
    report = mq.quantize_model(model, size="0.8 mb", calibration=windows_of(model), **rules)
    formats = formats_of(report)
    assert formats["model.layers.0.mlp.up_proj"] is None
    assert {formats[f"model.layers.{i}.self_attn.q_proj"] for i in (0, 1)} == {"q2_k"}
    assert 784_000 <= report.bytes_after <= 800_000


def test_more_than_eight_bits_are_never_spent():
    report = mq.quantize_model(tiny_model(), size="1GB")
    assert set(formats_of(report).values()) == {"q8_0"}


@pytest.mark.filterwarnings("ignore:the IQ2 formats")
def test_too_small_a_size_gives_the_least_and_changes_nothing():
    model = tiny_model(**WIDE, num_hidden_layers=4)
    with pytest.raises(ValueError, match=r"cannot be made to fit in 1\.0 kB") as refusal:
        mq.quantize_model(model, size="1kB", calibration=windows_of(model))
    assert all(p.is_floating_point() for p in model.parameters())
    least, smallest = str(refusal.value).split()[-1], size_as(model, "iq2_xxs")
    assert smallest <= mq.quantize_model(model, size=least).bytes_after < smallest + 100_000


@pytest.mark.parametrize("size", ["big", "50%", -1, 4.5])
def test_a_size_that_is_none_is_refused(size):
    for call in (
        lambda: mq.quantize_model(tiny_model(), size=size),
        lambda: mq.MetalQConfig(size=size),
    ):
        with pytest.raises(ValueError, match="size must be a number of bytes"):
            call()


def test_so_is_a_size_with_a_format():
    with pytest.raises(ValueError, match="not both"):
        mq.quantize_model(tiny_model(), "q8_0", size="1GB")
    with pytest.raises(ValueError, match="not both"):
        mq.load(SMOLLM2, "q4_k_m", size="1GB")


@pytest.mark.parametrize("device", ["cpu", "mps"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_text_moves_the_bits_to_where_they_matter(kind, device):
    # Every expert is chosen, or a router's near tie would outweigh all else.
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2} if kind == "mixtral" else {}
    exact = tiny_model(kind, **experts, initializer_range=0.05)
    down = "down_proj" if kind == "llama" else "experts"
    with torch.no_grad():
        # The priors favour the last layer's MLP, which here does next to nothing.
        for layer, gain in zip(exact.model.layers, (20, 0.01), strict=True):
            module = getattr(layer.mlp, down)
            (module.weight if kind == "llama" else module.down_proj).mul_(gain)
    size, ids = size_as(exact, "q5_1"), windows_of(exact)
    by_priors = formats_of(mq.quantize_model(copy.deepcopy(exact), size=size))
    guessed, measured = copy.deepcopy(exact), copy.deepcopy(exact).to(device)
    mq.quantize_model(guessed, overrides={k: f for k, f in by_priors.items() if f}, calibration=ids)
    assert mq.quantize_model(measured, size=size, calibration=ids).bytes_after <= size
    assert all(p.grad is None for p in measured.parameters())
    assert divergence(measured.cpu(), exact, ids) < 0.5 * divergence(guessed, exact, ids)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("float"), AutoTokenizer.from_pretrained(SMOLLM2)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "num_hidden_layers": 6}
    sizes |= {"norm_topk_prob": True}
    model = tiny_model("qwen3_moe", **sizes, **MOE_SIZES, num_experts=8, moe_intermediate_size=96)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT * 4)
    return folder


def test_every_way_in_gives_the_same_bytes(folder):
    in_place = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mq.quantize_model(in_place, size="3MB")
    config = mq.MetalQConfig(size="3MB")
    for other in (
        AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, quantization_config=config
        ),
        mq.load(folder, size="3MB", device="cpu")[0],
    ):
        torch.testing.assert_close(other.state_dict(), in_place.state_dict(), rtol=0, atol=0)


def test_and_so_it_does_with_a_text(folder):
    in_place = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = {"size": "3MB", "calibration": windows_of(in_place)}
    mq.quantize_model(in_place, **settings)
    loaded = mq.load(folder, device="cpu", **settings)[0]
    torch.testing.assert_close(loaded.state_dict(), in_place.state_dict(), rtol=0, atol=0)


def bytes_in(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


@pytest.mark.parametrize(("name", "size"), [("out.gguf", 4_700_000), ("out", 6_500_000)])
def test_the_commands_size_is_that_of_its_output(folder, tmp_path, capsys, name, size):
    flags = ["--size", str(size), "--calibrate", str(folder / "text.txt")]
    status, _, err = run(capsys, "quantize", str(folder), *flags, str(tmp_path / name))
    assert (status, "warning" in err) == (0, False), err
    assert 0.98 * size <= bytes_in(tmp_path / name) <= size


def test_a_float_ggufs_progress_names_the_size(folder, tmp_path, capsys):
    floats, output = str(tmp_path / "floats.gguf"), str(tmp_path / "out.gguf")
    assert run(capsys, "quantize", str(folder), floats, "--format", "bf16")[0] == 0
    status, _, err = run(capsys, "quantize", floats, output, "--size", "4.7MB")
    assert (status, bool(re.search(r"Quantising to \d\.\d MB: 100%", err))) == (0, True), err


def test_and_so_is_the_least_that_it_names(folder, tmp_path, capsys):
    command = ["quantize", str(folder), str(tmp_path / "out.gguf"), "--size"]
    status, _, err = run(capsys, *command, "1MB")
    least = float(re.search(r"fit in 1\.0 MB; the least is (\S+)MB", err)[1])
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert run(capsys, *command, f"{least - 0.1:.1f}MB")[0] == 1
    assert run(capsys, *command, f"{least}MB")[0] == 0
    assert bytes_in(tmp_path / "out.gguf") <= least * 10**6


def test_a_dry_run_needs_no_weights_and_writes_nothing(folder, tmp_path, capsys):
    bare = shutil.copytree(
        folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    output = tmp_path / "out.gguf"
    flags = [str(output), "--format", "q5_k_m", "--skip", "layers.0", "--device", "cpu"]
    status, planned, err = run(capsys, "quantize", str(bare), *flags, "--dry-run")
    assert (status, output.exists()) == (0, False), err
    weights = re.search(r"-> (\S+ MB)", run(capsys, "quantize", str(folder), *flags)[1])[1]
    assert f"weights  {weights}" in planned
    most = float(re.search(r"output   up to (\S+) MB", planned)[1])
    assert most - 0.15 <= bytes_in(output) / 1e6 <= most + 0.05
    assert "fits     yes" in planned


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_dry_run_counts_the_cache_that_the_model_keeps(kind, tmp_path, capsys):
    window = {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"]}
    model = tiny_model(kind, **window) if kind == "gemma3_text" else float_hybrid(kind)
    model.config.max_position_embeddings = 2**40
    model.config.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(tmp_path)
    cache = DynamicCache(config=model.config)
    model(torch.zeros(1, 400, dtype=torch.long), **{CACHE: cache})
    fields = (field for layer in cache.layers for field in vars(layer).values())
    tensors = (
        t for field in fields for t in (field.values() if isinstance(field, dict) else [field])
    )
    kept = sum(t.nbytes for t in tensors if isinstance(t, torch.Tensor))
    command = ["quantize", str(tmp_path), "out", "--dry-run", "--device", "cpu", "--context"]
    counted = re.search(r"cache    (\S+) kB at 400 tokens", run(capsys, *command, "400")[1])[1]
    # A sliding layer's latest token is not yet in its cache.
    assert float(counted) * 1000 == pytest.approx(kept, rel=0.005)
    assert "fits     no, by" in run(capsys, *command, str(2**40))[1]
    assert "exceeds this model's context" in run(capsys, *command, str(2**41))[2]


def test_a_context_without_a_dry_run_is_refused(folder, tmp_path, capsys):
    status, _, err = run(capsys, "quantize", str(folder), str(tmp_path / "out"), "--context", "9")
    assert (status, "goes with --dry-run" in err, list(tmp_path.iterdir())) == (1, True, [])


def most_in(planned):
    number, unit = re.search(r"output   up to (\S+) ([kM])B", planned).groups()
    return float(number) * {"k": 1e3, "M": 1e6}[unit]


# A GGUF file holds a delta net's output in shorter blocks, a latent's keys in 8 bits or more, and
# OLMo's tied head twice.
GROWING = {
    "tiled": lambda sizes: float_hybrid(
        "qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128, **sizes
    ),
    "latent": lambda sizes: float_latent_model(
        "deepseek_v3", kv_lora_rank=256, qk_nope_head_dim=248, **sizes
    ),
    "tied": lambda sizes: tiny_model("olmo2", **sizes | {"vocab_size": 2048, "head_dim": 64}),
}


@pytest.mark.parametrize("kind", GROWING)
def test_a_size_counts_what_a_gguf_file_widens(kind, tmp_path, capsys):
    GROWING[kind]({"hidden_size": 256, "vocab_size": 288}).bfloat16().save_pretrained(tmp_path)
    byte_tokenizer({}).save_pretrained(tmp_path)
    output = tmp_path / "out.gguf"
    command = ["quantize", str(tmp_path), str(output)]
    assert run(capsys, *command, "--format", "q3_k")[0] == 0
    size, planned = bytes_in(output), run(capsys, *command, "--format", "q3_k", "--dry-run")[1]
    assert most_in(planned) == pytest.approx(size, abs=90_000)
    assert run(capsys, *command, "--size", str(size + 40_000))[0] == 0
    assert 0.98 * size <= bytes_in(output) <= size + 40_000


def test_a_dry_run_plans_what_the_command_does_with_a_float_gguf(folder, tmp_path, capsys):
    floats, output = str(tmp_path / "f16.gguf"), str(tmp_path / "out.gguf")
    run(capsys, "quantize", str(folder), floats, "--format", "f16")
    planned = run(capsys, "quantize", floats, output, "--dry-run")[1]
    run(capsys, "quantize", floats, output)
    assert most_in(planned) == pytest.approx(bytes_in(tmp_path / "out.gguf"), abs=150_000)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "glm4_moe_lite"])
def test_a_size_leaves_room_for_a_head_that_the_config_does_not_count(kind, tmp_path, capsys):
    source = save_with_head(kind, tmp_path / "float", hidden_size=256, vocab_size=288)
    byte_tokenizer({}).save_pretrained(source)
    floats, output = tmp_path / "f16.gguf", tmp_path / "out.gguf"
    run(capsys, "quantize", str(source), str(floats), "--format", "f16")
    for each in (source, floats):
        assert run(capsys, "quantize", str(each), str(output), "--size", "700kB")[0] == 0
        assert 500_000 < bytes_in(output) <= 700_000


def test_a_dry_run_takes_gemma_3n_but_not_to_a_gguf_file(tmp_path, capsys):
    tiny_config("gemma3n_text").save_pretrained(tmp_path)
    byte_tokenizer({}).save_pretrained(tmp_path)
    command = ["quantize", str(tmp_path), "--dry-run"]
    assert "fits     yes" in run(capsys, *command, "out")[1]
    status, _, err = run(capsys, *command, "out.gguf")
    assert (status, "gemma3n_text" in err.splitlines()[-1]) == (1, True)
