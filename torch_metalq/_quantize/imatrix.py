"""Reads importance from llama.cpp's imatrix files, and puts it under a model's own names."""

import os
import re
import struct
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from gguf import MODEL_TENSOR as Kind
from gguf import TENSOR_NAMES, TensorNameMap
from torch import Tensor, nn

from .._base.text import escaped, format_names
from .._gguf import open_gguf
from .._nn.tiling import Tiling
from .calibration import expert_means
from .survey import Matrix, Use, find_matrices, is_router

_EXPERTS_UP = (Kind.FFN_GATE_UP_EXP, Kind.FFN_GATE_EXP, Kind.FFN_UP_EXP)
# The matrices of a group read the same activations, so it does not matter which side fuses them.
_SAME_INPUT = (
    _EXPERTS_UP,
    (Kind.ATTN_QKV, Kind.ATTN_Q, Kind.ATTN_K, Kind.ATTN_V),
    (Kind.FFN_GATE, Kind.FFN_UP),
    (Kind.FFN_GATE_SHEXP, Kind.FFN_UP_SHEXP),
    (Kind.ATTN_QKV, Kind.ATTN_GATE, Kind.SSM_IN, Kind.SSM_BETA, Kind.SSM_ALPHA),
    # A tied head goes by the table's name.
    (Kind.OUTPUT, Kind.TOKEN_EMBD),
)
# A gated delta net's projections, joined. The gguf package lacks these names.
_JOINED = {Kind.ATTN_GATE: "blk.{bid}.attn_qkv_gate", Kind.SSM_BETA: "blk.{bid}.ssm_beta_alpha"}
_LAYER_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_LONGEST_NAME = 512


@dataclass(frozen=True)
class Entry:
    # Sums of squared activations, flat, one expert after another.
    sums: Tensor
    # Tokens for each expert. None in the legacy form, whose sums are already means.
    counts: Tensor | None


def _from_gguf(path: Path) -> dict[str, Entry]:
    file = open_gguf(path)
    names = [name.removesuffix(".in_sum2") for name in file.tensors if name.endswith(".in_sum2")]
    if not names:
        raise ValueError(f"{path} is a GGUF file, but not an imatrix; is it a model?")
    entries = {}
    for name in names:
        if f"{name}.counts" not in file.tensors:
            raise ValueError(f"{path} is damaged: it has no counts for {escaped(name)}")
        entries[name] = Entry(
            *(file.read(f"{name}.{part}").flatten().float() for part in ("in_sum2", "counts"))
        )
    return entries


def _from_legacy(file: BinaryIO, path: Path) -> dict[str, Entry]:
    size = path.stat().st_size
    entries: dict[str, Entry] = {}

    def problem() -> ValueError:
        if entries:
            return ValueError(f"{path} is an imatrix file that is damaged or cut short")
        return ValueError(f"{path} is not an imatrix file, in the GGUF form or the legacy one")

    def take(count: int) -> bytes:
        if not 0 < count <= size - file.tell():
            raise problem()
        return file.read(count)

    def integer(least: int, most: int) -> int:
        value: int = struct.unpack("<i", take(4))[0]
        if not least <= value <= most:
            raise problem()
        return value

    for _ in range(integer(1, size)):
        name = take(integer(1, _LONGEST_NAME)).decode(errors="replace")
        calls = integer(0, 2**31)
        # While a model loads, the default device is meta.
        values = torch.tensor(np.frombuffer(take(4 * integer(1, size)), "<f4"), device="cpu")
        entries[name] = Entry(values / max(calls, 1), None)
    return entries


def read_entries(path: str | os.PathLike[str]) -> dict[str, Entry]:
    """By ggml's tensor names. The form is told by the contents, not the suffix."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
        file.seek(0)
        entries = _from_gguf(path) if is_gguf else _from_legacy(file, path)
    for name, entry in entries.items():
        if not (entry.sums.isfinite() & (entry.sums >= 0)).all():
            raise ValueError(f"{path} holds negative, NaN or infinite values for {escaped(name)}")
    return entries


@cache
def _kinds_by_name() -> dict[str, list[Kind]]:
    """gguf's names for every architecture at once, because an imatrix does not state its own."""
    kinds = defaultdict(list)
    for table in (TensorNameMap.mappings_cfg, TensorNameMap.block_mappings_cfg):
        for kind, names in table.items():
            for name in names:
                kinds[name].append(kind)
    # llama.cpp's converter names these itself, as a plain MLP's if there are no other experts.
    kinds["model.layers.{bid}.shared_mlp.input_linear"] += [Kind.FFN_UP_SHEXP, Kind.FFN_UP]
    kinds["model.layers.{bid}.shared_mlp.output_linear"].append(Kind.FFN_DOWN)
    return dict(kinds)


