"""GPTQ and AWQ: `qweight`, with `scales` and `qzeros` for each group. Both have K first."""

from typing import Any

import torch
from torch import Tensor

from ..._formats.repacking import IntegerRows, Rows, integer_format, unpack_bits
from .layout import Layout, Settings, Stored, group_size, stated
from .tensors import FLOATS

_WORDS = ("I32",)
# Which nibble of an AWQ word holds each of its eight rows.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


class _Grouped(Layout):
    def float_name(self, name: str) -> str | None:
        return name.removesuffix("qweight") + "weight" if name.endswith(".qweight") else None

    def _is_symmetric(self) -> bool:
        raise NotImplementedError

    def _claim_codes(self, name: str, height: int, width: int) -> int:
        """Returns their bits."""
        raise NotImplementedError

    def _codes(self, words: Tensor, bits: int) -> tuple[Tensor, int]:
        """With K last, and the bits that each takes there."""
        raise NotImplementedError

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        """`[groups, rows]`."""
        raise NotImplementedError

    def quantized(self, name: str, width: int) -> Stored:
        tensors, start = self.tensors, name.removesuffix("qweight")
        scales, zeros, order = start + "scales", start + "qzeros", start + "g_idx"
        groups, height = tensors.claim(scales, FLOATS, (None, None)).shape
        bits = self._claim_codes(name, height, width)
        group = group_size(scales, width, groups, list(stated(self.settings, "group_size")))
        tensors.claim(zeros, _WORDS, (groups, -(-height * bits // 32)))
        if order in tensors:
            tensors.claim(order, ("I32", "I64"), (width,))
        is_symmetric = self._is_symmetric()

        def read() -> Rows:
            if order in tensors and (tensors.read(order) != torch.arange(width) // group).any():
                raise ValueError(f"{order} scatters its groups (act-order), or is damaged")
            points = self._zeros(tensors.read(zeros), bits)[:, :height].T
            if is_symmetric and (points != 2 ** (bits - 1)).any():
                raise ValueError(
                    f"{zeros} is not symmetric, as config.json states; that may give the wrong "
                    "checkpoint_format"
                )
            codes, size = self._codes(tensors.read(name), bits)
            return IntegerRows(codes, size, width, group, tensors.read(scales).T, points)

        format = integer_format(bits + (not is_symmetric), width, group)
        return Stored(name, (height, width), format, read)


class Gptq(_Grouped):
    title = "GPTQ"

    @staticmethod
    def _version(settings: Settings) -> Any:
        return settings.get("checkpoint_format") or settings.get("format") or "gptq"

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        has_groups = settings.get("group_size") != -1 and not settings.get("static_groups")
        if has_groups and any(stated(settings, "desc_act")):
            return "act-order (desc_act)"
        version = "marlin" if settings.get("is_marlin_format") else cls._version(settings)
        if version not in ("gptq", "gptq_v2"):
            return f"the {version} layout"
        if (words := settings.get("pack_dtype") or "int32") != "int32":
            return f"words of {words}"
        if extra := next(filter(settings.get, ("rotation", "adapter")), None):
            return f"its {extra}"
        # Layers that stay in float are listed with 16.
        odd = (bits for bits in stated(settings, "bits") if bits not in (2, 3, 4, 8, 16, 32))
        return next((f"{bits} bits" for bits in odd), None)

    def _is_symmetric(self) -> bool:
        return self.settings.get("sym") is True and all(stated(self.settings, "sym"))

    def _claim_codes(self, name: str, height: int, width: int) -> int:
        words = self.tensors.claim(name, _WORDS, (None, height)).shape[0]
        return self.check_bits(name, 32 * words / width, "bits")

    def _codes(self, words: Tensor, bits: int) -> tuple[Tensor, int]:
        return words.T.contiguous(), bits

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        if self._version(self.settings) == "gptq_v2":
            return unpack_bits(words, bits)
        if 32 % bits:
            return (unpack_bits(words, bits) + 1) % (1 << bits)
        # Version 1 stores each less 1. GPTQModel subtracts whole words, so a zero has borrowed.
        return unpack_bits(words + sum(1 << place for place in range(0, 32, bits)), bits)


class Awq(_Grouped):
    title = "AWQ"

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        version = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if version != "gemm":
            return f"the {version} layout"
        if settings.get("backend") == "llm-awq":
            return "the llm-awq layout"
        odd = (bits for bits in stated(settings, "bits") if bits not in (4, 16, 32))
        return next((f"{bits} bits" for bits in odd), None)

    def _is_symmetric(self) -> bool:
        is_stated = self.settings.get("zero_point") is False or self.settings.get("sym") is True
        return is_stated and all(stated(self.settings, "sym"))

    def _claim_codes(self, name: str, height: int, width: int) -> int:
        self.tensors.claim(name, _WORDS, (width, -(-height // 8)))
        return 4

    def _codes(self, words: Tensor, bits: int) -> tuple[Tensor, int]:
        columns = words.T.contiguous()
        rows = [(columns >> 4 * nibble).to(torch.uint8) & 15 for nibble in _AWQ_NIBBLES]
        return torch.stack(rows, dim=1).flatten(0, 1), 8

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        return self._codes(words, bits)[0].T


class AutoRound(Gptq):
    """GPTQ's layout, with whole zero points unless the packing's name says otherwise."""

    title = "AutoRound"

    @staticmethod
    def packing(settings: Settings) -> str:
        return str(settings.get("packing_format") or settings.get("backend"))

    @staticmethod
    def _version(settings: Settings) -> Any:
        packing = AutoRound.packing(settings)
        versions = {"auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2"}
        versions["auto_round:gptqmodel"] = "gptq_v2"
        return versions.get(packing, packing)

    @classmethod
    def obstacle(cls, settings: Settings, config: Any) -> str | None:
        if (kind := settings.get("data_type", "int")) != "int":
            return f"weights of {kind}"
        if settings.get("rotation_config"):
            return "rotations"
        return super().obstacle(settings, config)
