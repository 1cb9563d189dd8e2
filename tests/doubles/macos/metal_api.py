"""Compares our Objective-C declarations with metal-cpp, Apple's C++ binding of the same API."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from . import wheels
from .cross_build import FRAMEWORKS

# metal-cpp makes strings and objects in other ways, and does not cover MetalPerformanceShaders.
_NOT_IN_METAL_CPP = {"stringWithUTF8String:", "new", "rootCommandBuffer"}

_OBJC_TYPE = re.compile(r"^@(?:interface|protocol) (\w+)[^;\n]*\n(.*?)^@end", re.M | re.S)
_OBJC_METHOD = re.compile(r"^[-+] \(([^)]*)\)([^;]*);", re.M)
_OBJC_ENUM = re.compile(r"\benum\b[^{;]*\{([^}]*)\}")
_CPP_SELECTOR = re.compile(r'_PRIVATE_DEF_SEL\((\w+),\s*"([^"]+)"\)')
_CPP_METHOD = re.compile(
    r"^_\w+_INLINE (.+?) (\w+::\w+)(?:<[^>]*>)?::\w+\((.*)\).*\n\{\n.*_PRIVATE_SEL\((\w+)\)", re.M
)
_CPP_ENUMERATOR = re.compile(r"^ +(\w+) = (\d+|0x[\dA-Fa-f]+|1 << \d+),", re.M)


@dataclass(frozen=True)
class Method:
    owner: str
    selector: str
    # The result's, then the arguments'.
    types: tuple[str, ...]


def our_declarations() -> str:
    return "".join(path.read_text() for path in sorted(FRAMEWORKS.rglob("*.h")))


def unknown_selectors(selectors: set[str]) -> set[str]:
    return selectors - {method.selector for method in _metal_cpp_methods()} - _NOT_IN_METAL_CPP


def wrong_methods(declarations: str) -> list[str]:
    """The selectors that metal-cpp does not have on that class with those types."""
    return [
        method.selector
        for method in _objc_methods(declarations)
        if method not in _metal_cpp_methods() and method.selector not in _NOT_IN_METAL_CPP
    ]


def wrong_enumerators(declarations: str) -> list[str]:
    """The enumerators that metal-cpp does not have with that value."""
    known = {
        prefix + name: _number(value)
        for prefix, folder in (("NS", "Foundation"), ("MTL", "Metal"))
        for name, value in _CPP_ENUMERATOR.findall(_metal_cpp_text(folder))
    }
    items = ",".join(_OBJC_ENUM.findall(declarations)).split(",")
    pairs = (item.strip().split(" = ") for item in items if item.strip())
    return [name for name, value in pairs if known.get(name) != _number(value)]


def _objc_methods(declarations: str) -> Iterator[Method]:
    for owner, body in _OBJC_TYPE.findall(declarations):
        for result, rest in _OBJC_METHOD.findall(body):
            selector = "".join(re.findall(r"\w+:", rest)) or rest
            arguments = re.findall(r":\(([^)]*)\)", rest)
            yield Method(owner, selector, tuple(map(_plain_type, (result, *arguments))))


@cache
def _metal_cpp_methods() -> set[Method]:
    text = _metal_cpp_text("Foundation") + _metal_cpp_text("Metal")
    selectors = dict(_CPP_SELECTOR.findall(text))
    methods = set()
    for result, owner, parameters, key in _CPP_METHOD.findall(text):
        arguments = [
            parameter.rpartition(" ")[0] for parameter in parameters.split(",") if parameter
        ]
        types = tuple(map(_plain_type, (result, *arguments)))
        methods.add(Method(owner.replace("::", ""), selectors[key], types))
    return methods


@cache
def _metal_cpp_text(folder: str) -> str:
    return "".join(path.read_text("utf-8") for path in (wheels.metal_cpp() / folder).glob("*.hpp"))


def _plain_type(written: str) -> str:
    """One spelling for both languages: `id<MTLBuffer>` and `const MTL::Buffer*` are the same."""
    written = re.sub(r"\bid<(\w+)>", r"\1*", written).replace("BOOL", "bool")
    return re.sub(r"\bconst\b|::|\s", "", written)


def _number(written: str) -> int:
    base, _, shift = written.partition(" << ")
    return int(base, 0) << int(shift or 0)
