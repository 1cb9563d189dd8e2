"""A picture of KL against size. The only user of matplotlib, which is optional."""

from collections.abc import Mapping
from pathlib import Path

from .._formats.recipes import RECIPES


def check_plot_file(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install 'torch-metalq[plot]'") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell a picture's type from {path}; end it in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent} for the plot")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give the plot a file's name")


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
    for name, (size, divergence) in points.items():
        axes.annotate(name, (size / 1e6, divergence), (5, 4), textcoords="offset points", size=9)
    # A lossless format has no place on a logarithmic axis.
    if all(divergence > 0 for _, divergence in points.values()):
        axes.set_yscale("log")
    axes.set(xlabel="size (MB)", ylabel="mean KL from the float model (nats)")
    axes.set_title(title, parse_math=False)
    axes.margins(0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
