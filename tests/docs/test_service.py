"""The service as the README, docs/service.md and docs/architecture.md show it."""

import json
import re
import shlex

import pytest

from kvoffload import settings
from kvoffload.service.addresses import OF_ENGINES_ONLY
from tests.cli.support import COMMANDS
from tests.docs.pages import ROOT, examples, run_shell
from tests.rig.service import NodeService
from tests.warmup.stand_in import StandIn

PAGE = "docs/service.md"


def as_settings(command):
    program, verb, *words = shlex.split(command)
    assert (program, verb) == ("kvoffload", "serve") and set(words[::2]) <= {
        flag for parameter in COMMANDS["serve"].params for flag in parameter.opts
    }
    return {flag.removeprefix("--").replace("-", "_"): it for flag, it in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.slow
def test_the_pages_service_answers_its_requests_with_the_gauges_that_it_lists(tmp_path):
    places = {"/var/cache/kv": tmp_path / "kv", "200GiB": "2MiB", "9410": 0}
    with NodeService(**as_settings(examples(PAGE, "sh", places)[0]), drives=str(tmp_path / "drive")) as service:
        printed = run_shell(examples(PAGE, "sh", {"http://localhost:9410": service.url})[1], no_proxy="*")
    listed = re.findall(r"^\| `(kvoffload_service_\w+)`", (ROOT / PAGE).read_text(), re.M)
    assert printed.startswith("ok\n") and listed == re.findall(r"# TYPE (\w+) gauge", printed)


def test_the_page_says_who_reads_each_setting():
    rows = re.findall(r"^\| (The service|The engine|Both)[^|]*\| (`[^|]*)\|", (ROOT / PAGE).read_text(), re.M)
    readers = {name: reader for reader, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert readers.keys() == settings.MEANINGS.keys()
    assert {name for name, reader in readers.items() if reader == "The engine"} == OF_ENGINES_ONLY


def test_the_readmes_service_and_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with StandIn() as server:
        _, serve, request, *_ = examples("README.md", "sh", {"http://localhost:8000": server.url})
        assert settings.parse_values(as_settings(serve))
        assert json.loads(run_shell(request, no_proxy="*"))["usage"]["prompt_tokens"] >= 2000


def test_every_file_that_the_architecture_names_exists():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    roots = (ROOT / "kvoffload", ROOT / "connectors", ROOT)
    assert names and [name for name in names if not any((root / name).exists() for root in roots)] == []
