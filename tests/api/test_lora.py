"""PEFT's LoRA on packed models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PeftModel, prepare_model_for_kbit_training
from torch.utils._python_dispatch import TorchDispatchMode

import torch_metalq as mq
from tests.support.adapters import EXPERTS, IDS, gradients, packed_and_twin, with_lora
from tests.support.llama_cpp_runs import llama_cpp_logits
from tests.support.models import MOE_KINDS, SMOLLM2, moe_model, real_tokenizer, tiny_model
from tests.support.references import CPU_BOUND, TILED_BOUNDS, relative_error
from tests.support.targets import DEVICES, parametrize


def allowed(device):
    """The numeric contract for two products. In float32, Metal's rounds no activation."""
    return 2 * (TILED_BOUNDS[torch.float32] if device == "mps" else CPU_BOUND)


@parametrize("device", DEVICES)
@parametrize(
    "kind, targets",
    [("llama", "all-linear"), ("granitemoe", ["q_proj", "o_proj"]), ("gpt2", "all-linear")],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gradients_match_the_decoded_float_models(device, kind, targets):
    # Every expert is chosen, so that rounding cannot change the routing.
    original = tiny_model(kind, num_local_experts=2, num_experts_per_tok=2)
    model, twin = (
        with_lora(m, targets, init_lora_weights=False) for m in packed_and_twin(original)
    )
    assert relative_error(gradients(model.to(device), IDS), gradients(twin, IDS)) < allowed(device)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_layer_that_carries_gradients_can_be_traced_and_mapped():
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 8, bias=False))
    mq.quantize_model(model, "q4_0")
    x = torch.randn(3, 64)
    assert torch.equal(torch.jit.trace(model, x)(x), model(x))
    assert torch.equal(torch.vmap(lambda row: row * model(x).sum())(x), x * model(x).sum())


