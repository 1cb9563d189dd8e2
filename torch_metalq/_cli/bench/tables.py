"""The benchmarks' tables. A figure is written one way, whichever table it is in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..._base.text import format_bytes, format_table

# A result's fields, as they are in JSON.
Row = Mapping[str, Any]


class Table(NamedTuple):
    # The header comes first.
    rows: Sequence[Sequence[str]]
    alignments: str

    def __str__(self) -> str:
        return format_table(self.rows, self.alignments)

    def markdown(self) -> str:
        header, *lines = self.rows
        rule = ["---:" if side == ">" else "---" for side in self.alignments]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *lines))


class _Column(NamedTuple):
    title: str
    cell: Callable[[Row], str]
    side: str = ">"


def _speedup(title: str, field: str) -> _Column:
    return _Column(title, lambda row: f"{row[field]:.2f}x")


def shape_of(row: Row) -> str:
    return f"{row['rows']}x{row['width']}"


_TOKENS = _Column("tokens", "{tokens}".format_map)
_KERNEL = _Column("kernel", "{kernel}".format_map, "<")
_DTYPE = _Column("x", "{dtype}".format_map, "<")
_TIME = _Column("us", "{microseconds:.1f}".format_map)
_RATE = _Column("GB/s", "{gb_per_s:.1f}".format_map)
_SHARE = _Column("of read rate", "{share_of_read_rate:.0%}".format_map)


def _table(rows: Sequence[Row], *columns: _Column) -> Table:
    lines = [[column.cell(row) for column in columns] for row in rows]
    return Table([[c.title for c in columns], *lines], "".join(c.side for c in columns))


def linear_table(rows: Sequence[Row]) -> Table:
    shape, speedup = _Column("rows x K", shape_of, "<"), _speedup("vs bf16", "speedup_over_bf16")
    return _table(rows, shape, _TOKENS, _KERNEL, _DTYPE, _TIME, _RATE, _SHARE, speedup)


def moe_table(rows: Sequence[Row]) -> Table:
    speedup = _speedup("vs transformers", "speedup_over_transformers")
    return _table(rows, _TOKENS, _KERNEL, _DTYPE, _TIME, _RATE, speedup)


def read_table(rows: Sequence[Row]) -> Table:
    values = _Column("G values/s", lambda row: f"{row['values_per_s'] / 1e9:.1f}")
    return _table(rows, _KERNEL._replace(title="read"), values, _RATE, _SHARE)


def attention_table(rows: Sequence[Row]) -> Table:
    cache = _Column("cache", lambda row: format_bytes(row["cache_bytes"]))
    speedup = _speedup("vs best SDPA", "speedup_over_sdpa")
    return _table(rows, _TOKENS, _KERNEL, cache, _TIME, _RATE, _SHARE, speedup)
