"""What runs an op on each kind of device."""

from .fallback import warn_once
from .machine import device_name
from .selection import backend, backend_for, present_device

__all__ = ["backend", "backend_for", "device_name", "present_device", "warn_once"]
