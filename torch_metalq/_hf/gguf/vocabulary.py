"""How a file's text becomes tokens: its vocabulary, and the rules that cut text before merging."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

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
            # In the harmony chat format it closes the reasoning, and the answer follows.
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


@dataclass(frozen=True)
class Splitting:
    """How a byte-level tokenizer cuts text before it merges: `tokenizer.ggml.pre`."""

    # The first is the one that is written.
    names: tuple[str, ...]
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # A piece that is a token is taken whole, whatever the merges would make of it.
    ignores_merges: bool = False
    # The defaults for a file that does not state these.
    composes_accents: bool = False
    adds_bos: bool = False

    def pre_tokenizer(self) -> Any:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def by_word(digits: str) -> str:
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


# An architecture's row may bring more.
SPLITTINGS = (
    Splitting(("gpt-2", "phi-2"), (_GPT2,)),
    Splitting(("olmo", "mpt"), (_GPT2,), composes_accents=True),
    Splitting(("smollm", "starcoder", "refact", "command-r"), (DIGIT, _GPT2)),
    Splitting(("dbrx", "smaug-bpe"), (by_word(THREE_DIGITS),)),
    Splitting(("tekken", "pixtral"), (_by_case(DIGIT),), ignores_merges=True, adds_bos=True),
    Splitting(("gpt-4o",), (_by_case(THREE_DIGITS, f"{_SUFFIX}?"),), ignores_merges=True),
    Splitting(
        ("deepseek-coder",),
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT),
    ),
    Splitting(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)
