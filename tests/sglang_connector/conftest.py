import os
import shutil

import pytest

from tests.cli.conftest import cli
from tests.sglang_connector.rig import PYTHON, Server
from tests.sglang_connector.support import NO_RAM, PROMPT, await_blocks, model, right

__all__ = ["cli"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("engine") and not PYTHON.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs scripts/install-sglang")


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    store = tmp_path_factory.mktemp("warm") / "store"
    with Server(model(), store, settings=NO_RAM) as server:
        assert server.ask(PROMPT) == (0, right())
        await_blocks(store, 20)
    return store


@pytest.fixture
def warm_store(original, path):
    return shutil.copytree(original, path)
