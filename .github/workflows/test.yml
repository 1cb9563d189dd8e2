name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
        env:
          # The default Linux wheel brings gigabytes of CUDA libraries.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  macos:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - id: set-up
        run: make .venv/installed-run
      # These three need no GPU, and each runs whatever became of the others.
      - name: Compile the shaders with Apple's compiler
        run: |
          xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
          make metal
      - name: Build the bridge
        if: ${{ !cancelled() && steps.set-up.outcome == 'success' }}
        run: .venv/bin/python -c "from torch_metalq._base.native_libraries import load_mps_bridge; load_mps_bridge()"
      - name: Check every kernel on the CPU
        if: ${{ !cancelled() && steps.set-up.outcome == 'success' }}
        run: .venv/bin/torch-metalq doctor --all --device cpu
      - id: gpu
        name: Probe the GPU
        if: ${{ !cancelled() && steps.set-up.outcome == 'success' }}
        timeout-minutes: 5
        # A hosted runner's virtual GPU may also end the process.
        run: |
          if .venv/bin/python scripts/probe_gpu.py; then
            echo "usable=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::This runner's GPU cannot run the kernels, so the GPU checks and the tests are skipped."
          fi
      - name: Check the kernels on the GPU, by both routes
        if: ${{ !cancelled() && steps.gpu.outputs.usable == 'true' }}
        run: |
          .venv/bin/torch-metalq doctor --all --device mps
          TORCH_METALQ_MPS_ROUTE=compile_shader .venv/bin/torch-metalq doctor --device mps
      # The tests take any MPS device that torch reports.
      - name: Test
        if: ${{ !cancelled() && steps.gpu.outputs.usable == 'true' }}
        # These runners have too little memory for several workers, or for the largest cases.
        run: make test test-portability PYTEST_ARGS="-k 'not gigabytes and not granite-3 and not test_granite'"
