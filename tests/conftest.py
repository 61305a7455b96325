import os
from pathlib import Path

import hypothesis
import pytest

from tests.tiers.kit import open_store

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

LONG_SET = set((Path(__file__).parent / "long_set.txt").read_text().splitlines())


@pytest.fixture(autouse=True, scope="session")
def _no_settings_from_the_shell():
    for name in [name for name in os.environ if name.startswith("KVOFFLOAD_")]:
        del os.environ[name]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(path):
    with open_store(path) as opened:
        yield opened


def pytest_runtest_setup(item):
    if (item.get_closest_marker("long") or item.nodeid in LONG_SET) and not os.environ.get("RIG_LONG"):
        pytest.skip("set RIG_LONG=1 for the long set")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(params=["C", "Python"])
def routines(request, monkeypatch):
    """Runs a test as installed, and as on a machine with no compiler."""
    if request.param == "Python":
        monkeypatch.setattr("kvoffload.native._releasing_gil", None)
