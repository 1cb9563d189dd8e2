"""A file's tokens, and which of them have a role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from ..._gguf import GgufError, Metadata

PREFIX = "tokenizer.ggml"
SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"
# How SentencePiece writes a space.
SPACE = "\u2581"

# transformers' name for each role, and GGUF's.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
FURTHER_END_ROLES = ("eot", "eom")

_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for one end token, where a chat model has several. The rest go by their text.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
}


@dataclass(frozen=True)
class Vocabulary:
    tokens: Sequence[str]
    types: list[int]
    # By GGUF's name for the role.
    ids: dict[str, int]

    def end_ids(self) -> list[int]:
        """Every token that ends an answer, with the file's own end token first."""
        stated = [self.ids[role] for role in ("eos", *FURTHER_END_ROLES) if role in self.ids]
        named = {
            token: index
            for index, kind in enumerate(self.types)
            if kind in _SPECIAL_TYPES and (token := self.tokens[index]) in _END_TOKENS
        }
        if "<|return|>" in named:
            # In gpt-oss it closes the reasoning, and the answer follows.
            named.pop("<|end|>", None)
        return list(dict.fromkeys([*stated, *named.values()]))


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    keys = Metadata(metadata, PREFIX)
    tokens = keys.strings("tokens")
    if not tokens:
        raise GgufError(f"{keys.name('tokens')} is empty")
    has_types = "token_type" in keys
    types = keys.items("token_type", int, len(tokens)) if has_types else [1] * len(tokens)
    usual = _SENTENCEPIECE_IDS if keys.peek("model") == SENTENCEPIECE else {}
    ids = {role: index for role, index in usual.items() if index < len(tokens)}
    for role in (*ROLES.values(), *FURTHER_END_ROLES):
        # Some converters write -1 for a role that no token has.
        if keys.peek(f"{role}_token_id") not in (None, -1, 2**32 - 1):
            ids[role] = keys.count(f"{role}_token_id", least=0, most=len(tokens) - 1)
    return Vocabulary(tokens, types, ids)
