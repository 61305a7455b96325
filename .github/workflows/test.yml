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
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the tests of an upgrade run the last release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runner has conda, which installs the storage servers, and Chrome. Torch's CUDA build needs the room that these take.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: scripts/test
