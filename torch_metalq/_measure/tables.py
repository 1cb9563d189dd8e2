"""Tables of results. A figure is written one way, whichever table it is in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base.text import format_bytes, format_table

# A result's fields, as they are in JSON.
Row = dict[str, Any]

# The least share of the sequential rate at which a gather is worth having.
_LEAST_GATHER_SHARE = 0.5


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


class Column(NamedTuple):
    title: str
    field: str
    # A template for `str.format`, or a function.
    style: str | Callable[[Any], str] = "{}"
    side: str = ">"

    def cell(self, row: Row) -> str:
        if (value := row[self.field]) is None:
            return "-"
        return self.style.format(value) if isinstance(self.style, str) else self.style(value)


def table(rows: Sequence[Row], *columns: Column) -> Table:
    lines = [[column.cell(row) for column in columns] for row in rows]
    return Table([[c.title for c in columns], *lines], "".join(c.side for c in columns))


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


_RATIO = "{:.2f}x"
_TOKENS = Column("tokens", "tokens")
_KERNEL = Column("kernel", "kernel", side="<")
_DTYPE = Column("x", "dtype", side="<")
_TIME = Column("us", "microseconds", "{:.1f}")
_RATE = Column("GB/s", "gb_per_s", "{:.1f}")
_SHARE = Column("of read rate", "share_of_read_rate", "{:.0%}")


def shape_of(row: Row) -> str:
    return f"{row['rows']}x{row['width']}"


def linear_table(rows: Sequence[Row]) -> Table:
    rows = [{**row, "shape": shape_of(row)} for row in rows]
    shape = Column("rows x K", "shape", side="<")
    speedup = Column("vs bf16", "speedup_over_bf16", _RATIO)
    return table(rows, shape, _TOKENS, _KERNEL, _DTYPE, _TIME, _RATE, _SHARE, speedup)


def moe_table(rows: Sequence[Row]) -> Table:
    speedup = Column("vs transformers", "speedup_over_transformers", _RATIO)
    return table(rows, _TOKENS, _KERNEL, _DTYPE, _TIME, _RATE, speedup)


def attention_table(rows: Sequence[Row]) -> Table:
    cache = Column("cache", "cache_bytes", format_bytes)
    speedup = Column("vs best SDPA", "speedup_over_sdpa", _RATIO)
    return table(rows, _TOKENS, _KERNEL, cache, _TIME, _RATE, _SHARE, speedup)


def read_table(rows: Sequence[Row]) -> Table:
    values = Column("G values/s", "values_per_s", lambda rate: f"{rate / 1e9:.1f}")
    return table(rows, _KERNEL._replace(title="read"), values, _RATE, _SHARE)


def gather_gate(reads: Sequence[Row]) -> Row:
    sequential, gather = reads
    share = gather["values_per_s"] / sequential["values_per_s"]
    needed = _LEAST_GATHER_SHARE
    return {"gather_share": share, "needed": needed, "passed": share >= needed}


def describe_gate(reads: Sequence[Row]) -> str:
    gate = gather_gate(reads)
    return (
        f"Gate {'passed' if gate['passed'] else 'FAILED'}: the gather runs at "
        f"{gate['gather_share']:.1%} of the sequential rate, and needs {gate['needed']:.0%}."
    )


def _with_speedups(row: Row, rows: Sequence[Row]) -> Row:
    """Of decoding: over the float model under the same settings, and llama.cpp on these weights."""

    def over(contender: str, weights: str | None = None) -> Any:
        rivals = (
            r for r in rows if r["contender"] == contender and weights in (None, r["weights"])
        )
        return next((row["decode_tokens_per_s"] / r["decode_tokens_per_s"] for r in rivals), None)

    twin = "float-compiled" if row["contender"].endswith("compiled") else "float"
    return {**row, "over_float": over(twin), "over_llama_cpp": over("llama.cpp", row["weights"])}


def model_table(rows: Sequence[Row]) -> Table:
    rows = [_with_speedups(row, rows) for row in rows]
    columns = (
        Column("contender", "contender", side="<"),
        Column("weights", "weights", side="<"),
        Column("prefill/s", "prefill_tokens_per_s", "{:.1f}"),
        Column("decode/s", "decode_tokens_per_s", "{:.1f}"),
        Column("vs float", "over_float", _RATIO),
        Column("vs llama.cpp", "over_llama_cpp", _RATIO),
        _RATE,
        _SHARE,
        Column("launches", "launches_per_token", "{:.0f}"),
        Column("peak memory", "peak_bytes", format_bytes),
        Column("hit rate", "hit_rate", "{:.1%}"),
        Column("read", "bytes_read", format_bytes),
        Column("warm-up", "warm_up_seconds", "{:.1f} s"),
    )
    return table(rows, *(c for c in columns if any(row.get(c.field) is not None for row in rows)))


def quality_label(format: str, kv_bits: Sequence[int] | None) -> str:
    return format if kv_bits is None else f"{format}, KV {kv_bits[0]},{kv_bits[1]}"


def quality_table(report: Row) -> Table:
    """From the whole report of `eval`, with the float model first."""
    rows = filter(None, [report["float"], *report["results"]])
    return table(
        [{**row, "label": quality_label(row["format"], row["kv_bits"])} for row in rows],
        Column("format", "label", side="<"),
        Column("size", "bytes", format_bytes),
        Column("bits/weight", "bits_per_weight", "{:.2f}"),
        Column("perplexity", "perplexity", "{:.2f}"),
        Column("mean KL", "mean_kl", "{:.4f}"),
        Column("top-1", "top1_agreement", "{:.1%}"),
        Column("", "notes", "; ".join, "<"),
    )


def training_rows(report: Row) -> list[tuple[str, ...]]:
    usual = report["results"][-1]["seconds"]
    return [
        ("Weights", "Step", "Against float", "Peak memory"),
        *(
            (
                *(row["weights"], f"{1000 * row['seconds']:.0f} ms"),
                *(f"{row['seconds'] / usual:.2f}x", format_bytes(row["peak_bytes"])),
            )
            for row in report["results"]
        ),
    ]
