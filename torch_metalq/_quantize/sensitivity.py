"""Measures what each format of each matrix would add to a float model's KL on some text.

To second order, an error `d` in one row adds `G * (d H d) / 2`. `H` is the Hessian of the matrix's
inputs. `G` is the mean squared gradient at that row's output, for next tokens that are drawn from
the model's own predictions. One pass gives each of the two.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from statistics import geometric_mean, median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm

from .._formats import Format, check_encodable, decode, encode
from .._formats.feedback import FeedbackEncoder, uncompensated
from .._nn.float_experts import FloatExperts
from .calibration import evaluating, run_window
from .layerwise import visit_layers
from .lockstep import wrapping_forward
from .moments import Moments
from .pieces import Piece, float_rows, routing_of
from .plan import quiet_plan
from .sizing import Damages, candidates
from .survey import Matrix, find_matrices
from .unread import weights_at_hand

# A backward pass holds one window's activations.
_MOST_WINDOWS, _MOST_TOKENS = 16, 256
_SAMPLED_ROWS, _SAMPLED_COLUMNS, _SAMPLED_EXPERTS = 32, 64, 8


class _Gradients:
    """Sums of squares over the tokens."""

    def __init__(self) -> None:
        # `[rows]`, or `[experts, rows]`.
        self.at_outputs: dict[Matrix, Tensor] = {}
        # `[K]`, for the rows that are looked up in a table.
        self.at_lookups: dict[Matrix, Tensor] = {}
        self.ids: dict[Matrix, list[Tensor]] = defaultdict(list)

    def scale(self) -> float:
        """The geometric mean over the matrices, so that none of them decides it."""
        totals = (float(squares.sum()) for squares in self.at_outputs.values())
        return geometric_mean([total for total in totals if 0 < total < math.inf] or [1])

    def take(self, other: "_Gradients", weight: float) -> None:
        """Leaves it without sums."""
        for own, others in (self.at_outputs, other.at_outputs), (self.at_lookups, other.at_lookups):
            own.update({m: weight * squares + own.get(m, 0) for m, squares in others.items()})
            others.clear()

    def add_lookup(self, matrix: Matrix, gradient: Tensor) -> None:
        squares = gradient.flatten(0, -2).float().square().sum(0).cpu()
        self.at_lookups[matrix] = squares + self.at_lookups.get(matrix, 0)

    def add_product(self, matrix: Matrix, call: Any, gradient: Tensor) -> None:
        """The errors of like tokens add up, above all in the values that attention averages.

        So this squares the gradient of the weight, in some columns, on inputs of variance 1.
        Their mean is taken out, as error feedback takes it out.
        """
        x, gradient = call[0].detach().flatten(0, -2), gradient.flatten(0, -2).float()
        x = x[:, :: max(1, x.shape[1] // _SAMPLED_COLUMNS)].float()
        x = F.normalize(x - x.mean(0), dim=0) * len(x) ** 0.5
        squares = (gradient.T @ x).square().mean(1).cpu()
        self.at_outputs[matrix] = squares + self.at_outputs.get(matrix, 0)

    def add_experts(
        self, experts: FloatExperts, pair: Sequence[Matrix], call: Any, gradient: Tensor
    ) -> None:
        """Each square is times that of its input, since the two are large at the same tokens.

        No hook reaches the first projection's output, so that is computed here.
        """
        x, gradient = call[0].detach().flatten(0, -2), gradient.flatten(0, -2).float()
        routing = routing_of(experts, [call]).detach()
        # The first token's can dwarf all others, but error feedback removes most of its error.
        routing[0] = 0
        ups, downs = map(float_rows, pair)
        squares = [torch.zeros(matrix.shape[:2], device="cpu") for matrix in pair]
        for expert in routing.any(dim=0).nonzero()[:, 0].tolist():
            chosen = routing[:, expert].nonzero()[:, 0]
            at_down = gradient[chosen.to(x.device)] * routing[chosen, expert, None].to(x.device)
            up, down = (stack[expert].to(x.device).float() for stack in (ups, downs))
            own = x[chosen.to(x.device)].float()
            projected = experts.projected(own, up, expert).requires_grad_()
            with torch.enable_grad():
                inner = experts.activated(projected)
                (at_up,) = torch.autograd.grad(inner, projected, at_down @ down)
            for sums, inputs, each in zip(squares, (own, inner), (at_up, at_down), strict=True):
                sums[expert] = (inputs.detach().square().mean(1) @ each.square()).cpu()
        for matrix, sums in zip(pair, squares, strict=True):
            self.at_outputs[matrix] = sums + self.at_outputs.get(matrix, 0)


def _watched(
    module: nn.Module,
    note: Callable[[Any, Tensor], None],
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        with weights_at_hand(module):
            return forward(*args, **kwargs)

    # Or the backward pass would keep every weight that was read.
    output = checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
    if isinstance(output, Tensor) and output.requires_grad:
        call = signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
        output.register_hook(partial(note, call))
    return output


def _watch(model: nn.Module, found: _Gradients, starts: list[Tensor], stack: ExitStack) -> None:
    """`starts` gets the outputs of the tables, which is where a backward pass ends."""

    def look_up(matrix: Matrix, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        found.ids[matrix].append(args[0].flatten().cpu())
        starts.append(output.detach().requires_grad_())
        starts[-1].register_hook(partial(found.add_lookup, matrix))
        return starts[-1].clone()

    notes: dict[nn.Module, Callable[[Any, Tensor], None]] = {}
    by_place = {(u.module, u.parameter_name): m for m in find_matrices(model) for u in m.uses}
    for (module, name), matrix in by_place.items():
        if isinstance(module, nn.Embedding):
            stack.enter_context(module.register_forward_hook(partial(look_up, matrix)))
        elif experts := matrix.experts:
            pair = [by_place[module, each] for each in experts.names]
            notes[module] = partial(found.add_experts, experts, pair)
        elif name == "weight" and matrix.takes_activations:
            notes[module] = partial(found.add_product, matrix)
    for module, note in notes.items():
        stack.enter_context(wrapping_forward(module, partial(_watched, module, note)))


def _drawn_loss(logits: Tensor, generator: torch.Generator) -> Tensor:
    logits = logits.flatten(0, -2).float()
    draws = torch.rand(len(logits), 1, generator=generator, device="cpu").to(logits.device)
    below = logits.detach().softmax(-1).cumsum(-1) < draws
    return F.cross_entropy(logits, below.sum(-1).clamp(max=logits.shape[1] - 1), reduction="sum")


def _gradients(model: nn.Module, windows: Tensor, progress: bool) -> _Gradients:
    """Windows count alike. One passage can be ten times as sensitive, and in layers of its own."""
    found, total, scales, starts = _Gradients(), _Gradients(), list[float](), list[Tensor]()
    generator, device = torch.Generator().manual_seed(0), next(model.parameters()).device
    with ExitStack() as stack, evaluating(model), torch.enable_grad():
        _watch(model, found, starts, stack)
        for ids in tqdm(windows, "Measuring sensitivity", unit=" windows", disable=not progress):
            starts.clear()
            logits = getattr(run_window(model, ids[None].to(device)), "logits", None)
            if logits is None or not starts:
                raise ValueError(
                    f"with calibration, `size` needs a model from tokens to logits, and "
                    f"{type(model).__name__} is not one; give a format, or no calibration"
                )
            torch.autograd.grad(_drawn_loss(logits, generator), starts, allow_unused=True)
            scales.append(found.scale())
            total.take(found, 1 / scales[-1])
    found.take(total, median(scales))
    return found


def _errors(rows: Tensor, weights: Tensor, formats: Sequence[Format]) -> Tensor:
    """`[formats, rows]`: the squared error of rounding them, with a weight for each column."""
    if not weights.any():
        return rows.new_zeros(len(formats), len(rows))
    rounded = (decode(encode(rows, format, weights), format) for format in formats)
    return torch.stack([(each - rows).square() @ weights for each in rounded])


def _tied_head_errors(rows: Tensor, moments: Moments, formats: Sequence[Format]) -> Tensor:
    """The same for a head that is rounded to suit its look-ups too, without their damage."""
    hessian, decoded, errors = moments.hessian, torch.empty_like(rows), []
    for format in formats:
        FeedbackEncoder(format, hessian).encode(rows, decoded)
        error = (decoded - rows).to(hessian.device)
        errors.append(((error @ hessian - moments.for_lookups * error) * error).sum(1).cpu())
    return torch.stack(errors)


def _draw(shares: Tensor, count: int) -> Tensor:
    """Indices at even steps through the sum, so a large share is drawn several times."""
    sums = shares.double().cumsum(0)
    return torch.searchsorted(sums, (torch.arange(count, device="cpu") + 0.5) / count * sums[-1])


def _product_damage(piece: Piece, gradients: Tensor, formats: Sequence[Format]) -> Tensor:
    """From rows that are drawn in proportion to their share of it."""
    lengths = torch.cat([part.float().square().sum(1).cpu() for part in piece.weight.split(4096)])
    shares = gradients.double() * lengths
    if not shares.sum() > 0:
        return torch.zeros(len(formats), device="cpu")
    drawn = _draw(shares, _SAMPLED_ROWS)
    rows = piece.weight[drawn.to(piece.weight.device)].cpu().float()
    moments = piece.moments()
    if moments.for_lookups:
        errors = _tied_head_errors(rows, moments, formats)
    else:
        errors = _errors(rows, uncompensated(moments.hessian), formats)
    # An expert's gradients have the inputs' size in them already.
    size = moments.inflation if piece.expert is None else float(moments.hessian.diagonal().mean())
    return float(shares.sum()) / (size or 1) * (errors / lengths[drawn]).mean(1)


def _lookup_damage(matrix: Matrix, found: _Gradients, formats: Sequence[Format]) -> Tensor:
    ids, table = torch.cat(found.ids[matrix]), float_rows(matrix)
    # A subclass may shift the ids that it is given.
    drawn = ids[:: max(1, len(ids) // _SAMPLED_ROWS)].long().clamp(0, len(table) - 1)
    rows = table[drawn.to(table.device)].cpu().float()
    return _errors(rows, found.at_lookups[matrix], formats).mean(1)


def measure_damages(
    model: nn.Module,
    skip: Sequence[str],
    overrides: Mapping[str, str] | None,
    windows: Tensor,
    progress: bool = False,
) -> dict[str, Damages]:
    """In nats a token, by state-dict key, for the matrices to pack that the text reaches."""
    if not (steps := quiet_plan(model, "q8_0", skip, overrides).steps):
        return {}
    windows = windows[:_MOST_WINDOWS, :_MOST_TOKENS]
    found = _gradients(model, windows, progress)
    # The plan has `Matrix` objects of its own.
    by_key = {m.uses[0].key: m for m in (*found.at_outputs, *found.at_lookups)}
    for key, matrix in by_key.items():
        sums = (each[matrix] for each in (found.at_outputs, found.at_lookups) if matrix in each)
        if not all(each.isfinite().all() for each in sums):
            raise ValueError(
                f"the gradients that reach {key} are not finite; check the model's weights, and "
                "if it is in float16, calibrate it in bfloat16 or float32"
            )
    totals: dict[str, Tensor] = {}

    def visit(piece: Piece) -> None:
        key, formats = piece.decision.matrix.uses[0].key, candidates(piece.decision.matrix)
        if (gradients := found.at_outputs.get(by_key.get(key))) is None:  # type: ignore[arg-type]
            return
        factor = 1.0
        if piece.expert is not None:
            # A few stand for all. One that matters far more than the others is seldom like them.
            each = gradients.sum(1)
            draws = int((_draw(each, _SAMPLED_EXPERTS) == piece.expert).sum())
            if not draws or not each[piece.expert]:
                return
            factor = draws / _SAMPLED_EXPERTS * float(each.sum() / each[piece.expert])
            gradients = gradients[piece.expert]
        check_encodable(piece.weight, formats[0], key)
        totals[key] = factor * _product_damage(piece, gradients, formats) + totals.get(key, 0)

    visit_layers(model, windows, steps, visit, progress=progress)
    damages: dict[str, Damages] = {}
    for matrix in (decision.matrix for step in steps for decision in step):
        key, formats = matrix.uses[0].key, candidates(matrix)
        if by_key.get(key) in found.at_lookups:
            totals[key] = _lookup_damage(by_key[key], found, formats) + totals.get(key, 0)
        if key in totals:
            per_token = totals[key] / (2 * windows.numel())
            damages[key] = dict(zip(formats, per_token.tolist(), strict=True))
    return damages
