"""Edits to LLVM IR, as text, that every kernel gets alike on its way to Mesa."""

import re
from collections import Counter

_VALUE = r"%[\w.]+"


def to_kernel_ir(ir: str, threads: int) -> str:
    """Makes `entry` a kernel, and gives back to variables the address spaces that C++ lacks."""
    # As in Apple's own IR, 64-bit integers are not native.
    ir = re.sub(r'(target datalayout = "[^"]*)"', r'\1-n8:16:32"', ir).replace("-G1", "")
    for line in re.findall(r"^@.* (?:global|constant) .*$", ir, re.MULTILINE):
        name, space = line.split()[0], 3 if 'section "threadgroup"' in line else 2
        rest = line.removeprefix(name)
        rest = re.sub(r'addrspace\(\d\) |, section "\w+"|, comdat(\(\S+\))?', "", rest)
        rest = re.sub(" (?=global|constant)", f" addrspace({space}) ", rest, count=1)
        use, typed = rf"{re.escape(name)}(?![\w.$])", f"ptr addrspace({space}) {name}"
        ir = re.sub(rf"ptr addrspace\(\d\) {use}", typed, ir.replace(line, "\0"))
        ir = re.sub(rf"(?<!addrspace\(\d\) ){use}", f"addrspacecast ({typed} to ptr)", ir)
        ir = ir.replace("\0", name + rest)
    ir = re.sub(
        r"spir_func (void @entry\(.*) \{", r"spir_kernel \1 !reqd_work_group_size !9000000 {", ir
    )
    return f"""{ir}
!9000000 = !{{i32 {threads}, i32 1, i32 1}}
!opencl.ocl.version = !{{!9000001}}
!9000001 = !{{i32 2, i32 0}}
"""


def with_vector_copies(ir: str) -> str:
    """Metal's vectors move as values, but those in include/ are structs, which move by memcpy."""
    pointer = r"(ptr(?: addrspace\(\d\))?)[^,]* align 16 [^,]*?(%[\w.]+)"
    copy = rf"(?:tail )?call void @llvm.memcpy\S+\({pointer}, {pointer}, i64 16, .*"

    def move(match: re.Match[str]) -> str:
        value = f"%copy.{match.start()}"
        return (
            f"{value} = load <4 x i32>, {match[3]} {match[4]}, align 16\n"
            f"  store <4 x i32> {value}, {match[1]} {match[2]}, align 16"
        )

    return re.sub(copy, move, ir)


def _without_tables(ir: str) -> str:
    """Puts constant tables at made-up addresses, because the mock GPU cannot upload them."""
    for i, line in enumerate(re.findall(r"^@.* addrspace\(2\) constant .*$", ir, re.MULTILINE)):
        address = f"inttoptr (i64 {(i + 1) << 20} to ptr addrspace(2))"
        ir = re.sub(rf"{re.escape(line.split()[0])}(?![\w.$])", address, ir.replace(line, ""))
    return ir


def _with_fused_products(ir: str) -> str:
    """Fuses a product into its only use, a sum. Mesa would first reorder sums, and lose half."""
    uses = Counter(re.findall(_VALUE, ir))
    pattern = rf"({_VALUE}) = {{}} (?:[a-z]+ )*?(float|half) (\S+), (\S+)$".format
    products = re.findall(pattern("fmul"), ir, re.MULTILINE)
    factors = {name: (a, b) for name, _, a, b in products if uses[name] == 2}
    functions = {"float": "@llvm.fma.f32", "half": "@llvm.fma.f16"}

    def fuse(match: re.Match[str]) -> str:
        name, kind, *terms = match.groups()
        for product, other in (terms[::-1], terms):
            if product in factors:
                operands = ", ".join(f"{kind} {value}" for value in (*factors[product], other))
                return f"{name} = call {kind} {functions[kind]}({operands})"
        return match[0]

    missing = [f"declare {t} {f}({t}, {t}, {t})\n" for t, f in functions.items() if f not in ir]
    return re.sub(pattern("fadd"), fuse, ir, flags=re.MULTILINE) + "".join(missing)


def _with_pinned_addresses(ir: str) -> str:
    """Hides how an address was made from later blocks. Mesa would make it again inside loops."""
    blocks = ir.split("\n\n")
    users = Counter(name for block in blocks for name in set(re.findall(_VALUE, block)))
    merged = set(re.findall(_VALUE, "".join(re.findall(r"= phi .*", ir))))

    def pin(match: re.Match[str]) -> str:
        name, made, pointer = match.groups()
        if users[name] == 1 or name in merged:
            return match[0]
        step = f"%pin.{name[1:]}"
        return (
            f"{step}.a = {made}\n  {step}.b = ptrtoint {pointer} {step}.a to i64\n"
            f"  {step}.c = and i64 {step}.b, {2**63 - 1}\n"
            f"  {name} = inttoptr i64 {step}.c to {pointer}"
        )

    return re.sub(rf"({_VALUE}) = (getelementptr .*?(ptr addrspace\([13]\)) .*)", pin, ir)


def _with_half_registers(ir: str) -> str:
    """Says that half of a word is half of a register. Mesa would copy it out."""
    high = dict(re.findall(rf"({_VALUE}) = lshr (?:exact )?i32 ({_VALUE}), 16$", ir, re.MULTILINE))

    def take(match: re.Match[str]) -> str:
        name, word = match.groups()
        pair = f"%pair.{name[1:]}"
        return (
            f"{pair} = bitcast i32 {high.get(word, word)} to <2 x i16>\n"
            f"  {name} = extractelement <2 x i16> {pair}, i32 {int(word in high)}"
        )

    return re.sub(rf"({_VALUE}) = trunc (?:nuw |nsw )*i32 ({_VALUE}) to i16", take, ir)


def _without_loop_hints(ir: str) -> str:
    """LLVM has obeyed them, and llvm-spirv would turn them into invalid control flow."""
    return re.sub(r", !llvm\.loop !\d+", "", ir)


def for_mesa(ir: str) -> str:
    """Mesa is tuned for graphics. These keep it from undoing what LLVM has just done."""
    for edit in _without_tables, _with_fused_products, _with_pinned_addresses, _with_half_registers:
        ir = edit(ir)
    return _without_loop_hints(ir)
