"""The releases themselves, for tests of an upgrade. They come from the repository's history."""

import io
import os
import subprocess
import sys
import tarfile
import types

import pytest

from tests.rig.environment import ROOT
from tests.rig.forks import scratch
from tests.rig.once import once

FIRST = "a5c7182"  # writes format 1
LATEST = "135d414"  # writes format 1, or format 2 with a key
RELEASES = (FIRST, LATEST)  # both have the store's modules under `kvoffload.store`
_PACKAGES = ("kvoffload", "connectors", "migrations")


@once
def release_paths(release=FIRST):
    """What to put first on `sys.path`."""
    done = subprocess.run(["git", "archive", release, *_PACKAGES], cwd=ROOT, capture_output=True)
    if done.returncode:
        pytest.skip(f"this copy of the project lacks commit {release}")
    folder = scratch() / release
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return [str(folder), *(str(folder / name) for name in _PACKAGES[1:])]


def run_release(release, *arguments, **variables):
    """Run a release's Python, such as `"-c", script` or `"-m", "kvoffload", "ls"`, and return what it printed."""
    paths = release_paths(release)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, cwd=paths[0], env=environment, text=True)


def as_the_release(then=None, release=FIRST):
    """A `before` for an engine of the rig. It takes the present plugin's hooks out, and puts the release's in."""
    paths = release_paths(release)

    def replace_kvoffload():
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        del KVConnectorFactory._registry["KVOffloadConnector"]
        _remove_hooks()
        for name in [name for name in sys.modules if name.startswith("kvoffload")]:
            del sys.modules[name]
        sys.path[:0] = paths
        from kvoffload_vllm import plugin

        assert release in plugin.__file__
        plugin.register()
        if then:
            then()

    return replace_kvoffload


def _remove_hooks():
    """Unwrap every function and method of vLLM that kvoffload has wrapped."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("vllm.") and module]
    classes = {value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type)}
    for owner in (*modules, *classes):
        for name, member in list(vars(owner).items()):
            kind = type(member) if type(member) in (staticmethod, classmethod) else None
            hook = original = member.__func__ if kind else member
            while _is_hook(original):
                original = original.__wrapped__
            if original is not hook:
                setattr(owner, name, kind(original) if kind else original)


def _is_hook(value):
    is_wrapper = type(value) is types.FunctionType and hasattr(value, "__wrapped__")
    return is_wrapper and value.__globals__.get("__name__", "").startswith(("kvoffload.", "kvoffload_vllm"))
