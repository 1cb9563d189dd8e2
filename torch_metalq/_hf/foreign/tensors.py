"""A checkpoint's tensors by name, and which of them something has claimed."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..contents import StoredTensor, read_headers

FLOATS = ("BF16", "F16", "F32", "F64")


class Tensors:
    def __init__(self, files: Sequence[Path]) -> None:
        self.headers = {tensor.name: tensor for tensor in read_headers(files)}
        self.claimed: set[str] = set()
        self._files: dict[Path, Any] = dict.fromkeys(files)

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def claim(
        self, name: str, types: Collection[str], shape: Sequence[int | None] | None = None
    ) -> StoredTensor:
        """It must be there, and of one of the types. None in `shape` stands for any size."""
        if (found := self.headers.get(name)) is None:
            raise ValueError(f"the checkpoint lacks {name}")
        wanted = found.shape if shape is None else shape
        fits = len(wanted) == len(found.shape) and all(
            size and expected in (None, size)
            for expected, size in zip(wanted, found.shape, strict=True)
        )
        if found.type not in types or not fits:
            sizes = ", ".join("any" if size is None else str(size) for size in wanted)
            raise ValueError(
                f"{name} is {found.type} {list(found.shape)}, but should be "
                f"{found.type if found.type in types else ' or '.join(types)} [{sizes}]"
            )
        self.claimed.add(name)
        return found

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Not mapped, since the pages of a mapped file would count as the process's memory."""
        with ExitStack() as stack:
            for path in self._files:
                self._files[path] = stack.enter_context(safe_open(path, "pt", backend="pread"))
            yield

    def read(self, name: str) -> Tensor:
        path = self.headers[name].file
        try:
            tensor: Tensor = self._files[path].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{name} cannot be read from {path}: {error}") from error
        return tensor

    def rows(self, name: str) -> Tensor:
        """In two dimensions."""
        tensor = self.read(name)
        return tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
