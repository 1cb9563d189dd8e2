"""PEFT's LoRA on packed models."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

import torch_metalq as mq
from tests.support.models import SMOLLM2, decoded_twin, tiny_model
from tests.support.references import relative_error
from tests.support.targets import DEVICES, parametrize

IDS = torch.arange(3, 43).view(2, -1)


def with_lora(model, targets="all-linear", **settings):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, **settings))


def gradients(model, ids):
    ids = ids.to(model.device)
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.requires_grad])


def packed_and_twin(original, format="q4_0"):
    model = copy.deepcopy(original)
    mq.quantize_model(model, format)
    return model, decoded_twin(original, model)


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
    assert relative_error(gradients(model.to(device), IDS), gradients(twin, IDS)) < 2e-2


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
def test_a_fine_tune_of_smollm2_lowers_its_loss():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model, twin = (with_lora(m, ["q_proj", "v_proj"]) for m in packed_and_twin(original, "q4_k_m"))
    text = "The lighthouse at Vorn keeps eleven goats, and each of them is named Tuesday."
    ids = tokenizer(text, return_tensors="pt").input_ids
    found, exact = gradients(model, ids), gradients(twin, ids)
    assert F.cosine_similarity(found, exact, dim=0) > 0.99
    assert found.norm().item() == pytest.approx(exact.norm().item(), rel=0.05)

    before = model(ids, labels=ids).loss.item()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(8):
        gradients(model, ids)
        optimizer.step()
    assert model(ids, labels=ids).loss.item() < 0.6 * before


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


def test_an_adapter_on_packed_experts_is_refused():
    base, _ = packed_and_twin(tiny_model("mixtral", num_local_experts=4))
    with pytest.raises(RuntimeError, match="LoRA on experts"):
        with_lora(base, [], target_parameters=["experts.down_proj"])(IDS)


def test_an_adapter_is_saved_loaded_and_merged(tmp_path):
    base, twin = packed_and_twin(tiny_model())
    base.save_pretrained(tmp_path / "base")
    model = with_lora(base, init_lora_weights=False)
    model.save_pretrained(tmp_path / "adapter")
    expected = model(IDS).logits

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(model(IDS).logits, expected)
    with pytest.raises(RuntimeError, match=r"To merge an adapter.*dequantize\(\)"):
        model.merge_and_unload()
    assert torch.equal(model(IDS).logits, expected)

    model.dequantize()
    assert not any(parameter.requires_grad for parameter in model.parameters())
    exact = PeftModel.from_pretrained(twin, tmp_path / "adapter")(IDS).logits
    assert relative_error(model.merge_and_unload()(IDS).logits, exact) < 1e-5
