"""A product's operands at their real size, with an exact result that is cheap to work out.

Each row of a weight is one of a few, drawn at random, and so is each token. So the float64 product
of those few gives every output, and a kernel that mixes up rows or tokens is still caught.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._ops.examples import CPU, Data
from ..._ops.gates import TYPICAL_ACTIVATION, apply_gate
from ..._ops.norm import TYPICAL_NORM
from ..._ops.operator import TUNED, Operator
from ..._ops.rows import Dequantize
from ..._plan.problem import Matrix, Product

_DISTINCT_ROWS, _DISTINCT_TOKENS = 61, 13
# Several times any GPU's cache.
_ROTATED_BYTES = 256 << 20
_MOST_COPIES = 128
_ROUTINGS = 31
# Of the logits of experts' popularity. Real routers have favourites.
_ROUTING_SKEW = 0.5


@dataclass(frozen=True)
class Calls:
    """One product at one count of tokens."""

    # From one of `turns`.
    call: Callable[[list[Tensor]], Operator]
    # The operands that change from call to call, so that no call finds its weights in cache.
    turns: list[list[Tensor]]
    # float32, on the device: the first turn's result.
    expected: Tensor


class Workload:
    def __init__(self, product: Product, device: torch.device) -> None:
        self.product, self._device = product, device
        self._data, self._generator = Data(), torch.Generator(CPU).manual_seed(0)
        self._tokens = self._normal(_DISTINCT_TOKENS, product.matrices[0].width)
        self._norm_weight = self._normal(product.matrices[0].width)
        weights, self._values, self._row_picks = zip(
            *map(self._weight, product.matrices), strict=True
        )
        count = min(_MOST_COPIES, -(-_ROTATED_BYTES // product.nbytes))
        self._copies = [list(weights), *([w.clone() for w in weights] for _ in range(count - 1))]
        self._exact = self._exact_results()

    def _normal(self, *shape: int) -> Tensor:
        return self._data.normal(*shape).to(self.product.dtype)

    def _picks(self, among: int, *shape: int) -> Tensor:
        return torch.randint(among, shape, generator=self._generator, device=CPU)

    def _weight(self, matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
        """The packed weight; the values of its distinct rows; and which of them each row is."""
        packed = self._data.packed(matrix.format, _DISTINCT_ROWS, matrix.width)
        values = Dequantize(packed, matrix.format.name, torch.float64).reference()
        experts = (self.product.experts,) if self.product.experts else ()
        picks = self._picks(_DISTINCT_ROWS, *experts, matrix.rows)
        rows = packed.to(self._device).index_select(0, picks.flatten().to(self._device))
        return rows.view(*picks.shape, packed.shape[1]), values, picks

    def _exact_results(self) -> Tensor:
        """For each distinct token, and for routed experts through each expert."""
        kind, x = self.product.kind, self._tokens.double()
        if kind in ("qkv", "gated"):
            x = torch.rms_norm(x, x.shape[1:], self._norm_weight.double(), TYPICAL_NORM.eps)
        matrices = list(zip(self._values, self._row_picks, strict=True))
        if kind == "moe":
            (first, first_picks), (down, down_picks) = matrices
            through: Tensor = apply_gate((x @ first.T)[:, first_picks], TYPICAL_ACTIVATION) @ down.T
            return through.gather(2, down_picks.expand(len(x), -1, -1)).float()
        y = torch.cat([(x @ values.T)[:, picks] for values, picks in matrices], dim=-1)
        return (apply_gate(y, TYPICAL_ACTIVATION) if kind == "gated" else y).float()

    def _call(self, fixed: dict[str, Any], turn: list[Tensor]) -> Operator:
        """`fixed` may hold more than the operator takes. A routed turn starts with its ids."""
        operator, named = TUNED[self.product.kind], dict(fixed)
        names = [field.name for field in fields(operator)]
        if self.product.experts:
            named["expert_ids"], *turn = turn
        for name, packed, matrix in zip(
            operator.matrices, turn, self.product.matrices, strict=True
        ):
            named |= {name: packed, names[names.index(name) + 1]: matrix.format.name}
        return operator(**{name: named[name] for name in names if name in named})

    def _routings(self, tokens: int) -> Tensor:
        experts = self.product.experts
        popularity = (_ROUTING_SKEW * self._data.normal(experts)).exp()
        chances = popularity.expand(_ROUTINGS * tokens, experts)
        ids = torch.multinomial(chances, self.product.top_k, generator=self._generator)
        return ids.view(_ROUTINGS, tokens, -1)

    def calls(self, tokens: int) -> Calls:
        device, picks = self._device, self._picks(_DISTINCT_TOKENS, tokens)
        x = self._tokens[picks].to(device)
        if not self.product.experts:
            fixed = {
                "x": x,
                "norm_weight": self._norm_weight.to(device),
                "norm_eps": TYPICAL_NORM.eps,
            }
            return Calls(partial(self._call, fixed), self._copies, self._exact[picks].to(device))

        ids, weights = self._routings(tokens), self._normal(tokens, self.product.top_k)
        results = (self._exact[picks, choice] for choice in ids[0].unbind(1))
        if self.product.kind == "moe":
            terms = zip(results, weights.float().unbind(1), strict=True)
            expected = sum((y * weight[:, None] for y, weight in terms), start=torch.zeros(()))
        else:
            expected = torch.stack(list(results), dim=1)
        routings = [routing.to(device) for routing in ids]
        turns = [
            [routings[i % _ROUTINGS], *self._copies[i % len(self._copies)]]
            for i in range(max(_ROUTINGS, len(self._copies)))
        ]
        fixed = {"x": x, "expert_weights": weights.to(device)}
        return Calls(partial(self._call, fixed), turns, expected.to(device))
