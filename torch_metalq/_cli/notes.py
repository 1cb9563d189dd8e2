"""What a user should hear about a packed model without asking for the whole report."""

from .._nn import QuantizationReport
from .._nn.survey import ROUTER_OBSTACLE


def packing_notes(report: QuantizationReport) -> list[str]:
    # Routers are meant to stay in float.
    left = sum(layer.skipped not in (None, ROUTER_OBSTACLE) for layer in report.layers)
    narrow = sum(layer.instead_of is not None for layer in report.layers)
    counts = {"left in float": left, "in another format, to fit the width": narrow}
    return [
        f"{count} {'matrix' if count == 1 else 'matrices'} {what}"
        for what, count in counts.items()
        if count
    ]
