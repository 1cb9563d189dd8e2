"""How a byte-level tokenizer cuts text before it merges: GGUF's `tokenizer.ggml.pre`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class Splitting:
    # The first is the one that is written. With none, another row has the same rules.
    names: tuple[str, ...]
    # Each cuts the pieces that the one before it left.
    patterns: tuple[str, ...]
    # A piece that is a token is taken whole, whatever the merges would make of it.
    ignores_merges: bool = False
    # The defaults for a file that does not state these.
    composes_accents: bool = False
    adds_bos: bool = False
    # Other models' names for the same rules. They are read, and never written.
    synonyms: tuple[str, ...] = ()

    def pre_tokenizer(self) -> Any:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def by_word(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([SUFFIX, f"{_LEAD}[{letters}]+", digits, others, SPACES])


def by_case(digits: str, ending: str = "", but: str = "", breaks: str = r"\r\n/") -> str:
    """`but` has letters that no word takes, and `breaks` what may follow punctuation."""
    upper, lower = (f"[{each}&&[^{but}]]" if but else f"[{each}]" for each in (_UPPER, _LOWER))
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[{breaks}]*", SPACES])


# An architecture's row may bring more.
SPLITTINGS = (
    Splitting(
        ("gpt-2", "phi-2"),
        (_GPT2,),
        synonyms=(
            "gigachat",
            "a.x-4.0",
            "mellum",
            "exaone4",
            "jais",
            "trillion",
            "granite-docling",
        ),
    ),
    Splitting(("olmo", "mpt"), (_GPT2,), composes_accents=True),
    Splitting(
        ("smollm", "starcoder", "refact", "command-r"),
        (DIGIT, _GPT2),
        synonyms=("codeshell", "exaone", "minerva-7b", "mellum2"),
    ),
    Splitting(("dbrx", "smaug-bpe"), (by_word(THREE_DIGITS),), synonyms=("chatglm-bpe",)),
    Splitting(("tekken", "pixtral"), (by_case(DIGIT),), ignores_merges=True, adds_bos=True),
    Splitting(
        ("gpt-4o",),
        (by_case(THREE_DIGITS, f"{SUFFIX}?"),),
        ignores_merges=True,
        synonyms=("llama4", "kanana2", "talkie", "minimax-m2"),
    ),
    Splitting(
        ("deepseek-coder",),
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT),
    ),
    Splitting(("falcon",), (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    Splitting(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)

_PROBE = (
    "It's I'LL we'Ve (camelCase HTTPServer) x=1234567;  12 a3\t4.5 \u00bd\u0663 a/b;\n/c?!\r\n\n"
    "  \n   caf\u00e9 cafe\u0301 \u0915\u093f\u0924\u093e\u092c \u5149\u5b66abc \u304b\u30ab "
    '\ud55c\uae00\u3002 \U0001f999\U0001f999 $+<>^~|`_ "quoted" -dash' + " " * 40 + "end  "
)


def _pieces(pre_tokenizer: Any) -> list[str]:
    return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(_PROBE)]


def splittings_like(pre_tokenizer: Any, known: Iterable[Splitting]) -> list[Splitting]:
    """Found by what it does to a varied text, because one rule can be spelled in many ways."""
    pieces = _pieces(pre_tokenizer)
    return [row for row in known if row.names and _pieces(row.pre_tokenizer()) == pieces]
