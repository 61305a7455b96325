"""The examples of docs/cli.md, with this test's store, files and ids in place of theirs."""

import json
import re
import shlex
from pathlib import Path

import pytest

from kvoffload.tiers.records import Pin
from tests.cli.support import COMMANDS, SQL, hit
from tests.docs.pages import ROOT, examples
from tests.tiers.kit import BLOCK_TOKENS, chain, namespace, open_store, save
from tests.warmup.stand_in import StandIn

PAGE = "docs/cli.md"
LLAMA, OTHER = namespace(model="/models/llama-8b"), namespace(model="coder-7b", weights="cd")
SYSTEM = chain((1, 4), ns=LLAMA)
# What an example must print, by words that only it has.
PRINTS = {
    "--prometheus": "kvoffload_store_blocks",
    "ls prefixes": SYSTEM.hashes[-1].hex()[:12],
    "ls packs": "sql",
    f"{LLAMA.id} {OTHER.id}": "weights",
    "explain": "16 of 24 tokens would hit",
    "departed.txt": "Deleted 3 blocks",
    "--adapter sql --model": "Deleted 2 blocks",
    "leaked-request.json": "Would delete 6 blocks",
    "system-prompt.json": "Pinned 4 blocks",
    "unpin": "Unpinned 4 blocks",
    "gc --namespace": "Removed 5 blocks",
    "verify": "No damage found",
    "disk_size=": "200.0 GiB",
    "doctor": "break_even",
    "simulate": "33.3%",
}


@pytest.fixture
def places(path, tmp_path, monkeypatch):
    with open_store(path) as store:
        for each in (SYSTEM, chain((2, 3), ns=LLAMA, cache_salt="acme"), chain((1, 2), ns=LLAMA, lora=SQL)):
            save(store, each)
        save(store, chain((3, 5), ns=OTHER))
        hit(store, SYSTEM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVOFFLOAD_STORE", str(path))
    system = [1] * 4 * BLOCK_TOKENS
    request = json.dumps({"prompt": system + [2] * 8})
    config = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
    (tmp_path / "model").mkdir()
    for name, text in {
        "request.json": request,
        "leaked-request.json": request,
        "system-prompt.json": json.dumps({"prompt": system}),
        "requests.jsonl": f"{request}\n" * 2,
        "departed.txt": "acme\n",
        "model/config.json": json.dumps(config),
    }.items():
        Path(name).write_text(text)
    ids = {"7ae6d9": LLAMA.id, "27ecc3": OTHER.id, "6e574c": SYSTEM.hashes[-1].hex(), "3fa2c1": Pin.of(SYSTEM).id}
    with StandIn() as server:
        yield ids | {
            "/var/cache/kv": path,
            "requests.jsonl --model /models/llama-8b": "requests.jsonl --model model",
            "http://localhost:8000": server.url,
        }


def test_every_example_runs_and_does_what_it_says(places, cli):
    blocks = [*examples(PAGE, "console", places), *examples(PAGE, "sh", places)]
    commands = [found for block in blocks for found in re.findall(r"^(?:\$ )?kvoffload ([^>\n]*)", block, re.M)]
    commands.sort(key=lambda command: command.startswith("purge") and "--dry-run" not in command)
    printed = {}
    for command in commands:
        done = cli.bare(*shlex.split(command, comments=True))
        assert done.code == 0, (command, done)
        printed[command] = done.out
    for words, expected in PRINTS.items():
        assert {expected in out for command, out in printed.items() if words in command} == {True}, (words, printed)
    assert "<svg" in Path("curve.svg").read_text() and "Prefix tree" in Path("report.html").read_text()


def test_the_page_names_every_command_and_every_kind_of_reason():
    page = (ROOT / PAGE).read_text()
    sources = "".join((ROOT / f"kvoffload/inspection/{name}.py").read_text() for name in ("explain", "evidence"))
    kinds = re.findall(r'Reason\(\s*"(\w+)"', sources)
    assert kinds and [name for name in [*kinds, *COMMANDS] if f"`{name.split()[0]}`" not in page] == []
