"""Packed experts under transformers' expert parallelism, where each rank holds whole experts.

Between making a model and reading its weights, transformers turns each experts parameter into a
DTensor, and wraps the module's forward method in one that routes tokens and shows it local tensors.
"""

from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from .._nn.float_experts import float_experts
from .._quantize.survey import Use, find_matrices

_ONLY_EXPERTS = (
    "Of a packed model only whole experts can be shared among processes. Ask for expert "
    "parallelism alone: DistributedConfig(tp_size=N, ep_size=N, tp_plan={}), or where it has no "
    "ep_size, DistributedConfig(tp_size=N, enable_expert_parallel=True)."
)


def _is_split(parameter: Tensor | None) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(parameter, "placements")


class _CurrentForward:
    """For transformers to wrap: the module gets its packed class only afterwards."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self._module, *args, **kwargs)


def own_experts(use: Use) -> slice | None:
    """This rank's experts of a matrix that is to be packed, or None if it holds all of it."""
    parameter: Any = use.module._parameters[use.parameter_name]
    if not _is_split(parameter):
        return None
    is_by_expert = [placement.is_shard(0) for placement in parameter.placements] == [True]
    if not float_experts(use.module) or not is_by_expert:
        raise ValueError(
            f"{use.key} is packed, but the parallel plan cuts it up. {_ONLY_EXPERTS} A layer that "
            "MetalQConfig's `skip` leaves in float may be cut up."
        )
    if isinstance(use.module.forward, _CurrentForward):
        raise ValueError(
            f"the parallel plan shares out {use.key}, but has no rule for {use.module_name} that "
            "would bring the ranks' results together"
        )
    mesh = parameter.device_mesh
    rank, count = mesh.get_local_rank(), parameter.shape[0] // mesh.size()
    return slice(rank * count, (rank + 1) * count)


def _share_alone(parameter: Any) -> nn.Parameter:
    """Made anew, since what was packed on arrival has been given the float matrix's shape."""
    local = parameter._local_tensor.detach()
    # A slice of a stored tensor would keep the other ranks' experts alive.
    if local.untyped_storage().nbytes() > local.nbytes:
        local = local.clone()
    share = type(parameter).from_local(local, parameter.device_mesh, parameter.placements)
    return nn.Parameter(share, parameter.requires_grad)


class SharedExperts:
    """Sees a model through a distributed `from_pretrained`. `keys` are its packed parameters."""

    def __init__(self, model: Any, keys: Container[str]) -> None:
        if (model.config.distributed_config.fsdp_size or 1) > 1:
            raise ValueError(f"FSDP cannot shard packed weights. {_ONLY_EXPERTS}")
        self._uses = [u for matrix in find_matrices(model) for u in matrix.uses if u.key in keys]
        self._modules = {use.module for use in self._uses if float_experts(use.module)}
        for module in self._modules:
            module.forward = _CurrentForward(module)
        # Ties were made early to choose formats, but plans expect them to be made after loading.
        for key in model.all_tied_weights_keys:
            module_name, _, name = key.rpartition(".")
            parameters = model.get_submodule(module_name)._parameters
            if (tied := parameters.get(name)) is not None:
                parameters[name] = nn.Parameter(tied.detach(), tied.requires_grad)

    def finish(self) -> None:
        """While the modules still have their float classes."""
        for module in {use.module for use in self._uses if own_experts(use)}:
            for name, parameter in module._parameters.items():
                if _is_split(parameter):
                    module._parameters[name] = _share_alone(parameter)
        for module in self._modules:
            if isinstance(module.forward, _CurrentForward):
                del module.forward


def refuse_if_shared(model: nn.Module, action: str) -> None:
    if any(_is_split(p) and not p.is_floating_point() for p in model.parameters()):
        raise ValueError(
            f"{action} needs every expert, but this model's are shared among processes; "
            "load it without distributed_config"
        )
