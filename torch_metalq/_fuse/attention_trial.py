"""Finds the plan under which `attend` does just what a module's own forward method does.

Each runs on a twin, and the two must make the same calls to the norms, the cache, the attention
function and the output projection.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, signature
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .attention import AttentionPlan, Attribute, NormInput, attend
from .probes import (
    BATCH,
    TOKENS,
    Opaque,
    UnconfirmedError,
    activations,
    agree,
    noise,
    probing,
    require,
    twin,
)
from .rotary import Rotation, confirm_rotation

_INPUTS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_NORMS = (("q_norm", "k_norm"), ("query_layernorm", "key_layernorm"))
_NORM_INPUTS: tuple[NormInput, ...] = ("split", "transposed", "projected", "rotated")
_DROPOUTS = ("attention_dropout", "dropout")
# Keywords of the attention function that come from an attribute of another name.
_SETTINGS = {"softcap": "attn_logit_softcapping", "s_aux": "sinks"}
_OTHER_KEYWORDS = ("position_ids", "use_cache", "any_other_keyword")
# The attention implementation that only notes its arguments.
_NOTING = "metalq_trial"
_UNUSUAL = "it does not attend in the usual way"


@dataclass(frozen=True)
class _Case:
    # The width of the cosines and sines.
    angles: int
    # Passed beside those and the hidden states.
    arguments: dict[str, Any]
    cache_argument: str | None
    implementation: str = _NOTING
    training: bool = False
    tokens: int = TOKENS
    dtype: torch.dtype = torch.float32


class _NotingConfig:
    def __init__(self, config: Any, implementation: str, reads: set[Attribute]) -> None:
        self._config, self._attn_implementation, self._reads = config, implementation, reads

    def __getattr__(self, name: str) -> Any:
        self._reads.add(Attribute(name, in_config=True))
        return getattr(self._config, name)


def _note_reads(made: Any, reads: set[Attribute]) -> None:
    def read(self: Any, name: str) -> Any:
        reads.add(Attribute(name, in_config=False))
        return object.__getattribute__(self, name)

    made.__class__ = type(type(made).__name__, (type(made),), {"__getattribute__": read})


def _noting_attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.note_attention(*args, **kwargs)


def _agree(found: Any, expected: Any) -> bool:
    """Through the tuples, lists and dictionaries that hold a call's arguments."""
    if isinstance(expected, Tensor):
        return agree(found, expected)
    if type(found) is not type(expected):
        return False
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(_agree(found[k], expected[k]) for k in found)
    if isinstance(expected, tuple | list):
        return len(found) == len(expected) and all(map(_agree, found, expected))
    return bool(found == expected)


def _norms(attention: nn.Module) -> tuple[str, str]:
    return next((names for names in _NORMS if names[0] in attention._modules), _NORMS[0])


