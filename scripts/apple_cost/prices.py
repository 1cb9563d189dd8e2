"""Prices machine code, in cycles of one lane.

A core issues one instruction a cycle to each lane. Beside that, its "integer and complex" unit
takes one in four cycles. Code costs whichever of the two takes longer.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch_metalq import Format

from .listing import Instruction

# The cycles that pass while memory delivers a lane one byte: on an M1 Pro or Max, which have the
# fewest of the M1 to M3.
CYCLES_PER_BYTE = 13.3
# An 8 x 8 x 8 product is 512 multiply-adds among 32 lanes.
MATRIX_CYCLES = 16

# From Mesa's src/asahi/compiler/agx_performance.c.
_QUARTER_RATE = "imul imadd imsub shl shr bfi bfeil extr asr floor sinr sinc log2 exp2"
_COMPLEX_CYCLES = {"rcp": 6, "rsqrt": 8, "rsqrts": 8} | dict.fromkeys(_QUARTER_RATE.split(), 4)
_ISSUE_CYCLES = {
    **dict.fromkeys(("float", "half", "integer", "move", "complex", "add64"), 1),
    **{"special": 2, "shuffle": 2, "reduce": 24},
}
# Mesa has no price for these. philipturner/metal-benchmarks measured them on the complex unit.
_CONVERSION_CYCLES = 4
_OPCODES = {
    "float": "ffma fadd fmul",
    "half": "hfma hadd hmul",
    "integer": "iadd isub csel and andn1 andn2 or orn1 orn2 xor xnor nor nand not",
    "move": "mov ldimm zero one",
    "complex": " ".join(_COMPLEX_CYCLES),
    "conversion": "u8_to_f s8_to_f u16_to_f s16_to_f u32_to_f s32_to_f f_to_u16 f_to_s16 f_to_u32 "
    "f_to_s32 popcnt bitrev ffs intl ceil trunc rint",
    "shuffle": "shuffle ballot",
    "reduce": "simd quad",
    "load": "load",
    "store": "store",
    "threadgroup_load": "lload",
    "threadgroup_store": "lstore",
    "barrier": "barrier",
    "stack": "stack_load stack_store",
    "wait": "wait",
}
_KINDS = {opcode: kind for kind, opcodes in _OPCODES.items() for opcode in opcodes.split()}
# What include/metal_simdgroup_matrix puts in a product's place, and the opcode that marks it.
_STAND_IN = Counter(float=2, complex=1)
_STAND_IN_MARK = "log2"


class Price(NamedTuple):
    # Instructions, by kind.
    counts: Counter[str]
    issue_cycles: int
    complex_cycles: int

    @property
    def cycles(self) -> int:
        return max(self.issue_cycles, self.complex_cycles)

    @property
    def float_operations(self) -> int:
        return self.counts["float"] + self.counts["half"] + MATRIX_CYCLES * self.counts["matrix"]


def budget(format: Format) -> float:
    """The cycles a weight above which arithmetic takes longer than reading the weights."""
    return CYCLES_PER_BYTE * format.bits_per_weight / 8


def _kind(instruction: Instruction) -> str:
    _, opcode, operands = instruction
    if opcode in ("iadd", "isub") and re.match(r"\W?dr", operands):
        return "add64"
    if opcode == "mov" and re.search(r", [a-z]+_", operands):
        return "special"
    return _KINDS.get(opcode, "control")


def _address_adds(code: Sequence[Instruction]) -> int:
    """Adds that make a threadgroup address. The access itself could do one, but Mesa never asks."""
    makers: dict[str, Instruction] = {}
    adds = set()
    for each in code:
        registers = [re.findall(r"r\d+", operand) for operand in each.operands.split(", ")]
        if each.opcode in ("lload", "lstore") and registers[1]:
            maker = makers.get(registers[1][0])
            if maker and maker.opcode == "iadd":
                adds.add(maker)
        if not each.opcode.endswith("store"):
            makers |= dict.fromkeys(registers[0], each)
    return len(adds)


def mesa_price(code: Sequence[Instruction]) -> Price:
    """By Mesa's model as it is."""
    counts = Counter(map(_kind, code))
    issue = sum(_ISSUE_CYCLES.get(kind, 0) * count for kind, count in counts.items())
    return Price(counts, issue, sum(_COMPLEX_CYCLES.get(each.opcode, 0) for each in code))


def price(code: Sequence[Instruction], has_matrices: bool) -> Price:
    """Mesa's, with conversions and matrix products priced, and threadgroup addresses free."""
    counts, issue, complex_cycles = mesa_price(code)
    products = sum(each.opcode == _STAND_IN_MARK for each in code) if has_matrices else 0
    conversions, addresses = counts["conversion"], _address_adds(code)
    counts -= Counter({kind: count * products for kind, count in _STAND_IN.items()})
    counts -= Counter(integer=addresses)
    counts += Counter(matrix=products, threadgroup_address=addresses)
    issue += conversions - addresses + products * (MATRIX_CYCLES - _STAND_IN.total())
    complex_cycles += conversions * _CONVERSION_CYCLES - products * _COMPLEX_CYCLES[_STAND_IN_MARK]
    return Price(counts, issue, complex_cycles)
