"""transformers leaves a checkpoint's tensors where they lie in its mapped file."""

from collections.abc import Iterable

from torch import Tensor, nn

# That of torch's own allocations.
_ALIGNMENT = 64


def copy_off_file(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()


def align_floats(model: nn.Module) -> None:
    """A BLAS product's last bits depend on its matrix's address, and routers go through BLAS."""
    floats = (p for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point())
    copy_off_file(p for p in floats if p.is_cpu and p.data_ptr() % _ALIGNMENT)
