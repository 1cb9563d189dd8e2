"""A kernel's source as one string, since a run-time compiler sees no files."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import MappingProxyType

from .._base.settings import source_dir
from .._formats import codebook
from .launch import Kernel

_INCLUDE = re.compile(r'^#include ("[^"]+"|<[^>]+>)\n', re.MULTILINE)


@cache
def _read(path: Path) -> str:
    return path.read_text(encoding="ascii")


@cache
def _codebook_header(name: str) -> str:
    """A Table for decoder.h. Levels become floats; a grid's magnitudes go four to a word.

    ZERO, a power of two above every magnitude, is added to each. See formats/grids.h. Of a ternary
    grid, each four values become a byte. See formats/ternary_grid.h.
    """
    entries = codebook(name).numpy()
    is_grid = entries.shape[1] > 1
    zero = 1 << int(entries.max()).bit_length() if is_grid else 0
    if is_grid and entries.min() < 0:
        zero, words = 1, ((entries.reshape(-1, 4) + 1) @ [1, 3, 9, 27]).astype("u1").view("<u4")
    else:
        words = (entries + zero if is_grid else entries.astype("<f4")).view("<u4").T.flatten()
    return (
        f"constant uint {name.upper()}_WORDS[{len(words)}] = "
        f"{{{', '.join(f'{word:#x}u' for word in words.tolist())}}};\n"
        f"struct {name.upper()}_Table {{\n"
        f"  enum : uint {{ ENTRIES = {len(entries)}, WORDS = {len(words)}, ZERO = {zero} }};\n"
        f"  INLINE static uint word(uint index) {{ return {name.upper()}_WORDS[index]; }}\n"
        "};\n"
    )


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
        if name.startswith("codebooks/"):
            return _codebook_header(Path(name).stem)
        return _INCLUDE.sub(replace, _read(source_dir("shaders") / name))

    def replace(include: re.Match[str]) -> str:
        name = include[1][1:-1]
        if include[1].startswith('"'):
            return expand(name)
        return expand(system_headers[name]) if name in system_headers else include[0]

    headers = (f"formats/{header}" for header in kernel.headers)
    return "".join(map(expand, ("common.h", *headers, *kernel.includes, f"{kernel.family}.metal")))


def files_behind(families: Iterable[str]) -> list[Path]:
    """Every file that those kernels may read, with any format and on any kind of GPU."""
    shaders = source_dir("shaders")
    # A plan names these itself, or reaches them through `target/`.
    folders = ("formats", "metal4", "nvidia", "portable")
    waiting = [path for folder in folders for path in (shaders / folder).glob("[!.]*.h")]
    waiting += [shaders / f"{family}.metal" for family in families]
    found: set[Path] = set()
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found.add(path)
            waiting += [shaders / name[1:-1] for name in _INCLUDE.findall(_read(path))]
    return sorted(found)


def metal_source(kernel: Kernel) -> str:
    """The text that Apple's compiler gets, in which the kernel is called `kernel.name`."""
    return (
        f"{inline_includes(kernel, 'portable')}\n"
        f'template [[host_name("{kernel.name}")]] kernel '
        f"decltype({kernel.instance}) {kernel.instance};\n"
    )
