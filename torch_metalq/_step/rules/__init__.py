"""Dataflow rules that turn what really ran into our own operators, in as few launches as they can.

Each replaces the last node of a pattern, and leaves the others to disappear unless something else
reads them. Whatever no rule knows stays a call of its own operator.
"""

from ..graph import Graph
from . import (
    attention,
    complex_numbers,
    latents,
    norm_sums,
    norms,
    pointwise,
    products,
    recurrent,
    routers,
)

# A rule that looks for a pattern of formulas must come before they are merged.
_RULES = (
    complex_numbers.lower_complex_numbers,
    pointwise.drop_copies,
    recurrent.find_convolutions,
    recurrent.find_state_spaces,
    norms.find_gated_norms,
    norms.find_norms,
    attention.find_rotations,
    pointwise.share_repeats,
    attention.fold_into_attention,
    latents.fold_into_latent_attention,
    routers.find_routers,
    products.find_float_products,
    products.join_gates,
    products.join_siblings,
    products.add_residuals,
    norm_sums.find_norm_sums,
    norms.fold_into_products,
    products.activate_products,
    pointwise.lower_concatenations,
    pointwise.lower_reductions,
    pointwise.merge_formulas,
)


def apply_rules(graph: Graph) -> None:
    for rule in _RULES:
        rule(graph)
