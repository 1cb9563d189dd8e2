"""The operators, a family to a file. Importing this defines them in `torch.ops.metalq`.

`operator.py` says what a record holds. A new file here is found without being listed.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
