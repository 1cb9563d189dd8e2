"""A picture of KL against size. The only user of matplotlib, which is optional."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._formats.recipes import RECIPES

# Where a label may go, best first: an offset in points, and the side of the text that lies there.
_PLACES = (((6, 2), "left"), ((6, -9), "left"), ((-6, -9), "right"), ((-6, 2), "right"))


def check_plot_file(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install -U matplotlib") from None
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


def plot_kl_against_size(path: Path, title: str, points: Mapping[str, tuple[int, float]]) -> None:
    """`points` has the bytes and the mean KL of each format or recipe."""
    # Not pyplot, which would look for a display.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for label, marker, is_recipe in (("format", "o", False), ("recipe", "s", True)):
        group = [point for name, point in points.items() if (name in RECIPES) == is_recipe]
        if group:
            sizes, divergences = zip(*group, strict=True)
            axes.scatter([size / 1e6 for size in sizes], divergences, marker=marker, label=label)
    # A lossless format has no place on a logarithmic axis.
    if all(divergence > 0 for _, divergence in points.values()):
        axes.set_yscale("log")
    axes.set(xlabel="size (MB)", ylabel="mean KL from the float model (nats)")
    axes.set_title(title, parse_math=False)
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    _label(axes, {name: (size / 1e6, kl) for name, (size, kl) in points.items()})
    figure.savefig(path)
