"""What the native code is built for: each of the CPU's instruction sets, and MPS.

The CPU's libraries depend on the formats, so _formats/native.py describes them.
"""

import platform
import subprocess
import sys
from pathlib import Path

from .native_build import NativeBuildError, NativeLibrary, load_library
from .settings import source_dir, word

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first, with the features each needs, as Linux names them.
INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon_i8mm": ("asimd", "asimddp", "i8mm"),
    "neon_dotprod": ("asimd", "asimddp"),
    "neon": ("asimd",),
    "generic": (),
}


def compile_flags(isa: str, system: str) -> tuple[str, ...]:
    """The flags that build the kernels for `isa` on `system`, a value of sys.platform."""
    if isa.startswith("avx"):
        target = [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[isa]]
    elif isa in ("neon_i8mm", "neon_dotprod"):
        dotprod = "-mcpu=apple-m1" if system == "darwin" else "-march=armv8.2-a+dotprod"
        target = [f"{dotprod}+i8mm" if isa == "neon_i8mm" else dotprod]
    else:
        target = []
    return (
        "-O3",
        "-DNDEBUG",
        "-Wall",
        "-Wextra",
        "-fvisibility=hidden",
        # The kernels fuse where they mean to; elsewhere it would make bits depend on the compiler.
        "-ffp-contract=off",
        f"-DMETALQ_ISA_{isa.upper()}",
        *target,
    )


def supported_isas() -> list[str]:
    """The instruction sets this machine can run, best first."""
    features = _cpu_features()
    return [isa for isa, needs in INSTRUCTION_SETS.items() if features.issuperset(needs)]


def choose_isa() -> str:
    """The best instruction set here, or the one that TORCH_METALQ_CPU_ISA names."""
    supported = supported_isas()
    # In published peak rates, i8mm gains nothing on Apple's cores to repay its extra shuffles.
    best = next(isa for isa in supported if (sys.platform, isa) != ("darwin", "neon_i8mm"))
    isa = word("TORCH_METALQ_CPU_ISA") or best
    if isa not in supported:
        problem = "not supported by this CPU" if isa in INSTRUCTION_SETS else "unknown"
        raise NativeBuildError(
            f"TORCH_METALQ_CPU_ISA={isa} is {problem}; choose from {', '.join(supported)}"
        )
    return isa


def _cpu_features() -> set[str]:
    if (sys.platform, platform.machine()) == ("darwin", "arm64"):
        # Every Apple silicon Mac has dot products.
        return set(INSTRUCTION_SETS["neon_i8mm" if _mac_has_i8mm() else "neon_dotprod"])
    try:
        with Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                label, _, features = line.partition(":")
                if label.strip() in ("flags", "Features"):
                    return set(features.split())
    except OSError:
        pass
    return set()


def _mac_has_i8mm() -> bool:
    query = ["/usr/sbin/sysctl", "-n", "hw.optional.arm.FEAT_I8MM"]
    try:
        return subprocess.run(query, capture_output=True, text=True).stdout.strip() == "1"
    except OSError:  # as in a sandbox
        return False


def mps_library() -> NativeLibrary:
    # No -std: cpp_extension passes the one that this torch's headers need.
    return NativeLibrary(
        name="metalq_mps",
        root=source_dir("csrc"),
        sources=("mps/bridge.mm", "mps/replay.cpp"),
        folders=("mps", "common"),
        compile_flags=("-O2", "-fno-objc-arc"),
        link_flags=("-framework", "Metal", "-framework", "Foundation"),
    )


def load_mps_bridge() -> None:
    """Register `torch.ops._metalq_bridge`. Raises NativeBuildError if that cannot be done."""
    load_library(mps_library())
