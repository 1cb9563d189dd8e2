"""Turns a kernel's preprocessed Metal text into plain C++ with one entry point, `entry`."""

import re

from torch_metalq._plan.launch import Kernel

_POSITIONS = {
    "threadgroup_position_in_grid": "uint(get_group_id(0))",
    "thread_position_in_grid": "uint(get_global_id(0))",
    "thread_position_in_threadgroup": "uint(get_local_id(0))",
    "thread_index_in_threadgroup": "uint(get_local_id(0)) % {threads}",
    "simdgroup_index_in_threadgroup": "get_sub_group_id() % ({threads} / 32)",
    "thread_index_in_simdgroup": "get_sub_group_local_id() % 32",
}
# llvm_ir.py finds these by their section.
_SHARED = 'static __attribute__((section("threadgroup"), aligned(16), loader_uninitialized))'
_DEVICE_SPACE, _CONSTANT_SPACE = 1, 2


def _entry(text: str, kernel: Kernel) -> str:
    signature = re.search(rf"\bkernel\s+void\s+{kernel.family}\s*\(([^{{]*)\)\s*{{", text)
    if not signature:
        raise ValueError(f"the text has no kernel called {kernel.family}")
    buffers, arguments = [], []
    for index, parameter in enumerate(signature[1].split(",")):
        words = re.findall(r"\w+", parameter)
        if words[-1] in _POSITIONS:
            arguments.append(_POSITIONS[words[-1]].format(threads=kernel.threads))
        elif "buffer" in words:
            space = _CONSTANT_SPACE if "constant" in words else _DEVICE_SPACE
            wrapper = "AnyReference" if "&" in parameter else "AnyPointer"
            buffers.append(f"__attribute__((address_space({space}))) char* b{index}")
            arguments.append(f"{wrapper}{{(void*)b{index}}}")
        else:
            raise ValueError(f"`{parameter.strip()}` is neither a buffer nor a known position")
    call = f"{kernel.instance}({', '.join(arguments)});"
    return f'\nextern "C" void entry({", ".join(buffers)}) {{ {call} }}\n'


def to_cpp(text: str, kernel: Kernel) -> str:
    entry = _entry(text, kernel)
    text = re.sub(r"(?<=[;{}])(\s*)threadgroup(?=\s+\w+\s+\w+\s*[\[;])", rf"\1{_SHARED}", text)
    text = re.sub(r"\[\[[^\]]*\]\]|\b(device|thread|threadgroup|kernel)\b(?!\")", "", text)
    text = re.sub(r"\b(\d+\.\d*)h\b", r"\1f16", text)
    return re.sub(r"\bconstant\b", "const", text) + entry
