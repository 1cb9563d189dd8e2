"""Names for the hardware."""

import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch


@cache
def processor_name() -> str:
    """On a Mac this is the chip, which is its GPU too."""
    name = platform.machine()
    if sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(query, capture_output=True, text=True).stdout.strip() or name
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = (line for line in cpuinfo.read_text().splitlines() if "model name" in line)
        return next(lines, name).partition(": ")[2] or name
    return name


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{processor_name()}, {torch.get_num_threads()} threads"
    return processor_name()
