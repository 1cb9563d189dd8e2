#!/usr/bin/env bash
# Runs the kernel suite on an NVIDIA GPU under compute-sanitizer, natively and in portable mode.
# Arguments go to pytest. JOBS sanitizers run at once, and each takes up to 14 GB of GPU memory.
set -euo pipefail
PYTHON=${PYTHON:-python3}
JOBS=${JOBS:-1}

# Some tests pack weights on the CPU. That library is built first, outside the sanitizer.
"$PYTHON" -c 'import torch, torch_metalq; torch_metalq.quantize(torch.ones(1, 256), "q4_k")'

# Without torch's caching allocator, each tensor has bounds of its own.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1
# cuda-bindings probes for functions that the driver may lack, which would count as API errors.
# The backend checks the status of each call that it makes.
for tool in ${TOOLS:-memcheck racecheck}; do
  seq "$JOBS" | xargs -P "$JOBS" -I SHARD \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
    --kernel-name 'regex=^(qmv|qmm|merge_splits|dequantize|gather|moe|qkv|gated|rms_norm|rotary|kv)_' \
    "$PYTHON" -m pytest -q -o faulthandler_timeout=120 -k cuda --shard "SHARD/$JOBS" "$@" \
    tests/kernels/test_{linear,row,fused,fragment,expert,wave,cache}_kernels.py tests/kernels/test_routing.py
done
