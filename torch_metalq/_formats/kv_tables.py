"""The two tables of the packed key-value cache: a rotation, and the levels of a 4-bit code."""

import math
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

LEVELS = 16
# Hadamard's matrices are built for these sizes. Beyond them, a dense one is too slow to apply.
HEAD_SIZES = (*range(16, 257, 16), 512)

_CPU = torch.device("cpu")
_LLOYD_STEPS = 1000


def check_head_size(size: int) -> None:
    if size not in HEAD_SIZES:
        raise ValueError(
            "the packed cache needs a head size that is a multiple of 16, up to 256, or is 512; "
            f"got {size}"
        )


@cache
def _positive_levels() -> tuple[float, ...]:
    """Lloyd's iteration: each level moves to the mean of the values that are nearest to it."""
    levels = [(i + 0.5) / 3 for i in range(LEVELS // 2)]
    for _ in range(_LLOYD_STEPS):
        edges = [0.0, *((a + b) / 2 for a, b in pairwise(levels)), math.inf]
        levels = [
            (math.exp(-a * a / 2) - math.exp(-b * b / 2))
            / (math.sqrt(math.pi / 2) * (math.erfc(a / math.sqrt(2)) - math.erfc(b / math.sqrt(2))))
            for a, b in pairwise(edges)
        ]
    return tuple(levels)


def gaussian_centroids() -> Tensor:
    """The 16 levels, rising, that give a standard normal value the least squared error."""
    positive = torch.tensor(_positive_levels(), dtype=torch.float32, device=_CPU)
    return torch.cat([-positive.flip(0), positive])


def _matrix(rows: list[list[int]]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float32, device=_CPU)


def _is_odd_prime(number: int) -> bool:
    return number > 2 and all(number % factor for factor in range(2, number))


def _conference_matrix(prime: int) -> Tensor:
    squares = {i * i % prime for i in range(1, prime)}
    signs = [0, *(1 if i in squares else -1 for i in range(1, prime))]
    rows = [[signs[-1], *(signs[j - i] for j in range(prime))] for i in range(prime)]
    return _matrix([[0, *[1] * prime], *rows])


def _hadamard(size: int) -> Tensor:
    """By Sylvester's doubling, from one of Paley's two constructions if the size needs it."""
    double = _matrix([[1, 1], [1, -1]])
    if size == 2:
        return double
    if size.bit_count() > 1 and _is_odd_prime(size - 1):
        return _conference_matrix(size - 1) + torch.eye(size, dtype=torch.float32, device=_CPU)
    if size == 4 or size % 8 == 0:
        return torch.kron(double, _hadamard(size // 2))
    conference = _conference_matrix(size // 2 - 1)
    return torch.kron(conference, double) + torch.kron(
        1 - conference.abs(), _matrix([[1, -1], [-1, -1]])
    )


def hadamard_rotation(size: int, seed: int = 0) -> Tensor:
    """`[2, size, size]`. `x @ rotation[0]` flips signs and mixes; `rotation[1]` undoes it."""
    check_head_size(size)
    generator = torch.Generator(_CPU).manual_seed(seed)
    signs = 2 * torch.randint(2, (size, 1), generator=generator, device=_CPU) - 1
    forward = signs * _hadamard(size) / math.sqrt(size)
    return torch.stack([forward, forward.T])
