"""What `quantize_model` did to each matrix."""

from dataclasses import dataclass

from .._base.text import format_bytes, format_table


@dataclass(frozen=True)
class LayerReport:
    """One matrix. A tied one has a single entry, under its first name."""

    name: str
    shape: tuple[int, ...]
    # None where the matrix is still in float.
    format: str | None
    bytes_before: int
    bytes_after: int
    # Why this call left it alone.
    skipped: str | None = None
    tied: tuple[str, ...] = ()
    # The format that was asked for, where the width does not fill its blocks.
    instead_of: str | None = None


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The totals count every parameter of the model once, norms and biases too."""

    layers: tuple[LayerReport, ...]
    bytes_before: int
    bytes_after: int

    def summary(self) -> str:
        packed = sum(layer.format is not None for layer in self.layers)
        narrow = sum(layer.instead_of is not None for layer in self.layers)
        note = f" ({narrow} in another format, to fit their width)" if narrow else ""
        return (
            f"{packed} of {len(self.layers)} matrices packed{note}: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        )

    def __repr__(self) -> str:
        table = [("layer", "shape", "format", "before", "after", "note")]
        for layer in self.layers:
            notes = [f"tied to {', '.join(layer.tied)}"] if layer.tied else []
            notes += [f"skipped: {layer.skipped}"] if layer.skipped else []
            if layer.instead_of:
                notes.append(f"its width does not fill {layer.instead_of}'s blocks")
            table.append(
                (
                    layer.name or "(the model)",
                    " x ".join(map(str, layer.shape)),
                    layer.format or "float",
                    format_bytes(layer.bytes_before),
                    format_bytes(layer.bytes_after),
                    "; ".join(notes),
                )
            )
        return f"{format_table(table, '<><>><')}\n{self.summary()}"
