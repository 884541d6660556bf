name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: .ci/run

  # The other tests lean on forks and POSIX signals to plant their faults.
  main-paths:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: python -m pip install ".[dev]"
      - run: parfocal doctor --device cpu
      - run: parfocal demo execution.device=cpu
      - run: python -m pytest tests/test_platforms.py tests/kernels/test_fused_layers.py tests/training/test_stored_runs.py
