import pytest

from tests.cli.conftest import cli
from tests.tiers.encryption.support import VARIABLE, key_file

__all__ = ["cli"]


@pytest.fixture
def use_keys(tmp_path, monkeypatch):
    """Gives commands these keys, or none."""

    def use_keys(*keys):
        monkeypatch.setenv(VARIABLE, str(key_file(tmp_path, *keys)) if keys else "")

    return use_keys
