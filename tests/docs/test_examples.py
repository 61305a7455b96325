"""The examples of the README and of the pages on the core. Other pages are tested beside their code."""

import dataclasses
import json
import re
import shlex

import pytest

from kvoffload import settings
from kvoffload.format.header import Header
from tests.docs.pages import ROOT, examples, run_shell
from tests.rig import BLOCK, Server, random_tokens, tiny_model, wait_until
from tests.tiers import kit


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/python.md", "docs/format.md"])
def test_python(page, tmp_path):
    (tmp_path / "weights").write_bytes(b"weights")
    places = {"/models/llama-8b": tmp_path / "weights", "/adapters/sql": tmp_path / "weights"}
    found, scope = examples(page, "python", places | {"/var/cache/kv": tmp_path / "kv"}), {}
    assert found and all("assert " in example for example in found)
    for example in found:
        exec(example, scope)


def test_every_setting_is_listed_with_its_default(tmp_path):
    rows = re.findall(r"^\| `(\w+)` \|([^|]*)\|", (ROOT / "docs/settings.md").read_text().split("\n## ")[0], re.M)
    assert {name for name, _ in rows} == {setting.name for setting in dataclasses.fields(settings.Settings)}
    stated = {name: default.strip(" `") if "`" in default else None for name, default in rows}
    assert settings.resolve(stated) == settings.resolve({})

    (tmp_path / settings.SETTINGS_FILE).write_text(*examples("docs/settings.md", "toml"))
    assert settings.file_values(tmp_path) == {"disk_size": 200 << 30, "ttl": 14 * 86400, "tenant_share": 0.25}


def test_every_field_of_a_header_is_described():
    page = (ROOT / "docs/format.md").read_text()
    assert [name for name in Header.__struct_fields__ if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_gc_verify_and_the_off_switch(tmp_path):
    other = kit.chain((1, 2), ns=kit.namespace(model="/models/llama-8b", weights="8b"))
    with kit.open_store(tmp_path) as store:
        assert kit.save(store, kit.chain((1, 3))) and kit.save(store, other)
        printed = run_shell(*examples("docs/operations.md", "sh"), KVOFFLOAD_STORE=str(tmp_path))
        assert "Removed 2 blocks" in printed and "No damage found" in printed
        off, on = re.findall(r"`(kvoffload config [^`]*mode[^`]*)`", (ROOT / "docs/operations.md").read_text())
        for command, blocks in ((off, 0), (on, 3)):
            run_shell(command, KVOFFLOAD_STORE=str(tmp_path))
            kit.wait_for(lambda blocks=blocks: store.lookup(kit.chain((1, 3))) == blocks)


@pytest.mark.slow
def test_how_much_ram_for_eight_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*examples("docs/operations.md", "python"), {})
    (session,) = examples("docs/operations.md", "console")
    command, printed = session.removeprefix("$ ").split("\n", 1)
    assert run_shell(command) == printed


def as_arguments(flags):
    pairs = (flag.removeprefix("--").split("=", 1) for flag in flags)
    return {name.replace("-", "_"): json.loads(value) for name, value in pairs}


@pytest.mark.engine
def test_the_readmes_commands_and_then_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, tokens = tmp_path / "kv", random_tokens(3 * BLOCK + 1)
    places = {"/var/cache/kv": store, "8GiB": "64MiB"}
    *_, flag, value = shlex.split(examples("README.md", "sh", places)[0])
    (tmp_path / "request.json").write_text(json.dumps({"prompt": tokens}))
    with Server(tiny_model(), **as_arguments([f"{flag}={value}"])) as server:
        cold = server.ask(tokens)
        wait_until(lambda: sum(entry.blocks for entry in kit.entries(store)) == 3)

    with Server(tiny_model(), **as_arguments([f"{flag}={value}"])) as server:
        again = server.ask(tokens)
        assert (again.cached, again.tokens) == (3 * BLOCK, cold.tokens)
        commands = examples("README.md", "sh", places | {"http://localhost:8000": server.url})[3]
        wait_until(lambda: re.search(r"Hit rate +[1-9]", run_shell(commands)))
        assert f"{3 * BLOCK} of {len(tokens)} tokens would hit" in run_shell(commands)
