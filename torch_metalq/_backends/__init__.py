"""What runs an op on each kind of device."""

from .cuda_replay import replaying
from .interface import Experts, Norm, PackedCache, Projection, Scoring
from .machine import device_name
from .reference import ACTIVATIONS, apply_gate, entries_by_expert
from .selection import backend, backend_for, present_device

__all__ = [
    "ACTIVATIONS",
    "Experts",
    "Norm",
    "PackedCache",
    "Projection",
    "Scoring",
    "apply_gate",
    "backend",
    "backend_for",
    "device_name",
    "entries_by_expert",
    "present_device",
    "replaying",
]
