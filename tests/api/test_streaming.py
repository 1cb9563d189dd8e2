"""Models with an expert budget, against the same models held whole."""

import copy
import io
import pickle

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import CompileConfig

import torch_metalq as mq
from tests.support.gguf_fixtures import altered, fixture, logits_of, retyped, split, tensor_source
from tests.support.models import tiny_model
from tests.support.streamed import (
    EXPERTS,
    IDS,
    LEAST,
    PAGE,
    WHOLE,
    load_folder,
    logits,
    mixed_model,
    resident,
    sharded_folder,
)
from tests.support.targets import DEVICES, compiler_for, parametrize

folder = sharded_folder


def test_the_resident_model_has_the_bits_of_the_one_that_was_saved(folder):
    """Although its routers lie at odd addresses in the files."""
    torch.manual_seed(0)
    assert torch.equal(logits(resident(folder)), logits(mixed_model()))


@parametrize("device", DEVICES)
@parametrize("name", ["granitemoe", "mixtral", "olmoe", "qwen2moe", "qwen3moe", "gpt-oss"])
def test_each_gguf_architecture_gives_the_resident_logits(name, device):
    expected = logits_of(mq.load_gguf(fixture(name), device=device))
    for budget in (2 * PAGE, "100%"):
        model = mq.load_gguf(fixture(name), device=device, expert_budget=budget)
        assert torch.equal(logits_of(model), expected)


@parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replayed_steps_give_the_resident_logits_with_a_scaled_residual(dtype):
    def generated(**budget):
        model = mq.load_gguf(fixture("granitemoe"), device="cpu", dtype=dtype, **budget)
        assert model.config.residual_multiplier != 1
        settings = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 6}
        result = model.generate(IDS % 32, max_new_tokens=6, **settings)
        assert mq.explain(model).recorded
        return torch.cat(result.logits)

    assert torch.equal(generated(expert_budget="50%"), generated())


def test_gate_and_up_may_lie_in_different_shards(tmp_path):
    model = mq.load_gguf(split("olmoe", tmp_path)[1], device="cpu", expert_budget="50%")
    assert torch.equal(logits_of(model), logits_of(mq.load_gguf(fixture("olmoe"), device="cpu")))


@parametrize("kind", ["gpt_oss", "llama4_text"])
def test_saved_experts_with_biases_or_every_token_stream_too(kind, tmp_path):
    sizes = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size_mlp": 96}
    model = tiny_model(kind, initializer_range=0.2, **sizes)
    mq.quantize_model(model, "q4_0")
    model.save_pretrained(tmp_path)
    streamed, notes = load_folder(tmp_path, 2 * PAGE, output_loading_info=True)
    assert not any(notes.values())
    assert torch.equal(logits(streamed), logits(model))
    assert mq.streaming_report(streamed).misses > 2 * EXPERTS


def test_the_report_counts_what_was_read(folder):
    whole, model = resident(folder), load_folder(folder, "100%")
    used = {}
    for layer in (m for m in whole.modules() if isinstance(m, mq.QuantMoE)):
        layer.register_forward_pre_hook(lambda m, args: used.update({m: len(args[1].unique())}))
    whole(IDS), model(IDS)
    count = sum(used.values())
    size = sum(n * (p.nbytes // EXPERTS) for m, n in used.items() for p in m.parameters())
    assert mq.streaming_report(model, reset=True) == mq.StreamingReport(
        WHOLE, WHOLE, 0, count, size
    )
    model(IDS)
    report = mq.streaming_report(model)
    assert (report.hits, report.misses, report.hit_rate) == (count, 0, 1)
    assert str(report) == "393.2 kB of 393.2 kB in memory, 100.0% hit rate, 0 B read"
    with pytest.raises(ValueError, match="load it with an expert_budget"):
        mq.streaming_report(whole)


@parametrize("device", DEVICES)
def test_it_fuses_and_generates_leanly(folder, device):
    def generate(model):
        mq.fuse(model)
        settings = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 4}
        result = model.generate(
            IDS.to(device), max_new_tokens=4, custom_generate=mq.lean_generate, **settings
        )
        return torch.cat(result.logits).cpu()

    expected = generate(resident(folder, device))
    assert torch.equal(generate(load_folder(folder, LEAST, device)), expected)


@pytest.mark.slow
@parametrize("device", DEVICES)
def test_its_decoding_step_compiles_whole(folder, device):
    model = load_folder(folder, LEAST, device)
    mq.fuse(model)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "custom_generate": mq.lean_generate}
    # The first call also reads experts to check its recording.
    for _ in range(2):
        expected = model.generate(IDS.to(device), **settings)
        replayed = mq.streaming_report(model, reset=True)
    backend = compiler_for(device) if device == "cuda" else "aot_eager"
    config = CompileConfig(fullgraph=True, backend=backend)
    counters.clear()
    found = model.generate(
        IDS.to(device), cache_implementation="static", compile_config=config, **settings
    )
    assert torch.equal(found, expected)
    assert counters["stats"]["unique_graphs"] == 1
    # Neither a replayed step nor a compiled one may skip the host's part.
    compiled = mq.streaming_report(model)
    assert compiled.hits + compiled.misses == replayed.hits + replayed.misses


