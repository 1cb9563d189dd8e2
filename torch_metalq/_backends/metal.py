"""The Apple GPU backend: a runtime, and plans that have passed the self-test."""

import os

from .._base.native_build import NativeBuildError
from .._base.settings import fall_back
from .._plan import APPLE
from .metal_runtimes import BridgeRuntime, CompileShaderRuntime, MetalRuntime
from .self_test import SelfTest
from .shader import ShaderBackend

_ROUTE = "TORCH_METALQ_MPS_ROUTE"
_COMMIT_INTERVAL = "TORCH_METALQ_COMMIT_INTERVAL"
# A few layers' launches: the GPU starts early, and commits stay a small part of the host's time.
_DEFAULT_COMMIT_INTERVAL = 32


def _commit_interval() -> int:
    text = os.environ.get(_COMMIT_INTERVAL, "").strip() or str(_DEFAULT_COMMIT_INTERVAL)
    if not text.isdecimal() or int(text) >= 2**63:
        raise ValueError(f"{_COMMIT_INTERVAL} must be a number of launches, or 0; got {text!r}")
    return int(text)


def _choose_runtime() -> tuple[MetalRuntime, str, bool]:
    route = os.environ.get(_ROUTE, "").strip().lower()
    if route not in ("", BridgeRuntime.route, CompileShaderRuntime.route):
        raise ValueError(f"{_ROUTE} must be bridge or compile_shader, got {route!r}")
    if route == CompileShaderRuntime.route:
        return CompileShaderRuntime(), f"torch.mps.compile_shader, as {_ROUTE} asks", False
    try:
        return BridgeRuntime(_commit_interval()), "the Objective-C++ bridge", False
    except NativeBuildError as error:
        problem = f"its Metal bridge is not available: {error}"
    if route:
        raise ValueError(f"{_ROUTE} is bridge, but {problem}")
    fall_back(problem, "torch.mps.compile_shader, which costs more time a launch")
    return CompileShaderRuntime(), f"torch.mps.compile_shader, because {problem}", True


def metal_backend() -> tuple[ShaderBackend, str, bool]:
    """The backend, how it reaches the GPU, and whether that is second best."""
    runtime, how, is_fallback = _choose_runtime()
    vetted_plan = SelfTest(runtime, APPLE).vetted_plan
    backend = ShaderBackend("metal", runtime, APPLE, vetted_plan=vetted_plan)
    return backend, f"the shaders through {how}", is_fallback
