"""What scripts may rely on: commands, their flags and arguments, and their JSON. `commands.txt` only ever gains lines.

To add what is new: UPDATE_FROZEN=1 pytest tests/frozen/test_commands.py
"""

import enum
import json
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import kvoffload as kv
from tests.cli.conftest import Cli
from tests.cli.support import COMMANDS, SQL, hit, ids
from tests.migration import kit as migration
from tests.migration import test_import as old_tier
from tests.rig.service import NodeService
from tests.service.node import Worker
from tests.tiers import kit
from tests.tiers.drives.support import Bays, save_in_packs
from tests.tiers.encryption import support as encryption
from tests.tiers.kit import chain, open_store, save
from tests.warmup.stand_in import StandIn
from tests.warmup.support import prose, write_lines

PINNED = Path(__file__).with_name("commands.txt")
KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "list", dict: "object"}
# Objects whose keys are data. Their values have one form, which is pinned under `*`.
MAPS = {"counters", "skipped", "dropped", "unchecked", "reasons", "match", "tiers"}
# Objects whose content is the engine's, or says more about one kind of reason.
OPEN = {"fields", "differences", "details"}


def flag_lines():
    for name, command in COMMANDS.items():
        yield name
        yield f"{name} requires {sum(parameter.required for parameter in command.params)} parameters"
        hints = typing.get_type_hints(command.callback)
        arguments = [it for it in command.params if it.param_type_name == "argument"]
        for parameter in command.params:
            is_argument = parameter in arguments
            for word in [f"argument {arguments.index(parameter) + 1}"] if is_argument else parameter.opts:
                yield f"{name} {word}" + ("" if is_argument or parameter.is_flag else " VALUE")
                yield from (f"{name} {word} accepts {it}" for it in choices(hints[parameter.name]))
                if parameter.multiple or parameter.nargs == -1:
                    yield f"{name} {word} repeats"


def choices(hint):
    return [choice for kind in (hint, *typing.get_args(hint)) if isinstance(kind, enum.EnumType) for choice in kind]


def field_lines(value, place, key=""):
    yield place if value is None else f"{place}: {KINDS[type(value)]}"
    if isinstance(value, list):
        for item in value:
            yield from field_lines(item, f"{place}[]")
    elif isinstance(value, dict) and key in MAPS:
        for item in value.values():
            yield from field_lines(item, f"{place}.*")
    elif isinstance(value, dict) and key not in OPEN:
        for name, item in value.items():
            yield from field_lines(item, f"{place}.{name}", name)


class Recorder:
    def __init__(self, cli):
        self._cli, self.lines = cli, set()

    def __call__(self, form, *arguments, code=0):
        """`form` is the command with whatever else decides the form of its output."""
        words = [word for word in form.split() if not word.startswith("(")]
        done = self._cli.bare(*words, *arguments, "--json")
        assert done.code == code, done
        values = [json.loads(done.out)] if done.out[0] == "[" else list(map(json.loads, done.out.splitlines()))
        for value in values:
            kind = isinstance(value, dict) and (value.get("type") or (words == ["show"] and value.get("kind")))
            if kind == "progress":  # how far it has filled the summary's fields depends on the moment
                value = dict.fromkeys(value)
            self.lines.update(field_lines(value, f"{form} ({kind}) prints $" if kind else f"{form} prints $"))
        return values[-1]


def inspect_and_clean(run):
    other, tagged = kit.namespace(weights="cd"), {"lora": SQL, "cache_salt": "acme"}
    with open_store("kv", keep_tokens=True) as store:
        for tags in ({}, tagged, {"lora": SQL}, {"ns": other}):
            save(store, chain((1, 4), **tags))
            hit(store, chain((1, 2), **tags))
    run("pin", "--tokens", ids((1, 2)))
    run("stats")
    prefixes, packs = (run(f"ls {kind}") for kind in ("prefixes", "packs"))
    for row in [*prefixes, *packs, *run("ls namespaces")]:
        run("show", row["id"], "--tokenizer", "model")
    run("show (comparison)", kit.NS.id, other.id)
    run("ls pins")
    run("report")
    run("config", "disk_size=1000PB")  # for which doctor has a remedy on any machine
    run("doctor", "--model", "test")
    run("config", "min_free=0", "weights_id=v1", "shared=file:///nowhere")
    run("config", *(word for name in ("weights_id", "shared") for word in ("--unset", name)))
    run("config")
    Path("kv/namespaces", f"{other.id}.json").unlink()
    run("explain", "--tokens", ids((1, 6)), "--adapter", "sql")
    run("purge", "--tokens", ids((1, 1)), "--salt", "acme", "--namespace", kit.NS.id, "--yes")
    run("purge", "--tokens", ids((7, 1)), "--namespace", kit.NS.id, "--dry-run")
    run("ls tombstones")
    run("unpin", "--all")
    Path("kv/incoming", f"{'a' * 32}.pack").write_bytes(b"a dead writer's")
    kit.flip(kit.pack_path("kv", kit.entries("kv")[0]), 8192)
    run("verify", code=1)
    run("gc", "--max-size", "1")


def with_a_shared_tier(run):
    url = f"file://{Path.cwd()}/tier"
    with open_store("node", shared=url) as store:
        for tags in ({"cache_salt": "acme"}, {}):
            save(store, chain((1, 4), **tags))
    run("purge", "--shared", url, "--store", "kv", "--salt", "acme", "--yes")
    run("purge --status", "--shared", url, code=1)
    run("config (shared)", "--shared", url)
    (pack,) = Path("tier").rglob("*.pack")
    kit.flip(pack, 8192)
    run("verify (shared)", "--shared", url, code=1)
    run("gc (shared)", "--shared", url, "--max-size", "1")


