"""Recipes: which format each matrix of a model gets. Names and widths decide, never values."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from .table import FORMATS, Format

DEFAULT_RECIPE = "q4_k_m"


class Role(Enum):
    """A reason to give a matrix more bits. A matrix may have several, or none."""

    HEAD = auto()
    EMBEDDING = auto()
    VALUE = auto()
    KEY = auto()
    FUSED_QKV = auto()
    DOWN = auto()
    # No later layer makes up for an error here.
    LAST_MLP = auto()
    LAST_EXPERTS = auto()
    # Attention and shared experts in a sparse model: few weights, which every token goes through.
    BESIDE_EXPERTS = auto()
    # What turns images or sound into a language model's input: it runs once, and errors add up.
    TOWER = auto()


_NAMES = ("iq2_m", "q3_k_m", "iq4_xs_m", "q4_k_m", "q5_k_m")
# fmt: off
_BASES =                 ("iq2_s",   "q3_k", "iq4_xs", "q4_k", "q5_k")
_RAISED = {
    Role.HEAD:           ("q5_k",    "q6_k", "q6_k",   "q6_k", "q6_k"),
    Role.EMBEDDING:      ("iq3_s",   "q3_k", "iq4_xs", "q4_k", "q5_k"),
    Role.VALUE:          ("q4_k",    "q5_k", "q6_k",   "q6_k", "q8_0"),
    Role.KEY:            ("iq3_s",   "q4_k", "q5_k",   "q5_k", "q6_k"),
    Role.FUSED_QKV:      ("iq3_s",   "q4_k", "q5_k",   "q5_k", "q6_k"),
    Role.DOWN:           ("iq3_xxs", "q4_k", "iq4_xs", "q5_k", "q6_k"),
    Role.LAST_MLP:       ("q4_k",    "q5_k", "q5_k",   "q6_k", "q6_k"),
    Role.LAST_EXPERTS:   ("iq3_s",   "q4_k", "q5_k",   "q5_k", "q6_k"),
    Role.BESIDE_EXPERTS: ("q4_k",    "q5_k", "q5_k",   "q5_k", "q6_k"),
    Role.TOWER:          ("q8_0",    "q8_0", "q8_0",   "q8_0", "q8_0"),
}
# fmt: on

# Each is matched against the end of a name. Latent attention's kv matrices make the values.
_OUTSIDE_LAYERS = {
    Role.HEAD: r"lm_head(\.\w+)?|embed_out|output(_layer|_projection)?|head|proj_out",
    Role.EMBEDDING: r"embed_tokens\w*|embed_in|wte|(word_|tok_)?embeddings?|shared",
}
_IN_ATTENTION = {
    Role.VALUE: r"v(_proj|_lin)?|wv|value|kv_b_proj|kv_a_proj_with_mqa",
    Role.KEY: r"k(_proj|_lin)?|wk|key",
    Role.FUSED_QKV: r"w?qkv(_proj)?|in_proj_qkvz?|query_key_value|c_attn|w_pack",
}
_DOWN = r"down(_proj)?|w2|wo|fc2|fc_out|lin2|c_proj|dense_4h_to_h|output_linear|output\.dense"
_MLP = r"mlp|ffn|feed_?forward|moe|expert|densereludense|intermediate|(^|\.)fc\d"
_ATTENTION = r"attn|attention|mixer\.[qkvo]_proj"
# Each is matched against the words of a name.
_SENSES = r"vision|visual|vit|image|img|video|audio|speech|vqmodel"
_PROJECTORS = r"projector|connector|aligner|adapter|merger|resampler|qformer|mm|modal"
_LAYER = re.compile(r"(?P<stack>.*?)(^|\.)(?P<index>\d+)\.(?P<rest>.+)")


def _ends_with(pattern: str, name: str) -> bool:
    return re.search(rf"(^|\.)({pattern})$", name) is not None


def _has_word(words: str, name: str) -> bool:
    return re.search(rf"(^|[._])({words})([._]|$)", name) is not None


def _in_towers(names: Iterable[str]) -> set[str]:
    """Empty unless the model also has layers that are in none."""
    names = set(names)
    sensing = {name for name in names if _has_word(_SENSES, name)}
    towers = sensing and sensing | {name for name in names if _has_word(_PROJECTORS, name)}
    return towers if any(map(_LAYER.fullmatch, names - towers)) else set()


def _is_routed(name: str) -> bool:
    return "experts" in name.split(".")


def _roles_in_layer(name: str, is_last: bool, is_sparse: bool) -> Iterator[Role]:
    if is_sparse and not _is_routed(name):
        yield Role.BESIDE_EXPERTS
    if re.search(_ATTENTION, name):
        yield from (role for role, names in _IN_ATTENTION.items() if _ends_with(names, name))
        return
    is_down = _ends_with(_DOWN, name)
    if is_down:
        yield Role.DOWN
    if is_last and (is_down or re.search(_MLP, name)):
        yield Role.LAST_EXPERTS if _is_routed(name) else Role.LAST_MLP


def find_roles(names: Iterable[str]) -> dict[str, set[Role]]:
    """Takes all of a model's matrices at once, because its depth and sparsity matter."""
    plain = {name: name.lower().removesuffix(".weight") for name in names}
    layers = {name: found for name in plain if (found := _LAYER.fullmatch(plain[name]))}
    # A model may have several stacks of layers: an encoder and a decoder, or a vision tower.
    last: dict[str, int] = {}
    for layer in layers.values():
        last[layer["stack"]] = max(last.get(layer["stack"], 0), int(layer["index"]))
    sparse = {layer["stack"] for layer in layers.values() if _is_routed(layer["rest"])}
    towers = _in_towers(plain.values())

    def roles(name: str) -> Iterable[Role]:
        if plain[name] in towers:
            return [Role.TOWER]
        if name not in layers:
            return (r for r, known in _OUTSIDE_LAYERS.items() if _ends_with(known, plain[name]))
        stack, index, rest = layers[name].group("stack", "index", "rest")
        return _roles_in_layer(rest, int(index) == last[stack], stack in sparse)

    return {name: set(roles(name)) for name in plain}


@dataclass(frozen=True)
class Recipe:
    """A plain format is a recipe that raises nothing."""

    name: str
    base: Format
    raised: Mapping[Role, Format] = field(default_factory=dict)

    def format_for(self, roles: Iterable[Role]) -> Format:
        """The most bits that any role asks for. A tied matrix has the roles of all its names."""
        wanted = set(roles)
        formats = [self.base, *(f for role, f in self.raised.items() if role in wanted)]
        return max(formats, key=lambda format: format.bits_per_weight)


RECIPES = {
    name: Recipe(name, FORMATS[_BASES[i]], {role: FORMATS[row[i]] for role, row in _RAISED.items()})
    for i, name in enumerate(_NAMES)
}


def find_recipe(name: str) -> Recipe:
    if not isinstance(name, str):
        raise TypeError(f"a format or recipe is given by its name, such as 'q4_k_m', got {name!r}")
    if name in FORMATS:
        return Recipe(FORMATS[name].name, FORMATS[name])
    if name.lower() not in RECIPES:
        raise ValueError(
            f"unknown format or recipe {name!r}; the known formats are {', '.join(FORMATS)}, "
            f"and the recipes are {', '.join(RECIPES)}"
        )
    return RECIPES[name.lower()]


def fitting_format(format: Format, width: int) -> Format | None:
    """`format`, or its stand-in with shorter blocks, whichever first fits rows of this width."""
    if width > 0 and width % format.block_size == 0:
        return format
    return fitting_format(FORMATS[format._narrow], width) if format._narrow else None
