"""The damages that choose formats for a size, beside what they stand for."""

import copy
import itertools

import pytest
import torch

import torch_metalq as mq
from tests.support.models import MOE_KINDS, MOE_SIZES, tiny_model
from torch_metalq._quantize import sensitivity
from torch_metalq._quantize.sensitivity import measure_damages
from torch_metalq._quantize.sizing import NOISE, Size, candidates, choose_formats, packed_bytes
from torch_metalq._quantize.survey import find_matrices

FORMAT = mq.FORMATS["q5_0"]


@pytest.mark.parametrize("format", NOISE, ids=lambda format: format.name)
@pytest.mark.filterwarnings("ignore:.*without importance")
def test_each_formats_noise_is_its_encoders(format):
    weight = torch.randn(64, 1024)
    error = (mq.dequantize(mq.quantize(weight, format.name), format.name) - weight).square().mean()
    assert error.item() == pytest.approx(NOISE[format], rel=0.06)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_damage_is_near_the_kl_of_quantizing_that_matrix_alone(kind):
    settings = MOE_SIZES | MOE_KINDS.get(kind, {}) if kind != "llama" else {}
    exact = tiny_model(kind, **settings | {"initializer_range": 0.1, "tie_word_embeddings": False})
    ids, held_out = torch.randint(160, (2, 16, 128))
    damages = measure_damages(exact, (), None, ids)
    with torch.no_grad():
        expected = exact(held_out).logits.double().log_softmax(-1)
    layers = {key.rpartition(".")[0] for key in damages}
    if kind != "llama":
        # After the last router, which could turn a small error into a large one.
        layers = {
            name for name in layers if name == "lm_head" or (".1." in name and "experts" in name)
        }
    assert len(layers) >= 2
    for name in layers:
        model, others = copy.deepcopy(exact), {key for key in damages if not key.startswith(name)}
        mq.quantize_model(model, FORMAT.name, skip=others, calibration=ids)
        with torch.no_grad():
            found = model(held_out).logits.double().log_softmax(-1)
        divergence = (expected.exp() * (expected - found)).sum(-1).mean().item()
        damage = sum(damages[key][FORMAT] for key in damages.keys() - others)
        # An estimate need only rank them: a factor of 3 is less than one bit.
        assert 1 / 3 < damage / divergence < 3, name


def test_a_tied_heads_damage_is_near_its_kl_although_its_input_has_a_large_mean():
    exact = tiny_model(initializer_range=0.1, tie_word_embeddings=True)
    # Such a mean costs error feedback nothing, and real models have one.
    mean = 32 * torch.linalg.svd(exact.lm_head.weight.detach()).Vh[-1]
    exact.model.norm.register_forward_hook(lambda _, __, output: output + mean)
    ids, held_out = torch.randint(160, (2, 16, 128))
    (damages,) = measure_damages(exact, ["layers"], None, ids).values()
    model = copy.deepcopy(exact)
    mq.quantize_model(model, FORMAT.name, skip=["layers"], calibration=ids)
    with torch.no_grad():
        expected, found = (m(held_out).logits.double().log_softmax(-1) for m in (exact, model))
    divergence = (expected.exp() * (expected - found)).sum(-1).mean().item()
    assert 1 / 3 < damages[FORMAT] / divergence < 3


def test_one_sensitive_window_does_not_decide_the_damages(monkeypatch):
    model, ids = tiny_model(), torch.randint(160, (5, 32))
    usual = measure_damages(model, (), None, ids)
    loss, factors = sensitivity._drawn_loss, iter([1, 1, 30, 1, 1])
    monkeypatch.setattr(sensitivity, "_drawn_loss", lambda *given: next(factors) * loss(*given))
    for key, damages in measure_damages(model, (), None, ids).items():
        assert damages[FORMAT] == pytest.approx(usual[key][FORMAT], rel=0.5)


def test_a_few_experts_stand_for_all_although_one_is_unlike_the_others(monkeypatch):
    sizes = MOE_SIZES | {"num_local_experts": 32, "num_hidden_layers": 1}
    model, ids = tiny_model("mixtral", **sizes), torch.randint(160, (8, 128))
    with torch.no_grad():
        # Its gradients are the largest, but such even weights hardly suffer from rounding.
        experts = model.model.layers[0].mlp.experts
        experts.gate_up_proj[0] *= 1.6
        experts.down_proj[0] = 0.02 * experts.down_proj[0].sign()
    key, skip = "model.layers.0.mlp.experts.down_proj", ["self_attn", "lm_head", "embed_tokens"]
    sampled = measure_damages(model, skip, None, ids)[key][FORMAT]
    monkeypatch.setattr(sensitivity, "_SAMPLED_EXPERTS", 1024)
    assert sampled == pytest.approx(measure_damages(model, skip, None, ids)[key][FORMAT], rel=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_the_choice_is_near_the_best_of_all(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, rows) for rows in (90, 8, 11, 14, 9, 16)))
    matrices = find_matrices(model)
    weights = (3 * torch.rand(len(matrices))).exp().tolist()
    damages = {
        m: {f: w * len(m.rows) * NOISE[f] for f in candidates(m)}
        for m, w in zip(matrices, weights, strict=True)
    }

    def totals(formats):
        pairs = list(zip(matrices, formats, strict=True))
        return sum(packed_bytes(*pair) for pair in pairs), sum(damages[m][f] for m, f in pairs)

    every = list(map(totals, itertools.product(*damages.values())))
    for size in (2900, 3400, 4200):
        used, damage = totals(choose_formats(damages, Size(size + 100), 100).values())
        assert used <= size
        assert damage <= 1.1 * min(each for needed, each in every if needed <= size)
