"""How far the numeric contract lets a whole model's logits move.

The contract bounds each product's error, and how much of that reaches the logits depends on the
model. So a float64 model of the exactly decoded weights is run many times, with each packed
product's output moved in a random direction by the whole of its allowance. The largest error of
those trials is the model's bound. No kernel of ours takes part, so it favours no way of rounding.

It is a bound for errors that behave like rounding, not for one aimed at the model's weakest
direction. A small systematic fault can hide under it, so check each product as well.
"""

import copy
from contextlib import ExitStack
from functools import partial

import torch

import torch_metalq as mq
from tests.support.references import CPU_BOUND, relative_error

TRIALS = 64


def product_bounds(packed_model, bound=CPU_BOUND):
    """By module name. A whole layer of experts gets twice the bound, and a look-up is exact."""
    return {
        name: bound * (2 if isinstance(module, mq.QuantMoE) else 1)
        for name, module in packed_model.named_modules()
        if isinstance(module, mq.QuantLinear | mq.QuantMoE)
    }


def in_float64(model):
    exact = copy.deepcopy(model).double()
    # torch has no grouped product in float64.
    exact.set_experts_implementation("eager")
    return exact


def _perturb(bound, generator, _module, _inputs, y):
    noise = torch.randn(y.shape, dtype=y.dtype, generator=generator)
    return y + noise * (bound * y.norm(dim=-1, keepdim=True) / noise.norm(dim=-1, keepdim=True))


@torch.no_grad()
def logits_bound(exact_model, bounds, ids):
    """The relative L2 error allowed, if each named module may be off by its entry in `bounds`."""
    exact, generator = exact_model(ids).logits, torch.Generator().manual_seed(0)
    with ExitStack() as hooks:
        for name, bound in bounds.items():
            module = exact_model.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(_perturb, bound, generator)))
        return max(relative_error(exact_model(ids).logits, exact) for _ in range(TRIALS))
