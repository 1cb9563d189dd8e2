"""A report's rows, from Mesa's listings, and how they are printed and stored."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from torch_metalq._measure.tables import Column, Row, table
from torch_metalq._plan.launch import Kernel
from torch_metalq._plan.profiles import Tiled

from .listing import Instruction, Totals, longest_inner_loop, main_code, totals_of
from .prices import budget, mesa_price, price
from .products import PlannedProduct

_DTYPE = Column("x", "dtype", side="<")
_REGISTERS = (Column("registers", "registers"), Column("spills", "spills"))
_PRODUCT_COLUMNS = (
    *(Column("format", "format", side="<"), _DTYPE, Column("layer", "layer", side="<")),
    *(Column("tokens", "tokens"), Column("kernel", "family", side="<"), Column("passes", "passes")),
    *(Column("cycles a weight", "cycles", "{:.2f}"), Column("budget", "budget", "{:.1f}")),
    *_REGISTERS,
)
_KERNEL_COLUMNS = (
    *(_DTYPE, *_REGISTERS, Column("bytes", "code_bytes")),
    Column("kernel", "instance", side="<"),
)


class Compiled(NamedTuple):
    totals: Totals
    loop: list[Instruction]

    @classmethod
    def from_listing(cls, listing: str) -> Self:
        totals, code = totals_of(listing), main_code(listing)
        # Another Mesa may have other opcodes or prices, which would go uncounted.
        _, *ours = mesa_price(code)
        if ours != (theirs := [totals.issue_cycles, totals.complex_cycles]):
            raise ValueError(f"Mesa counts {theirs} cycles, but our copy of its prices {ours}")
        return cls(totals, longest_inner_loop(code))


def kernel_row(kernel: Kernel, dtype: torch.dtype, compiled: Compiled) -> Row:
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "family": kernel.family,
        "instance": kernel.instance,
        "registers": compiled.totals.registers,
        "spills": compiled.totals.spills,
        "code_bytes": compiled.totals.code_bytes,
    }


def product_row(product: PlannedProduct, compiled: Compiled) -> Row:
    turn = price(compiled.loop, has_matrices=isinstance(product.geometry, Tiled))
    weights = product.weights_per_turn
    if turn.float_operations < (needed := weights * product.geometry.tokens):
        raise ValueError(
            f"the longest inner loop of {product.kernel.instance} is not a whole turn over K: "
            f"it has {turn.float_operations} float operations, and a turn needs {needed}"
        )
    return {
        "format": product.format.name,
        "layer": product.layer,
        "tokens": product.tokens,
        "cycles": round(product.passes * turn.cycles / weights, 4),
        "budget": round(budget(product.format), 4),
        "passes": product.passes,
        "weights_per_turn": weights,
        **kernel_row(product.kernel, product.dtype, compiled),
        "turn": dict(sorted(turn.counts.items())),
    }


def describe(products: Sequence[Row], kernels: Sequence[Row]) -> str:
    parts = ((products, _PRODUCT_COLUMNS), (kernels, _KERNEL_COLUMNS))
    title = "A static model of an M1, in which nothing ran. A thread may have 255 registers."
    return "\n\n".join([title, *(str(table(rows, *columns)) for rows, columns in parts if rows)])


def to_json(report: Row) -> str:
    """A row to a line, so that a change to a kernel shows as a short diff."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f'"{key}": {text(value)}' for key, value in report.items()) + "\n}\n"
