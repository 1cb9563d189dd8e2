"""One door to the planner, for every kind of problem."""

from .cache import (
    AppendProblem,
    AttentionProblem,
    ReadProblem,
    plan_append,
    plan_attention,
    plan_read,
)
from .experts import ExpertsProblem, expert_geometries, plan_experts
from .geometry import Geometry
from .joint import JointProblem, joint_geometries, plan_joint
from .launch import Plan
from .linear import LinearProblem, linear_geometries, plan_linear
from .products import ProductProblem
from .profiles import Profile
from .rows import RowsProblem, plan_rows
from .rowwise import NormProblem, RotaryProblem, plan_norm, plan_rotary
from .waves import CombineProblem, WaveProblem, plan_combine, plan_wave, wave_geometries

Problem = (
    LinearProblem
    | JointProblem
    | ExpertsProblem
    | WaveProblem
    | CombineProblem
    | RowsProblem
    | NormProblem
    | RotaryProblem
    | AppendProblem
    | AttentionProblem
    | ReadProblem
)


def plan_for(problem: Problem, profile: Profile, geometry: Geometry | None = None) -> Plan:
    """Plan with the given geometry, or with the one that suits the problem."""
    if isinstance(problem, LinearProblem):
        return plan_linear(problem, profile, geometry)
    if isinstance(problem, ExpertsProblem):
        return plan_experts(problem, profile, geometry)
    if isinstance(problem, JointProblem):
        return plan_joint(problem, profile, geometry)
    if isinstance(problem, WaveProblem):
        return plan_wave(problem, profile, geometry)
    if isinstance(problem, CombineProblem):
        return plan_combine(problem)
    if isinstance(problem, NormProblem):
        return plan_norm(problem)
    if isinstance(problem, RotaryProblem):
        return plan_rotary(problem)
    if isinstance(problem, AppendProblem):
        return plan_append(problem)
    if isinstance(problem, AttentionProblem):
        return plan_attention(problem, profile.attention)
    if isinstance(problem, ReadProblem):
        return plan_read(problem)
    return plan_rows(problem)


def _ranked(problem: ProductProblem | WaveProblem, profile: Profile) -> list[Geometry]:
    if isinstance(problem, LinearProblem):
        return linear_geometries(problem, profile)
    if isinstance(problem, JointProblem):
        return joint_geometries(problem, profile)
    if isinstance(problem, WaveProblem):
        return wave_geometries(problem, profile)
    return expert_geometries(problem, profile)


def own_geometry(problem: ProductProblem | WaveProblem, profile: Profile) -> Geometry:
    """The one that suits a problem with at least one launch."""
    return _ranked(problem, profile)[0]


def geometries_for(problem: Problem, profile: Profile) -> list[Geometry | None]:
    """The one that suits the problem, then those to try if a GPU gets its kernels wrong."""
    if isinstance(problem, ProductProblem | WaveProblem) and plan_for(problem, profile).launches:
        return list(dict.fromkeys(_ranked(problem, profile)))
    return [None]
