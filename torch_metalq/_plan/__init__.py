"""From shapes, a format and a kind of GPU to launches. A plan never depends on tensor contents."""

from .geometry import Geometry, MatVec, Tiled
from .launch import GROUP_VALUES, Kernel, Launch, Plan
from .linear import LinearProblem, choose_geometry, plan_linear
from .profiles import APPLE, NVIDIA, Profile
from .rows import RowsProblem, plan_rows
from .source import inline_includes, metal_source

__all__ = [
    "APPLE",
    "GROUP_VALUES",
    "NVIDIA",
    "Geometry",
    "Kernel",
    "Launch",
    "LinearProblem",
    "MatVec",
    "Plan",
    "Profile",
    "RowsProblem",
    "Tiled",
    "choose_geometry",
    "inline_includes",
    "metal_source",
    "plan_linear",
    "plan_rows",
]
