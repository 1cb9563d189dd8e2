"""Finds a model's matrices, the names that share each, and what keeps one from being packed."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice

import torch
from torch import nn

from .._formats import FORMATS
from .._nn.dense import is_conv1d
from .._nn.float_experts import FloatExperts, float_experts
from .._nn.packed_module import PackedModule
from .._nn.subclasses import spells_out_the_product, wraps_its_base
from .._ops.checks import FLOAT_DTYPES
from .._ops.experts import MOST_EXPERTS
from .unread import UnreadWeight

ROUTER_OBSTACLE = "a router, where a small error would change the choice of experts"
PACKED_OBSTACLE = "already packed"


@dataclass(frozen=True)
class Use:
    """One name under which a module holds a matrix."""

    module_name: str
    module: nn.Module
    parameter_name: str

    @property
    def key(self) -> str:
        """As in a state dict."""
        return f"{self.module_name}.{self.parameter_name}".lstrip(".")

    @property
    def name(self) -> str:
        return self.module_name if self.parameter_name == "weight" else self.key

    @property
    def format(self) -> str | None:
        """None while it is in float."""
        if isinstance(self.module, PackedModule):
            return self.module._formats.get(self.parameter_name)
        return None

    @property
    def is_linear(self) -> bool:
        is_layer = isinstance(self.module, nn.Linear) or is_conv1d(type(self.module))
        return is_layer and self.parameter_name == "weight"

    def matches(self, pattern: str) -> bool:
        """Whether the glob matches some run of whole components of the name."""
        return fnmatchcase(f".{self.module_name}.{self.parameter_name}.", f"*.{pattern}.*")


@dataclass(eq=False)
class Matrix:
    """Refers to its parameter only through modules, so replacing it there frees it."""

    uses: list[Use] = field(default_factory=list)

    @property
    def parameter(self) -> torch.Tensor:
        first = self.uses[0]
        return first.module._parameters[first.parameter_name]  # type: ignore[return-value]

    @property
    def experts(self) -> FloatExperts | None:
        """The experts module that this is one of the two matrices of."""
        first = self.uses[0]
        experts = float_experts(first.module)
        return experts if experts and first.parameter_name in experts.names else None

    @property
    def is_transposed(self) -> bool:
        """Whether the parameter has K second to last. Packed bytes never do."""
        experts = self.experts
        return experts.is_transposed if experts else is_conv1d(type(self.uses[0].module))

    @property
    def rows(self) -> torch.Tensor:
        """The parameter, with K last."""
        return self.parameter.mT if self.is_transposed else self.parameter

    @property
    def shape(self) -> torch.Size:
        return self.rows.shape

    @property
    def width(self) -> int:
        """K, in values even if it is packed."""
        format = self.uses[0].format
        return self.shape[-1] if format is None else FORMATS[format].row_width(self.shape[-1])

    @property
    def is_table(self) -> bool:
        return any(isinstance(use.module, nn.Embedding) for use in self.uses)

    @property
    def takes_activations(self) -> bool:
        """False for an embedding table, unless a linear layer shares it."""
        return self.experts is not None or any(use.is_linear for use in self.uses)

    def matches(self, pattern: str) -> bool:
        return any(use.matches(pattern) for use in self.uses)


def _identity(parameter: torch.Tensor) -> Hashable:
    # Two parameters over the same memory are tied too.
    if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.numel() == 0:
        return id(parameter)
    layout = (parameter.shape, parameter.stride(), parameter.dtype)
    return (parameter.device, parameter.data_ptr(), *layout)


def parameter_bytes(model: nn.Module) -> int:
    return sum({_identity(p): p.nbytes for p in model.parameters()}.values())


def count_weights(model: nn.Module) -> int:
    """The values in its parameters, whether packed or not."""
    counts = {
        _identity(parameter): getattr(module, name).numel()
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    return int(sum(counts.values()))


def find_matrices(model: nn.Module) -> list[Matrix]:
    matrices: dict[Hashable, Matrix] = {}
    for module_name, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.dim() >= 2 and not name.endswith("bias"):
                matrix = matrices.setdefault(_identity(parameter), Matrix())
                matrix.uses.append(Use(module_name, module, name))
    return list(matrices.values())


def packed_formats(model: nn.Module) -> dict[str, str]:
    """The format of each packed parameter, by its key in the state dict."""
    return {
        Use(module_name, module, name).key: format
        for module_name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedModule)
        for name, format in module._formats.items()
    }


def is_quantised(model: nn.Module) -> bool:
    return not set(packed_formats(model).values()) <= {"f16", "bf16"}


def packed_tilings(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The tiling of each packed parameter that has one, by its key in the state dict."""
    return {
        Use(module_name, module, "weight").key: module._tiled_as
        for module_name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedModule) and module._tiled_as
    }


