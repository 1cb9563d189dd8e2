"""What the libraries' layouts have in common."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._formats import FORMATS, Format, row_chunks
from ..._formats.repacking import FloatRows, Rows
from .tensors import FLOATS, Tensors

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Stored:
    """A parameter or a part of one, which may take several of the checkpoint's tensors."""

    name: str
    # In values.
    shape: tuple[int, ...]
    # The one that suits it. None for floats of 32 bits or more.
    format: Format | None
    read: Callable[[], Rows]
    # Whether K is last, even if the model's parameter has it second to last.
    has_k_last: bool = True

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        source = self.read()
        if isinstance(source, FloatRows) and source.scales is None:
            return source.stored.to(dtype).reshape(self.shape)
        whole = torch.empty(self.shape, dtype=dtype).flatten(0, -2)
        for rows in row_chunks(len(whole), whole.shape[1], whole.device):
            whole[rows] = source.values(rows)
        if not whole.isfinite().all():
            raise ValueError("it holds NaN or infinite values")
        return whole.view(self.shape)

    def changed(self, change: Callable[[Tensor], Tensor], format: Format | None) -> "Stored":
        """With its float32 values put through `change`."""
        shape = tuple(change(torch.empty(self.shape, device="meta")).shape)

        def read() -> Rows:
            return FloatRows(change(self.values()).reshape(-1, shape[-1]))

        return Stored(self.name, shape, format, read)


def stated(settings: Any, key: str) -> Iterator[Any]:
    """Every value of `key`, for the whole model or for some of its layers."""
    if isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from [value] if name == key else stated(value, key)


def group_size(name: str, size: int, count: int, sizes: Collection[Any]) -> int:
    """That among `sizes` which makes `count` groups of `size`. None and -1 stand for one group."""
    known = [size if each in (None, -1) else each for each in sizes]
    fitting = [each for each in known if type(each) is int and each > 0]
    fitting = [each for each in fitting if -(-size // each) == count]
    if not fitting:
        raise ValueError(
            f"{name} has {count} scales for {size} values, which is not what config.json states"
        )
    return min(fitting, key=lambda each: (size % each != 0, each))


class Layout:
    """How one library names and stores quantized matrices. Whatever else it stores is in float."""

    title: ClassVar[str]

    def __init__(self, settings: Settings, tensors: Tensors, config: Any) -> None:
        self.settings, self.tensors, self.config = settings, tensors, config

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        """What these settings use that we cannot read."""
        return None

    def float_name(self, name: str) -> str | None:
        """The name that a matrix has in float, if this tensor holds its codes."""
        raise NotImplementedError

    def quantized(self, name: str, width: int) -> Stored:
        """From the headers alone. `width` is the model's K."""
        raise NotImplementedError

    def key(self, name: str) -> str:
        """As a float checkpoint would have it."""
        return self.float_name(name) or name

    def open(self, name: str, width: int, module: nn.Module) -> Stored:
        """`module` is the one that takes it."""
        if self.float_name(name):
            return self.quantized(name, width)
        header = self.tensors.claim(name, FLOATS)
        format = FORMATS.get(header.type)
        return Stored(name, header.shape, format, lambda: FloatRows(self.tensors.rows(name)), False)

    def check_bits(self, name: str, bits: float, key: str) -> int:
        if bits not in list(stated(self.settings, key)):
            raise ValueError(
                f"{name} has {bits:.3g} bits for each of the model's weights, which is not what "
                "config.json states"
            )
        return int(bits)
