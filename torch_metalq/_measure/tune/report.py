"""Before and after, for people to read."""

from collections.abc import Sequence

from ..._base.text import format_table
from ..._device.candidates import TOKEN_RANGES
from ..._device.tuned_file import Tuned, TunedTable, geometry_fields
from ..._plan.problem import Product
from ..._plan.profiles import Geometry, MatVec, Profile
from .agenda import Demand, ranges_of


def describe_product(product: Product) -> str:
    matrices = [matrix for matrix in product.matrices if matrix.rows]
    formats = "/".join(dict.fromkeys(matrix.format.name for matrix in matrices))
    if product.kind == "moe":
        sizes = " ".join(f"{matrix.rows}x{matrix.width}" for matrix in matrices)
    else:
        sizes = f"{'+'.join(str(matrix.rows) for matrix in matrices)}x{matrices[0].width}"
    routing = f", {product.top_k} of {product.experts}" if product.experts else ""
    return f"{product.kind} {formats} {sizes}{routing}"


def _describe_geometry(geometry: Geometry) -> str:
    stated = geometry_fields(geometry)
    if "simd_rows" in stated:
        sizes = ("{tokens}x{rows}x{depth}", "by {simd_tokens}x{simd_rows}")
        words = [" ".join((stated.get("units", "tile"), *sizes)).format(**stated)]
    elif isinstance(geometry, MatVec):
        words = ["mat-vec {tokens}x{rows}, simdgroups {simdgroups}".format(**stated)]
    else:
        words = [stated["type"]]
    if each := stated.get("each_splits"):
        stated["splits"] = "/".join(map(str, each))
    words += [f"{name} {stated[name]}" for name in ("sharers", "splits", "runs") if name in stated]
    return ", ".join(words)


def _figures(before: float, after: float) -> tuple[str, str, str]:
    unit, size = ("ms", 1e-3) if before >= 1e-3 else ("us", 1e-6)
    return f"{before / size:.2f} {unit}", f"{after / size:.2f} {unit}", f"{before / after:.2f}x"


def describe_winners(table: TunedTable) -> str:
    rows = [
        (
            *(describe_product(product), str(tokens)),
            *_figures(tuned.seconds_before, tuned.seconds_after),
            _describe_geometry(tuned.geometry),
        )
        for (product, tokens), tuned in sorted(table.items(), key=lambda item: item[0][1])
        if tuned.geometry
    ]
    header = ("product", "tokens", "before", "after", "speed-up", "geometry")
    return format_table([header, *rows], "<>>>><") if rows else ""


def describe_model(demands: Sequence[Demand], profile: Profile, table: TunedTable) -> str:
    """The fused model's products in one forward pass, as far as they have been timed."""
    rows = []
    for tokens in TOKEN_RANGES:
        wanted = [d for d in demands if d.role != "unfused" and tokens in ranges_of(d, profile)]
        timed: list[tuple[int, Tuned]] = [
            (d.calls, table[d.product, tokens]) for d in wanted if (d.product, tokens) in table
        ]
        if timed:
            before = sum(calls * tuned.seconds_before for calls, tuned in timed)
            after = sum(calls * tuned.seconds_after for calls, tuned in timed)
            share = f"{len(timed)} of {len(wanted)}"
            rows.append((str(tokens.most), share, *_figures(before, after)))
    header = ("tokens", "products timed", "before", "after", "speed-up")
    return format_table([header, *rows], ">>>>>") if rows else "none was timed"
