"""Pictures of the reports of `bench all` and `eval`. The only user of matplotlib, an extra.

Figures are made without pyplot, which would look for a display.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from .._base.files import replacing_file
from .._base.text import escaped
from .._formats.recipes import RECIPES
from .report import Report, best_read_rate, is_ours, results_of
from .tables import Row, quality_label, shape_of

# What `_literal` relies on, whatever the user's matplotlibrc says.
_TEXT: Any = {"text.parse_math": True, "text.usetex": False}
_STYLE: Any = {
    # Text stays text, and the same figures give the same bytes.
    "svg.fonttype": "none",
    "svg.hashsalt": "torch-metalq",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    **_TEXT,
}
# Told apart by the colour-blind too.
_OURS, _THEIRS = ("#0072b2", "#d55e00", "#009e73"), ("#707070", "#b8b8b8")
_DASHED_MARKS = ("s--", "^--", "D--", "x:")
# Where a label may go, best first: an offset in points, and the side of the text that lies there.
_PLACES = (((6, 2), "left"), ((6, -9), "left"), ((-6, -9), "right"), ((-6, 2), "right"))


def require_matplotlib(alternative: str = "") -> None:
    with suppress(ImportError):
        import matplotlib.backend_bases

        # The first that can put a legend outside the axes.
        if matplotlib.__version_info__[:2] >= (3, 7):
            return
    raise ValueError(
        f"--plot needs matplotlib 3.7 or later: pip install -U matplotlib{alternative}"
    )


def _literal(value: Any) -> Any:
    """A report whose strings are drawn as they read. Wrapping ignores `parse_math=False`."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return escaped(value).replace("$", r"\$") if isinstance(value, str) else value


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
PICTURE_NAMES = tuple(name for _, name, _, _ in _PICTURES)


def draw_pictures(report: Report, folder: Path) -> dict[str, str]:
    """Those that a report of `bench all` has figures for. Returns their captions by file name."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    drawn, report = {}, _literal(report)
    for kind, name, caption, draw in _PICTURES:
        if not (rows := results_of(report, kind)):
            continue
        with rc_context(_STYLE), replacing_file(folder / name) as file:
            figure = Figure(layout="constrained")
            draw(figure, rows, report)
            figure.suptitle(f"{caption}: {report['machine']['device']}", size=11, wrap=True)
            handles, labels = figure.axes[0].get_legend_handles_labels()
            columns = min(len(labels), 2 + len(figure.axes))
            figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        drawn[name] = caption
    return drawn


def check_plot_file(path: Path) -> None:
    require_matplotlib()
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell a picture's type from {path}; end it in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent} for the plot")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the plot a file's name")


def _label(axes: Any, points: Mapping[str, tuple[float, float]]) -> None:
    """Formats of about the same size lie close together, so each label looks for a free place."""
    axes.figure.draw_without_rendering()
    dots = axes.transData.transform(list(points.values()))
    taken: list[Any] = []
    for name, point in points.items():
        label = axes.annotate(name, point, (0, 0), textcoords="offset points", size=9)
        for offset, side in _PLACES:
            label.set(position=offset, horizontalalignment=side)
            box = label.get_window_extent()
            if not box.count_overlaps(taken) and not box.padded(4).count_contains(dots):
                break
        taken.append(box)


def _draw_kl_against_size(report: Row) -> Any:
    from matplotlib.figure import Figure

    points = {
        quality_label(row["format"], row["kv_bits"]): (row["bytes"] / 1e6, row["mean_kl"] or 0.0)
        for row in report["results"]
    }
    figure = Figure(figsize=(7, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for label, marker, is_recipe in (("format", "o", False), ("recipe", "s", True)):
        group = [point for name, point in points.items() if (name in RECIPES) == is_recipe]
        if group:
            sizes, divergences = zip(*group, strict=True)
            axes.scatter(sizes, divergences, marker=marker, label=label)
    # A lossless format has no place on a logarithmic axis.
    if all(divergence > 0 for _, divergence in points.values()):
        axes.set_yscale("log")
    axes.set(xlabel="size (MB)", ylabel="mean KL from the float model (nats)")
    axes.set_title(report["model"])
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    _label(axes, points)
    return figure


def plot_kl_against_size(report: Row, path: Path) -> None:
    """From the report of `eval`."""
    from matplotlib import rc_context

    with rc_context(_TEXT), replacing_file(path) as file:
        _draw_kl_against_size(_literal(report)).savefig(file, format=path.suffix[1:].lower())


def plot_quantizers(reports: Sequence[Row], path: Path) -> None:
    """From reports of scripts/compare_quantizers.py, with a panel for each model and text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    reports, texts = list(map(_literal, reports)), reports[0]["tokens"]
    names = dict.fromkeys(row["quantizer"] for report in reports for row in report["results"])
    ours, theirs = cycle((*_OURS, "#cc79a7")), zip(cycle(_THEIRS[::-1]), cycle(_DASHED_MARKS))
    looks = {name: (next(ours), "o-") if name[0] == "-" else next(theirs) for name in names}
    with rc_context(_STYLE), replacing_file(path) as file:
        figure, lines = Figure(figsize=(3.5 * len(reports), 6), layout="constrained"), {}
        columns = figure.subplots(len(texts), len(reports), sharex="col", squeeze=False).T
        for panels, report in zip(columns, reports, strict=True):
            by_quantizer = _grouped(report["results"], lambda row: str(row["quantizer"]))
            for axes, text in zip(panels, texts, strict=True):
                for name, rows in by_quantizer.items():
                    points = sorted((r["bytes"] / 1e6, r["scores"][text]["mean_kl"]) for r in rows)
                    colour, style = looks[name]
                    (lines[name],) = axes.plot(
                        *zip(*points, strict=True), style, color=colour, ms=4
                    )
                axes.set(ylabel=f"mean KL on {text} (nats)", yscale="log")
                axes.grid(alpha=0.25)
            panels[0].set_title(Path(report["model"]).name)
            panels[-1].set_xlabel("file size (MB)")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
