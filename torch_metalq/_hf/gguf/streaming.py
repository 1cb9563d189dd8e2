"""Finds experts in a GGUF file, to be read as they are needed."""

from collections.abc import Mapping

from ..._gguf import GgufError, GgufFile
from ..._stream.stored import StoredMatrix, StoredTensor
from .weights import Placement


def check_streamable(file: GgufFile, placements: Mapping[str, Placement]) -> None:
    """A slot is filled with the file's own bytes."""
    for placement in placements.values():
        if not placement.is_packable or len(placement.shape) != 3:
            continue
        tensors = [file.tensors[name] for name in placement.names]
        if tensors[0].format is None or len({tensor.format for tensor in tensors}) > 1:
            parts = " and ".join(f"{tensor.name} ({tensor.type_name})" for tensor in tensors)
            raise GgufError(
                f"{parts} would have to be converted, so the experts cannot be streamed. Use a "
                "file in another format, or convert this one once with `torch-metalq quantize`."
            )


def locate_experts(
    file: GgufFile, placements: Mapping[str, Placement], key: str, shape: tuple[int, ...]
) -> StoredMatrix:
    placement = placements[key]
    tensors = (file.tensors[name] for name in placement.names)
    parts = tuple(StoredTensor(t.path, file.identities[t.path], t.offset) for t in tensors)
    return StoredMatrix(shape, parts, placement.is_interleaved)
