"""Encodes a matrix with error feedback, the method of GPTQ (Frantar et al., 2022).

A row `w` becomes the `q` that makes `(q - w) H (q - w)` small, where the Hessian `H` is the mean
outer product of the matrix's inputs. Columns are rounded in turn, and those still to come move to
make up for each error. The encoders do that within a span of columns, and torch between spans.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .decoding import decode
from .encoding import encode, native_encoder, run_encoder
from .table import Format

# kMostColumns and kTurn of csrc/encoders/feedback.h.
_SPAN, _TURN = 256, 32
_CHUNK_VALUES = 1 << 23
_SAMPLED_ROWS = 32
# Coupled rows take their turns in this many groups. More gain little, and leave threads idle.
_ROW_GROUPS = 8


def _turns(importance: Tensor, format: Format) -> Tensor:
    """The columns in their order. The important go first, while most are left to make up for them.

    A block stays together, so that its scales are fitted to the values that it has by then.
    """
    unit = _TURN if format.block_size == _SPAN else format.block_size
    sums = importance.view(-1, format.block_size // unit, unit).sum(2)
    blocks = sums.sum(1).argsort(descending=True, stable=True)
    runs = blocks[:, None] * sums.shape[1] + sums[blocks].argsort(descending=True, stable=True)
    return (runs.view(-1, 1) * unit + torch.arange(unit, device="cpu")).flatten()


@dataclass(frozen=True)
class _Span:
    columns: slice
    # The inverse of the factor's diagonal block, transposed.
    solver: Tensor
    # These three are on the host, for the encoders.
    importance: Tensor
    shares: Tensor
    places: Tensor

    @classmethod
    def of(cls, factor: Tensor, order: Tensor, start: int) -> "_Span":
        columns = slice(start, start + _SPAN)
        block = factor[columns, columns].cpu()
        identity = torch.eye(len(block), dtype=block.dtype, device="cpu")
        inverse = torch.linalg.solve_triangular(block, identity, upper=True)
        shares = (inverse * block.diagonal()[:, None]).contiguous()
        places = (order[columns][::_TURN] % _SPAN // _TURN).int()
        return cls(columns, inverse.T.to(factor.device), block.diagonal() ** 2, shares, places)


def _solving_device(device: torch.device) -> torch.device:
    # A Mac's own LAPACK runs on the CPU's matrix units, in the same memory.
    return device if device.type == "cuda" else torch.device("cpu")


def _upper_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """R, where R @ R.T is the Hessian in that order. Its diagonal alone, if it is singular."""
    backwards = order.flip(0).to(hessian.device)
    ordered = hessian[backwards[:, None], backwards].to(_solving_device(hessian.device))
    lower, failure = torch.linalg.cholesky_ex(ordered)
    if failure.item():
        diagonal = ordered.diagonal()
        least = (1e-10 * diagonal.max()).clamp(min=torch.finfo(diagonal.dtype).tiny)
        lower = diagonal.maximum(least).sqrt().diag()
    del ordered
    factor: Tensor = lower.flip(0, 1)
    return factor


def uncompensated(hessian: Tensor) -> Tensor:
    """What an error in each column costs once later ones have made up for it. On the host."""
    order = hessian.diagonal().cpu().argsort(descending=True, stable=True)
    return _upper_factor(hessian, order).diagonal().cpu().square()[order.argsort()]


class FeedbackEncoder:
    """For any matrices that share an input. It works on the device of `hessian`, float32 `[K, K]`.

    If that input is `x` where the float model has `x + d`, `drift` is the mean of `outer(x, d)`.
    The rows then also move to bring their outputs back towards the float model's.
    """

    def __init__(self, format: Format, hessian: Tensor, drift: Tensor | None = None) -> None:
        self._format, self._device, self._drift = format, hessian.device, drift
        self._native = native_encoder(format)
        if self._native is None:
            return
        order = _turns(hessian.diagonal().cpu().contiguous(), format)
        self._order = order.to(self._device)
        self._blocks = (order[:: format.block_size] // format.block_size).argsort()
        self._solvable = _upper_factor(hessian, order)
        self._factor = self._solvable.to(self._device)
        self._spans = [_Span.of(self._factor, order, at) for at in range(0, len(order), _SPAN)]

    def encode(self, weight: Tensor, decoded: Tensor | None = None, gain: float = 1.0) -> Tensor:
        """Pack `gain` times `[rows, K]`, onto the host. `decoded` gets what the bytes stand for."""
        format, width = self._format, weight.shape[1]
        if self._native is None:
            packed = encode(weight, format).cpu()
            if decoded is not None:
                decoded.copy_(decode(packed, format))
            return packed
        packed = torch.empty(len(weight), format.row_bytes(width), dtype=torch.uint8, device="cpu")
        step = max(1024, _CHUNK_VALUES // width)
        for start in range(0, len(weight), step):
            rows = weight[start : start + step].detach().to(self._device).float() * gain
            columns = self._round(self._native, rows, self._drift, packed[start : start + step])
            if decoded is not None:
                decoded[start : start + step] = columns[self._order.argsort()].T
        return packed

    def encode_coupled(
        self, weight: Tensor, coupling: Tensor, decoded: Tensor | None = None, gain: float = 1.0
    ) -> Tensor:
        """The same, where errors `e` in the outputs cost `e @ coupling @ e`.

        Then later rows also move to make up for earlier ones, as in YAQA (Tseng et al., 2025).
        """
        order = coupling.diagonal().cpu().argsort(descending=True, stable=True)
        factor = _upper_factor(coupling, order)
        wanted = weight[order.to(weight.device)].detach().to(factor.device).float() * gain
        rounded, parts, step = torch.empty_like(wanted), [], -(-len(order) // _ROW_GROUPS)
        for start in range(0, len(order), step):
            done, own = slice(start), slice(start, start + step)
            debts = factor[done, own].T @ (wanted[done] - rounded[done])
            moves = torch.linalg.solve_triangular(factor[own, own].T, debts, upper=False)
            parts.append(self.encode(wanted[own] + moves, rounded[own]))
        if decoded is not None:
            decoded.copy_(rounded[order.argsort().to(factor.device)])
        return torch.cat(parts)[order.argsort()]

    def unshrinking_gain(self, weight: Tensor) -> float:
        """Rounding for the least error shrinks the outputs, by about that error's share of them.

        Over a model's layers noise averages out, but shrinking adds up.
        """
        if self._native is None:
            return 1.0
        sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].detach().to(self._device).float()
        size = len(sample), self._format.row_bytes(sample.shape[1])
        packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        columns = self._round(self._native, sample, None, packed)
        exact, rounded = sample[:, self._order] @ self._factor, columns.T @ self._factor
        gain = float(exact.square().sum() / (exact * rounded).sum())
        # Otherwise the sample is all zeros, or too small for the format to hold.
        return gain if 1 < gain < 2 else 1.0

    def _first_debts(self, rows: Tensor, drift: Tensor | None) -> Tensor:
        if drift is None:
            return rows.new_zeros(rows.T.shape)
        pull = (drift @ rows.T)[self._order].to(self._solvable.device)
        debts: Tensor = torch.linalg.solve_triangular(self._solvable, pull, upper=True)
        return debts.contiguous().to(self._device)

    def _round(
        self, native: Callable[..., bool], rows: Tensor, drift: Tensor | None, packed: Tensor
    ) -> Tensor:
        """Fills `packed`, and returns its values as `[K, rows]`, with the columns in turn."""
        format = self._format
        # The loss is the squared length of R.T @ (w - q) plus the first debts. Each span adds its
        # part of that product to the debts of the later ones.
        debts = self._first_debts(rows, drift)
        columns = rows.T[self._order].contiguous()
        parts = []
        for span in self._spans:
            own, later = columns[span.columns], slice(span.columns.stop, None)
            values = torch.addmm(own, span.solver, debts[span.columns]).cpu().contiguous()
            parts.append(packed.new_empty(len(rows), format.row_bytes(len(own))))
            feedback = (span.shares, span.places, values)
            run_encoder(native, format, values, span.importance, parts[-1], feedback)
            rounded = values.to(self._device)
            if span is not self._spans[-1]:
                debts[later].addmm_(self._factor[span.columns, later].T, own - rounded)
            own.copy_(rounded)
        blocks = torch.cat(parts, dim=1).view(len(rows), -1, format.block_bytes)
        packed.copy_(blocks[:, self._blocks].flatten(1))
        return columns