def _ggml_names(matrix: Matrix, use: Use) -> list[str]:
    """Those that could hold this matrix's importance, likeliest first."""
    # The converter takes the text model out of a multimodal one.
    name = use.name.replace("language_model.", "")
    index = _LAYER_INDEX.search(name)
    if matrix.experts:
        kinds = [Kind.FFN_DOWN_EXP if use.parameter_name == "down_proj" else _EXPERTS_UP[0]]
    else:
        name, known = _LAYER_INDEX.sub("{bid}", name, count=1), _kinds_by_name()
        kinds = [*known.get(name, ()), *known.get(f"model.{name}", ())]
        kinds += known.get(f"backbone.{name.removeprefix('model.')}", ())
    kinds += [other for group in _SAME_INPUT if set(group) & set(kinds) for other in group]
    stems = [TENSOR_NAMES[kind] for kind in kinds] + [_JOINED[k] for k in kinds if k in _JOINED]
    return [f"{stem.format(bid=index and index[0])}.weight" for stem in stems]


def _in_models_order(means: Tensor, model: nn.Module, use: Use) -> Tensor:
    """llama.cpp tiles the value heads of a gated delta net whose projections are apart."""
    owner, _, name = use.module_name.rpartition(".")
    net: Any = model.get_submodule(owner)
    if name != "out_proj" or not all(hasattr(net, part) for part in ("in_proj_z", "num_k_heads")):
        return means
    return Tiling(net.num_k_heads, net.num_v_heads // net.num_k_heads).untile(means)


def _means(entry: Entry, matrix: Matrix, use: Use) -> Tensor | None:
    """None if no token reached the matrix."""
    sums = entry.sums.view(-1, matrix.shape[-1])
    if not sums.any() or (entry.counts is not None and not entry.counts.any()):
        return None
    if not matrix.experts:
        return sums[0] if entry.counts is None else sums[0] / entry.counts[0]
    shares_input = use.parameter_name != "down_proj"
    if entry.counts is not None:
        return expert_means(sums, entry.counts, shares_input)
    # The legacy form marks an expert that was never chosen with ones, or with zeros.
    chosen = sums.any(1) & (sums != 1).any(1)
    if not chosen.any():
        return None
    assumed = expert_means(sums * chosen[:, None], chosen.float(), shares_input)
    return torch.where(chosen[:, None], sums, assumed)


def _fits(entry: Entry, matrix: Matrix) -> bool:
    experts = matrix.shape[:-2].numel()
    counts_fit = entry.counts is None or len(entry.counts) == experts
    return counts_fit and len(entry.sums) == experts * matrix.shape[-1]


def read_imatrix(path: str | os.PathLike[str], model: nn.Module) -> dict[str, Tensor]:
    """Read a file from llama.cpp's llama-imatrix as `quantize_model`'s `importance`.

    Both the GGUF form and the legacy one are read. `model` gives the names and shapes, and may be
    on the meta device.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    entries = read_entries(path)
    importance: dict[str, Tensor] = {}
    # Routers stay in float, so their entries are of no use.
    unplaced = {name for name in entries if ".ffn_gate_inp" not in name}
    lacking = []
    for matrix in (matrix for matrix in find_matrices(model) if matrix.takes_activations):
        use = next(use for use in matrix.uses if not isinstance(use.module, nn.Embedding))
        if use.format is not None:
            raise ValueError(f"{use.name} is already packed; give the float model")
        if is_router(model, use):
            continue
        candidates = _ggml_names(matrix, use)
        present = [name for name in candidates if name in entries]
        fitting = [name for name in present if _fits(entries[name], matrix)]
        if present and not fitting:
            raise ValueError(
                f"{path} has {len(entries[present[0]].sums)} values for {present[0]}, but "
                f"{use.name} needs {' x '.join(map(str, (*matrix.shape[:-2], matrix.shape[-1])))}; "
                "was it made for another model?"
            )
        unplaced.difference_update(fitting)
        if fitting and (means := _means(entries[fitting[0]], matrix, use)) is not None:
            importance[use.key] = _in_models_order(means, model, use)
        # llama-imatrix leaves out the head unless it is asked, and all but the text model.
        elif any(name.startswith("blk.") for name in candidates):
            lacking.append(use.name)

    if not importance:
        raise ValueError(
            f"nothing in {path} matches a matrix of this model; it has {format_names(entries)}"
        )
    gaps = [f"nothing for {format_names(lacking)}"] if lacking else []
    if unplaced:
        gaps.append(f"entries that match no matrix: {format_names(sorted(unplaced))}")
    if gaps:
        warnings.warn(f"{path} has {'; and '.join(gaps)}. Is it this model's?", stacklevel=2)
    return importance
