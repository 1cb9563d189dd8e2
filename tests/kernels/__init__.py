"""The kernels on each target, and what plans, checks and tunes them."""
