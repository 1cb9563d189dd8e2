"""From shapes, a format and a kind of GPU to launches. A plan never depends on tensor contents."""

from .bodies import GATES
from .cache import READ_BLOCK, AppendProblem, AttentionProblem, CacheLayout, ReadProblem
from .candidates import TOKEN_RANGES, TokenRange, candidates_for
from .experts import Choices, ExpertMatrix, GroupedProblem, MoeProblem, Slots, chunk_tokens
from .geometry import PLAINEST_MAT_VEC, Geometry, MatVec, Tiled
from .joint import JointProblem
from .launch import GROUP_VALUES, LANES, Kernel, Launch, Plan
from .linear import LinearProblem, Residual, choose_geometry, plan_linear
from .planner import Problem, geometries_for, own_geometry, plan_for
from .products import (
    KINDS,
    TYPICAL_ACTIVATION,
    TYPICAL_NORM,
    Matrix,
    Product,
    ProductProblem,
    problem_of,
)
from .profiles import APPLE, APPLE_TENSOR, HOPPER, NVIDIA, Profile
from .rows import RowsProblem
from .rowwise import NormKind, NormProblem, RotaryProblem, StridedRows
from .source import inline_includes, metal_source
from .tuned import Tuned, TunedTable, find_tuned
from .vendor import vendor_serves
from .waves import CombineProblem, WaveProblem

__all__ = [
    "APPLE",
    "APPLE_TENSOR",
    "GATES",
    "GROUP_VALUES",
    "HOPPER",
    "KINDS",
    "LANES",
    "NVIDIA",
    "PLAINEST_MAT_VEC",
    "READ_BLOCK",
    "TOKEN_RANGES",
    "TYPICAL_ACTIVATION",
    "TYPICAL_NORM",
    "AppendProblem",
    "AttentionProblem",
    "CacheLayout",
    "Choices",
    "CombineProblem",
    "ExpertMatrix",
    "Geometry",
    "GroupedProblem",
    "JointProblem",
    "Kernel",
    "Launch",
    "LinearProblem",
    "MatVec",
    "Matrix",
    "MoeProblem",
    "NormKind",
    "NormProblem",
    "Plan",
    "Problem",
    "Product",
    "ProductProblem",
    "Profile",
    "ReadProblem",
    "Residual",
    "RotaryProblem",
    "RowsProblem",
    "Slots",
    "StridedRows",
    "Tiled",
    "TokenRange",
    "Tuned",
    "TunedTable",
    "WaveProblem",
    "candidates_for",
    "choose_geometry",
    "chunk_tokens",
    "find_tuned",
    "geometries_for",
    "inline_includes",
    "metal_source",
    "own_geometry",
    "plan_for",
    "plan_linear",
    "problem_of",
    "vendor_serves",
]