def _count_experts(module: nn.Module) -> int | None:
    if count := getattr(module, "num_experts", None):
        return int(count)
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return len(module)
    return next((len(p) for p in module.parameters(recurse=False) if p.dim() == 3), None)


def _holds_experts(name: str, module: nn.Module) -> bool:
    has_stack = any(p.dim() == 3 for p in module.parameters(recurse=False))
    return name == "experts" or (has_stack and hasattr(module, "num_experts"))


def _routes(block: nn.Module, part: nn.Module) -> bool:
    """Whether a child of `block` sits beside experts, and chooses among them or scores them."""
    chooses = hasattr(part, "top_k")
    matrices = list(islice((p for p in part.parameters() if p.dim() > 1), 2))
    if not chooses and len(matrices) != 1:
        return False
    experts = [child for name, child in block.named_children() if _holds_experts(name, child)]
    if not experts or part in experts:
        return False
    if chooses:
        return True
    scores, width = len(matrices[0]), matrices[0].shape[-1]
    counts = {_count_experts(each) for each in experts}
    # A single score weighs a shared expert.
    return scores == 1 or scores in counts or (counts == {None} and scores < width)


def is_router(model: nn.Module, use: Use) -> bool:
    """Whether the matrix is a router's, at any depth within it."""
    block = model
    for name in filter(None, use.module_name.split(".")):
        part = block.get_submodule(name)
        if _routes(block, part):
            return True
        block = part
    return False


def _is_token_table(model: nn.Module, matrix: Matrix) -> bool:
    if any(type(use.module) is nn.Linear for use in matrix.uses):
        return True
    try:
        tokens = model.get_input_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return False
    return any(use.module is tokens for use in matrix.uses)


def _is_known_layer(model: nn.Module, matrix: Matrix, module: nn.Module) -> bool:
    """A subclass may do anything with its weight, so it is tried out."""
    kind: type = type(module)
    if kind in (nn.Linear, nn.Embedding) or is_conv1d(kind):
        return True
    if isinstance(module, nn.Embedding):
        return _is_token_table(model, matrix) or wraps_its_base(module)
    return isinstance(module, nn.Linear) and (
        spells_out_the_product(kind) or wraps_its_base(module)
    )


def _obstacle_in_use(model: nn.Module, matrix: Matrix, use: Use) -> str | None:
    module = use.module
    if use.format is not None:
        return PACKED_OBSTACLE
    if experts := matrix.experts:
        if module is not experts.module or use.parameter_name != matrix.uses[0].parameter_name:
            return "experts that share a weight with another layer"
        count = len(matrix.parameter)
        return None if 1 <= count <= MOST_EXPERTS else f"over {MOST_EXPERTS} experts"
    if any(part.startswith("lora_") for part in use.key.split(".")):
        return "part of an adapter, which is there to be trained"
    if is_router(model, use):
        return ROUTER_OBSTACLE
    if isinstance(module, nn.Embedding) and module.max_norm is not None:
        return "max_norm rewrites its rows"
    if is_conv1d(type(module)) != matrix.is_transposed:
        return "shared by layers that store it different ways round"
    if use.parameter_name != "weight" or not _is_known_layer(model, matrix, module):
        return f"not the weight of a plain Linear, Embedding or MoE ({type(module).__name__})"
    return None


def find_obstacle(model: nn.Module, matrix: Matrix, values_to_come: bool = False) -> str | None:
    """Why the matrix cannot be packed in any format, if it cannot."""
    for use in matrix.uses:
        if obstacle := _obstacle_in_use(model, matrix, use):
            return obstacle if use is matrix.uses[0] else f"tied to {use.name}: {obstacle}"
    weight = matrix.parameter
    if type(weight) not in (nn.Parameter, UnreadWeight):
        return f"its weight is a {type(weight).__name__}, which another library manages"
    if weight.is_meta and not values_to_come:
        return "its weight is on the meta device, so its values are not here"
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    return None
