"""A kernel's source as one string, since a run-time compiler sees no files."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType

from .._native import source_dir
from .launch import Kernel

_INCLUDE = re.compile(r'^#include ("[^"]+"|<[^>]+>)\n', re.MULTILINE)


@cache
def _read(path: Path) -> str:
    return path.read_text(encoding="ascii")


def inline_includes(
    kernel: Kernel, primitives: str, system_headers: Mapping[str, str] = MappingProxyType({})
) -> str:
    """The kernel's template with all that it includes, each file once.

    `system_headers` names files that replace Metal's own headers.
    """
    seen: set[str] = set()

    def expand(name: str) -> str:
        name = re.sub("^target/", f"{primitives}/", name)
        if name in seen:
            return ""
        seen.add(name)
        return _INCLUDE.sub(replace, _read(source_dir("shaders") / name))

    def replace(include: re.Match[str]) -> str:
        name = include[1][1:-1]
        if include[1].startswith('"'):
            return expand(name)
        return expand(system_headers[name]) if name in system_headers else include[0]

    headers = (f"formats/{header}" for header in kernel.headers)
    return "".join(map(expand, ("common.h", *headers, f"{kernel.family}.metal")))


def metal_source(kernel: Kernel) -> str:
    """The text that Apple's compiler gets, in which the kernel is called `kernel.name`."""
    return (
        f"{inline_includes(kernel, 'portable')}\n"
        f'template [[host_name("{kernel.name}")]] kernel '
        f"decltype({kernel.instance}) {kernel.instance};\n"
    )
