"""Everything that touches transformers.

Importing transformers takes seconds, which those who use only the layers should not pay. So the
modules here are imported on demand, and the quantizer once transformers has imported its registry.
"""

import sys
from importlib import util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers"


def _register() -> None:
    from . import quantizer  # noqa: F401 (importing it registers it)


class _AwaitRegistry:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec = util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _REGISTRY:
                    _register()

            spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AwaitRegistry())
