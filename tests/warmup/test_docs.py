"""The examples of docs/warmup.md, with this test's server and folders in place of theirs."""

import functools
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvoffload.warmup import Summary
from tests.docs import pages
from tests.tiers import kit
from tests.warmup.support import chat

PAGE = (pages.ROOT / "docs/warmup.md").read_text()
OLD = kit.namespace(weights="0d")


@pytest.fixture
def examples(server, store, tmp_path, monkeypatch):
    places = {
        "http://localhost:8000": server.url,
        "/var/cache/kv": store,
        "/etc/prompts": tmp_path / "prompts",
        "/proc/1/fd/1": tmp_path / "pod.log",
        "3fa2c1": OLD.id[:6],
    }
    examples = functools.partial(pages.examples, "docs/warmup.md", places=places)
    (lines,) = examples("jsonl")
    (tmp_path / "prompts").mkdir()
    for name in ("prompts.jsonl", "prompts/prompts.jsonl"):
        (tmp_path / name).write_text(lines)
    (tmp_path / "requests.jsonl.gz").write_bytes(gzip.compress(lines.encode() * 2))
    (tmp_path / "questions.csv").write_text(examples("csv")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return examples


@pytest.mark.slow
def test_the_commands_that_use_a_server(examples, server, store):
    with kit.open_store(store, keep_tokens=True) as opened:
        assert kit.save(opened, kit.chain((1, 3), ns=OLD))
    commands = [command for command in examples("sh") if "--server" in command]
    commands.insert(0, commands.pop(1))  # a log without salts is refused once the store has a tenant
    printed = [subprocess.check_output(["sh", "-c", command], text=True) for command in commands]
    assert "from 10 requests" in printed[0] and "5 warmed" in printed[1] and "1 warmed" in printed[2]
    assert "1 warmed" in printed[3]
    assert server.stored_tokens({"model": "sql", "messages": chat("You write SQL.")}) == 28


def test_the_kubernetes_hook_and_the_fields_of_its_output(examples, tmp_path):
    (container,) = yaml.safe_load(examples("yaml")[0])["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    subprocess.run(container["lifecycle"]["postStart"]["exec"]["command"], env=os.environ | variables, check=True)
    summary = json.loads((tmp_path / "pod.log").read_text().splitlines()[-1])
    assert (summary["warmed"], summary["pinned"], summary["confirmed"]) == (5, 5, True)
    assert [field for field in Summary.__struct_fields__ if f"`{field}`" not in PAGE] == []


def test_the_python_call(examples):
    exec(examples("python")[0], variables := {})
    assert variables["summary"].warmed == 6
