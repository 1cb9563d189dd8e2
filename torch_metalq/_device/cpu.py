"""The CPU, and its C++ kernels."""

import torch

from .._formats import CODEBOOK_NAMES, codebook
from .._formats.native import load_cpu_kernels
from .._ops.operator import Operator
from .backends import Backend
from .device import Device, Selection, processor_name
from .program import Call, Instruction, NativeReplayer, Replayer


class _CpuBackend(Backend):
    """The kernels register with the dispatcher, so only the call that loads them comes this way."""

    name = "cpu"

    def _run(self, call: Operator) -> torch.Tensor:
        if not call.has_cpu_kernel:
            return call.reference()
        y: torch.Tensor = getattr(torch.ops.metalq, call.name)(*call.arguments)
        return y

    @property
    def replayer(self) -> Replayer:
        return NativeReplayer(torch.ops._metalq_cpu)

    def _resolve(self, call: Call, ours: Operator) -> Instruction:
        return Instruction(call, 1, True, self.replayer.lower(call))


class Cpu(Device):
    is_gpu = False

    @staticmethod
    def present() -> list[str]:
        return ["cpu"]

    def _load(self) -> Selection:
        isa = load_cpu_kernels({name: codebook(name) for name in CODEBOOK_NAMES})
        return Selection(_CpuBackend(), f"C++ kernels for {isa}")

    @property
    def name(self) -> str:
        return f"{processor_name()}, {torch.get_num_threads()} threads"

    def empty_cache(self) -> None:
        """torch keeps none here."""