@pytest.mark.slow
@parametrize("device", DEVICES)
@parametrize("with_gradients", [False, True])
def test_a_layer_runs_under_torch_compile(folder, device, with_gradients):
    layers = (
        model.model.layers[0].block_sparse_moe.experts
        for model in (resident(folder, device), load_folder(folder, LEAST, device))
    )
    inputs = torch.randn(3, 64), torch.tensor([[0, 1], [2, 3], [3, 1]]), torch.rand(3, 2)
    x, *routing = (tensor.to(device) for tensor in inputs)
    expected, streamed = next(layers)(x, *routing), next(layers)
    compiled = torch.compile(streamed, backend=compiler_for(device), fullgraph=not with_gradients)
    with torch.set_grad_enabled(with_gradients):
        assert torch.equal(compiled(x.requires_grad_(with_gradients), *routing), expected)


@parametrize("device", DEVICES)
def test_it_moves_casts_and_copies(folder, device):
    model, whole = load_folder(folder, LEAST), resident(folder)
    with torch.inference_mode():
        on_cpu = logits(model)
    assert torch.equal(logits(model), on_cpu)
    twin = copy.deepcopy(model)
    assert mq.streaming_report(twin).misses == 0
    expected = logits(whole.to(device, torch.bfloat16))
    assert torch.equal(logits(model.to(device, torch.bfloat16)), expected)
    assert torch.equal(logits(twin), on_cpu)
    assert torch.equal(logits(model.cpu()), logits(whole.cpu()))


def test_nothing_is_saved_or_changed_without_the_experts(tmp_path):
    path = fixture("granitemoe")
    model, tokenizer = mq.load_gguf(path, expert_budget="50%"), mq.load_gguf_tokenizer(path)
    state, expected = mq.load_gguf(path).state_dict(), logits_of(model)
    layer = model.model.layers[0].block_sparse_moe.experts
    for action in (
        lambda: model.save_pretrained(tmp_path),
        lambda: mq.save_gguf(model, tokenizer, tmp_path / "copy.gguf"),
        model.state_dict,
        model.dequantize,
        lambda: pickle.dumps(model),
        lambda: torch.save(layer, io.BytesIO()),
        lambda: model.load_state_dict(state),
        lambda: setattr(layer, "down_proj", torch.zeros(1)),
    ):
        with pytest.raises((RuntimeError, ValueError), match="without an expert budget"):
            action()
    assert list(tmp_path.iterdir()) == []
    assert torch.equal(logits_of(model), expected)


def test_the_budget_is_in_no_config(folder):
    assert "budget" not in mq.MetalQConfig(expert_budget="4GB").to_json_string()
    assert "budget" not in load_folder(folder, "50%").config.to_json_string()


def test_a_budget_below_the_minimum_is_refused_with_it(folder):
    with pytest.raises(ValueError, match=f"minimum is {LEAST} bytes .* 2 experts"):
        load_folder(folder, LEAST - 1)
    with pytest.raises(ValueError, match=f"minimum is {2 * PAGE} bytes"):
        mq.load_gguf(fixture("olmoe"), expert_budget="1%")


def test_what_cannot_stream_says_why(tmp_path):
    with pytest.raises(ValueError, match="it has no routed experts"):
        mq.load_gguf(fixture("llama"), expert_budget="1GB")

    model = tiny_model("granitemoe", num_local_experts=EXPERTS)
    model.save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match=r"stored packed.*torch-metalq quantize"):
        load_folder(tmp_path / "float", "1GB")
    mq.quantize_model(model, "q8_0", skip=["experts"])
    model.save_pretrained(tmp_path / "skipped")
    with pytest.raises(ValueError, match="its experts are not packed"):
        load_folder(tmp_path / "skipped", "1GB")


def test_experts_that_need_converting_are_named(tmp_path):
    name = "blk.1.ffn_up_exps.weight"
    floats = retyped("olmoe", name, "f32")
    # Type 9 is Q8_1, which has no kernel.
    blocks = torch.zeros(*floats.shape[:2], floats.shape[2] // 32 * 40, dtype=torch.uint8)
    unknown = tensor_source(name, blocks, 9, floats.shape)
    for source in (floats, retyped("olmoe", name, "q8_0"), unknown):
        path = altered("olmoe", tmp_path / "mixed.gguf", add=[source])
        with pytest.raises(ValueError, match=rf"mixed.gguf: .*{name} .*cannot be streamed"):
            mq.load_gguf(path, expert_budget="1GB")
