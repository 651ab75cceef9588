name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include: # the oldest that we support, and the newest
          - { torch: torch==2.10.0, triton: triton==3.6.0 }
          - { torch: torch, triton: triton }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install torch's CPU build, since the runner has no GPU
        run: |
          python3 -m venv .venv
          .venv/bin/pip install ${{ matrix.torch }} --index-url https://download.pytorch.org/whl/cpu
          .venv/bin/pip install ${{ matrix.triton }}
      - run: make --keep-going lint test test-slow test-pretend
