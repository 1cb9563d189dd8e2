"""The models that `bench model` makes, what it counts in them, and how it fits them in memory."""

import re

import pytest
import torch

import torch_metalq as mq
from tests.support.command import run
from torch_metalq._device import device_for
from torch_metalq._measure.engines import count_launches
from torch_metalq._measure.subject import SHAPES, Subject, bytes_per_token
from torch_metalq._quantize.survey import packed_formats

CPU = torch.device("cpu")
SHORT = ("--prompt-tokens", "8", "--new-tokens", "3", "--rounds", "2", "--device", "cpu")
TINY = ("bench", "model", "--shape", "tiny", "--format", "q4_0", *SHORT)


def subject(shape, **settings):
    return Subject(shape, True, CPU, torch.float32, **settings)


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ("llama-3-8b", 8_030_261_248),
        ("llama-3.2-1b", 1_235_814_400),
        ("smollm2-135m", 134_515_008),
        ("granite-3.1-1b-a400m", 1_334_628_352),
    ],
)
def test_a_shape_has_the_published_parameter_count(shape, parameters):
    assert subject(shape).outline().num_parameters() == parameters


@pytest.mark.parametrize(("shape", "billions"), [("gemma-4-e4b", 7.5), ("gemma-4-26b-a4b", 25.2)])
def test_gemma4s_shapes_have_their_size_and_can_be_cut_short(shape, billions):
    assert round(subject(shape).outline().num_parameters() / 1e9, 1) == billions
    assert len(subject(shape, layers=6).outline().model.layers) == 6


@pytest.mark.parametrize("shape", ["tiny", "tiny-moe"])
@pytest.mark.parametrize("format", ["q4_0", "q4_k_m"])
def test_a_random_model_is_laid_out_as_a_quantised_one_and_stays_finite(shape, format):
    deep = subject(shape, layers=8)
    made, quantised = deep.packed(format)[0], deep.in_float()
    mq.quantize_model(quantised, format)
    assert packed_formats(made) == packed_formats(quantised)
    assert made.lm_head.packed is made.model.embed_tokens.packed
    logits = made(torch.arange(8)[None]).logits
    assert logits.isfinite().all()
    assert logits.std() > 0


@pytest.mark.parametrize(("shape", "billions"), [("qwen3.5-9b", 9), ("qwen3.5-35b-a3b", 35)])
def test_a_hybrid_shape_is_of_its_size_and_stays_finite(shape, billions, monkeypatch):
    assert round(subject(shape).outline().num_parameters() / 1e9) == billions
    narrow = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_experts": 8}
    monkeypatch.setitem(SHAPES, shape, SHAPES[shape] | narrow)
    model = subject(shape, layers=4).packed("q4_k_m")[0]
    assert model.config.layer_types == ["linear_attention"] * 3 + ["full_attention"]
    net = model.model.layers[0].linear_attn
    fades = (-net.A_log.exp() * torch.nn.functional.softplus(net.dt_bias)).exp()
    assert 0.5 < fades.min() <= fades.max() < 1
    with torch.no_grad():
        assert model(torch.arange(40)[None]).logits.isfinite().all()


def test_a_token_reads_its_own_experts_and_one_row_of_an_untied_table(monkeypatch):
    monkeypatch.setitem(SHAPES, "untied", SHAPES["tiny-moe"] | {"tie_word_embeddings": False})
    attention, two_experts, router, norms = 2 * 64 * (64 + 32), 2 * 3 * 64 * 32, 4 * 64, 2 * 64
    values = 2 * (attention + two_experts + router + norms) + 64 + 320 * 64
    assert bytes_per_token(subject("tiny-moe").in_float()) == 4 * values
    assert bytes_per_token(subject("untied").in_float()) == 4 * (values + 64)


def test_the_census_counts_work_and_not_views():
    x, cpu = torch.ones(1000, 250), device_for(CPU)
    assert count_launches(lambda: x.T.unsqueeze(0).float()[:, 1:], cpu) == 0
    assert count_launches(lambda: (x.T.reshape(-1) + 1).softmax(0), cpu) == 3
    assert cpu.peak_growth(lambda: [(x + x + x).shape for _ in range(3)]) == 2 * x.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "turns"), [(340_000, ["fused", "fused", "float", "float"]), (100_000, ["fused"] * 2)]
)
def test_with_little_memory_they_run_one_after_another(room, turns, capsys, monkeypatch):
    monkeypatch.setattr("torch_metalq._measure.model.room_for_weights", lambda _: room)
    status, _, err = run(capsys, *TINY, "--contenders", "fused", "float")
    assert (status, re.findall(r"round \d: (\w+)", err)) == (0, turns)
    assert ("would not fit" in err) == ("float" not in turns)
