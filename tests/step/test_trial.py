"""The check of a new recording tells a wrong replay from a model that magnifies rounding."""

import torch

import torch_metalq as mq
from tests.support.generating import generate, prompts
from tests.support.replaying import packed_model
from torch_metalq._hf.generation import trial


def test_a_model_that_magnifies_rounding_is_not_taken_for_a_wrong_replay(monkeypatch):
    class Chaotic(torch.nn.Module):
        def forward(self, x):
            return torch.sin(300 * x)

    model, distances = packed_model(num_hidden_layers=4).bfloat16(), []
    for layer in model.model.layers:
        layer.mlp.act_fn = Chaotic()
        layer.post_attention_layernorm.weight.data *= 30
    distance = trial.distance
    monkeypatch.setattr(
        trial, "distance", lambda *a: distances.append(distance(*a)) or distances[-1]
    )
    generate(model, prompts())
    assert min(distances[:3]) > 0.1
    assert mq.explain(model).recorded
