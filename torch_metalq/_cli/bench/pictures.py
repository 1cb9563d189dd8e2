"""A report's pictures, as SVGs small enough to commit."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..._base.files import replacing_file
from .report import Report, best_read_rate, is_ours, results_of
from .tables import Row, shape_of

_STYLE: Any = {
    # Text stays text, and the same figures give the same bytes.
    "svg.fonttype": "none",
    "svg.hashsalt": "torch-metalq",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "text.parse_math": False,
}
# Told apart by the colour-blind too.
_OURS, _THEIRS = ("#0072b2", "#d55e00", "#009e73"), ("#707070", "#b8b8b8")


def require_matplotlib(alternative: str) -> None:
    try:
        import matplotlib
    except ImportError:
        version: tuple[int, ...] = ()
    else:
        version = matplotlib.__version_info__[:2]
    # The first that can put a legend outside the axes.
    if version < (3, 7):
        raise ValueError(
            f"--plot needs matplotlib 3.7 or later: pip install -U matplotlib{alternative}"
        )


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _name(row: Row) -> str:
    return str(row["kernel"].removeprefix("metalq "))


def _panels(figure: Any, rows: list[Row], height: float, **shared: bool) -> list[Any]:
    """The axes and the rows of each shape."""
    shapes = _grouped(rows, shape_of)
    figure.set_size_inches(3.2 + 2.9 * len(shapes), height)
    panels = figure.subplots(1, len(shapes), squeeze=False, **shared)[0]
    for axes, shape in zip(panels, shapes, strict=True):
        axes.set_title(shape, size=10)
    return list(zip(panels, shapes.values(), strict=True))


def _legend(figure: Any) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = min(len(labels), 2 + len(figure.axes))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def _draw_speedups(figure: Any, rows: list[Row], _: Report) -> None:
    from matplotlib.ticker import LogLocator

    for axes, own in _panels(figure, rows, 3.9, sharey=True):
        axes.axhline(1, color="black", linewidth=1, label="torch bf16")
        ours = _grouped(filter(is_ours, own), _name)
        for colour, (name, series) in zip(_OURS, ours.items(), strict=False):
            by_dtype = _grouped(series, lambda row: row["dtype"])
            for style, (dtype, points) in zip(("o-", "s--"), by_dtype.items(), strict=False):
                _line(axes, points, style, colour, f"{name}, {dtype}")
        if int4 := [row for row in own if row["kernel"] == "torch int4"]:
            _line(axes, int4, "^:", _THEIRS[0], "torch int4")
        counts = sorted({row["tokens"] for row in own})
        axes.set(xscale="log", yscale="log", xlabel="tokens")
        axes.set_xticks(counts, list(map(str, counts)))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("speed-up over torch bf16")
    # torch's int4 falls so far behind on long prompts that it would flatten the rest.
    least = min(1, *(row["speedup_over_bf16"] for row in rows if is_ours(row)))
    figure.axes[0].set_ylim(bottom=least / 1.5)


def _line(axes: Any, points: list[Row], style: str, colour: str, label: str) -> None:
    tokens, ratios = ([row[field] for row in points] for field in ("tokens", "speedup_over_bf16"))
    axes.plot(tokens, ratios, style, color=colour, label=label, markersize=3.5, linewidth=1.4)


def _draw_bandwidths(figure: Any, rows: list[Row], report: Report) -> None:
    names, best = list(_grouped(rows, _name)), best_read_rate(report) or 0
    dtypes = _grouped(filter(is_ours, rows), lambda row: row["dtype"])
    height = 1.5 + (0.12 + 0.07 * len(dtypes)) * len(names)
    thickness = 0.8 / len(dtypes)
    for axes, own in _panels(figure, rows, height, sharex=True, sharey=True):
        series = [("torch", _THEIRS[1], 0.0, [row for row in own if not is_ours(row)])]
        for index, dtype in enumerate(dtypes):
            bars = [row for row in own if is_ours(row) and row["dtype"] == dtype]
            offset = (index + 0.5) * thickness - 0.4
            series.append((f"{dtype} activations", _OURS[index], offset, bars))
        for label, colour, offset, bars in series:
            places = [names.index(_name(row)) + offset for row in bars]
            axes.barh(places, [r["gb_per_s"] for r in bars], thickness, color=colour, label=label)
        ceiling = f"best read rate, {best:,.0f} GB/s"
        axes.axvline(best, color="black", linestyle="--", linewidth=1, label=ceiling)
        axes.set(xlabel="weights read (GB/s)", xlim=(0, 1.04 * best), ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), names)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", alpha=0.25)


_PICTURES = (
    ("tokens", "speedup-by-tokens.svg", "Speed-up by token count", _draw_speedups),
    ("formats", "bandwidth-by-format.svg", "Bandwidth by format, one token", _draw_bandwidths),
)


def draw_pictures(report: Report, folder: Path) -> dict[str, str]:
    """Those that the report has figures for. Returns their captions, by file name."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    drawn = {}
    for kind, name, caption, draw in _PICTURES:
        if not (rows := results_of(report, kind)):
            continue
        with rc_context(_STYLE), replacing_file(folder / name) as file:
            figure = Figure(layout="constrained")
            draw(figure, rows, report)
            figure.suptitle(f"{caption}: {report['machine']['device']}", size=11, wrap=True)
            _legend(figure)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        drawn[name] = caption
    return drawn