def beside_a_service(run):
    small = {"ram_size": "2MiB", "staging_size": "2MiB", "min_free": 0}
    with (
        NodeService("served", disk_size=0, **small),
        Worker(Path("served")) as worker,
        open_store("served", **small) as own,
    ):
        worker.save(chain((1, 4)))
        save(own, chain((2, 1)))
        kit.wait_for(lambda: run("stats", "--store", "served")["ram_blocks"] == 5)
        run("doctor", "--store", "served")
        run("purge", "--store", "served", "--model", "test", "--dry-run")
    command = [sys.executable, "-m", "kvoffload", "serve", "--store", "served", "--port=0", "--ram-size=2MiB", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as service:
        line = service.stdout.readline()
        service.terminate()
    run.lines.update(field_lines(json.loads(line), "serve prints $"))


def warm_and_simulate(run):
    prompts = write_lines(Path("prompts.jsonl"), [{"prompt": prose(40)}, {"prompt": prose(40)}, {"prompt": "b"}, "{"])
    with StandIn(Path("warmed")) as server:
        arguments = ["--server", server.url, "--store", "warmed"]
        run("warm", prompts, *arguments, "--budget", 2 * kit.BLOCK_BYTES, "--dry-run", code=1)
        server.before = lambda body: kit.wait_for(lambda: '"progress"' in sys.stdout.getvalue()) and None
        run("warm", prompts, *arguments, code=1)
        run("warm", prompts, *arguments, "--model", "unknown", "--best-effort")
    run("simulate", write_lines(Path("log.jsonl"), [{"prompt": [1] * 40}]), "--bytes-per-token", 1)


def migrate(run):
    old, new = migration.engine_namespace(), migration.engine_namespace(tp=2)
    old_tier.prepare(Path.cwd(), [*old_tier.PROMPTS, [7] * 8])
    old_tier.write_folder(Path("old"), old_tier.PROMPTS[:1], name="other", pp_size=2)
    requests = [*({"prompt": prompt} for prompt in old_tier.PROMPTS), {"prompt": [1], "cache_salt": "a"}, "{"]
    run("migrate scan", "old")
    log = write_lines(Path("log.jsonl"), requests)
    run("migrate import", "old", "--requests", log, "--trust-source", "--store", "store", code=1)
    migration.compute("store", new.chain(old_tier.SAMPLE))
    run("migrate", "--store", "store")
    run("migrate rehome", old.id, new.id, "--store", "store", "--hottest", 8 * migration.BLOCK_BYTES)
    run("export", "hot.kvb", "--store", "store", "--hottest", 2 * migration.BLOCK_BYTES)
    run("export", "all.kvb", "--store", "store")
    run("import", "all.kvb", "--store", "copy")


def encrypt(run, monkeypatch):
    with open_store("secret") as store:
        save(store, chain((1, 4)))
    with monkeypatch.context() as patch:
        patch.setenv(encryption.VARIABLE, str(encryption.key_file(Path.cwd(), encryption.NEW)))
        run("migrate rekey", "--store", "secret")
        run("migrate encrypt", "--store", "secret")
    run("verify", "--store", "secret")


def with_drives(run):
    bays = Bays(Path.cwd() / "mnt", 2)
    with open_store("spread", drives=bays.paths) as store:
        save_in_packs(store, chain((1, 4)))
    bays.unmount(1)
    run("stats", "--store", "spread")
    run("verify", "--store", "spread", code=1)
    run("purge", "--store", "spread", "--model", "test", "--yes", code=1)
    run("config", "--store", "spread", f"drives={bays[0]}")
    run("gc", "--store", "spread")


def with_a_model(run, monkeypatch):
    from kvoffload_transformers import demo
    from tests.rig.models import _tokenizer
    from tests.transformers_connector.tiny import make_model

    def in_this_process(job):
        demo._answer(job, (events := []).append)
        return events

    make_model().save_pretrained("model")
    _tokenizer().save_pretrained("model")
    monkeypatch.setattr(demo, "_in_new_process", in_this_process)
    run("demo", "--model", "model", "--prompt", prose(40), "--max-new-tokens", 1)
    assert run("fingerprint", "model")["fingerprint"] == kv.fingerprint("model")


@pytest.mark.slow
def test_nothing_is_taken_away_and_what_is_added_is_pinned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVOFFLOAD_STORE", "kv")
    run = Recorder(Cli(None, monkeypatch, capsys))
    with_a_model(run, monkeypatch)
    inspect_and_clean(run)
    with_a_shared_tier(run)
    beside_a_service(run)
    warm_and_simulate(run)
    migrate(run)
    encrypt(run, monkeypatch)
    with_drives(run)
    unrun = [name for name in COMMANDS if not any(re.match(rf"{name} (\w+ )?(\(|prints)", it) for it in run.lines)]
    assert unrun == [], "run these above"

    # A field that was only ever seen as null is pinned by its name alone.
    typed = {line.rpartition(": ")[0] for line in run.lines}
    pinned, now = set(PINNED.read_text().splitlines()), {*flag_lines(), *run.lines - typed}
    if os.environ.get("UPDATE_FROZEN"):
        pinned |= now
        PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned)))
    assert sorted(pinned - now - typed) == [], "a released command, flag or field is gone or has changed"
    assert sorted(now - pinned) == [], "add these: UPDATE_FROZEN=1 pytest tests/frozen/test_commands.py"
