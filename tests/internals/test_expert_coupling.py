"""How the errors of an expert's first product meet, against the Jacobian of the whole expert."""

import contextlib

import pytest
import torch

from tests.support.models import moe_model
from torch_metalq._quantize.layerwise import visit_layers
from torch_metalq._quantize.plan import quiet_plan


def correlations(products):
    sizes = products.diagonal().sqrt()
    return (products / sizes / sizes[:, None]).fill_diagonal_(0).flatten()


# The second interleaves its gate, and has biases.
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_the_coupling_follows_the_experts_jacobian(kind, mode):
    model, ids = moe_model(kind, num_hidden_layers=1), torch.randint(160, (4, 128))
    module, calls, found = model.model.layers[0].mlp.experts, [], []
    steps = quiet_plan(model, "q4_0", (), None).steps
    (experts,) = {step[0].matrix.experts for step in steps} - {None}

    def visit(piece):
        if piece.expert == 0 and (coupling := piece.coupling()) is not None:
            found.append(coupling)

    with module.register_forward_pre_hook(lambda _, call: calls.append(call)), mode():
        visit_layers(model, ids, steps, visit)

    x = torch.cat([x.flatten(0, -2)[(chosen == 0).any(-1).flatten()] for x, chosen, _ in calls])
    first, second = (experts.matrix(name)[0].detach() for name in experts.names)
    rest = torch.func.jacrev(lambda projected: second @ experts.activated(projected))
    jacobians = torch.vmap(rest)(experts.projected(x, first, 0).detach()).flatten(0, 1)
    pair = correlations(found[0]), correlations(jacobians.T @ jacobians)
    assert torch.cosine_similarity(*pair, dim=0) > 0.9
