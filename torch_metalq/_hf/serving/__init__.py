"""Serves one model through the routes and handlers of transformers' own server."""

from importlib.metadata import version
from importlib.util import find_spec

_PACKAGES = ("fastapi", "openai", "pydantic", "uvicorn")
# Earlier releases have other handlers, which run the model themselves.
_LEAST_RELEASE = (5, 27)


def require_extra() -> None:
    """Call this before importing `server`."""
    missing = [name for name in _PACKAGES if find_spec(name) is None]
    if tuple(map(int, (found := version("transformers")).split(".")[:2])) < _LEAST_RELEASE:
        missing.append("transformers {}.{} or later (this is {})".format(*_LEAST_RELEASE, found))
    if missing:
        raise RuntimeError(
            f"serving needs {', '.join(missing)}; run pip install 'torch-metalq[serve]'"
        )