def test_no_decoded_weight_is_kept_for_the_backward_pass():
    model, twin = map(with_lora, packed_and_twin(tiny_model()))

    def keeps_a_matrix(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            model(IDS, labels=IDS)
        return any(t.is_floating_point() and t.shape in [(64, 96), (96, 64)] for t in kept)

    assert keeps_a_matrix(twin)
    assert not keeps_a_matrix(model)


@pytest.mark.slow
def test_a_fine_tune_of_smollm2_lowers_its_loss_and_survives_the_merge(tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model, twin = (with_lora(m, ["q_proj", "v_proj"]) for m in packed_and_twin(original, "q4_k_m"))
    text = "The lighthouse at Vorn keeps eleven goats, and each of them is named Tuesday."
    ids = real_tokenizer()(text, return_tensors="pt").input_ids
    found, exact = gradients(model, ids), gradients(twin, ids)
    assert F.cosine_similarity(found, exact, dim=0) > 0.99
    assert found.norm().item() == pytest.approx(exact.norm().item(), rel=0.05)

    before = model(ids, labels=ids).loss.item()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(8):
        gradients(model, ids)
        optimizer.step()
    tuned = model(ids, labels=ids).loss.item()
    assert tuned < 0.6 * before
    merged = mq.merge_adapter(model)
    assert before - merged(ids, labels=ids).loss.item() > 0.9 * (before - tuned)
    assert merged.merge_report.bytes_after == merged.merge_report.bytes_before
    mq.save_gguf(merged, real_tokenizer(), tmp_path / "tuned.gguf")
    logits = llama_cpp_logits(tmp_path / "tuned.gguf", ids[0], widen=False)
    assert before - F.cross_entropy(logits[:-1], ids[0, 1:]) > 0.9 * (before - tuned)


def test_packing_leaves_an_adapter_trainable():
    model = with_lora(tiny_model(), ["q_proj"], init_lora_weights=False)
    before = gradients(model, IDS)
    mq.quantize_model(model, "q8_0")
    assert relative_error(gradients(model, IDS), before) < 5e-2


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_that_carries_another_formats_table_warns(tmp_path):
    original = tiny_model(tie_word_embeddings=False)
    with_lora(packed_and_twin(original)[0], ["embed_tokens"]).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="whose format was not recorded"):
        PeftModel.from_pretrained(packed_and_twin(original, "iq4_nl")[0], tmp_path)


def test_an_adapter_is_saved_loaded_and_merged(tmp_path):
    base, twin = packed_and_twin(tiny_model())
    base.save_pretrained(tmp_path / "base")
    model = with_lora(base, init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    expected = model(IDS).logits

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(model(IDS).logits, expected)
    with pytest.raises(RuntimeError, match=r"To merge an adapter, call \w+\.merge_adapter"):
        model.merge_and_unload()
    assert torch.equal(model(IDS).logits, expected)

    model.dequantize()
    assert not any(parameter.requires_grad for parameter in model.parameters())
    exact = PeftModel.from_pretrained(twin, tmp_path / "adapter")(IDS).logits
    assert relative_error(model.merge_and_unload()(IDS).logits, exact) < 1e-5


def experts_and_twin(kind, **settings):
    """Every expert is chosen and no value is clamped, so that rounding cannot change either."""
    names = ("n_routed_experts", "num_experts", "num_local_experts")
    counts = {name: 2 for name in names if name in MOE_KINDS[kind]}
    original = moe_model(kind, num_hidden_layers=1, swiglu_limit=100.0, **counts)
    by_name = {"targets": ["q_proj"], "target_parameters": EXPERTS}
    settings |= {} if kind in ("qwen3_moe", "deepseek_v3") else by_name
    return [with_lora(m, init_lora_weights=False, **settings) for m in packed_and_twin(original)]


@parametrize("device", DEVICES)
@parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_the_experts_gradients_match_the_decoded_float_models(device, kind):
    model, twin = experts_and_twin(kind)
    for part in (".experts.", ""):
        found, exact = gradients(model.to(device), IDS, part), gradients(twin, IDS, part)
        assert relative_error(found, exact) < allowed(device)


@pytest.mark.parametrize("kind", ["deepseek_v3", "granitemoe", "llama4_text"])
def test_an_adapter_on_float_experts_serves_packed_ones(kind, tmp_path):
    twin = experts_and_twin(kind)[1]
    twin.save_pretrained(tmp_path)
    torch.manual_seed(0)
    model = PeftModel.from_pretrained(experts_and_twin(kind)[0].unload(), tmp_path)
    with torch.no_grad(), twin.disable_adapter():
        without = twin(IDS).logits
    exact = twin(IDS).logits
    assert relative_error(model(IDS).logits, exact) < 2e-2 < relative_error(without, exact) / 5


@parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 7, 50])
@pytest.mark.parametrize("adapters", [1, 2])
def test_uneven_and_dropped_choices_get_their_own_experts_change(device, tokens, adapters):
    original = moe_model("granitemoe", num_hidden_layers=1, num_local_experts=5)
    ids = torch.randint(4, (tokens, 2)).clamp(min=1)
    ids[1::3, 1] = 5
    x, weights, results = torch.randn(tokens, 64), torch.rand(tokens, 2), []
    for base, place in zip(packed_and_twin(original), (device, "cpu"), strict=True):
        model = with_lora(base, [], target_parameters=EXPERTS, init_lora_weights=False)
        if adapters > 1:
            model.add_adapter("other", copy.copy(model.peft_config["default"]))
            model.base_model.set_adapter(["default", "other"])
        given = (x, ids, weights)
        if results:
            # transformers' own experts take no id that is out of range.
            given = (x, ids.clamp(max=4), weights * (ids < 5))
        y = base.to(place).model.layers[0].block_sparse_moe.experts(*(t.to(place) for t in given))
        trained = [p for p in model.parameters() if p.requires_grad]
        grads = torch.autograd.grad(y.square().sum(), trained)
        results.append((y.cpu(), torch.cat([grad.flatten().cpu() for grad in grads])))
    for found, exact in zip(*results, strict=True):
        assert relative_error(found, exact) < allowed(device)


class LargestFloats(TorchDispatchMode):
    """Notes the most values in a new float tensor whose rows have a given width."""

    def __init__(self, width):
        super().__init__()
        self.width, self.most = width, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_floating_point() and not op.is_view:
            self.most = max(self.most, result.numel() * (result.shape[-1:] == (self.width,)))
        return result


