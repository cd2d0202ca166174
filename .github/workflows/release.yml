name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]
  workflow_dispatch: # a rehearsal: builds and checks everything, publishes nothing

permissions:
  contents: read

env:
  RELEASES_URL: ${{ github.server_url }}/${{ github.repository }}/releases

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/test.yml

  binary:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, asset: codehamr-linux-amd64 }
          - { runner: ubuntu-24.04-arm, asset: codehamr-linux-arm64 }
          - { runner: macos-15-intel, asset: codehamr-macos-amd64 }
          - { runner: macos-15, asset: codehamr-macos-arm64 }
          - { runner: windows-2025, asset: codehamr-windows-amd64.exe }
          - { runner: windows-11-arm, asset: codehamr-windows-arm64.exe }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    env:
      ASSET: dist/release/${{ matrix.asset }}
    steps:
      - uses: actions/checkout@v7
      - if: runner.os != 'Linux'
        uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      # A binary needs the glibc that its Python was compiled against, and conda-forge compiles against 2.17.
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-root-path: ${{ runner.temp }}/micromamba
          environment-name: build
          create-args: --channel conda-forge python=3.14 libpython
          init-shell: none
      - if: runner.os == 'Linux'
        run: echo "$RUNNER_TEMP/micromamba/envs/build/bin" >>"$GITHUB_PATH"
      - run: python build.py release-binary "$RELEASES_URL"
      - if: runner.os == 'Linux'
        run: .venv/bin/python .github/glibc_floor.py "$ASSET" 2.17
      - run: python tests/support/smoke.py "$ASSET"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.asset }}
          path: ${{ env.ASSET }}
          if-no-files-found: error

  assemble:
    needs: binary
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          pattern: codehamr-*
          merge-multiple: true
          path: dist/release
      - run: python3 build.py release "$RELEASES_URL"
      - run: python3 tests/support/smoke.py dist/release/codehamr.pyz
      - run: python3 tests/support/smoke.py .venv/bin/python dist/release/codehamr.py
      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: dist/release

  # The only job that may write, and it runs none of the project's code or dependencies.
  publish:
    if: github.event_name == 'push'
    needs: [test, assemble]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      id-token: write
      attestations: write
      artifact-metadata: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: release
      - name: The tag must be the program's version
        run: test "v$(cat VERSION)" = "$GITHUB_REF_NAME"
      - uses: actions/attest@v4
        with:
          subject-checksums: SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" ./* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
