"""Exits with 0 only if this Mac's GPU has what the kernels need: bfloat and simdgroup matrices.

A virtual machine's GPU may lack them, or leave results unwritten, though torch reports it. This
uses nothing of torch-metalq, so that a fault of ours cannot pass for a missing GPU.
"""

import sys

import torch

SOURCE = """
#include <metal_stdlib>
#include <metal_simdgroup_matrix>
using namespace metal;

kernel void square(device const bfloat* x [[buffer(0)]], device float* y [[buffer(1)]]) {
  simdgroup_matrix<bfloat, 8, 8> matrix;
  simdgroup_matrix<float, 8, 8> sums = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  simdgroup_load(matrix, x, 8);
  simdgroup_multiply_accumulate(sums, matrix, matrix, sums);
  simdgroup_store(sums, y, 8);
}
"""


def fault() -> str | None:
    if not torch.backends.mps.is_available():
        return "torch finds no MPS device"
    # Small whole numbers, so that every sum is exact.
    x = torch.arange(64.0).view(8, 8) % 3
    try:
        y = torch.zeros(8, 8, device="mps")
        library = torch.mps.compile_shader(SOURCE)
        library.square(x.bfloat16().to("mps"), y, threads=32, group_size=32)
        return None if torch.equal(y.cpu(), x @ x) else "it gets a small product wrong"
    except (RuntimeError, SyntaxError, TypeError) as error:
        return str(error)


if __name__ == "__main__":
    if found := fault():
        sys.exit(f"This GPU cannot run the kernels: {found}")
    print("This GPU can run the kernels.")