def test_training_makes_no_float_copy_of_a_layers_experts():
    original, most = moe_model("granitemoe", num_local_experts=16), []
    for base in packed_and_twin(original):
        model = with_lora(base, [], target_parameters=EXPERTS)
        with LargestFloats(96) as seen:
            gradients(model, IDS)
        most.append(seen.most)
    assert most[0] < most[1] / 4
    assert most[1] == 16 * 64 * 96


def test_adapted_experts_decode_in_a_recorded_step_and_survive_checkpointing():
    model = experts_and_twin("qwen3_moe")[0]
    keys, plain = sorted(model.state_dict()), gradients(model, IDS)
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    reply = model.generate(IDS[:1], **settings)
    assert mq.explain(model).recorded
    expected = model(reply.sequences).logits[0, -5:-1]
    assert relative_error(torch.cat(reply.logits), expected) < 2e-2
    model.train().gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, IDS), plain)
    assert sorted(model.state_dict()) == keys


@pytest.mark.filterwarnings("ignore:a packed layer's .weight was used")
def test_packed_experts_take_no_other_parametrization():
    model = packed_and_twin(moe_model("granitemoe"))[0]
    experts, before = model.model.layers[0].block_sparse_moe.experts, model(IDS).logits
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    assert torch.equal(model(IDS).logits, before)


def test_preparing_for_kbit_training_turns_checkpointing_on_and_keeps_the_dtype():
    model = prepare_model_for_kbit_training(packed_and_twin(tiny_model())[0].bfloat16())
    assert model.is_gradient_checkpointing
    assert {p.dtype for p in model.parameters()} == {torch.uint8, torch.bfloat16}
    assert gradients(with_lora(model).train(), IDS).any()


@parametrize("device", DEVICES)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_a_head_in_modules_to_save_is_trained_in_float_and_opens_again(device, tmp_path):
    base, twin = packed_and_twin(tiny_model())
    fresh = copy.deepcopy(base.to(device))
    model, twin = (with_lora(m, modules_to_save=["lm_head"]) for m in (base, twin))
    found, exact = (gradients(m, IDS, "lm_head") for m in (model, twin))
    assert relative_error(found, exact) < allowed(device)
    assert base.model.embed_tokens.format == "q4_0"
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1).step()
    model.save_pretrained(tmp_path)
    ids = IDS.to(device)
    again = PeftModel.from_pretrained(fresh, tmp_path)
    again.load_adapter(tmp_path, "second")
    for name in ("default", "second"):
        again.set_adapter(name)
        assert torch.equal(again(ids).logits, model(ids).logits)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("size", [155, 192])
def test_resized_tables_keep_their_rows_and_can_be_saved(is_tied, size, tmp_path):
    model, twin = packed_and_twin(tiny_model(tie_word_embeddings=is_tied))
    model.resize_token_embeddings(160)
    assert model.lm_head.format == "q4_0"
    model.resize_token_embeddings(size)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    logits = model(IDS).logits
    assert logits.shape[-1] == size
    assert relative_error(logits[..., :155], twin(IDS).logits[..., :155]) < 2e-2
    model.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(again(IDS).logits, logits)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:a packed layer's .weight was used")
def test_trls_trainer_learns_as_on_the_float_model_without_decoding_the_whole_head(tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Eleven goats."}]
    original, losses, most = tiny_model(vocab_size=49152), [], []
    settings = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "bf16": False}
    for model in packed_and_twin(original):
        trainer = SFTTrainer(
            model,
            SFTConfig(str(tmp_path), use_cpu=True, report_to=[], **settings),
            train_dataset=Dataset.from_list([{"messages": chat}]),
            processing_class=copy.deepcopy(real_tokenizer()),
            peft_config=LoraConfig(r=4, target_modules="all-linear"),
        )
        with LargestFloats(64) as seen:
            trainer.train()
        most.append(seen.most)
        losses.append([row["loss"] for row in trainer.state.log_history if "loss" in row])
    assert most[0] < original.lm_head.weight.numel()
    assert losses[0][-1] < losses[0][0]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
