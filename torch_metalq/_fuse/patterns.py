"""The shapes of decoder layer that can be fused, and finding out which one a layer has."""

from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter, signature
from itertools import product
from typing import Any

import torch
from torch import nn

from .fused_module import Bystanders
from .probes import (
    Opaque,
    Probe,
    UnconfirmedError,
    activations,
    agree,
    bystanders,
    probing,
    require,
    twin,
)

# The norms before and after attention, then before and after the feed-forward block.
_NORMS = (
    ("input_layernorm", None, "post_attention_layernorm", None),
    (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    (
        "input_layernorm",
        "post_self_attn_layernorm",
        "post_attention_layernorm",
        "post_mlp_layernorm",
    ),
)
_FEED_FORWARDS = ("mlp", "block_sparse_moe", "feed_forward")
_SCALES = ("residual_multiplier", None)
# A cast does nothing in float32.
_REVEALING_DTYPES = ((torch.float16, torch.float16), (torch.bfloat16, torch.float32))


@dataclass(frozen=True)
class Branch:
    """`x + scale * after(body(before(x)))`, by the names of a layer's children."""

    before: str | None
    body: str
    after: str | None

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(name for name in (self.before, self.body, self.after) if name)


@dataclass(frozen=True)
class Pattern:
    attention: Branch
    feed_forward: Branch
    # The attribute that holds the scale.
    scale: str | None

    @property
    def parts(self) -> tuple[str, ...]:
        return self.attention.parts + self.feed_forward.parts


@dataclass(frozen=True)
class Arguments:
    """How a layer hands its arguments, after the hidden states, to attention."""

    positional: tuple[str, ...]
    # Those that attention would not assume by itself.
    defaults: tuple[tuple[str, Any], ...]
    dropped: tuple[str, ...]


def _candidates(layer: nn.Module) -> Iterator[Pattern]:
    children = {name for name, child in layer._modules.items() if child is not None}
    # The largest first, so that the reason for a refusal is the closest pattern's.
    for norms, body, scale in product(reversed(_NORMS), _FEED_FORWARDS, _SCALES):
        first, second = Branch(norms[0], "self_attn", norms[1]), Branch(norms[2], body, norms[3])
        pattern = Pattern(first, second, scale)
        has_scale = scale is None or isinstance(vars(layer).get(scale), float | int)
        if has_scale and children.issuperset(pattern.parts):
            yield pattern


def _width(layer: nn.Module) -> int:
    """The probes take any, but the layer's own code might not."""
    sizes = (len(p) for n, p in layer.named_parameters() if n.count(".") == 1 and "norm" in n)
    return int(getattr(layer, "hidden_size", None) or next(sizes, 64))


def _trial(
    layer: nn.Module,
    pattern: Pattern,
    kwargs: dict[str, Any],
    training: bool = False,
    dtypes: tuple[torch.dtype, torch.dtype] = (torch.float32, torch.float32),
) -> dict[str, Any]:
    """`dtypes` are the input's and the children's. Returns the keywords that reached attention."""
    width = _width(layer)
    x = activations(0, width).to(dtypes[0])
    probes = {n: Probe(activations(i, width).to(dtypes[1])) for i, n in enumerate(pattern.parts, 1)}
    probes["self_attn"].is_paired = True
    made, scale = twin(layer, training, probes), 1.0
    if pattern.scale:
        scale = vars(made)[pattern.scale] = 0.375
    try:
        y = type(made).forward(made, x.clone(), **kwargs)
    except ValueError:
        # Some blocks of experts return their router's scores too.
        for probe in probes.values():
            probe.calls.clear()
        probes[pattern.feed_forward.body].is_paired = True
        y = type(made).forward(made, x.clone(), **kwargs)

    other = "it does not add attention and a feed-forward block to its input in the usual way"
    require(len(probes["self_attn"].calls) == 1, other)
    args, passed = probes["self_attn"].calls[0]
    args += (passed.pop("hidden_states"),) if "hidden_states" in passed else ()
    probes["self_attn"].calls = [(args, {})]
    for branch in (pattern.attention, pattern.feed_forward):
        value = x
        for name in branch.parts:
            require(agree(probes[name].input(), value), other)
            value = probes[name].answer
        x = x + value * scale
    require(agree(y, x), other)
    return passed


def _confirm(layer: Any, pattern: Pattern) -> Arguments:
    _, first, *rest = signature(type(layer).forward).parameters.values()
    named = [p for p in rest if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    changed = "it does not pass its arguments on to attention as they are"
    is_usual = [p.kind for p in rest[len(named) :]] == [Parameter.VAR_KEYWORD]
    require(first.name == "hidden_states" and is_usual, changed)

    given = {name: Opaque() for name in (*(p.name for p in named), "any_other_keyword")}
    passed = _trial(layer, pattern, given)
    require(all(value is given.get(name, given) for name, value in passed.items()), changed)
    require("any_other_keyword" in passed, changed)
    defaults = {p.name: p.default for p in named if p.default is not p.empty}
    required = {p.name: given[p.name] for p in named if p.name not in defaults}
    expected = {name: value for name, value in (defaults | required).items() if name in passed}
    require(_trial(layer, pattern, required, training=True) == expected, changed)
    for dtypes in _REVEALING_DTYPES:
        _trial(layer, pattern, required, dtypes=dtypes)

    assumed = signature(type(layer.self_attn).forward).parameters
    unassumed = (
        (name, value)
        for name, value in defaults.items()
        if name in passed and (name not in assumed or assumed[name].default is not value)
    )
    dropped = tuple(name for name in given if name not in passed)
    return Arguments(tuple(p.name for p in named), tuple(unassumed), dropped)


def confirm_pattern(layer: nn.Module) -> tuple[Pattern, Arguments, Bystanders]:
    reasons = []
    for pattern in _candidates(layer):
        try:
            others = bystanders(layer, pattern.parts)
            with probing():
                return pattern, _confirm(layer, pattern), others
        except UnconfirmedError as reason:
            reasons.append(reason)
    raise reasons[0] if reasons else UnconfirmedError("its parts match no known pattern")
