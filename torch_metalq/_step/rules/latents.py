"""Latent attention takes in the norm, the rotations and the concatenation that come before it."""

from typing import Any, NamedTuple

from ..._ops.checks import FLOAT_DTYPES
from ..._ops.latent_attention import latent_attention
from ..._ops.norm import rms_norm
from ..graph import Graph
from ..tape import Node, Ref
from .upstream import Upstream, aten, norm_kind


class _Angles(NamedTuple):
    """The operator's arguments."""

    cos: Ref
    sin: Ref
    parts_pairs: bool


def _turned_halves(up: Upstream, ref: Ref) -> tuple[list[Ref], bool]:
    """What became the first and the second of each pair, and whether they lie apart."""
    if pieces := up.pieces(ref):
        return pieces, True
    stack = up.node(ref, aten.stack.default)
    if stack is None or stack.args["dim"] != -1:
        return [], False
    pairs = ref.strided((*ref.shape[:-1], ref.shape[-1] // 2, 2), (*ref.strides[:-1], 2, 1))
    return stack.args["tensors"] if (pairs, ref.strides[-1]) == (stack.result, 1) else [], False


def _unrotated(up: Upstream, ref: Ref) -> tuple[Ref, _Angles] | None:
    """What it was before each pair of neighbours in it was turned."""
    halves, parts_pairs = _turned_halves(up, up.origin(ref) or ref)
    for a, b, cos, sin in up.turns(*halves) if len(halves) == 2 else ():
        first, second = up.origin(a, ref.dtype), up.origin(b, ref.dtype)
        is_shared = all((angles.strides[1], angles.strides[3]) == (0, 1) for angles in (cos, sin))
        is_alike = cos.dtype == sin.dtype and cos.dtype in FLOAT_DTYPES
        if first and first.strides[3] == 2 and is_shared and is_alike:
            x = first.strided(ref.shape, (*first.strides[:3], 1))
            if second == first._replace(offset=first.offset + 1):
                return x, _Angles(cos.permute([0, 2, 3]), sin.permute([0, 2, 3]), parts_pairs)
    return None


def _query_parts(up: Upstream, args: dict[str, Any]) -> dict[str, Any]:
    names = ("queries", "rotary_queries")
    plain, rotary = (args[name] for name in names)
    pieces = up.pieces(plain.adjoined(rotary))
    is_alike = [(x.dtype, x.shape, x.strides[-1]) for x in pieces] == [
        (x.dtype, x.shape, 1) for x in (plain, rotary)
    ]
    return dict(zip(names, pieces, strict=True)) if is_alike else {}


def _rotation(up: Upstream, args: dict[str, Any]) -> dict[str, Any]:
    queries, keys = (_unrotated(up, args[name]) for name in ("rotary_queries", "rotary_keys"))
    if not queries or not keys or queries[1] != keys[1]:
        return {}
    return {"rotary_queries": queries[0], "rotary_keys": keys[0], **keys[1]._asdict()}


def _norm(up: Upstream, args: dict[str, Any]) -> dict[str, Any]:
    norm = up.node(args["latents"], rms_norm)
    if norm is None or (before := up.row_input(args["latents"], norm)) is None:
        return {}
    return {"latents": before, "norm_weight": norm.args["weight"], **norm_kind(norm, "norm_")}


def fold_into_latent_attention(graph: Graph) -> None:
    for node in graph.forwards(latent_attention):
        up, args = Upstream(graph, node), dict(node.args)
        for absorbed in (_query_parts, _rotation, _norm):
            args |= absorbed(up, args)
        graph.replace(node, Node.call(latent_attention, node.result, **args))
