"""What our kernels would cost on an Apple GPU, counted in Mesa's machine code for the M1.

Nothing runs, and nothing is timed. docs/benchmarks.md#a-static-model-of-apples-gpu has the limits.
"""
