"""Rules for a Mac's shaders that no compiler here would enforce."""

import re

import pytest

from torch_metalq._base.settings import source_dir

# The start of a function's definition, at the top level or in a struct.
_FUNCTION = re.compile(
    r"^(?:(?=[A-Za-z])| +(?=static |inline ))(?!static_assert|template|using|kernel|INLINE)"
    r"[^=;(){}\n]*\([^;{}]*\) \{",
    re.MULTILINE,
)


def unforced(text):
    return [found.split("(")[0].split()[-1] for found in _FUNCTION.findall(text)]


def test_every_helper_is_forced_inline():
    texts = {
        str(path): path.read_text("ascii")
        for path in source_dir("shaders").rglob("*.*")
        if path.parent.name not in ("nvidia", "compat")
    }
    assert len(texts) > 50
    assert {name: found for name, text in texts.items() if (found := unforced(text))} == {}


@pytest.mark.parametrize(
    "text",
    [
        "inline uint helper(uint a,\n                   uint b) {",
        "constexpr uint helper(uint a) {",
        "struct S {\n  static Run<T> helper(uint a) { return a; }",
    ],
)
def test_a_helper_that_is_not_is_seen(text):
    assert unforced(text) == ["helper"]
