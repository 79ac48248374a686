name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu-record:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check that these very kernels have passed the GPU suite
        run: python3 tools/gpu_tests.py --check

  kernels:
    needs: gpu-record
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - run: pipx run cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: dist/

  pure:
    needs: gpu-record
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Build the source archive, and the wheel for systems without CUDA
        run: pipx run build
        env:
          JAX_SSM_CUDA: "0"
      - uses: actions/upload-artifact@v4
        with:
          name: source-and-pure-wheel
          path: dist/
