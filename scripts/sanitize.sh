#!/usr/bin/env bash
# Runs the kernel suite on an NVIDIA GPU under compute-sanitizer, natively and in portable mode.
set -euo pipefail

# Without torch's caching allocator, each tensor has bounds of its own.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# cuda-bindings probes for functions that the driver may lack, which would count as API errors.
# The backend checks the status of each call that it makes.
for tool in ${TOOLS:-memcheck racecheck}; do
  compute-sanitizer --tool "$tool" --target-processes all --error-exitcode 1 --report-api-errors no \
    --kernel-name 'regex=^(qmv|qmm|merge_splits|dequantize|gather|moe|qkv|gated|rms_norm|rotary|kv)_' \
    "${PYTHON:-python3}" -m pytest -q -k cuda "$@" \
    tests/test_{linear,row,fused,fragment,expert,wave,cache}_kernels.py tests/test_routing.py
done
