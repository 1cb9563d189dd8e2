"""The rules of the subset that C++ for OpenCL does not enforce, read from clang's syntax tree.

The tree holds every instantiation of a template, so a rule sees the real types. This reads the
dump's text form, which is a tenth the size of the JSON.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .text_check import SHADER_FILE, reject

_NODE = re.compile(r"([|` -]*)(\w+)(.*)")
_LOCATION = re.compile(r"(?:<|, |> )([^<>,':]+):(\d+):\d+")
_TYPE = re.compile(r"'([^']*)'(?::'([^']*)')?")
_BRACKETED = re.compile(r"\[[^\[\]]*\]|<[^<>]*>|decltype\([^()]*\)")
_ADDRESS_SPACE = re.compile(r"__(global|local|private|constant)\b")
_COMPARISON = re.compile(r"'(<|>|<=|>=|==|!=|&&|\|\||!)'")

_METHODS = {"CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl", "CXXConversionDecl"}
_EXPLICIT_CASTS = {
    "CStyleCastExpr",
    "CXXConstCastExpr",
    "CXXFunctionalCastExpr",
    "CXXReinterpretCastExpr",
    "CXXStaticCastExpr",
}
_WRITTEN_TYPES = {
    "CXXMethodDecl",
    "FieldDecl",
    "FunctionDecl",
    "ParmVarDecl",
    "TypeAliasDecl",
    "TypedefDecl",
    "VarDecl",
    *_EXPLICIT_CASTS,
}
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl"}


@dataclass
class _Node:
    kind: str
    details: str
    line: int
    parent: "_Node | None"

    def _types(self) -> tuple[str, str]:
        match = _TYPE.search(self.details)
        return (match[1], match[2] or match[1]) if match else ("", "")

    @property
    def written_type(self) -> str:
        return self._types()[0]

    @property
    def type(self) -> str:
        return self._types()[1]

    @property
    def is_bfloat(self) -> bool:
        return self.type.endswith("__bf16")

    @property
    def is_vector(self) -> bool:
        # clang prints the attribute last for a pointer to a vector too.
        is_pointer = "*" in self.type
        return self.type.endswith(")))") and "ext_vector_type" in self.type and not is_pointer

    def converts_implicitly(self, *casts: str) -> bool:
        # A conversion that a cast asked for ends in `part_of_explicit_cast` instead.
        return self.kind == "ImplicitCastExpr" and self.details.endswith(casts)

    @property
    def is_in_function(self) -> bool:
        parent = self.parent
        return parent is not None and (parent.kind in _FUNCTIONS or parent.is_in_function)


def check_tree(dump: str) -> None:
    for node in _shader_nodes(dump):
        if problem := _declaration_problem(node) or _expression_problem(node):
            raise reject(node.line, problem)


def _shader_nodes(dump: str) -> Iterator[_Node]:
    """The nodes that the shader wrote: not the stand-in headers', nor those clang adds."""
    file, line = "", 0
    ancestors: list[_Node | None] = []  # None for one whose subtree is skipped.
    for text in dump.splitlines()[1:]:
        match = _NODE.match(text)
        if not match:
            continue
        indent, kind, details = match.groups()
        # A location gives its file and line only where they differ from the previous one's.
        for place, number in _LOCATION.findall(details):
            file = file if place == "line" else place
            line = int(number) if file == SHADER_FILE else line
        del ancestors[len(indent) // 2 - 1 :]
        if ancestors:
            skipped = ancestors[-1] is None or (kind in _METHODS and " implicit " in details)
        else:
            skipped = file != SHADER_FILE
        node = None if skipped else _Node(kind, details, line, ancestors[-1] if ancestors else None)
        ancestors.append(node)
        if node:
            yield node


def _lacks_address_space(written_type: str) -> bool:
    """Whether a pointer or reference names none. For a function, this is about the result."""
    count = 1
    while count:
        written_type, count = _BRACKETED.subn("", written_type)
    written_type = re.sub(r"\((?![*&]).*", "", written_type)
    pointees = re.split(r"\*|&&?", written_type)[:-1]
    return not all(_ADDRESS_SPACE.search(pointee) for pointee in pointees)


def _declaration_problem(node: _Node) -> str | None:
    if node.kind == "LambdaExpr":
        return "lambdas are not in Metal 3.1"
    if node.kind in ("public", "protected", "private", "virtual"):
        return "Metal has no inheritance"
    if node.kind in _METHODS and "static" not in node.details.rpartition("'")[2].split():
        return "only static member functions are allowed: Metal 4.1 changed `this`"
    if node.kind in _WRITTEN_TYPES and _lacks_address_space(node.written_type):
        return f"'{node.written_type}' needs an explicit address space"
    if node.kind == "VarDecl" and not node.is_in_function and "__constant" not in node.type:
        return "program-scope data must be in the constant address space"
    return None


def _expression_problem(node: _Node) -> str | None:
    parent = node.parent
    if node.converts_implicitly("<FloatingCast>", "<IntegralToFloating>") and node.is_bfloat:
        return "bfloat has no implicit conversion from other types; cast it"
    if parent and parent.converts_implicitly("<FloatingToIntegral>") and node.is_bfloat:
        return "bfloat converts implicitly only to float; cast it"
    if node.kind == "CompoundAssignOperator" and node.is_bfloat:
        return "bfloat has no implicit conversion from other types; compute in float and cast"
    # OpenCL accepts what follows, with a meaning that Metal does not give it.
    if "Cast" in node.kind and "<BitCast>" in node.details and node.is_vector:
        return "vectors convert only by constructor"
    if node.kind == "CompoundLiteralExpr":
        return "write a vector as float4(a, b, c, d), not (float4)(a, b, c, d)"
    if node.kind == "ExtVectorElementExpr" and not re.search(r" ([xyzw]+|[rgba]+)$", node.details):
        return "a vector's components are xyzw or rgba"
    if node.kind.endswith("Operator") and _COMPARISON.search(node.details) and node.is_vector:
        return "comparing vectors gives a vector of bool, which the simulator lacks"
    return None
