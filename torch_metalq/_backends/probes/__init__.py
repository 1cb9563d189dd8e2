"""Tiny cases with known answers, for the self-test and for `torch-metalq doctor`.

The answers come from the reference decoder on the CPU, in float64. Each case crosses its kernel's
tile edges, and leaves the caller's random numbers alone.
"""

from ..._plan import (
    AppendProblem,
    AttentionProblem,
    CombineProblem,
    Geometry,
    GroupedProblem,
    JointProblem,
    LinearProblem,
    NormProblem,
    Problem,
    ReadProblem,
    RotaryProblem,
    RowsProblem,
    WaveProblem,
)
from .cache import append_probe, attention_probe, read_probe
from .cases import Probe
from .dense import joint_probe, linear_probe, norm_probe, rotary_probe, rows_probe
from .experts import grouped_probe, moe_probe
from .running import run_probe
from .waves import combine_probe, grouped_wave_probe, moe_wave_probe

__all__ = [
    "Probe",
    "append_probe",
    "attention_probe",
    "grouped_probe",
    "grouped_wave_probe",
    "joint_probe",
    "linear_probe",
    "moe_probe",
    "moe_wave_probe",
    "norm_probe",
    "probe_for",
    "read_probe",
    "rotary_probe",
    "rows_probe",
    "run_probe",
]


def _wave_probe_for(problem: WaveProblem, geometry: Geometry) -> Probe:
    first, dtypes = problem.matrices[0], (problem.dtype, problem.choices.dtype)
    if first.activation is None:
        return grouped_wave_probe(first.format, *dtypes, geometry, first.wide)
    formats, wide = zip(*((m.format, m.wide) for m in problem.matrices), strict=True)
    return moe_wave_probe(formats, *dtypes, first.activation, geometry, wide)


def probe_for(problem: Problem, geometry: Geometry | None) -> Probe:
    """A case that, under `geometry`, runs the same kernels as `problem`."""
    if isinstance(problem, RowsProblem):
        return rows_probe(problem.format, problem.dtype, problem.id_dtype, problem.wide)
    if isinstance(problem, NormProblem):
        return norm_probe(problem.dtype, problem.kind, problem.x.width, problem.wide)
    if isinstance(problem, RotaryProblem):
        return rotary_probe(problem.dtype)
    if isinstance(problem, AppendProblem):
        return append_probe(problem.cache, problem.dtype)
    if isinstance(problem, AttentionProblem):
        return attention_probe(problem.cache, problem.dtype, problem.group)
    if isinstance(problem, ReadProblem):
        return read_probe(problem.size, problem.has_table)
    if isinstance(problem, CombineProblem):
        return combine_probe(problem.dtype, problem.choices.dtype, problem.weight_dtype)
    assert geometry is not None
    if isinstance(problem, WaveProblem):
        return _wave_probe_for(problem, geometry)
    if isinstance(problem, JointProblem):
        parts = problem.parts
        return joint_probe(
            *([part.format for part in parts], parts[0].dtype, geometry),
            *(problem.activation, problem.norm, parts[0].wide),
            empty=[i for i, part in enumerate(parts) if part.rows == 0],
        )
    if isinstance(problem, LinearProblem):
        return linear_probe(
            problem.format, problem.dtype, geometry, problem.wide, bool(problem.residual)
        )
    if isinstance(problem, GroupedProblem):
        matrix, id_dtype = problem.matrix, problem.choices.dtype
        return grouped_probe(matrix.format, problem.dtype, id_dtype, geometry, matrix.wide)
    first, second = problem.gate_up, problem.down
    assert first.activation is not None
    dtypes = (problem.dtype, problem.choices.dtype, problem.weight_dtype)
    formats, wide = (first.format, second.format), (first.wide, second.wide)
    return moe_probe(formats, dtypes, first.activation, geometry, wide)
