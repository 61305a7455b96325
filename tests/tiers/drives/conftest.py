import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.tiers.drives.support import Bays


@pytest.fixture
def bays(tmp_path, monkeypatch):
    """Four drives, and a store that looks for them twenty times a second."""
    monkeypatch.setattr("kvoffload.service.core._SECONDS_BETWEEN_REFRESHES", 0.05)
    return Bays(tmp_path / "mnt", 4)