class _Trial:
    """One run on a twin, with the calls that it made and the attributes that it read."""

    def __init__(self, attention: Any, inputs: tuple[str, ...], case: _Case) -> None:
        self.calls: dict[str, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}
        self.reads: set[Attribute] = set()

        def values(seed: int, width: int) -> Tensor:
            return activations(seed, width)[:, : case.tokens].to(case.dtype, copy=True)

        def projection(seed: int, name: str) -> Callable[..., Tensor]:
            return lambda _: values(seed, attention._modules[name].out_features)

        answers: dict[str, Callable[..., Any]] = {
            **{name: projection(i, name) for i, name in enumerate((*inputs, "o_proj"), 1)},
            **dict.fromkeys(_norms(attention), lambda x: x.flip(-1)),
            "update": lambda k, v, *_, **__: (k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)),
            "attention": lambda q, *_, **__: (2 * q.transpose(1, 2), values(5, 4)),
        }
        noted = {name: partial(self._note, name, answer) for name, answer in answers.items()}
        self.x = values(0, attention._modules[inputs[0]].in_features)
        self.y = answers["o_proj"](None)
        # In float32 whatever the rest is, as under autocast.
        angles = tuple(noise(seed, BATCH, case.tokens, case.angles) for seed in (8, 9))
        self.kwargs = {**case.arguments, "position_embeddings": angles}
        if case.cache_argument:
            self.kwargs[case.cache_argument] = SimpleNamespace(update=noted["update"])

        self.twin = twin(attention, case.training, noted)
        self.twin.config = _NotingConfig(attention.config, case.implementation, self.reads)
        vars(self.twin).update(dict.fromkeys(_DROPOUTS, 0.25), note_attention=noted["attention"])
        _note_reads(self.twin, self.reads)

    def _note(self, name: str, answer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls.setdefault(name, []).append((args, kwargs))
        return answer(*args, **kwargs)


def _run_theirs(attention: Any, inputs: tuple[str, ...], case: _Case) -> _Trial:
    trial = _Trial(attention, inputs, case)
    y, weights = trial.twin.forward(hidden_states=trial.x.clone(), **trial.kwargs)
    given = [trial.calls.pop(name, None) for name in inputs]
    require(_agree(given, [[((trial.x,), {})]] * len(inputs)), "it alters its input")
    require(agree(y, trial.y), "it alters the output projection's result")
    trial.calls["weights"] = [((weights,), {})]
    return trial


def _run_ours(attention: Any, plan: AttentionPlan, case: _Case) -> _Trial:
    trial = _Trial(attention, plan.inputs, case)
    projected = [trial.twin._modules[name](trial.x) for name in plan.inputs]
    trial.calls.clear()
    heads, weights = attend(plan, trial.twin, projected, trial.kwargs)
    trial.twin.o_proj(heads)
    trial.calls["weights"] = [((weights,), {})]
    return trial


def _inputs(attention: nn.Module) -> tuple[str, ...]:
    children = dict(attention.named_children())
    inputs = next((names for names in _INPUTS if children.keys() >= {*names, "o_proj"}), None)
    if inputs is None:
        raise UnconfirmedError("its projections are not q, k, v and o")
    for name in children:
        require(name in (*inputs, *_norms(attention), "o_proj"), f"it has a further part, {name}")
    return inputs


def _widths(attention: Any, inputs: tuple[str, ...]) -> tuple[int, ...]:
    if len(inputs) > 1:
        return ()
    queries = attention.o_proj.in_features
    keys = (attention.qkv_proj.out_features - queries) // 2
    return queries, keys, keys


def _has_partial_rotary(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    # There may be a set of parameters for each type of layer.
    sets = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    return any(each.get("partial_rotary_factor") not in (None, 1) for each in sets)


def _origin(attention: Any, keyword: str, value: Any, theirs: _Trial) -> Attribute | None:
    """The attribute that seems to have given the attention function this keyword."""
    for in_config in (False, True):
        attribute = Attribute(_SETTINGS.get(keyword, keyword), in_config)
        if attribute in theirs.reads and (attribute.read(attention) is None) == (value is None):
            return attribute
    return None


def _candidates(
    attention: Any, inputs: tuple[str, ...], case: _Case, theirs: _Trial
) -> Iterator[AttentionPlan]:
    """The plans that the calls in one run leave possible."""
    require(theirs.calls.keys() >= {"update", "attention"}, _UNUSUAL)
    assert case.cache_argument is not None
    keywords = theirs.calls["attention"][0][1]
    added = [name for name in keywords if name not in (*case.arguments, "dropout")]
    settings = tuple((name, _origin(attention, name, keywords[name], theirs)) for name in added)
    dropout = next((name for name in _DROPOUTS if hasattr(attention, name)), _DROPOUTS[0])
    kind = type(attention)
    source = sys.modules[kind.forward.__module__]
    rotations = (Rotation(), None) if hasattr(source, "apply_rotary_pos_emb") else (None,)
    norm_inputs = _NORM_INPUTS if theirs.calls.keys() >= set(_norms(attention)) else (None,)
    for rotation, norm_input in product(rotations, norm_inputs):
        yield AttentionPlan(
            kind=kind,
            forward=kind.forward,
            source=source,
            inputs=inputs,
            widths=_widths(attention, inputs),
            norms=_norms(attention),
            norm_input=norm_input,
            rotation=rotation,
            cache_argument=case.cache_argument,
            cache_takes_kwargs="kwargs" in theirs.calls["update"][0][1],
            unused_arguments=tuple(name for name in case.arguments if name not in keywords),
            dropout=Attribute(dropout, in_config=False),
            settings=settings,
            conditions=(),
        )


def _first_case(attention: Any, angles: int) -> _Case:
    """With a cache, and with every other argument as something that can only be passed on."""
    parameters = signature(type(attention).forward).parameters.values()
    named = [p.name for p in parameters if p.kind is Parameter.POSITIONAL_OR_KEYWORD][2:]
    cache = "cache" if "cache" in named else "past_key_values"
    others = (name for name in named if name not in (cache, "position_embeddings"))
    return _Case(angles, {name: Opaque() for name in (*others, *_OTHER_KEYWORDS)}, cache)


def _further_cases(attention: Any, first: _Case) -> Iterator[_Case]:
    yield replace(first, tokens=1)
    bare = replace(first, arguments={"attention_mask": None})
    # A cast does nothing in float32.
    yield replace(bare, cache_argument=None, training=True, dtype=torch.bfloat16)
    # The method may single these two out. Any other may need a GPU, or a cache of its own.
    yield replace(bare, implementation="eager")
    if attention.config._attn_implementation == "sdpa":
        yield replace(bare, implementation="sdpa")


def _confirm(attention: Any, inputs: tuple[str, ...]) -> AttentionPlan:
    source = sys.modules[type(attention).forward.__module__]
    needed = ("ALL_ATTENTION_FUNCTIONS", "eager_attention_forward")
    require(all(hasattr(source, name) for name in needed), _UNUSUAL)
    source.ALL_ATTENTION_FUNCTIONS.register(_NOTING, _noting_attention)

    in_part, width = _has_partial_rotary(attention.config), attention.head_dim
    first = _first_case(attention, width // 4 * 2 if in_part else width)
    try:
        theirs = _run_theirs(attention, inputs, first)
    except RuntimeError:
        # Some models give an angle for each pair of values.
        first = replace(first, angles=width // 2)
        theirs = _run_theirs(attention, inputs, first)
    for plan in _candidates(attention, inputs, first, theirs):
        ours = _run_ours(attention, plan, first)
        if _agree(ours.calls, theirs.calls):
            break
    else:
        raise UnconfirmedError(_UNUSUAL)

    their_reads, our_reads = theirs.reads, ours.reads
    for case in _further_cases(attention, first):
        theirs, ours = _run_theirs(attention, inputs, case), _run_ours(attention, plan, case)
        require(_agree(ours.calls, theirs.calls), _UNUSUAL)
        their_reads |= theirs.reads
        our_reads |= ours.reads
    found = ((each, each.read(attention)) for each in sorted(their_reads - our_reads))
    conditions = tuple(pair for pair in found if isinstance(pair[1], int | float | str | None))
    rotation = plan.rotation and confirm_rotation(source.apply_rotary_pos_emb, in_part)
    return replace(plan, rotation=rotation, conditions=conditions)


def confirm_attention(attention: nn.Module) -> AttentionPlan:
    inputs = _inputs(attention)
    with probing():
        try:
            return _confirm(attention, inputs)
        except (AttributeError, TypeError) as error:
            # It wants more of the cache or of an argument than `attend` does.
            raise UnconfirmedError(_UNUSUAL) from error
