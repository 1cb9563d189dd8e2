"""The tokens that llama.cpp knows by their text, whatever type a file gives them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gguf import TokenType

from ..._gguf import find_strings

# A file has room for one end token, where a chat model has several.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "[e~["),
    *("</s>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
}
# For filling in the middle. The text counts only if the file gives the role to no token.
_INFILL = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "▁<PRE>", "<|prefix|>"),
        *("<|code_prefix|>", "<|plamo:fim_prefix|>", "<｜fim▁begin｜>"),  # noqa: RUF001
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "▁<SUF>", "<|suffix|>"),
        *("<|code_suffix|>", "<|plamo:fim_suffix|>", "<｜fim▁hole｜>"),  # noqa: RUF001
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "▁<MID>", "<|middle|>"),
        *("<|code_middle|>", "<|plamo:fim_middle|>", "<｜fim▁end｜>"),  # noqa: RUF001
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
INFILL_ROLES = tuple(_INFILL)
_INFILL_ENDS = ("fim_pad", "fim_rep", "fim_sep")
_HARMONY = {"<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"}
# Where SentencePiece puts `</s>`.
_USUAL_END = 2
_KNOWN = _ENDS.union(_HARMONY, *_INFILL.values())


class Markers(NamedTuple):
    # Those that are control tokens because of their text.
    controls: set[int]
    # Every token that ends an answer, with the file's own end token first.
    ends: list[int]


def find_markers(tokens: Sequence[str], types: Sequence[int], roles: Mapping[str, int]) -> Markers:
    """`roles` has the ids that the file states, by GGUF's name for each role."""
    found = find_strings(tokens, _KNOWN)
    ends = {token: index for token, index in found.items() if token in _ENDS}
    tag = ends.get("</s>", _USUAL_END)
    if tag != _USUAL_END and types[tag] != TokenType.CONTROL and len(ends) > 1:
        # Gemma and Qwen have it as a piece of HTML, at which llama.cpp cuts their answers short.
        del ends["</s>"]
    infill = {
        role: index
        for role, names in _INFILL.items()
        for token, index in found.items()
        if role not in roles and token in names
    }
    harmony = (index for token, index in found.items() if token in _HARMONY)
    controls = {*ends.values(), *infill.values(), *harmony}

    roles = {**roles, **infill}
    ordered = [
        *(roles[role] for role in ("eos", "eot", "eom") if role in roles),
        *ends.values(),
        *(roles[role] for role in _INFILL_ENDS if role in roles),
    ]
    if "<|return|>" in ends or {"<|calls|>", "<|flush|>"} <= ends.keys():
        # In these chat formats it closes the reasoning, and the answer follows.
        ordered = [index for index in ordered if index != ends.get("<|end|>")]
    return Markers(controls, list(dict.fromkeys(ordered)))
