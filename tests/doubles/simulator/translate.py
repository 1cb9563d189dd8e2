"""Turns preprocessed Metal into C++ for OpenCL with a C entry point.

OpenCL has no template kernels, so each kernel becomes a plain function. Every edit keeps the
number of lines, so that clang's messages point into the original source.
"""

import itertools
import re
from dataclasses import dataclass

from .errors import CompileError
from .text_check import line_at, reject

ENTRY_NAMESPACE = "metal_sim_entry"

_MAX_BUFFERS = 31
_POSITIONS = (
    "threadgroup_position_in_grid",
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
)
_INDICES = (
    "thread_index_in_threadgroup",
    "simdgroup_index_in_threadgroup",
    "thread_index_in_simdgroup",
)

_KERNEL = re.compile(r"(\bkernel\b|\[\[kernel\]\])\s+void\s+(\w+)\s*\(")
_INSTANTIATION = re.compile(
    r'\btemplate\s*(\[\[host_name\(((?:\s*"[^"]*")+)\s*\)\]\]\s*(?:\[\[kernel\]\]|kernel\b))'
    r"\s*decltype\s*\([^;]*?\)\s*((\w+)\s*<[^;]*>)\s*;"
)
_ATTRIBUTE = re.compile(r"\[\[\s*(\w+)\s*(?:\(\s*(\d+)\s*\))?\s*\]\]")
_THREADGROUP_ARRAY = re.compile(
    r"(?:\balignas\((?P<alignment>[^;]*?)\)\s*)?\bthreadgroup\s+"
    r"(?P<type>(?:[\w:\s]|<[^;={}]*>)+?)\s+(?P<name>\w+)\s*(?P<sizes>(?:\[[^;\]]*\])*)\s*;"
)


@dataclass(frozen=True)
class _Parameter:
    attribute: str
    buffer: int | None


def translate(text: str, name: str) -> str:
    """The translation unit that runs the kernel called `name` by the host."""
    text, parameters = _rewrite_kernels(text)
    templates = {}
    for match in _INSTANTIATION.finditer(text):
        templates["".join(re.findall(r'"([^"]*)"', match[2]))] = match[3], match[4]
        text = _blank(text, *match.span(1))
    instantiated = {function for _, function in templates.values()}
    kernels = {plain: (plain, plain) for plain in parameters.keys() - instantiated} | templates
    if name not in kernels:
        raise CompileError(f"no kernel is named {name!r}; the source has {sorted(kernels)}")
    callee, function = kernels[name]
    if function not in parameters:
        raise CompileError(f"{function} is instantiated as a kernel but not declared as one")
    return "#include <metal_entry.h>\n" + text + _entry_point(callee, parameters[function])


def _blank(text: str, start: int, end: int) -> str:
    return text[:start] + re.sub(r"\S", " ", text[start:end]) + text[end:]


def _closing(text: str, start: int) -> int:
    """The offset of the bracket that closes the one at `start`."""
    depth = 0
    for bracket in re.compile(r"[(){}]").finditer(text, start):
        depth += 1 if bracket[0] in "({" else -1
        if depth == 0:
            return bracket.start()
    raise reject(line_at(text, start), f"'{text[start]}' is never closed")


def _rewrite_kernels(text: str) -> tuple[str, dict[str, list[_Parameter]]]:
    parameters = {}
    # From the last, so that an edit leaves the offsets of the remaining matches alone.
    for kernel in reversed(list(_KERNEL.finditer(text))):
        start = kernel.end()
        end = _closing(text, start - 1)
        parameters[kernel[2]] = _parse_parameters(text[start:end], line_at(text, start))
        if opening := re.compile(r"\)\s*\{").match(text, end):
            body = slice(opening.end(), _closing(text, opening.end() - 1))
            text = text[: body.start] + _rewrite_arrays(text[body]) + text[body.stop :]
        for attribute in _ATTRIBUTE.finditer(text, start, end):
            text = _blank(text, *attribute.span())
        text = _blank(text, *kernel.span(1))
    return text, parameters


def _parse_parameters(declarations: str, line: int) -> list[_Parameter]:
    """Reads the attributes. The types are left to the compiler, which knows template arguments."""
    parameters = []
    declarations = re.sub(r"<[^<>]*>", "", declarations)
    for declaration in filter(str.strip, declarations.split(",")):
        match = _ATTRIBUTE.search(declaration)
        if not match:
            raise reject(line, f"the parameter '{declaration.strip()}' has no attribute")
        parameter = _Parameter(match[1], None if match[2] is None else int(match[2]))
        known = (*_POSITIONS, *_INDICES) if parameter.buffer is None else ("buffer",)
        if parameter.attribute not in known:
            raise reject(line, f"the attribute {match[0]} is not in the subset")
        if parameter in parameters:
            raise reject(line, f"two parameters have the attribute {match[0]}")
        if (parameter.buffer or 0) >= _MAX_BUFFERS:
            raise reject(line, f"{match[0]} is out of range: a kernel has {_MAX_BUFFERS} buffers")
        parameters.append(parameter)
    return parameters


def _rewrite_arrays(body: str) -> str:
    """Makes each threadgroup variable a reference to memory from the scheduler."""
    indices = itertools.count()

    def reference(match):
        array = " ".join(f"{match['type']}{match['sizes']}".split())
        memory = f"threadgroup_array<{array}>({next(indices)}, {match['alignment'] or 1})"
        newlines = "\n" * match[0].count("\n")
        return f"threadgroup auto& {match['name']} = metal_sim::{memory};{newlines}"

    return _THREADGROUP_ARRAY.sub(reference, body)


def _entry_point(callee: str, parameters: list[_Parameter]) -> str:
    bindings, arguments, positions = [], [], []
    for index, parameter in enumerate(parameters):
        kind = f"metal_sim_Parameter<{index}>"
        if parameter.buffer is None:
            arguments.append(f"metal_sim::position<{kind}>(metal_sim_at->{parameter.attribute})")
        else:
            buffer = f"metal_sim::Buffer<{kind}>"
            bindings.append(f"bindings[{parameter.buffer}] = {buffer}::binding();")
            arguments.append(f"{buffer}::at(metal_sim_buffers[{parameter.buffer}])")
        if parameter.attribute in _POSITIONS:
            positions.append(kind)
    widths = [
        f"metal_sim::require_same_width<{a}, {b}>();" for a, b in itertools.pairwise(positions)
    ]
    return f"""
#line 1 "entry point"
namespace {ENTRY_NAMESPACE} {{
template <int metal_sim_index>
using metal_sim_Parameter =
    typename metal_sim::Signature<metal_sim_index, decltype(::{callee})>::Type;

extern "C" void metal_sim_get_bindings(thread metal_sim::Binding* bindings) {{
  {" ".join(bindings)}
}}

extern "C" void metal_sim_run_thread(const thread metal_sim::Word* metal_sim_buffers,
                                     const thread metal_sim::Position* metal_sim_at) {{
  {" ".join(widths)}
  ::{callee}({", ".join(arguments)});
}}
}}
"""
