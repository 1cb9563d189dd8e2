"""Counts launches and memory. Profiling slows what follows, so this comes after all timing."""

import os
import warnings
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ..timing import Call

# Besides views, these compute nothing.
_BOOKKEEPING = ("aten::empty", "aten::new_empty", "aten::resize_", "aten::_unsafe_view")


def _profile(activity: ProfilerActivity, **settings: Any) -> profile:
    # Or the profiler announces each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    return profile(activities=[activity], **settings)


@cache
def _is_view(name: str) -> bool:
    results = [r for schema in torch._C._jit_get_schemas_for_operator(name) for r in schema.returns]
    return any(r.alias_info is not None and not r.alias_info.is_write for r in results)


def _operators_in(event: Any) -> int:
    """An operator counts once, whatever it calls."""
    inner = sum(map(_operators_in, event.cpu_children))
    if not event.name.startswith(("aten::", "metalq::")):
        return inner
    is_free = event.name.startswith(_BOOKKEEPING) or _is_view(event.name)
    return min(inner, 1) if is_free else 1


def count_launches(call: Call, device: torch.device) -> int:
    """On NVIDIA, kernels and copies. Elsewhere, operators; the compiler's kernels are not seen."""
    on_nvidia = device.type == "cuda"
    with _profile(ProfilerActivity.CUDA if on_nvidia else ProfilerActivity.CPU) as run:
        call()
        torch.get_device_module(device).synchronize()
    if on_nvidia:
        return sum(event.device_type.name == "CUDA" for event in run.events())
    return sum(_operators_in(event) for event in run.events() if event.cpu_parent is None)


def peak_growth(call: Call, device: torch.device) -> int:
    """The most bytes that tensors take during the call, beyond those that they took before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type == "mps":
        # There is no peak to ask for, but the allocator keeps all that it has needed.
        torch.mps.empty_cache()
        before = torch.mps.driver_allocated_memory()
        call()
        return max(0, torch.mps.driver_allocated_memory() - before)
    with _profile(ProfilerActivity.CPU, profile_memory=True) as run:
        call()
    events = run.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))
