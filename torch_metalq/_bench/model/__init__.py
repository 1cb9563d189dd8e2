"""Whole models: prefill and decode speed, beside the float model and other engines."""

from .contenders import CONTENDERS, absence
from .race import ModelResult, Workload, bench_model
from .shapes import SHAPES
from .subject import Subject

__all__ = ["CONTENDERS", "SHAPES", "ModelResult", "Subject", "Workload", "absence", "bench_model"]
