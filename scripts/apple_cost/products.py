"""The kernels that the Apple profile plans for a product, and the work in a turn of their loops."""

import re
from typing import NamedTuple

import torch

from torch_metalq import Format
from torch_metalq._base.settings import source_dir
from torch_metalq._ops.dense import Linear, TransposedLinear
from torch_metalq._ops.grouped import GroupedLinear, TransposedGrouped
from torch_metalq._ops.operator import Operator
from torch_metalq._plan.bodies import tile_depth, tile_element
from torch_metalq._plan.launch import RUN_VALUES, Kernel, divide_up
from torch_metalq._plan.profiles import APPLE, Geometry, Tiled

LAYERS: dict[str, type[Operator]] = {
    "dense": Linear,
    "expert": GroupedLinear,
    "dense gradient": TransposedLinear,
    "expert gradient": TransposedGrouped,
}
TOKENS = (1, 4, 8, 16, 512)


class PlannedProduct(NamedTuple):
    layer: str
    format: Format
    dtype: torch.dtype
    tokens: int
    kernel: Kernel
    geometry: Geometry
    # How many times each weight is read and decoded.
    passes: int

    @property
    def weights_per_turn(self) -> int:
        """Those that one thread takes in one turn of the loop over K."""
        format, geometry = self.format, self.geometry
        if isinstance(geometry, Tiled):
            depth = tile_depth(geometry, tile_element(geometry, format, self.dtype, APPLE))
            return geometry.rows * depth // geometry.threads
        is_decoded = "DecodedProduct" in self.kernel.instance
        return geometry.rows * (geometry.runs if is_decoded else _slice_runs(format)) * RUN_VALUES


def _slice_runs(format: Format) -> int:
    """Only its shader knows them. See shaders/slice.h."""
    header = source_dir("shaders") / "formats" / format._header
    shapes = re.findall(r"using Slice = SliceShape<(\d+)(?:, (\d+))?", header.read_text("ascii"))
    if len(shapes) != 1:
        raise ValueError(f"{header} should give one SliceShape in numbers, but gives {len(shapes)}")
    span, parts = shapes[0]
    return int(span) * int(parts or 1)


def plan_product(layer: str, format: Format, dtype: torch.dtype, tokens: int) -> PlannedProduct:
    """For an operator's typical matrix. The tokens choose their experts evenly."""
    operator = LAYERS[layer]
    product = operator.typical_product(format, dtype)
    problem = operator.typical(product, tokens)
    geometry = problem.geometries(APPLE)[0]
    # The others sort tokens or merge sums, and read no weights.
    (kernel,) = (each for each in problem.plan(APPLE, geometry).kernels if each.headers)
    served = divide_up(tokens * product.top_k, product.experts) if product.experts else tokens
    passes = divide_up(served, geometry.tokens)
    return PlannedProduct(layer, format, dtype, tokens, kernel, geometry, passes)
