import pytest

from tests.cli.conftest import cli
from tests.tiers.encryption.support import VARIABLE, key_file

__all__ = ["cli"]


@pytest.fixture
def use_keys(tmp_path, monkeypatch):
    """Gives commands these keys, or none."""

    def use_keys(*keys):
        if keys:
            monkeypatch.setenv(VARIABLE, str(key_file(tmp_path, *keys)))
        else:
            monkeypatch.delenv(VARIABLE, raising=False)

    return use_keys
