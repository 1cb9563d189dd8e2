"""What runs an op on each kind of device."""

from .fallback import warn_once
from .selection import Backend, backend, backend_for, present_device

__all__ = ["Backend", "backend", "backend_for", "present_device", "warn_once"]
