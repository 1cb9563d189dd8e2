"""From shapes, a format and a kind of GPU to launches. A plan never depends on tensor contents."""

from .bodies import GATES
from .cache import READ_BLOCK, AppendProblem, AttentionProblem, CacheLayout, ReadProblem
from .experts import Choices, ExpertMatrix, GroupedProblem, MoeProblem, Slots, chunk_tokens
from .geometry import PLAINEST_MAT_VEC, Geometry, MatVec, Tiled
from .joint import JointProblem
from .launch import GROUP_VALUES, LANES, Kernel, Launch, Plan
from .linear import LinearProblem, Residual, choose_geometry, plan_linear
from .planner import Problem, geometries_for, plan_for
from .profiles import APPLE, APPLE_TENSOR, NVIDIA, Profile
from .rows import RowsProblem
from .rowwise import NormKind, NormProblem, RotaryProblem, StridedRows
from .source import inline_includes, metal_source
from .waves import CombineProblem, WaveProblem

__all__ = [
    "APPLE",
    "APPLE_TENSOR",
    "GATES",
    "GROUP_VALUES",
    "LANES",
    "NVIDIA",
    "PLAINEST_MAT_VEC",
    "READ_BLOCK",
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
    "MoeProblem",
    "NormKind",
    "NormProblem",
    "Plan",
    "Problem",
    "Profile",
    "ReadProblem",
    "Residual",
    "RotaryProblem",
    "RowsProblem",
    "Slots",
    "StridedRows",
    "Tiled",
    "WaveProblem",
    "choose_geometry",
    "chunk_tokens",
    "geometries_for",
    "inline_includes",
    "metal_source",
    "plan_for",
    "plan_linear",
]
