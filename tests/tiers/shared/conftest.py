import contextlib
import json
import os

import pytest

from kvoffload.service import shared_tier as tier
from tests.cli.conftest import Cli
from tests.tiers.encryption.support import NEW, OLD, VARIABLE, key_file
from tests.tiers.shared import azurite as azure_server
from tests.tiers.shared import valkey as valkey_server
from tests.tiers.shared.fleet import Fleet
from tests.tiers.shared.google import Google
from tests.tiers.shared.proxy import Proxy
from tests.tiers.shared.seaweed import BUCKET, OPEN_BUCKET, WEED, Seaweed, s3_environment
from tests.tiers.shared.server import VARIABLES

SERVED = ("bucket", "azure", "gcs", "valkey", "valkey_cluster")


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    """One server of each kind serves all tests, until one of them kills it."""
    servers = {}
    with contextlib.ExitStack() as stack:

        def running(kind, program):
            require(program)
            if not (kind in servers and servers[kind].is_running):
                servers[kind] = stack.enter_context(contextlib.closing(kind(tmp_path_factory.mktemp(kind.__name__))))
            return servers[kind]

        yield running


def require(program):
    if not program.exists():
        complain = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        complain(f"needs {program.name}: run scripts/install-servers, which needs micromamba or conda")


@pytest.fixture
def variables(monkeypatch):
    """Makes these the only variables that any storage's client sees."""

    def variables(environment):
        for name in [name for name in os.environ if name.startswith(VARIABLES)]:
            monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))

    return variables


@pytest.fixture
def fleet_at(tmp_path, variables):
    """Makes a fleet around a prefix of its own below a URL."""
    with contextlib.ExitStack() as stack:

        def fleet_at(url, environment, server=None):
            variables(environment)
            fleet = Fleet(tmp_path, f"{url}/tests/{os.urandom(4).hex()}", server)
            return stack.enter_context(contextlib.closing(fleet))

        yield fleet_at


@pytest.fixture
def seaweed(running):
    return running(Seaweed, WEED)


@pytest.fixture
def bucket(seaweed, fleet_at):
    return fleet_at(f"s3://{BUCKET}", s3_environment(seaweed.endpoint), seaweed)


@pytest.fixture
def proxy(seaweed):
    with contextlib.closing(Proxy(seaweed.port)) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy, fleet_at):
    return fleet_at(f"s3://{BUCKET}", s3_environment(proxy.endpoint))


@pytest.fixture
def azure(running, fleet_at):
    server = running(azure_server.Azurite, azure_server.AZURITE)
    return fleet_at(f"az://{azure_server.CONTAINER}", server.environment(), server)


@pytest.fixture
def google(seaweed):
    with contextlib.closing(Google(seaweed.port)) as google:
        yield google


@pytest.fixture
def gcs(google, seaweed, fleet_at):
    return fleet_at(f"gs://{OPEN_BUCKET}", google.environment(), seaweed)


@pytest.fixture
def valkey(running, fleet_at):
    server = running(valkey_server.Valkey, valkey_server.VALKEY)
    return fleet_at(server.url, valkey_server.ENVIRONMENT, server)


@pytest.fixture
def valkey_cluster(running, fleet_at):
    server = running(valkey_server.Cluster, valkey_server.VALKEY)
    return fleet_at(server.url, valkey_server.ENVIRONMENT, server)


@pytest.fixture
def folder(tmp_path):
    with contextlib.closing(Fleet(tmp_path, f"file://{tmp_path}/shared")) as fleet:
        yield fleet


@pytest.fixture(params=["folder", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SERVED)])
def storage(request):
    """A fleet on each kind of storage."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def encrypted(folder, tmp_path, monkeypatch):
    """Its nodes and commands have two keys, as during a rotation."""
    monkeypatch.setenv(VARIABLE, str(key_file(tmp_path, NEW, OLD)))
    return folder


@pytest.fixture(params=["folder", "encrypted", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SERVED)])
def fleet(request):
    """On each kind of storage, and with encryption."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[pytest.param(kind, marks=pytest.mark.slow) for kind in SERVED])
def served(request):
    """On each kind of storage that has a server."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def quick_polls(monkeypatch):
    monkeypatch.setattr(tier, "POLL_SECONDS", 0.05)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process. It gives what was printed as JSON, or with `text` the whole outcome.

    With `code=None`, it may exit with 0 or 1.
    """
    cli = Cli(None, monkeypatch, capsys)

    def run(*arguments, code=0, text=False, **options):
        done = cli.bare(*arguments, *(() if text else ("--json",)), **options)
        assert done.code in ((0, 1) if code is None else (code,)), done
        return done if text else json.loads(done.out.splitlines()[-1] if arguments[0] == "warm" else done.out)

    return run
