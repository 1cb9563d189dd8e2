"""FP8, gpt-oss's MXFP4 and compressed-tensors: a matrix with K last, and scales named after it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._formats.repacking import (
    FloatRows,
    Fp4Rows,
    IntegerRows,
    Rows,
    fp4_format,
    integer_format,
    plain_format,
    power_of_two,
    unpack_bits,
)
from .layout import Layout, Settings, Stored, group_size, stated
from .tensors import FLOATS

_FLOAT8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("U8", "F8_E8M0")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized", None),
)


class Mxfp4(Layout):
    title = "MXFP4"

    def float_name(self, name: str) -> str | None:
        return name.removesuffix("_blocks") if name.endswith("_blocks") else None

    def quantized(self, name: str, width: int) -> Stored:
        tensors, scales = self.tensors, name.removesuffix("blocks") + "scales"
        *rows, groups, _ = tensors.claim(name, ("U8",), (None, None, width // 32, 16)).shape
        tensors.claim(scales, ("U8",), (*rows, groups))

        def read() -> Rows:
            return Fp4Rows(tensors.read(name).view(-1, 16 * groups), tensors.rows(scales))

        return Stored(name, (*rows, 32 * groups), fp4_format(width, 32), read)


class Fp8(Layout):
    title = "FP8"
    # That of the scales. They multiply, in spite of it.
    _usual_suffix = "_scale_inv"

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        return "FP4 experts" if getattr(config, "expert_dtype", None) == "fp4" else None

    def float_name(self, name: str) -> str | None:
        return name if self.tensors.headers[name].type in _FLOAT8 else None

    def _blocks(self) -> list[Sequence[Any]]:
        """The rows and columns that may share a scale. None stands for all."""
        block = self.settings.get("weight_block_size")
        return [block] if isinstance(block, list) and len(block) == 2 else [(None, None), (1, None)]

    def _grid(self, name: str, shape: Sequence[int]) -> tuple[int, Callable[[Tensor], Tensor]]:
        """The columns that share a scale, and how to get `[rows, groups]` from that tensor."""
        *stack, height, width = shape
        own = self.tensors.claim(name, (*FLOATS, *_EXPONENTS)).shape
        if math.prod(own) == math.prod(stack):
            own = (*stack, 1, 1)
        elif own == (*stack, height):
            own = (*own, 1)
        else:
            self.tensors.claim(name, (*FLOATS, *_EXPONENTS), (*stack, None, None))
        run = group_size(name, height, own[-2], [block[0] for block in self._blocks()])
        group = group_size(name, width, own[-1], [block[1] for block in self._blocks()])
        return group, lambda grid: grid.view(own)[..., torch.arange(height) // run, :].flatten(
            0, -2
        )

    def _scales(self, name: str) -> Tensor:
        scales = self.tensors.read(name)
        return power_of_two(scales) if scales.itemsize == 1 else scales.float()

    def _claim_matrix(self, name: str, types: Sequence[str]) -> tuple[int, ...]:
        dimensions = 2 if name.endswith((".weight", ".weight_packed")) else 3
        return self.tensors.claim(name, types, [None] * dimensions).shape

    def quantized(self, name: str, width: int) -> Stored:
        shape = self._claim_matrix(name, _FLOAT8)
        scales = name + ("_scale" if f"{name}_scale" in self.tensors else self._usual_suffix)
        group, by_row = self._grid(scales, shape)

        def read() -> Rows:
            return FloatRows(self.tensors.rows(name), by_row(self._scales(scales)), group)

        return Stored(name, shape, plain_format(width), read, name.endswith(".weight"))


class CompressedTensors(Fp8):
    title = "compressed-tensors"
    _usual_suffix = "_scale"

    @staticmethod
    def _schemes(settings: Settings) -> list[Settings]:
        """Those of weights. Activations have their own, which we have no use for."""
        return [scheme for scheme in stated(settings, "weights") if isinstance(scheme, dict)]

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        sparsity = settings.get("sparsity_config") or {}
        if (format := next(stated(sparsity, "format"), "dense")) != "dense":
            return f"the {format} layout"
        if settings.get("transform_config"):
            return "rotations (transform_config)"
        for format in (settings.get("format"), *stated(settings.get("config_groups"), "format")):
            if format not in _COMPRESSED_FORMATS:
                return f"the {format} layout"
        orders = (scheme.get("actorder") for scheme in cls._schemes(settings))
        is_scattered = any(order in (True, "group", "dynamic") for order in orders)
        return "act-order (actorder: group)" if is_scattered else None

    def float_name(self, name: str) -> str | None:
        if name.endswith(".weight_packed"):
            return name.removesuffix("_packed")
        is_matrix = name.endswith((".weight", "_proj"))
        return name if is_matrix and self.tensors.headers[name].type in (*_FLOAT8, "I8") else None

    def _blocks(self) -> list[Sequence[Any]]:
        blocks: list[Sequence[Any]] = []
        for scheme in self._schemes(self.settings):
            block = scheme.get("block_structure")
            rows = None if scheme.get("strategy") == "tensor" else 1
            is_pair = isinstance(block, list) and len(block) == 2
            blocks.append(block if block and is_pair else (rows, scheme.get("group_size")))
        return blocks

    def quantized(self, name: str, width: int) -> Stored:
        kind = self.tensors.headers[name].type
        if kind in _FLOAT8:
            return super().quantized(name, width)
        return self._fp4(name, width) if kind == "U8" else self._integers(name, width)

    def _fp4(self, name: str, width: int) -> Stored:
        tensors, start = self.tensors, name.removesuffix("packed")
        scales, divisor = start + "scale", start + "global_scale"
        height = tensors.claim(name, ("U8",), (None, width // 2)).shape[0]
        is_nvfp4 = tensors.claim(scales, (*_EXPONENTS, "F8_E4M3")).type == "F8_E4M3"
        group = 16 if is_nvfp4 else 32
        tensors.claim(scales, (*_EXPONENTS, "F8_E4M3"), (height, -(-width // group)))
        if is_nvfp4 and tensors.claim(divisor, FLOATS).shape:
            tensors.claim(divisor, FLOATS, (1,))

        def read() -> Rows:
            factors = (1 / tensors.read(divisor).float()).expand(height, 1) if is_nvfp4 else None
            return Fp4Rows(tensors.read(name), tensors.read(scales).view(torch.uint8), factors)

        return Stored(name, (height, width), fp4_format(width, group), read)

    def _integers(self, name: str, width: int) -> Stored:
        tensors, start = self.tensors, name.removesuffix("_packed")
        scales, zeros, sizes = start + "_scale", start + "_zero_point", start + "_shape"
        schemes = [s for s in self._schemes(self.settings) if s.get("type", "int") == "int"]
        is_packed = name != start
        shape = self._claim_matrix(name, ("I32",) if is_packed else ("I8",))
        counts = [scheme.get("num_bits") for scheme in schemes]
        bits = 4 if counts and all(count == 4 for count in counts) else 8
        if is_packed:
            fitting = (n for n in range(1, 9) if n in counts and -(-width * n // 32) == shape[1])
            bits = next(fitting, 0) or self.check_bits(name, 32 * shape[1] / width, "num_bits")
            shape = (shape[0], width)
            tensors.claim(sizes, ("I32", "I64"), (2,))
        group, by_row = self._grid(scales, shape)
        grid = tensors.headers[scales].shape
        symmetries = [scheme.get("symmetric", True) for scheme in schemes]
        has_zeros = zeros in tensors or not any(symmetries)
        if has_zeros and tensors.claim(zeros, ("I8", "I32")).type == "I32":
            tensors.claim(zeros, ("I32",), (-(-shape[0] * bits // 32), grid[-1]))
        elif has_zeros:
            tensors.claim(zeros, ("I8",), grid)
        # Packed codes count from the lowest, and the others are made to.
        size = bits if is_packed else 8

        def read() -> Rows:
            if is_packed and tuple(own := tensors.read(sizes).tolist()) != shape:
                raise ValueError(f"{sizes} says {own}, but the model needs {list(shape)}")
            points = tensors.read(zeros) if has_zeros else torch.zeros(grid, dtype=torch.int8)
            if points.dtype == torch.int32:
                points = unpack_bits(points.T.contiguous(), bits)[:, : shape[0]].T
            else:
                points = by_row(points.short() + 2 ** (size - 1))
            if all(symmetries) and (points != 1 << size - 1).any():
                raise ValueError(f"{zeros} is not symmetric, as config.json states")
            codes = tensors.read(name) if is_packed else tensors.rows(name).view(torch.uint8) ^ 128
            return IntegerRows(codes, size, shape[-1], group, by_row(self._scales(scales)), points)

        format = integer_format(bits + (has_zeros and not all(symmetries)), shape[-1], group)
        return Stored(name, shape, format, read, start.endswith(".weight"))
