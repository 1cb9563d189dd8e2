"""Random arguments for the fused products, with their float64 answers."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

import torch_metalq as mq
from tests.support.references import bound, exact_linear, random_weight, relative_error
from tests.support.targets import Norm, Projection

OPS = ["qkv_linear", "gated_linear", "residual_linear"]
_SIDE_BY_SIDE = {"qkv_linear": 3, "_four_linear": 4}
NORMS = [None, "plain", "one_plus"]
_GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def exact_norm(x, norm):
    gain = norm.weight.double() + 1 if norm.one_plus else norm.weight.double()
    return F.rms_norm(x.double(), gain.shape, gain, norm.eps)


def random_norm(kind, width, dtype):
    # An eps this large shows if it is misplaced.
    return kind and Norm(torch.randn(width).to(dtype), 0.3, kind == "one_plus")


@dataclass(frozen=True)
class Case:
    op: str
    x: torch.Tensor
    parts: list
    norm: Norm | None
    activation: str
    residual: torch.Tensor
    scale: float = 0.22

    def but(self, **changes):
        return replace(self, **changes)

    def run(self, target, geometry=None):
        return target.run(self.op, *self.op_arguments(), geometry=geometry)

    def op_arguments(self):
        matrices = [item for part in self.parts for item in (part.packed, part.format.name)]
        biases = [part.bias for part in self.parts]
        if self.op == "residual_linear":
            return self.x, *matrices, self.residual, *biases, self.scale
        activation = [self.activation] if self.op == "gated_linear" else []
        return self.x, *matrices, *activation, *biases, *(self.norm or ())

    def exact(self):
        x = exact_norm(self.x, self.norm) if self.norm else self.x
        products = [
            exact_linear(x, packed, format.name, bias)
            for packed, format, bias in self.parts
            if len(packed)
        ]
        if self.op in _SIDE_BY_SIDE:
            return torch.cat(products, dim=-1)
        if self.op == "gated_linear":
            return _GATES[self.activation](products[0]) * products[1]
        return self.residual.double() + self.scale * products[0]

    def assert_is_right(self, target, geometry=None):
        y, exact = self.run(target, geometry), self.exact()
        assert (y.shape, y.dtype, y.is_contiguous()) == (exact.shape, self.x.dtype, True)
        allowed = bound(target, y.dtype, self.x[..., 0].numel(), geometry)
        assert relative_error(y, exact) <= allowed * (2 if self.op == "gated_linear" else 1)
        return y


def random_case(op, x, formats, rows=(61, 19, 5), norm=None, activation="silu", biased=(0, 2)):
    """`formats` is one name, or one for each matrix. `biased` numbers those with a bias."""
    width, count = x.shape[-1], (_SIDE_BY_SIDE | {"gated_linear": 2, "residual_linear": 1})[op]
    formats = [formats] * 3 if isinstance(formats, str) else formats
    rows = rows if op in _SIDE_BY_SIDE else [rows[0]] * 2
    parts = [
        Projection(
            random_weight(max(1, rows[i]), width, formats[i])[: rows[i]],
            mq.FORMATS[formats[i]],
            torch.randn(rows[i]).to(x.dtype) if i in biased else None,
        )
        for i in range(count)
    ]
    norm = None if op == "residual_linear" else random_norm(norm, width, x.dtype)
    residual = (0.1 * torch.randn(*x.shape[:-1], rows[0])).to(x.dtype)
    return Case(op, x, parts, norm, activation, residual)


def call_of(op, norm="one_plus", tokens=3):
    """Arguments, and a function that gives the float64 answer from the same tensors."""
    if op == "rms_norm":
        x, found = torch.randn(2, tokens, 64), random_norm(norm or "plain", 64, torch.float32)
        return (x, *found), lambda: exact_norm(x, found)
    if op == "rotary":
        x, cos, sin = torch.randn(2, 4, tokens, 16), *(torch.randn(1, tokens, 8) for _ in "cs")
        return (x, cos, sin), lambda: apply_rotary_pos_emb(x.double(), x, cos, sin)[0]
    x, formats = torch.randn(2, tokens, 64), ["q4_0", "q8_0", "q4_0"]
    case = random_case(op, x, formats, norm=norm, biased=(0, 2) if norm else ())
    return case.op_arguments(), case.exact
