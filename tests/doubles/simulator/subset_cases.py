"""Invalid Metal, each piece beside the valid Metal that is nearest to it."""

from typing import NamedTuple

_KERNEL = """#include <metal_stdlib>
using namespace metal;
{declarations}
kernel void probe(device float* y [[buffer(0)]], {parameters}) {{
  {body}
}}
"""


class Case(NamedTuple):
    source: str  # With `@` where the two versions differ.
    valid: str
    invalid: str
    message: str  # A pattern that the error must match.


def _source(body="", declarations="", parameters="uint i [[thread_position_in_grid]]"):
    return _KERNEL.format(declarations=declarations, parameters=parameters, body=body)


def _in_body(body, *case):
    return Case(_source(body), *case)


def _declared(declarations, *case):
    return Case(_source(declarations=declarations), *case)


def _parameter(parameters, *case):
    return Case(_source(parameters=parameters), *case)


_NO_SPACE = "needs an explicit address space"
_NO_MATCH = "no matching function"
_TO_BFLOAT = "bfloat has no implicit conversion"
_MATRICES = "simdgroup_half8x8 h; simdgroup_bfloat8x8 b; simdgroup_float8x8 f; "

CASES = {
    "pointer without address space": _in_body("@ float* p = y;", "device", "", _NO_SPACE),
    "reference without address space": _declared("void f(@ float& a) {}", "thread", "", _NO_SPACE),
    "member without address space": _declared("struct S { @ int* p; };", "device", "", _NO_SPACE),
    "result without address space": _declared(
        "@ int* f(device int* p) { return p; }", "device", "", _NO_SPACE
    ),
    "template without address space": _declared(
        "template <typename T> void f(@ T* p) {}", "device", "", _NO_SPACE
    ),
    "cast without address space": _in_body("y[0] = *(@ int*)y;", "device", "", _NO_SPACE),
    "cross-space pointer": _in_body("@ float* p = y;", "device", "threadgroup", "__local"),
    "cross-space cast": _in_body(
        "y[0] = *reinterpret_cast<@ int*>(y);", "device", "thread", "not allowed"
    ),
    "write to constant": Case(
        _source("z[0] = 1.0f;", parameters="@ float* z [[buffer(1)]]"),
        *("device", "constant", "read-only"),
    ),
    "threadgroup array in a helper": _declared(
        "void f() { @ float a[4]; }", "thread", "threadgroup", "local address space"
    ),
    "program-scope variable": _declared("@ int n = 1;", "constant", "", "constant address space"),
    "program-scope constexpr": _declared(
        "@ constexpr int n = 1;", "constant", "", "constant address space"
    ),
    "static member": _declared(
        "struct S { static @ constexpr int n = 1; };", "constant", "", "constant address space"
    ),
    "double": _in_body("@ a = y[0];", "float", "double", "no double"),
    "double in a comment": _in_body("@ double", "//", "", "no double"),
    "double in a live branch": _in_body("\n#if @\ndouble a;\n#endif", "0", "1", "no double"),
    "long long": _in_body("@ a = 1;", "long", "long long", "no long long"),
    "long long literal": _in_body("ulong a = @;", "1UL", "1ULL", "no long long"),
    "lambda": _in_body("auto f = @;", "1", "[] { return 1; }", "lambda"),
    "goto": _in_body("for (;;) @; end:;", "break", "goto end", "no goto"),
    "if constexpr": _in_body("if @ (true) y[0] = 1;", "", "constexpr", r"before C\+\+17"),
    "inheritance": _declared("struct A {}; struct B @ {};", "", ": A", "no inheritance"),
    "member function": _declared("struct S { @ void f() {} };", "static", "", "only static"),
    "constructor": _declared("struct S { @() {} };", "static void make", "S", "only static"),
    "half as a name": _in_body("int @ = 1;", "halves", "half", "error"),
    "kernel as a name": _in_body("int @ = 1;", "local", "kernel", "reserved"),
    "vertex as a name": _in_body("int @ = 1;", "global", "vertex", "reserved"),
    "fragment as a name": _in_body("int @ = 1;", "fragments", "fragment", "reserved"),
    "bfloat16 as a name": _declared("typedef bfloat @;", "bfloat16_t", "bfloat16", "reserved"),
    "compiler builtin": _in_body("y[0] = @(y[0]);", "fabs", "__builtin_fabsf", "not part of Metal"),
    "float to bfloat": _in_body("bfloat b = @(y[0]);", "static_cast<bfloat>", "", _TO_BFLOAT),
    "float to bfloat in a template": Case(
        _source("f<@>(y[0]);", "template <typename T> T f(float a) { return a; }"),
        *("half", "bfloat", _TO_BFLOAT),
    ),
    "float added into bfloat": _in_body(
        "@ b = static_cast<bfloat>(1.0f); b += y[0];", "float", "bfloat", _TO_BFLOAT
    ),
    "bfloat to half": _in_body("@ a = bfloat(y[0]);", "float", "half", "cannot initialize"),
    "bfloat to int": _in_body("@ a = bfloat(y[0]);", "float", "int", "only to float"),
    "maths on bfloat": _in_body("y[0] = fabs(@(y[0]));", "half", "bfloat", _NO_MATCH),
    "simd_sum of bfloat": _in_body("y[0] = simd_sum(@(y[0]));", "half", "bfloat", _NO_MATCH),
    "simd_sum of long": _in_body("y[0] = simd_sum(@(i));", "int", "long", _NO_MATCH),
    "min of int and uint": _in_body("y[0] = min(i, @);", "1u", "1", _NO_MATCH),
    "max of float and half": _in_body("y[0] = max(y[0], @);", "1.0f", "1.0h", _NO_MATCH),
    "implicit vector conversion": _in_body(
        "float4 v = @(uint4(1, 2, 3, 4));", "float4", "", "cannot initialize"
    ),
    "vector cast": _in_body("uint2 v = @(ushort4(1));", "as_type<uint2>", "(uint2)", "conver"),
    "vector of too few": _in_body("float4 v = float4(1, 2, @);", "3, 4", "3", _NO_MATCH),
    "OpenCL vector literal": _in_body("float2 v = @(1, 2);", "float2", "(float2)", "write a vec"),
    "OpenCL component": _in_body("y[0] = float2(1).@;", "x", "s0", "xyzw"),
    "vector comparison": _in_body("int2 v = int2(1) @ int2(2);", "+", "<", "comparing vectors"),
    "as_type of another size": _in_body("as_type<@>(y[0]);", "half2", "half", "same size"),
    "mixed matrix operands": _in_body(
        _MATRICES + "simdgroup_multiply_accumulate(f, h, @, f);", "h", "b", _NO_MATCH
    ),
    "matrix load that converts": _in_body(_MATRICES + "simdgroup_load(@, y);", "f", "h", _NO_MATCH),
    "matrix elements": _in_body(_MATRICES + "f@;", " = {}", ".thread_elements()", "no member"),
    "non-ASCII comment": _in_body("// 2 @ 2", "x", "\u00d7", "not ASCII"),
    "local include": _declared(
        "#include @", "<metal_simdgroup_matrix>", '"common.h"', "cannot #include"
    ),
    "mixed position widths": _parameter(
        "uint3 a [[threadgroup_position_in_grid]], @ b [[thread_position_in_grid]]",
        *("uint3", "uint", "one width"),
    ),
    "signed position": _parameter("@ a [[thread_position_in_grid]]", "ushort", "int", "uint or"),
    "vector index": _parameter("@ a [[thread_index_in_simdgroup]]", "uint", "uint2", "scalar"),
    "unknown attribute": _parameter(
        "uint a [[@]]", "thread_index_in_simdgroup", "lane_id", "not in the subset"
    ),
    "buffer by value": _parameter("@ n [[buffer(1)]]", "constant long&", "long", "a buffer is"),
    "buffer used twice": _parameter("device int* z [[buffer(@)]]", "1", "0", "two parameters"),
    "too many buffers": _parameter("device int* z [[buffer(@)]]", "30", "31", "31 buffers"),
}
