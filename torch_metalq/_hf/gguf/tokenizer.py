"""A transformers tokenizer from a file's metadata, and back.

transformers' own GGUF conversion is private, differs between releases, and ignores most values of
`tokenizer.ggml.pre`. So the tokenizer is put together here, from the parts that it uses too.
"""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from ..._base.text import format_names
from ..._gguf import GgufError, Metadata, quote
from ..compat import generate_merges
from .architecture import Architecture
from .families import architectures
from .markers import INFILL_ROLES, find_markers
from .splitting import SPLITTINGS, Splitting, splittings_like

_Value = TypeVar("_Value", int, float)

PREFIX = "tokenizer.ggml"
_SENTENCEPIECE, _BYTE_LEVEL = "llama", "gpt2"
# How SentencePiece writes a space.
_SPACE = "\u2581"

# transformers' name for each role, and GGUF's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_FURTHER_END_ROLES = ("eot", "eom")

_OLD_ROLE_NAMES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}

# For byte-level tokenizers llama.cpp assumes Falcon's 11, which in any other table is a comma.
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_UNMERGED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.BYTE, TokenType.UNUSED)
_WHOLE_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# What the reader makes of bytes that are not UTF-8.
_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Vocabulary:
    tokens: Sequence[str]
    types: list[int]
    # By GGUF's name for the role.
    ids: dict[str, int]

    def end_ids(self) -> list[int]:
        """Every token that ends an answer, with the file's own end token first."""
        return find_markers(self.tokens, self.types, self.ids).ends


def _for_each_token(keys: Metadata, key: str, default: _Value, count: int) -> list[_Value]:
    """Values beyond the last token do no harm."""
    if key not in keys:
        return [default] * count
    values = keys.items(key, type(default))
    if len(values) < count:
        raise GgufError(f"{keys.name(key)} should be a list of {count}, but has {len(values)}")
    return values[:count]


def _read_roles(keys: Metadata, count: int) -> dict[str, int]:
    usual = _SENTENCEPIECE_IDS if keys.peek("model") == _SENTENCEPIECE else {}
    ids = {role: index for role, index in usual.items() if index < count}
    for name in (*_ROLES.values(), *_FURTHER_END_ROLES, *INFILL_ROLES, *_OLD_ROLE_NAMES):
        key, role = f"{name}_token_id", _OLD_ROLE_NAMES.get(name, name)
        # Some converters write -1 for a role that no token has.
        if keys.peek(key) in (None, -1, 2**32 - 1):
            continue
        if (index := keys.count(key, least=0)) < count:
            ids[role] = index
        else:
            outcome = f"{ids[role]} is used" if role in ids else "it is ignored"
            warnings.warn(
                f"{keys.name(key)} is {index}, but there are only {count} tokens, so {outcome}",
                stacklevel=4,
            )
    return ids


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    keys = Metadata(metadata, PREFIX)
    tokens = keys.strings("tokens")
    if not tokens:
        raise GgufError(f"{keys.name('tokens')} is empty")
    types = _for_each_token(keys, "token_type", int(TokenType.NORMAL), len(tokens))
    return Vocabulary(tokens, types, _read_roles(keys, len(tokens)))


def _mended(vocabulary: Vocabulary) -> Vocabulary:
    """With a name for each token that has none, and markers typed as what they are."""
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(vocabulary.tokens)]
    if broken := [index for index, token in enumerate(tokens) if _SURROGATE.search(token)]:
        names = format_names([str(index) for index in broken])
        warnings.warn(f"these tokens are not UTF-8, so no text gives them: {names}", stacklevel=4)
        for index in broken:
            tokens[index] = f"[INVALID_{index}]"
    types = list(vocabulary.types)
    for index in find_markers(tokens, types, vocabulary.ids).controls:
        types[index] = TokenType.CONTROL
    return replace(vocabulary, tokens=tokens, types=types)


def known_splittings() -> list[Splitting]:
    return [*SPLITTINGS, *(each for row in architectures().values() for each in row.splittings)]


def _ids_by_token(vocabulary: Vocabulary) -> dict[str, int]:
    """Without the fillers that pad the list to the height of the token table."""
    count, last_named = len(vocabulary.tokens), max(vocabulary.ids.values(), default=0)
    while count > last_named + 1 and vocabulary.types[count - 1] == TokenType.UNUSED:
        count -= 1
    ids: dict[str, int] = {}
    for index, token in enumerate(vocabulary.tokens[:count]):
        if ids.setdefault(token, index) != index:
            raise GgufError(f"tokens {ids[token]} and {index} are both {quote(token)}")
    return ids


