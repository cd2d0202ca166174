name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - run: python3 build.py lint
      - run: shellcheck install.sh .ci/run
      - uses: docker://rhysd/actionlint:1.7.12

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.9" }
          - { runner: ubuntu-24.04, python: "3.15" }
          - { runner: macos-15, python: "3.14" }
          # The other tests need a POSIX shell and a pseudo-terminal.
          - runner: windows-2025
            python: "3.14"
            only: --noconftest tests/release
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python build.py test ${{ matrix.only }}
        env:
          CODEHAMR_TEST_BINARY: "1"
