"""A transformers tokenizer as GGUF metadata."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from gguf import TokenType

from ..._base.text import format_names
from .splitting import splittings_like
from .vocabulary import (
    BYTE_LEVEL,
    FURTHER_END_ROLES,
    PREFIX,
    ROLES,
    SENTENCEPIECE,
    SPACE,
    Vocabulary,
)

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def _list_tokens(tokenizer: Any, rows: int, is_sentencepiece: bool) -> Vocabulary:
    """A token for each row of the model's table."""
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    stated = {role: getattr(tokenizer, f"{name}_token_id") for name, role in ROLES.items()}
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
            tokens[index] = token.replace(SPACE, " ") if is_sentencepiece else token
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
    roles = [role for role in ("eos", *FURTHER_END_ROLES) if role not in vocabulary.ids]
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


def _describe_byte_level(backend: Any, parts: dict[str, Any]) -> dict[str, Any]:
    composes = bool(_check_normalizer(parts, {"NFC"}))
    alike = splittings_like(backend.pre_tokenizer) if backend.pre_tokenizer else []
    if not alike:
        raise ValueError(
            f"no known value of {PREFIX}.pre splits text as this tokenizer does: "
            f"{backend.pre_tokenizer}"
        )
    ignores = parts["model"]["ignore_merges"]
    best = max(alike, key=lambda s: (s.ignores_merges == ignores, s.composes_accents == composes))
    return {
        "model": BYTE_LEVEL,
        "pre": best.names[0],
        "merges": [" ".join(pair) for pair in parts["model"]["merges"]],
        "normalizer.nfc": composes,
        "add_space_prefix": False,
    }


def _describe_sentencepiece(
    backend: Any, parts: dict[str, Any], tokens: Sequence[str]
) -> dict[str, Any]:
    _check_normalizer(parts, {"Prepend", "Replace"})
    merged = dict.fromkeys(left + right for left, right in parts["model"]["merges"])
    ranks = {token: rank for rank, token in enumerate(merged)}
    keys = {
        "model": SENTENCEPIECE,
        "pre": "default",
        "scores": [float(-ranks.get(token, len(ranks))) for token in tokens],
        "add_space_prefix": backend.encode("a", add_special_tokens=False).tokens[0][0] == SPACE,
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


def describe_tokenizer(tokenizer: Any, rows: int, end_ids: Sequence[int]) -> dict[str, Any]:
    """`rows` is the height of the model's token table, and `end_ids` stop its generation."""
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
        keys = _describe_sentencepiece(backend, parts, vocabulary.tokens)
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
