"""Reads a 64-bit Mach-O library."""

import struct
from collections.abc import Iterator
from pathlib import Path

_ARM64_HEADER = struct.pack("<II", 0xFEEDFACF, 0x0100000C)
_SYMBOL_TABLE, _LOAD_LIBRARY, _SEGMENT = 0x2, 0xC, 0x19
_UNDEFINED_EXTERNAL = 0x01
# The library number of a name that the linker did not find, and left for the loader to look for.
_DYNAMIC_LOOKUP = 0xFE


class MachO:
    def __init__(self, path: Path):
        self._data = path.read_bytes()
        if not self._data.startswith(_ARM64_HEADER):
            raise ValueError(f"{path} is not a Mach-O file for arm64")

    def imports(self) -> dict[str, str | None]:
        """Each name that it needs, with the file name of the library where the linker found it."""
        libraries: dict[int, str | None] = {_DYNAMIC_LOOKUP: None}
        for number, command in enumerate(self._commands(_LOAD_LIBRARY), start=1):
            (path,) = self._read("I", command + 8)
            libraries[number] = Path(self._string(command + path)).name
        (command,) = self._commands(_SYMBOL_TABLE)
        table, count, strings = self._read("III", command + 8)
        symbols = (self._read("IBxxB", table + 16 * index) for index in range(count))
        return {
            self._string(strings + name): libraries[library]
            for name, kind, library in symbols
            if kind == _UNDEFINED_EXTERNAL
        }

    def selectors(self) -> set[str]:
        return set(self._section("__objc_methname").decode().split("\0")) - {""}

    def instructions(self) -> Iterator[int]:
        return (word for (word,) in struct.iter_unpack("<I", self._section("__text")))

    def _section(self, wanted: str) -> bytes:
        for segment in self._commands(_SEGMENT):
            (count,) = self._read("I", segment + 64)
            for index in range(count):
                name, size, start = self._read("16s24xQI", segment + 72 + 80 * index)
                if name.rstrip(b"\0").decode() == wanted:
                    return self._data[start : start + size]
        return b""

    def _commands(self, wanted: int) -> Iterator[int]:
        """The offsets of the load commands of one kind."""
        (count,), offset = self._read("I", 16), 32
        for _ in range(count):
            kind, size = self._read("II", offset)
            if kind == wanted:
                yield offset
            offset += size

    def _read(self, layout: str, offset: int) -> tuple:
        return struct.unpack_from(f"<{layout}", self._data, offset)

    def _string(self, offset: int) -> str:
        return self._data[offset : self._data.index(b"\0", offset)].decode()
