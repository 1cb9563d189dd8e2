"""Brings a tokenizer back as it was saved, and warns if a reader would get another."""

import json
import warnings
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

_TEXT = (
    "It's 1234567 (camelCase), I'LL say:\r\n\n  caf\u00e9 cafe\u0301\t\u5149\u5b66 \U0001f999 .  "
)
_SAMPLED_TOKENS = 2000


def as_saved(automatic: Any, folder: Path) -> Any:
    """`automatic` is `AutoTokenizer`'s, which for some model types has that family's own rules."""
    path = folder / "tokenizer_config.json"
    is_of_a_family = PreTrainedTokenizerFast in type(automatic).__mro__[1:]
    if not is_of_a_family or not path.exists():
        return automatic
    if json.loads(path.read_bytes()).get("tokenizer_class") != PreTrainedTokenizerFast.__name__:
        return automatic
    return PreTrainedTokenizerFast.from_pretrained(folder)


def _behave_alike(original: Any, copy: Any) -> bool:
    spread = range(0, original.vocab_size, 1 + original.vocab_size // _SAMPLED_TOKENS)
    words = original.decode(
        list(spread), skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    marked = (f"a {token} b{token}\nc" for token in original.all_special_tokens)
    return all(
        copy.encode(text, verbose=False) == original.encode(text, verbose=False)
        for text in (_TEXT, f" {_TEXT}", words, *marked)
    )


def check_in_folder(tokenizer: Any, folder: Path, known_as: Path) -> None:
    automatic = AutoTokenizer.from_pretrained(folder)
    if _behave_alike(tokenizer, automatic):
        return
    if _behave_alike(tokenizer, as_saved(automatic, folder)):
        warnings.warn(
            f"AutoTokenizer goes by the model's type, and will give other tokens for {known_as} "
            "than the source does. Load its tokenizer with "
            "PreTrainedTokenizerFast.from_pretrained, as the torch-metalq commands do.",
            stacklevel=2,
        )
    else:
        _warn_of_other_tokens(known_as)


def check_in_gguf(tokenizer: Any, path: Path) -> None:
    from .gguf import load_gguf_tokenizer

    try:
        stored = load_gguf_tokenizer(path)
    except ValueError as error:
        warnings.warn(f"the tokenizer cannot be read back from {error}", stacklevel=2)
        return
    if not _behave_alike(tokenizer, stored):
        _warn_of_other_tokens(path)


def _warn_of_other_tokens(path: Path) -> None:
    warnings.warn(
        f"the tokenizer in {path} gives other tokens than the source's for some texts; prefer "
        "the source's",
        stacklevel=3,
    )
