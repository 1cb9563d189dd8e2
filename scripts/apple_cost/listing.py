"""Reads what Mesa prints of a kernel: its instructions, their loops, and its own totals."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^ *(\w+): [0-9a-f]+ +(\w+) *(.*)", re.MULTILINE)


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str

    def __str__(self) -> str:
        """Without Mesa's hints for the register cache."""
        return f"{self.opcode:8} {re.sub(r'[$^]', '', self.operands)}".rstrip()


class Totals(NamedTuple):
    # Of 16 bits each. A thread may have 255.
    registers: int
    spills: int
    code_bytes: int
    # Mesa's own price of the whole kernel.
    issue_cycles: int
    complex_cycles: int


def totals_of(listing: str) -> Totals:
    lines = re.findall(r"^CS shader: (.*)", listing, re.MULTILINE)
    if not lines:
        raise ValueError("Mesa printed no totals")
    # The last of a line's `3:4 spills:fills` counts the fills.
    line = re.sub(r":\d+ spills", " spills", lines[-1])
    found = {name: int(count) for count, name in re.findall(r"(\d+) ([a-z]+)", line)}
    return Totals(*(found[name] for name in ("gprs", "spills", "code", "fscib", "ic")))


def main_code(listing: str) -> list[Instruction]:
    """The last shader's body. Its preamble, which runs once a dispatch, follows it."""
    code = []
    for address, opcode, operands in _INSTRUCTION.findall(listing.split("shader: MESA_SHADER")[-1]):
        code.append(Instruction(int(address, 16), opcode, operands))
        if opcode == "stop":
            return code
    raise ValueError("Mesa printed no whole kernel")


def longest_inner_loop(code: Sequence[Instruction]) -> list[Instruction]:
    """Of the loops that hold no other. It is empty if there is no loop."""
    jumps = (each for each in code if each.opcode == "jmp_any" and int(each.operands) < 0)
    spans = [range(jump.address + int(jump.operands), jump.address + 1) for jump in jumps]
    loops = (
        [each for each in code if each.address in span]
        for span in spans
        if not any(other != span and other[0] in span and other[-1] in span for other in spans)
    )
    return max(loops, key=len, default=[])
