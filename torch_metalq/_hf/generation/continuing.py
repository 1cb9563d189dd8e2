"""Whether a model can be given a prompt in pieces.

Some recurrent layers, such as Jamba's, start afresh whenever they get more than one token. Others
keep their state on the module, and not in the cache.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import UntypedStorage
from transformers import DynamicCache

from ..._device.device import GPU_FAILURES
from ..._device.program import tensors_in
from ..._step.recorder import WithoutKernels
from ..._step.watch import Watch
from .. import compat
from ..recurrent_state import recurrent_tensors
from .caches import cache_argument, has_recurrent_layers
from .trial import config_of


class _NotingReads(WithoutKernels):
    def __init__(self, storages: set[UntypedStorage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unread = storages

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if result is not NotImplemented and not op.is_view:
            read = args[op is torch.ops.aten.copy_.default :], list((kwargs or {}).values())
            self.unread -= {tensor.untyped_storage() for tensor in tensors_in(read)}
        return result


def continues_from_cache(model: Any) -> bool:
    """By two short passes in which our kernels do not run: the second must read every state."""
    try:
        cache = DynamicCache(config=model.config)
        if not has_recurrent_layers(cache):
            return not compat.is_marked_recurrent(model)
        ids = torch.zeros(1, 2, dtype=torch.int64, device=model.device)
        given = {"input_ids": ids, "use_cache": True, cache_argument(): cache}
        with ExitStack() as stack, torch.no_grad():
            stack.callback(Watch(model, config_of).restore)
            with _NotingReads(set()):
                model(**given)
            states = [x for x in recurrent_tensors(cache.layers) if x.dim()]
            with (reads := _NotingReads({state.untyped_storage() for state in states})):
                model(**given)
        return bool(states) and not reads.unread
    except (MemoryError, *GPU_FAILURES):
        raise
    except Exception:
        # It needs a cache of its own kind. A whole prompt raises whatever is really wrong.
        return False
