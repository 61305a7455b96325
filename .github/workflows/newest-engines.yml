# Runs each connector's tests on the newest release of its engine, so that a break shows before users upgrade.
name: newest engines

on:
  schedule:
    - cron: "17 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {engine: vllm, venv: .venv, overrides: cpu-overrides.txt}
          - {engine: sglang, venv: .venv-sglang, overrides: sglang-overrides.txt}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      ENGINE: ${{ matrix.engine }}
      VENV: ${{ matrix.venv }}
      OVERRIDES: scripts/${{ matrix.overrides }}
      RIG_LONG: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests of an upgrade run the last release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Torch's CUDA build needs the room that these take.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: scripts/install-python-packages
      - if: matrix.engine == 'sglang'
        run: scripts/install-sglang
      - name: Upgrade the engine
        run: $VENV/bin/uv pip install --python $VENV/bin/python --compile-bytecode --override $OVERRIDES --upgrade-package $ENGINE $ENGINE
      # On an untested release the connector warns and audits every hit, which would fail every test that counts one.
      - name: Count that release as tested
        run: |
          version=$($VENV/bin/python -c "from importlib.metadata import version; print(version('$ENGINE'))")
          echo "$ENGINE $version" >> "$GITHUB_STEP_SUMMARY"
          IFS=. read -r major minor _ <<< "$version"
          sed -i -e "s/^NEWEST = .*/NEWEST = ($major, $minor)/" -e "s/^NEWEST_TESTED = .*/NEWEST_TESTED = \"$version\"/" \
            connectors/kvoffload_$ENGINE/versions.py
      - run: scripts/test tests/${ENGINE}_connector --numprocesses 2 --dist loadfile
