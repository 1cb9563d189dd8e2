"""Keeps CPython from mapping memory at every call in a step.

It holds frames in chunks of 16 KiB, and unmaps a chunk as soon as it is empty. Where a step's frame
ends one, each operator that it calls pays for a new chunk, and a small model slows by a third.
"""

from collections.abc import Callable

# A frame this large gets a chunk of twice its size, which leaves the other half for deeper ones.
_FRAME_SLOTS = 1 << 15


def with_room_for_frames(work: Callable[[], None]) -> None:
    work()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=_FRAME_SLOTS)
