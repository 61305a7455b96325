import contextlib
import json
import os

import pytest

from kvoffload.store.shared import tier
from tests.cli.conftest import Cli
from tests.store.shared.fleet import Fleet
from tests.store.shared.proxy import Proxy
from tests.store.shared.seaweed import BUCKET, WEED, Seaweed, s3_environment


@pytest.fixture(scope="session")
def running_servers():
    servers = []
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def seaweed(running_servers, tmp_path_factory):
    """One server serves all tests, until one of them kills it."""
    if not WEED.exists():
        complain = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        complain("needs SeaweedFS as its S3 server: run scripts/install-seaweedfs, which needs micromamba or conda")
    if not (running_servers and running_servers[-1].is_running):
        running_servers.append(Seaweed(tmp_path_factory.mktemp("seaweed")))
    return running_servers[-1]


@pytest.fixture
def bucket(seaweed, tmp_path, monkeypatch):
    """A fleet around a prefix of its own on the S3 server."""
    yield from _bucket(seaweed.endpoint, tmp_path, monkeypatch)


@pytest.fixture
def proxy(seaweed):
    with contextlib.closing(Proxy(seaweed.port)) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy, tmp_path, monkeypatch):
    yield from _bucket(proxy.endpoint, tmp_path, monkeypatch)


@pytest.fixture
def folder(tmp_path):
    with contextlib.closing(Fleet(tmp_path, f"file://{tmp_path}/shared")) as fleet:
        yield fleet


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def fleet(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(tier, "POLL_SECONDS", 0.05)


def _bucket(endpoint, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(Fleet(tmp_path, f"s3://{BUCKET}/tests/{os.urandom(4).hex()}")) as fleet:
        yield fleet


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process. It gives what was printed as JSON, or with `text` the whole outcome."""
    cli = Cli(None, monkeypatch, capsys)

    def run(*arguments, code=0, text=False, **options):
        done = cli.bare(*arguments, *(() if text else ("--json",)), **options)
        assert done.code == code, done
        return done if text else json.loads(done.out.splitlines()[-1] if arguments[0] == "warm" else done.out)

    return run
