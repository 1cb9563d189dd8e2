"""Packs a model's matrices with error feedback, as calibration text reaches them."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from .._formats import check_encodable
from .._formats.feedback import FeedbackEncoder
from .layerwise import visit_layers
from .pieces import Piece, Step
from .plan import PackingPlan
from .survey import Matrix


def pack_with_feedback(
    model: nn.Module,
    plan: PackingPlan,
    windows: Tensor,
    install: Callable[[Step, Mapping[Matrix, Tensor]], None],
    progress: bool,
) -> list[Step]:
    """`install` gives a step's modules their bytes, which are on the host.

    Returns the steps that the text never reached.
    """
    packed: dict[Matrix, Tensor] = {}

    def encode(piece: Piece) -> None:
        matrix, format, moments = piece.decision.matrix, piece.decision.format, piece.moments()
        check_encodable(piece.weight, format, matrix.uses[0].key)
        encoder = FeedbackEncoder(format, moments.hessian, moments.drift)
        gain = encoder.unshrinking_gain(piece.weight)
        if (coupling := piece.coupling()) is None:
            blocks = encoder.encode(piece.weight, piece.decoded(), gain)
        else:
            blocks = encoder.encode_coupled(piece.weight, coupling, piece.decoded(), gain)
        if piece.expert is None:
            packed[matrix] = blocks
            return
        if matrix not in packed:
            packed[matrix] = blocks.new_empty(len(matrix.parameter), *blocks.shape)
        packed[matrix][piece.expert] = blocks

    def pack(step: Step) -> None:
        install(step, {d.matrix: packed.pop(d.matrix) for d in step})

    return visit_layers(model, windows, plan.steps, encode, pack, progress)
