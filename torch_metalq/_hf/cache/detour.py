"""Leads one look-up of a model's attention or mask function to the cache's own.

A model calls its cache just before each look-up, which goes by a name in its config. So the cache
changes that name, and the function that is then found changes it back. The model keeps no hook.
"""

import threading
from typing import Any, NoReturn

import torch

from .. import compat

_PREFIX = "metalq_kv:"

_lock = threading.Lock()
# By config: the threads that are between the two steps.
_travellers: dict[int, set[int]] = {}

# Older compilers read the config's name as it was before the trace. For them the tables of
# functions are changed too, and what those held waits here.
_TRACE_MISSES_NAME = torch.__version__ < "2.13"
_TABLES = (compat.attention_functions(), compat.ALL_MASK_ATTENTION_FUNCTIONS)
_displaced: list[tuple[Any, Any]] = []


def detour_name(usual: str) -> str:
    return _PREFIX + usual


def usual_name(config: Any) -> str:
    name = compat.attention_name(config)
    return name[len(_PREFIX) :] if name.startswith(_PREFIX) else name


def _divert_tables(usual: str) -> None:
    for table in _TABLES:
        entries = compat.own_entries(table)
        _displaced.append((table, entries))
        compat.set_own_entries(table, {**entries, usual: table[detour_name(usual)]})


def end_detour(config: Any) -> None:
    while _displaced:
        table, functions = _displaced.pop()
        compat.set_own_entries(table, functions)
    if torch.compiler.is_compiling():
        compat.set_attention_name(config, usual_name(config))
        return
    with _lock:
        threads = _travellers.get(id(config), set())
        threads.discard(threading.get_ident())
        if not threads:
            _travellers.pop(id(config), None)
            compat.set_attention_name(config, usual_name(config))


class Detour:
    def __init__(self, config: Any) -> None:
        self.config = config

    def begin(self) -> None:
        config = self.config
        if torch.compiler.is_compiling():
            if _TRACE_MISSES_NAME:
                _divert_tables(usual_name(config))
            compat.set_attention_name(config, detour_name(usual_name(config)))
            return
        with _lock:
            _travellers.setdefault(id(config), set()).add(threading.get_ident())
            compat.set_attention_name(config, detour_name(usual_name(config)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Detour":
        # A copy of a cache serves the same model, unless that has just been copied too.
        return Detour(memo.get(id(self.config), self.config))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a QuantKVCache belongs to a live model, so it cannot be pickled")
