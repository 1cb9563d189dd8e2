"""From a GGUF file to a transformers tokenizer.

transformers' own GGUF conversion is private, differs between releases, and ignores most values of
`tokenizer.ggml.pre`. So the tokenizer is put together here, from the parts that it uses too.
"""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from ..._gguf import GgufError, Metadata, about, quote
from .source import open_source
from .splitting import BY_NAME, Splitting
from .vocabulary import BYTE_LEVEL, PREFIX, ROLES, SENTENCEPIECE, SPACE, Vocabulary, read_vocabulary

_WHOLE_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# What the reader makes of bytes that are not UTF-8.
_SURROGATE = re.compile("[\ud800-\udfff]")


def _ids_by_token(vocabulary: Vocabulary) -> dict[str, int]:
    """Without the fillers that pad the list to the height of the token table."""
    count, last_named = len(vocabulary.tokens), max(vocabulary.ids.values(), default=0)
    while count > last_named + 1 and vocabulary.types[count - 1] == TokenType.UNUSED:
        count -= 1
    ids: dict[str, int] = {}
    for index, token in enumerate(vocabulary.tokens[:count]):
        if ids.setdefault(token, index) != index:
            raise GgufError(f"tokens {ids[token]} and {index} are both {quote(token)}")
        if _SURROGATE.search(token):
            raise GgufError(f"token {index}, {quote(token)}, is not UTF-8")
    return ids


def _find_splitting(keys: Metadata, architecture: str) -> Splitting:
    name = keys.text("pre", "")
    if name == "refact" and architecture in ("granite", "granitemoe"):
        # The converter takes granite's tokenizer for Refact's, but only that cuts out digits.
        name = "gpt-2"
    if name not in BY_NAME:
        fault = f"is {quote(name)}, which is unknown" if name else "is missing"
        warnings.warn(
            f"{keys.name('pre')} {fault}, so text is split as for GPT-2. That may give other "
            "tokens than the model was trained on; prefer the original model's tokenizer",
            stacklevel=3,
        )
    return BY_NAME.get(name, BY_NAME["gpt-2"])


def _read_merges(keys: Metadata, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.items("merges", str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise GgufError(f"{keys.name('merges')} has {quote(merge)}, which joins no two tokens")
        merges.append((left, right))
    return merges


def _byte_level(keys: Metadata, vocabulary: Vocabulary, splitting: Splitting) -> Tokenizer:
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
    scores = keys.items("scores", float, len(tokens)) if "scores" in keys else [0.0] * len(tokens)
    ids = {tokens[i]: i for i, kind in enumerate(vocabulary.types) if kind == TokenType.NORMAL}
    ranked = {token: scores[index] for token, index in ids.items()}
    if len(set(ranked.values())) == 1:
        # A file made without the SentencePiece model has no true scores, but keeps their order.
        ranked = {token: -index for token, index in ids.items()}
    return list(generate_merges(ids, ranked))


def _sentencepiece(keys: Metadata, vocabulary: Vocabulary) -> Tokenizer:
    unknown = vocabulary.tokens[vocabulary.ids["unknown"]]
    ids, merges = _ids_by_token(vocabulary), _implied_merges(keys, vocabulary)
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = keys.flag("add_space_prefix", True)
    if has_prefix and keys.text("metaspace.prepend_scheme", "always") == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    else:
        prefix = [normalizers.Prepend(SPACE)] if has_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(has_prefix))])
    return tokenizer


def _whole_tokens(vocabulary: Vocabulary, is_phi3: bool) -> list[AddedToken]:
    """Those that are found in the text before it is split."""
    return [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            # Phi-3's markers swallow the white space after them, which no file records.
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in _WHOLE_TYPES and token
    ]


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """Only text here: transformers runs a template, in its sandbox, when it is applied."""
    keys = Metadata(metadata, "tokenizer")
    # A name becomes that of a file when the tokenizer is saved.
    found = (re.fullmatch(r"tokenizer\.(chat_template\.(\w+))", key) for key in metadata)
    named = {match[2]: keys.text(match[1]) for match in found if match}
    default = keys.text("chat_template", "")
    if not named:
        return default or None
    return {"default": default, **named} if default else named


def load_gguf_tokenizer(path: str | os.PathLike[str], filename: str | None = None) -> Any:
    """The tokenizer in a GGUF file, with its chat template. Arguments are as for `load_gguf`."""
    file = open_source(path, filename)
    keys = Metadata(file.metadata, PREFIX)
    with about(file.path):
        kind = keys.text("model")
        if kind not in (BYTE_LEVEL, SENTENCEPIECE):
            raise GgufError(
                f"unknown tokenizer {quote(kind)}; the known ones are {BYTE_LEVEL} and "
                f"{SENTENCEPIECE}"
            )
        vocabulary = read_vocabulary(file.metadata)
        architecture = Metadata(file.metadata, "general").text("architecture", "")
        if kind == BYTE_LEVEL:
            splitting = _find_splitting(keys, architecture)
            backend, adds_bos = _byte_level(keys, vocabulary, splitting), splitting.adds_bos
        else:
            backend, adds_bos = _sentencepiece(keys, vocabulary), True
        is_phi3 = (architecture, kind) == ("phi3", SENTENCEPIECE)
        backend.add_tokens(_whole_tokens(vocabulary, is_phi3))
        settings: dict[str, Any] = {
            f"{name}_token": vocabulary.tokens[vocabulary.ids[role]]
            for name, role in ROLES.items()
            if role in vocabulary.ids
        }
        if "context_length" in (sizes := Metadata(file.metadata, architecture)):
            settings["model_max_length"] = sizes.count("context_length")
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            add_bos_token=keys.flag("add_bos_token", adds_bos),
            add_eos_token=keys.flag("add_eos_token", False),
            chat_template=_chat_templates(file.metadata),
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
            **settings,
        )
