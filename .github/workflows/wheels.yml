name: wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [kvoffload/native/**, scripts/hatch_build.py, deploy/build-wheel, deploy/check_wheel.py, pyproject.toml, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      # The routines are loaded with ctypes, so one wheel serves every version of Python.
      - name: Build against glibc 2.28
        run: >-
          docker run --rm --volume "$PWD:/src" --env PYTHON=python3.11 almalinux:8
          sh -c 'dnf install -y gcc python3.11-pip && python3.11 -m pip install auditwheel patchelf && /src/deploy/build-wheel'
      - name: Save and load from it where there is no compiler
        run: >-
          docker run --rm --volume "$PWD/dist:/dist:ro" --volume "$PWD/deploy:/deploy:ro" python:3.11-slim
          sh -c '! command -v cc && pip install --no-cache-dir /dist/*.whl && python /deploy/check_wheel.py'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error
