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
        run: make .venv/installed-test
      - name: Compile the shaders with Apple's compiler
        run: |
          xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
          make metal
      - name: Build the bridge
        if: ${{ !cancelled() && steps.set-up.outcome == 'success' }}
        run: .venv/bin/python -c "from torch_metalq._base.native_libraries import load_mps_bridge; load_mps_bridge()"
      - name: Check every kernel on the GPU, by both routes
        if: ${{ !cancelled() && steps.set-up.outcome == 'success' }}
        run: |
          .venv/bin/torch-metalq doctor --device cpu mps
          TORCH_METALQ_MPS_ROUTE=compile_shader .venv/bin/torch-metalq doctor --device mps
      - name: Test
        if: ${{ !cancelled() && steps.set-up.outcome == 'success' }}
        # These runners have too little memory for several workers, or for the largest cases.
        run: make test PYTEST_ARGS="-k 'not gigabytes and not granite-3 and not test_granite'"
