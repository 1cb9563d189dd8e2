"""A tuned profile as JSON. docs/reference.md#stored-formats describes it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from .._base.text import dtype_name, escaped
from .._formats import find_format
from .._ops.operator import TUNED
from .._plan.problem import Matrix, Product
from .._plan.profiles import APPLE, APPLE_TENSOR, Geometry, Profile, earlier_profiles
from .candidates import TOKEN_RANGES, TokenRange, candidates_for

FORMAT_VERSION = 1
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_LARGEST_SIZE = 2**31 - 1
_MICROSECONDS = 1e6


@dataclass(frozen=True)
class Tuned:
    # None where nothing beat the planner's own choice.
    geometry: Geometry | None
    # The key of APPLE_TENSOR that was in use when it was timed.
    metal4: str | None
    # A call, at the range's most tokens.
    seconds_before: float
    seconds_after: float
    # The digest of the kernels that were timed, if they are not today's.
    other_kernels: str | None = None


TunedTable = Mapping[tuple[Product, TokenRange], Tuned]


class UnusableProfileError(ValueError):
    """The message completes "the profile is ignored, because ..."."""


def geometry_fields(geometry: Geometry) -> dict[str, Any]:
    """Those that differ from their defaults."""
    values = {f.name: getattr(geometry, f.name) for f in fields(geometry)}
    defaults = {f.name: f.default for f in fields(geometry)}
    changed = {name: value for name, value in values.items() if value != defaults[name]}
    return {"type": type(geometry).__name__} | {
        name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()
    }


def _entry(product: Product, tokens: TokenRange, tuned: Tuned) -> dict[str, Any]:
    return {
        "kind": product.kind,
        "dtype": dtype_name(product.dtype),
        "matrices": [[format.name, rows, width] for format, rows, width in product.matrices],
        "experts": product.experts,
        "top_k": product.top_k,
        "tokens": list(tokens),
        "metal4": tuned.metal4,
        "geometry": tuned.geometry and geometry_fields(tuned.geometry),
        "microseconds": [
            round(seconds * _MICROSECONDS, 3)
            for seconds in (tuned.seconds_before, tuned.seconds_after)
        ],
    } | ({} if tuned.other_kernels is None else {"kernels": tuned.other_kernels})


def format_profile(made_for: dict[str, str], table: TunedTable) -> str:
    """An entry to a line."""
    entries = ",\n".join(f"    {json.dumps(_entry(*key, tuned))}" for key, tuned in table.items())
    return (
        f'{{\n  "format_version": {FORMAT_VERSION},\n  "made_for": {json.dumps(made_for)},\n'
        f'  "entries": [\n{entries}\n  ]\n}}\n'
    )


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} is not valid")


def _size(value: Any, what: str) -> int:
    _require(type(value) is int and 0 <= value <= _LARGEST_SIZE, what)
    return int(value)


def _product(entry: dict[str, Any]) -> Product:
    kind, experts, top_k = entry["kind"], entry["experts"], entry["top_k"]
    matrices = tuple(
        Matrix(find_format(format), _size(rows, "matrix"), _size(width, "matrix"))
        for format, rows, width in entry["matrices"]
    )
    is_known = kind in TUNED and len(TUNED[kind].matrices) == len(matrices)
    _require(is_known and entry["dtype"] in _DTYPES, "kind or dtype")
    _require(all([matrix.nbytes for matrix in matrices][: 1 if kind == "qkv" else 2]), "matrix")
    routing = (_size(experts, "routing"), _size(top_k, "routing"))
    _require(all(routing) if TUNED[kind].is_routed() else not any(routing), "routing")
    return Product(kind, _DTYPES[entry["dtype"]], matrices, *routing)


def _read_entry(
    entry: Any, profile: Profile, file_kernels: Any, own_kernels: str
) -> tuple[tuple[Product, TokenRange], Tuned]:
    product, mode, stated = _product(entry), entry["metal4"], entry["geometry"]
    tokens = next((span for span in TOKEN_RANGES if list(span) == entry["tokens"]), None)
    if tokens is None:
        raise ValueError("its range of tokens is not valid")
    _require(
        mode is None or (profile.primitives == APPLE.primitives and mode in APPLE_TENSOR), "metal4"
    )
    before, after = (value / _MICROSECONDS for value in entry["microseconds"])
    _require(all(math.isfinite(value) and value > 0 for value in (before, after)), "time")
    kernels = entry.get("kernels", file_kernels)
    _require(isinstance(kernels, str), "kernels")
    other_kernels = None if kernels == own_kernels else kernels
    geometry = None
    if stated is not None:
        # The file only picks from these lists, so none of its numbers reaches a launch.
        planner = APPLE_TENSOR[mode] if mode else profile
        planners = [planner, *earlier_profiles(planner)]
        known = (each for p in planners for each in candidates_for(product, tokens, p))
        geometry = next((each for each in known if geometry_fields(each) == stated), None)
        _require(geometry, "geometry")
    return (product, tokens), Tuned(geometry, mode, before, after, other_kernels)


def _check_machine(stated: dict[str, Any], made_for: dict[str, str]) -> None:
    for fact in ("gpu", "system"):
        if (old := stated.get(fact)) != made_for[fact]:
            raise UnusableProfileError(
                f"it was made for {escaped(str(old))}, and this is {made_for[fact]}"
            )


def parse_profile(text: bytes, made_for: dict[str, str], profile: Profile) -> TunedTable:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UnusableProfileError(f"it is damaged: it is not JSON ({error})") from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if type(version) is not int or version < 1:
        raise UnusableProfileError("it is damaged: it has no format_version")
    if version > FORMAT_VERSION:
        raise UnusableProfileError(
            f"it has format_version {version}, and this torch-metalq reads up to {FORMAT_VERSION}"
        )
    if not isinstance(stored.get("made_for"), dict) or not isinstance(stored.get("entries"), list):
        raise UnusableProfileError("it is damaged: it lacks made_for or entries")
    _check_machine(stored["made_for"], made_for)
    table, digests = {}, (stored["made_for"].get("kernels"), made_for["kernels"])
    for number, entry in enumerate(stored["entries"], 1):
        try:
            key, tuned = _read_entry(entry, profile, *digests)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UnusableProfileError(f"its entry {number} is damaged: {cause}") from error
        table[key] = tuned
    return table
