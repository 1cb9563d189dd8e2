"""An operator's record: all that dispatch, the self-test, `doctor` and tuning know of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .._formats import Format
from .._plan.launch import Allocation
from .._plan.problem import Matrix, Problem, Product, ProductProblem
from .._plan.profiles import Geometry, Profile, Tiled

# The numeric contract: the relative error of one product, by the activations' dtype.
MAT_VEC_BOUNDS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_TILED_BOUNDS = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# The CPU rounds activations to eight bits.
_CPU_BOUND = 1e-2

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    **{kind: kind.__name__ for kind in (str, int, float, bool)},
}

# A problem, and the tensors that its plan numbers. Or the result, if that takes no launch.
Prepared = tuple[Problem, list[Tensor]] | Tensor
# The arguments that need a gradient, with their shapes.
Needs = Mapping[str, torch.Size]


class Case(NamedTuple):
    """One of the ways in which an operator runs."""

    label: str
    problem: Problem
    geometry: Geometry | None = None


@dataclass(eq=False)
class Operator:
    """A subclass is an operator, its fields are the schema, and an instance is one call."""

    name: ClassVar[str]
    # The arguments that are packed weights. Each is followed by its format.
    matrices: ClassVar[tuple[str, ...]] = ()
    # The arguments that it writes to.
    writes: ClassVar[tuple[str, ...]] = ()
    # The tensors that `gradient` reads, if not all. It finds None in place of the others.
    saves: ClassVar[tuple[str, ...] | None] = None
    # How many products' errors add up in a result.
    products: ClassVar[int] = 0
    # Its name in a tuned profile, if it is tuned.
    tuned_as: ClassVar[str | None] = None
    # False leaves a rarely used one to the self-test alone.
    in_doctor: ClassVar[bool] = True
    # True if it has no kernels, because its reference calls other operators.
    is_composite: ClassVar[bool] = False
    # False if only a GPU is ever given it.
    has_cpu_kernel: ClassVar[bool] = True

    def check(self) -> Allocation:
        """Refuse bad arguments, and describe the result. It may read only metadata."""
        raise NotImplementedError

    def check_for(self, entry_dtype: Callable[[torch.dtype], torch.dtype]) -> None:
        """Refuse what is wrong only for this backend."""

    def reference(self) -> Tensor:
        """In plain torch on any device: in float32, or in float64 for float64 arguments."""
        raise NotImplementedError

    def prepare(self) -> Prepared:
        """For a GPU. A replay repeats the plan's launches alone, so they must make the result."""
        raise NotImplementedError

    def gradient(self, grad: Tensor, needs: Needs) -> Mapping[str, Tensor]:
        """By argument. An operator that does not define this has none."""
        raise NotImplementedError

    @classmethod
    def example(cls, problem: Any, geometry: Any) -> Self:
        """A tiny call on the CPU that runs the same kernels, and crosses their tiles' edges."""
        raise NotImplementedError

    @classmethod
    def cases(cls, format: Format, dtype: torch.dtype, profile: Profile) -> Iterator[Case]:
        """Enough to run each of its kernel families."""
        return iter(())

    @classmethod
    def typical(cls, product: Product, tokens: int) -> ProductProblem:
        """The problem that tuning times."""
        raise NotImplementedError

    @classmethod
    def is_routed(cls) -> bool:
        return any(field.name == "expert_ids" for field in fields(cls))

    @classmethod
    def typical_product(cls, format: Format, dtype: torch.dtype, size: int = 4096) -> Product:
        matrices = (Matrix(format, size, size),) * len(cls.matrices)
        routing = (32, 4) if cls.is_routed() else ()
        return Product(cls.tuned_as or cls.name, dtype, matrices, *routing)

    def outcome(self, result: Tensor) -> Tensor:
        """What to compare with the reference's, for an operator that writes to its arguments."""
        return result

    def bound(self, geometry: Geometry | None, on_cpu: bool = False) -> float:
        """The relative error that the outcome may have."""
        if on_cpu and self.products:
            return self.products * _CPU_BOUND
        bounds = _TILED_BOUNDS if isinstance(geometry, Tiled) else MAT_VEC_BOUNDS
        return max(1, self.products) * bounds[self.check().dtype]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*(change(a) if isinstance(a, Tensor) else a for a in self.arguments))


OPERATORS: dict[str, type[Operator]] = {}
TUNED: dict[str, type[Operator]] = {}
# The low-level interface: the `custom_op` decorator costs tens of microseconds a call.
LIBRARY = torch.library.Library("metalq", "DEF")


def problem_of(product: Product, tokens: int) -> ProductProblem:
    return TUNED[product.kind].typical(product, tokens)


def widened(x: Tensor) -> Tensor:
    """In the dtype that a reference computes in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def in_a_row(*parts: Tensor | None) -> Tensor:
    """The values of those that are given, in float64, for an `outcome`."""
    return torch.cat([part.double().flatten() for part in parts if part is not None])


def counted_tokens(count: Tensor | None, tokens: int) -> int:
    """How many enter a recurrent state, for a reference."""
    counted = tokens if count is None else int(count)
    if not 0 <= counted <= tokens:
        raise IndexError(f"count must be from 0 to {tokens}, got {counted}")
    return counted


def _declaration(operator: type[Operator], field: Field[Any]) -> str:
    kind = _SCHEMA_TYPES[field.type]
    if field.name in operator.writes:
        alias = chr(ord("a") + operator.writes.index(field.name))
        kind = kind.replace("Tensor", f"Tensor({alias}!)")
    default = f"={field.default!r}" if hasattr(operator, field.name) else ""
    return f"{kind} {field.name}{default}"


def _fake(operator: type[Operator], *arguments: Any) -> Any:
    result = operator(*arguments).check()
    return arguments[0].new_empty(result.shape, dtype=result.dtype)


def _save(operator: type[Operator], ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    named = vars(operator(*inputs))
    ctx.shapes = {name: a.shape for name, a in named.items() if isinstance(a, Tensor)}
    ctx.settings = {name: None if name in ctx.shapes else a for name, a in named.items()}
    ctx.saved_names = list(ctx.shapes) if operator.saves is None else operator.saves
    ctx.save_for_backward(*(named[name] for name in ctx.saved_names))


def _backward(operator: type[Operator], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    call = operator(**ctx.settings | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)))
    # The dispatcher leaves out the last arguments, if they have their defaults.
    flags = zip(ctx.settings, ctx.needs_input_grad, strict=False)
    needs = {name: ctx.shapes[name] for name, is_needed in flags if is_needed}
    found = call.gradient(grad, needs)
    return tuple(found[name] if name in needs else None for name in ctx.settings)


def define(operator: type[Operator]) -> Any:
    """Add it to `torch.ops.metalq`, and return it from there. `_device` gives it its kernels."""
    declarations = ", ".join(_declaration(operator, field) for field in fields(operator))
    LIBRARY.define(
        f"{operator.name}({declarations}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,)
    )
    name = f"metalq::{operator.name}"
    torch.library.register_fake(name, partial(_fake, operator), lib=LIBRARY)
    if operator.gradient is not Operator.gradient:
        torch.library.register_autograd(
            name, partial(_backward, operator), setup_context=partial(_save, operator), lib=LIBRARY
        )
    OPERATORS[operator.name] = operator
    if operator.tuned_as:
        TUNED[operator.tuned_as] = operator
    return getattr(torch.ops.metalq, operator.name).default
