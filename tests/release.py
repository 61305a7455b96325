"""Release a5c7182 itself, for tests of an upgrade. It comes from the repository's history."""

import functools
import io
import subprocess
import tarfile

import pytest

from tests.rig.environment import ROOT
from tests.rig.forks import scratch

COMMIT = "a5c7182"
_PACKAGES = ("kvoffload", "connectors", "migrations")


@functools.cache
def release_paths():
    """What to put first on `sys.path`."""
    done = subprocess.run(["git", "archive", COMMIT, *_PACKAGES], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"this copy of the project lacks commit {COMMIT}")
    folder = scratch() / COMMIT
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return [str(folder), *(str(folder / name) for name in _PACKAGES[1:])]


def as_the_release(then=None):
    """A `before` for an engine of the rig. It takes the present plugin's hooks out, and puts the release's in."""
    paths = release_paths()

    def replace_kvoffload():
        import sys

        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        del KVConnectorFactory._registry["KVOffloadConnector"]
        WorkerWrapperBase.init_device = WorkerWrapperBase.init_device.__wrapped__
        for name in [name for name in sys.modules if name.startswith("kvoffload")]:
            del sys.modules[name]
        sys.path[:0] = paths
        from kvoffload_vllm import plugin

        assert COMMIT in plugin.__file__
        plugin.register()
        if then:
            then()

    return replace_kvoffload