def _find_splitting(keys: Metadata, architecture: Architecture) -> Splitting:
    by_name = {name: splitting for splitting in known_splittings() for name in splitting.names}
    name = keys.text("pre", "")
    name = architecture.mistaken_splittings.get(name, name)
    if name in by_name:
        return by_name[name]
    for splitting in known_splittings():
        if name in splitting.synonyms:
            return replace(splitting, composes_accents=False)
    fault = (
        f"is {quote(name)}, which is unknown, so text is split as for GPT-2"
        if name
        else "is missing, so text is split by llama.cpp's default rule"
    )
    warnings.warn(
        f"{keys.name('pre')} {fault}. That may give other tokens than the model was trained on; "
        "prefer the original model's tokenizer",
        stacklevel=4,
    )
    return by_name["gpt-2" if name else "default"]


def _read_merges(keys: Metadata, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    merges, idle = [], []
    # Of a merge that is listed twice, the first rank counts.
    for merge in dict.fromkeys(keys.items("merges", str)):
        rest, _, right = merge[1:].partition(" ")
        left = merge[:1] + rest
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        else:
            idle.append(quote(merge))
    if idle:
        warnings.warn(
            f"{keys.name('merges')} that join no two tokens are left out: {format_names(idle)}",
            stacklevel=5,
        )
    return merges


def _read_byte_level(keys: Metadata, vocabulary: Vocabulary, splitting: Splitting) -> Tokenizer:
    ids = _ids_by_token(vocabulary)
    tokenizer = Tokenizer(BPE(ids, _read_merges(keys, ids), ignore_merges=splitting.ignores_merges))
    if keys.flag("normalizer.nfc", splitting.composes_accents):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitting.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _implied_merges(keys: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever pair makes the token with the best score."""
    tokens = vocabulary.tokens
    scores = _for_each_token(keys, "scores", 0.0, len(tokens))
    ids = {tokens[i]: i for i, kind in enumerate(vocabulary.types) if kind not in _UNMERGED_TYPES}
    ranked = {token: scores[index] for token, index in ids.items()}
    if len({scores[i] for i, kind in enumerate(vocabulary.types) if kind == TokenType.NORMAL}) == 1:
        # A file made without the SentencePiece model has no true scores, but keeps their order.
        ranked = {token: -index for token, index in ids.items()}
    return list(generate_merges(ids, ranked))


def _read_sentencepiece(keys: Metadata, vocabulary: Vocabulary, lists_merges: bool) -> Tokenizer:
    unknown = vocabulary.tokens[vocabulary.ids["unknown"]] if "unknown" in vocabulary.ids else None
    ids = _ids_by_token(vocabulary)
    merges = _read_merges(keys, ids) if lists_merges else _implied_merges(keys, vocabulary)
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = keys.flag("add_space_prefix", not lists_merges)
    if has_prefix and keys.text("metaspace.prepend_scheme", "always") == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    else:
        prefix = [normalizers.Prepend(_SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    return tokenizer


def _read_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """Only text here: transformers runs a template, in its sandbox, when it is applied."""
    keys = Metadata(metadata, "tokenizer")
    # A name becomes that of a file when the tokenizer is saved.
    found = (re.fullmatch(r"tokenizer\.(chat_template\.(\w+))", key) for key in metadata)
    named = {match[2]: keys.text(match[1]) for match in found if match}
    default = keys.text("chat_template", "")
    if not named:
        return default or None
    return {"default": default, **named} if default else named


def _adds(
    keys: Metadata, vocabulary: Vocabulary, role: str, default: bool, is_forced: bool = False
) -> bool:
    """Where llama.cpp forces a token on, it is because early files wrongly turn it off."""
    adds = keys.flag(f"add_{role}_token", default) or is_forced
    if adds and role not in vocabulary.ids:
        name = keys.name(f"{role}_token_id")
        warnings.warn(f"{name} names no token, so none is added to a text", stacklevel=4)
        return False
    return adds


def read_tokenizer(metadata: Mapping[str, Any], marks: Mapping[str, str] | None = None) -> Any:
    """`marks` are further special tokens, by the attribute that is to give each."""
    keys = Metadata(metadata, PREFIX)
    kind = keys.text("model")
    merging = {row.merging_tokenizer for row in architectures().values() if row.merging_tokenizer}
    if kind not in (known := (_BYTE_LEVEL, _SENTENCEPIECE, *sorted(merging))):
        raise GgufError(f"unknown tokenizer {quote(kind)}; the known ones are {', '.join(known)}")
    vocabulary = _mended(read_vocabulary(metadata))
    name = Metadata(metadata, "general").text("architecture", "")
    # A tokenizer can be read even if its model cannot.
    rows = (row for row in architectures().values() if row.name == name)
    architecture = next(rows, Architecture(name, model_type="", traits=()))
    if kind == _BYTE_LEVEL:
        splitting = _find_splitting(keys, architecture)
        backend, adds_bos = _read_byte_level(keys, vocabulary, splitting), splitting.adds_bos
    else:
        backend, adds_bos = _read_sentencepiece(keys, vocabulary, kind in merging), True
    title = str(metadata.get("general.name"))
    named = (row for row in architectures().values() if row.claims_tokenizer(title))
    architecture = next(named, architecture)
    # These are found in the text before it is split.
    whole = [
        AddedToken(
            token,
            special=token_type != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=kind == _SENTENCEPIECE and architecture.swallows_space(token),
        )
        for token, token_type in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if token_type in _WHOLE_TYPES
    ]
    backend.add_tokens(whole)
    settings: dict[str, Any] = {
        f"{ours}_token": vocabulary.tokens[vocabulary.ids[role]]
        for ours, role in _ROLES.items()
        if role in vocabulary.ids
    }
    if marks:
        settings["extra_special_tokens"] = dict(marks)
    if "context_length" in (sizes := Metadata(metadata, name)):
        settings["model_max_length"] = sizes.count("context_length")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        add_bos_token=_adds(keys, vocabulary, "bos", adds_bos, is_forced=kind in merging),
        add_eos_token=_adds(keys, vocabulary, "eos", False),
        chat_template=_read_templates(metadata),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **settings,
    )


def _list_tokens(tokenizer: Any, rows: int, is_sentencepiece: bool) -> Vocabulary:
    """A token for each row of the model's table."""
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    stated = {role: getattr(tokenizer, f"{name}_token_id") for name, role in _ROLES.items()}
    ids = {role: index for role, index in stated.items() if index is not None}
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [TokenType.UNUSED] * rows
    dropped = []
    for token, index in tokenizer.get_vocab().items():
        if index >= rows:
            if index not in added or index in ids.values():
                raise ValueError(
                    f"the tokenizer has {len(tokenizer)} tokens, but the model has only {rows}"
                )
            dropped.append(token)
        elif is_sentencepiece and index == unknown:
            tokens[index], types[index] = token, TokenType.UNKNOWN
        elif index in added and added[index].special:
            tokens[index], types[index] = token, TokenType.CONTROL
        elif index in added:
            # These are matched against the text as it was written.
            tokens[index] = token.replace(_SPACE, " ") if is_sentencepiece else token
            types[index] = TokenType.USER_DEFINED
        else:
            is_byte = is_sentencepiece and _BYTE_TOKEN.fullmatch(token)
            tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    if dropped:
        names = format_names(sorted(dropped))
        warnings.warn(f"the model has no row for {names}, so the file lacks them", stacklevel=4)
    return Vocabulary(tokens, list(map(int, types)), ids)


def _end_roles(vocabulary: Vocabulary, end_ids: Sequence[int]) -> dict[str, int]:
    """Roles for the model's end tokens that a reader would not recognise by their text."""
    known = vocabulary.end_ids()
    others = [i for i in dict.fromkeys(end_ids) if i not in known and i < len(vocabulary.tokens)]
    roles = [role for role in ("eos", *_FURTHER_END_ROLES) if role not in vocabulary.ids]
    if lost := [vocabulary.tokens[index] for index in others[len(roles) :]]:
        warnings.warn(f"GGUF has no room to mark {format_names(lost)} as end tokens", stacklevel=4)
    return dict(zip(roles, others, strict=False))


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Those of a normalizer or a pre-tokenizer, in the tokenizer's JSON."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part[key] for step in _steps(inner, key)]


def _check_normalizer(parts: dict[str, Any], allowed: set[str]) -> set[str]:
    kinds = {step["type"] for step in _steps(parts["normalizer"], "normalizers")}
    if others := kinds - allowed:
        raise ValueError(f"GGUF cannot state this tokenizer's {min(others)} normalizer")
    return kinds


def _list_merges(parts: dict[str, Any]) -> list[str]:
    return [" ".join(pair) for pair in parts["model"]["merges"]]


def _describe_byte_level(backend: Any, parts: dict[str, Any]) -> dict[str, Any]:
    composes = bool(_check_normalizer(parts, {"NFC"}))
    alike = backend.pre_tokenizer and splittings_like(backend.pre_tokenizer, known_splittings())
    if not alike:
        raise ValueError(
            f"no known value of {PREFIX}.pre splits text as this tokenizer does: "
            f"{backend.pre_tokenizer}"
        )
    ignores = parts["model"]["ignore_merges"]
    best = max(alike, key=lambda s: (s.ignores_merges == ignores, s.composes_accents == composes))
    return {
        "model": _BYTE_LEVEL,
        "pre": best.names[0],
        "merges": _list_merges(parts),
        "normalizer.nfc": composes,
        "add_space_prefix": False,
    }


def _describe_sentencepiece(
    backend: Any, parts: dict[str, Any], tokens: Sequence[str], merging_kind: str | None
) -> dict[str, Any]:
    _check_normalizer(parts, {"Prepend", "Replace"})
    has_prefix = backend.encode("a", add_special_tokens=False).tokens[0][0] == _SPACE
    if merging_kind and not has_prefix:
        return {"model": merging_kind, "merges": _list_merges(parts), "add_space_prefix": False}
    merged = dict.fromkeys(left + right for left, right in parts["model"]["merges"])
    ranks = {token: rank for rank, token in enumerate(merged)}
    keys = {
        "model": _SENTENCEPIECE,
        "pre": "default",
        "scores": [float(-ranks.get(token, len(ranks))) for token in tokens],
        "add_space_prefix": has_prefix,
    }
    steps = _steps(parts["pre_tokenizer"], "pretokenizers")
    if any(step.get("prepend_scheme") == "first" for step in steps):
        keys["metaspace.prepend_scheme"] = "first"
    return keys


def _describe_framing(tokenizer: Any) -> dict[str, bool]:
    """Seen from what it does: its attributes need not agree with its post-processor."""
    bare, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    for bos in (0, 1):
        for eos in (0, 1):
            if framed == [tokenizer.bos_token_id] * bos + bare + [tokenizer.eos_token_id] * eos:
                return {"add_bos_token": bool(bos), "add_eos_token": bool(eos)}
    example = tokenizer.convert_ids_to_tokens(framed)
    raise ValueError(f"GGUF cannot state the tokens that this tokenizer adds, as in {example}")


def _describe_templates(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    default = named.pop("default", None)
    metadata: dict[str, Any] = {f"tokenizer.chat_template.{n}": text for n, text in named.items()}
    if named:
        metadata["tokenizer.chat_templates"] = list(named)
    return metadata | ({"tokenizer.chat_template": default} if default else {})


def describe_tokenizer(
    tokenizer: Any, rows: int, end_ids: Sequence[int], merging_kind: str | None = None
) -> dict[str, Any]:
    """`rows` is the height of the model's token table, and `end_ids` stop its generation.

    `merging_kind` is the architecture's `merging_tokenizer`.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise TypeError(
            "expected a transformers tokenizer that is backed by the tokenizers library, got "
            f"{type(tokenizer).__name__}"
        )
    parts = json.loads(backend.to_str())
    if (kind := parts["model"]["type"]) != "BPE":
        raise ValueError(f"only BPE tokenizers can be saved as GGUF, and this one is {kind}")
    is_sentencepiece = parts["model"]["byte_fallback"]
    vocabulary = _list_tokens(tokenizer, rows, is_sentencepiece)
    if is_sentencepiece:
        keys = _describe_sentencepiece(backend, parts, vocabulary.tokens, merging_kind)
    else:
        keys = _describe_byte_level(backend, parts)
    ids = vocabulary.ids | _end_roles(vocabulary, end_ids)
    keys |= {
        "tokens": vocabulary.tokens,
        "token_type": vocabulary.types,
        **{f"{role}_token_id": index for role, index in ids.items()},
        **_describe_framing(tokenizer),
        # Or llama.cpp would drop the space before a comma when it decodes.
        "clean_spaces": False,
    }
    metadata = {f"{PREFIX}.{key}": value for key, value in keys.items()}
    return metadata | _describe_templates(tokenizer.chat_template)
