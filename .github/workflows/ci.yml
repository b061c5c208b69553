name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [test, ranks, installs, xla, ipex, transformer-engine, api, oldest-transformers]
        python: ["3.11"]
        include:
          - { target: "compatibility(python3.10)", python: "3.10" }
          - { target: "compatibility(python3.13)", python: "3.13" }
          - { target: "compatibility(newest-torch)", python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python tools/run.py "$TARGET"
        env:
          TARGET: ${{ matrix.target }}

  platform:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python tools/run.py platform
