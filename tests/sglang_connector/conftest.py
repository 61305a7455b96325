import os

import pytest

from tests.cli.conftest import cli, path
from tests.sglang_connector.rig import PYTHON

__all__ = ["cli", "path"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine") and not PYTHON.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs scripts/install-sglang")
