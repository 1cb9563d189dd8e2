"""Times the planner's candidates on this GPU, to find geometries that beat its own."""

from .agenda import Case, agenda
from .report import describe_model, describe_product, describe_winners
from .survey import Demand, common_models, model_demands
from .tuner import Tuner

__all__ = [
    "Case",
    "Demand",
    "Tuner",
    "agenda",
    "common_models",
    "describe_model",
    "describe_product",
    "describe_winners",
    "model_demands",
]
