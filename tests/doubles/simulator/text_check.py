"""The rules of the subset that can be read from a shader's text, and preprocessing."""

import re

from .errors import CompileError
from .toolchain import clang

SHADER_FILE = "shader.metal"

_HEADERS = (
    "<metal_stdlib>",
    "<metal_simdgroup_matrix>",
    "<metal_tensor>",
    "<MetalPerformancePrimitives/MetalPerformancePrimitives.h>",
)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:include|import)[ \t]*(.*?)[ \t]*(?://.*)?$", re.MULTILINE)
# Stands for #include during preprocessing, so that the stand-in headers stay out of the result.
_INCLUDE_MARK = "#pragma include "
_LINE_MARKER = re.compile(r'^# (\d+) ".*\n', re.MULTILINE)
_STRING_OR_DIRECTIVE = re.compile(r'^#.*|"(?:\\.|[^"\\\n])*"', re.MULTILINE)

_FORBIDDEN = {
    r"\bdouble\b": "Metal has no double",
    r"\blong\s+long\b|\b\d\w*(?:ll|LL)[uU]?\b": "Metal has no long long",
    r"\bgoto\b": "Metal has no goto",
    r"\b(?:vertex|fragment|bfloat16)\b": "'{}' is a reserved word",
    r"\bkernel\b(?!\s+(?:void|decltype)\b|\s*\]\])": "'{}' is a reserved word",
    r"\b(?:__(?!attribute__\b|restrict\b)|metal_sim|METAL_SIM)\w*": "'{}' is not part of Metal",
}


def reject(line: int, problem: str) -> CompileError:
    return CompileError(f"{SHADER_FILE}:{line}: error: {problem}")


def line_at(text: str, offset: int) -> int:
    """The line of the original source that an offset into preprocessed text came from."""
    line, start = 1, 0
    for marker in _LINE_MARKER.finditer(text, 0, offset):
        line, start = int(marker[1]), marker.end()
    return line + text.count("\n", start, offset)


def preprocess(source: str) -> str:
    """The source with its own macros expanded and no comments. Raises if it breaks a rule."""
    if match := re.search(r"[^\x00-\x7f]", source):
        raise reject(line_at(source, match.start()), f"{match[0]!a} is not ASCII")
    text = clang(
        *("-E", "-x", "c++", "-std=c++14", "-undef", "-D__METAL_VERSION__=310", "-"),
        stdin=f'#line 1 "{SHADER_FILE}"\n' + _INCLUDE.sub(_INCLUDE_MARK + r"\1", source),
    )
    for match in re.finditer(f"^{_INCLUDE_MARK}(.*)", text, re.MULTILINE):
        if match[1] not in _HEADERS:
            problem = f"cannot #include {match[1]}; only {', '.join(_HEADERS)} are at hand"
            raise reject(line_at(text, match.start()), problem)
    code = _STRING_OR_DIRECTIVE.sub(lambda match: " " * len(match[0]), text)
    for pattern, problem in _FORBIDDEN.items():
        if match := re.search(pattern, code):
            raise reject(line_at(text, match.start()), problem.format(match[0]))
    return text.replace(_INCLUDE_MARK, "#include ")
