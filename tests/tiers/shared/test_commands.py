"""stats, ls, verify, gc, migrate rehome and warm on the shared tier."""

import errno
import os
import threading
import time

import pytest

import kvoffload as kv
from kvoffload.keys import tenant_digest
from tests.migration import kit as migration
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, BLOCK_TOKENS, HYBRID, NS, TWO_RANKS, chain, load, save

OTHER = kit.namespace(model="other", weights="cd")


def age(fleet, name, seconds):
    os.utime(fleet.folder / "shared/kvoffload-1" / name, (time.time() - seconds,) * 2)


def use(fleet, *hits):
    """A node computes each prompt and hits it so many times."""
    with fleet.node() as node:
        for prompt, times in hits:
            for part, spec in enumerate(prompt.namespace.parts):
                save(node, prompt, part, start=len(prompt) - (spec.window or len(prompt)))
            for _ in range(times):
                node.touch(prompt)


def test_stats_and_ls(fleet, run):
    use(fleet, (chain((1, 300)), 2), (chain((2, 5), cache_salt="acme", ns=OTHER), 7))
    stats = run("stats", "--shared", fleet.url)
    assert (stats["blocks"], stats["packs"], stats["raw_bytes"]) == (305, 3, 305 * BLOCK_BYTES)
    assert stats["disk_bytes"] == sum(len(fleet.read(name)) for name in fleet.names())
    assert [(row["model"], row["blocks"]) for row in stats["namespaces"]] == [("test", 300), ("other", 5)]
    assert [row["id"] for row in stats["tenants"]] == [tenant_digest("acme")]
    assert fleet.url in run("stats", "--shared", fleet.url, text=True).out
    prefixes = run("ls", "prefixes", "--shared", fleet.url, "--sort", "hits")
    assert [(row["blocks"], row["hits"]) for row in prefixes] == [(5, 7), (300, 2)]
    assert sorted(row["depth"] for row in run("ls", "packs", "--shared", fleet.url, "--model", "test")) == [0, 256]


@pytest.mark.parametrize(
    "command", [["stats"], ["ls"], ["gc"], ["verify"], ["purge", "--salt", "a", "--yes"], ["purge", "--status"]]
)
def test_a_mistyped_tier_gets_one_line_and_is_not_created(fleet, run, command):
    done = run(*command, "--shared", f"{fleet.url}-typo", code=2, text=True)
    assert done.err == f"kvoffload: there is no kvoffload shared tier at {fleet.url}-typo\n"
    assert not (fleet.folder / "shared-typo").exists()


def test_reading_and_dry_runs_change_nothing(folder, run):
    use(folder, (chain((1, 4), ns=HYBRID), 1), (chain((2, 4)), 1))
    folder.flip(folder.names()[0], 60)
    before = kit.snapshot(folder.folder / "shared")
    for command in (["stats"], ["ls", "packs"], ["gc", "--max-size", "0", "--dry-run"], ["purge", "--status"]):
        run(*command, "--shared", folder.url)
    run("purge", "--model", "test", "--dry-run", "--shared", folder.url)
    run("verify", "--repair", "--dry-run", "--shared", folder.url, code=1)
    assert run("warm", "--from-shared", "--dry-run", "--shared", folder.url, "--store", folder.folder / "new")["bytes"]
    assert kit.snapshot(folder.folder / "shared") == before
    assert not (folder.folder / "new").exists()


def test_verify_finds_each_kind_of_damage_and_repair_deletes_only_that(fleet, run):
    fleet.seed(*(chain((number, 4)) for number in range(4)))
    assert run("verify", "--shared", fleet.url)["blocks_read"] == 16
    assert run("verify", "--shared", fleet.url, "--sample", "50%")["packs_read"] == 2
    sound, payload, header, short = fleet.names()
    fleet.flip(payload, -1)
    fleet.flip(header, 60)
    fleet.storage.replace(short, fleet.read(short)[:-1])
    damage = run("verify", "--shared", fleet.url, code=1)["damage"]
    assert {found["path"].partition("kvoffload-1/")[2] for found in damage} == {payload, header, short}
    assert "verify --repair --shared" in run("verify", "--shared", fleet.url, code=1, text=True).out
    assert run("verify", "--shared", fleet.url, "--repair")["repaired"]
    assert fleet.names() == [sound]


def test_gc_goes_by_age_since_creation_and_then_by_size(folder, run):
    prompts = [chain((number, 4)) for number in range(4)]
    for days, prompt in zip((9, 5, 3, 1), prompts, strict=True):
        before = set(folder.names())
        folder.seed(prompt)
        age(folder, (set(folder.names()) - before).pop(), days * 86400)
    assert load(folder.node(), prompts[0]) == 4
    folder.storage.replace("packs/notes.txt", b"not ours")
    for name, seconds in (("incoming/" + "a" * 32, 7200), ("incoming/" + "b" * 32, 5), ("packs/notes.txt", 10**8)):
        folder.storage.replace(name, b"bytes")
        age(folder, name, seconds)
    size = len(folder.read(folder.names()[0]))
    done = run("gc", "--shared", folder.url, "--older-than", "7d", "--max-size", 2 * size)
    assert done["reasons"] == {
        "expired": {"packs": 1, "bytes": size},
        "size": {"packs": 1, "bytes": size},
        "leftover": {"packs": 0, "bytes": 5},
    }
    assert [folder.node().lookup(prompt) for prompt in prompts] == [0, 0, 4, 4]
    assert folder.read("packs/notes.txt") == folder.read("incoming/" + "b" * 32) == b"bytes"


def test_gc_of_a_model_or_of_stale_schemas(fleet, run):
    fleet.seed(chain((1, 4)), chain((1, 4), ns=OTHER), chain((1, 4), ns=kit.namespace(model="old", key_schema=1)))
    assert run("gc", "--shared", fleet.url, "--model", "other", "--older-than", "1h")["packs"] == 0
    assert "Removed 2 packs" in run("gc", "--shared", fleet.url, "--model", "other", "--stale", text=True).out
    assert [header.namespace for header in fleet.headers()] == [NS.id]


@pytest.mark.slow
def test_maintenance_beside_writers_and_readers_costs_only_misses(fleet, run):
    fleet.seed(chain((0, 2)))
    stop, loaded, errors = threading.Event(), [], []

    def serve(number):
        while not stop.is_set():
            with fleet.node() as node:
                prompt = chain((1, 260), (number, 3))
                loaded.append(load(node, prompt))  # which checks the bytes
                save(node, prompt)
            errors.extend(name for name in node.counters.snapshot() if name.startswith("errors."))

    threads = [threading.Thread(target=serve, args=(number,)) for number in (2, 3)]
    for thread in threads:
        thread.start()
    try:
        deleted = 0
        while deleted < 6 or not any(loaded):
            assert all(thread.is_alive() for thread in threads)
            assert run("verify", "--shared", fleet.url)["damage"] == []
            run("stats", "--shared", fleet.url)
            seen = len(loaded)
            kit.wait_for(lambda seen=seen: len(loaded) > seen)
            deleted += run("gc", "--shared", fleet.url, "--max-size", "1MiB")["packs"]
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert errors == []


@pytest.mark.parametrize("windows", [(None,), (None, 3)], ids=["full", "sliding"])
def test_rehome_within_the_tier(fleet, run, windows, monkeypatch):
    old, new = migration.engine_namespace(windows=windows), migration.engine_namespace(tp=2, windows=windows)

    def prompts(ns):
        return [chain((1, 260), ns=ns), chain((1, 5), (2, 7), ns=ns), chain((3, 9), cache_salt="acme", ns=ns)]

    computed = prompts(old)
    migration.compute(fleet.folder / "old", chain((4, 4), ns=old), *computed, shared=fleet.url)
    migration.compute(fleet.folder / "new", chain((4, 4), ns=new), shared=fleet.url)
    assert run("migrate", "rehome", old.id[:8], new.id[:8], "--shared", fleet.url)["blocks"] == 260 + 7 + 9
    assert run("migrate", "rehome", old.id, new.id, "--shared", fleet.url, "--delete-source")["blocks"] == 0
    assert {header.namespace for header in fleet.headers()} == {new.id}
    dates = {header.computed_at for header in fleet.headers() if header.origin == "rehome"}
    assert dates == {prompt.computed_at for prompt in computed}
    monkeypatch.setenv("KVOFFLOAD_SHARED", fleet.url)
    assert [migration.served(fleet.folder / "new", prompt) for prompt in prompts(new)] == [260, 12, 9]


def test_rehome_within_a_folder_deletes_nothing_before_a_sync(folder, run, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "no sync")

    old, new = migration.engine_namespace(), migration.engine_namespace(tp=2)
    migration.compute(folder.folder / "old", chain((4, 4), ns=old), chain((1, 5), ns=old), shared=folder.url)
    migration.compute(folder.folder / "new", chain((4, 4), ns=new), shared=folder.url)
    before = set(folder.names())
    monkeypatch.setattr("kvoffload.tiers.shared.folder.sync_filesystem", fail)
    done = run("migrate", "rehome", old.id, new.id, "--shared", folder.url, "--delete-source", code=1, text=True)
    assert "no sync" in done.err and before < set(folder.names())


def warm(run, fleet, *options, **more):
    return run("warm", "--from-shared", "--shared", fleet.url, "--store", fleet.folder / "new", *options, **more)


def test_warm_takes_the_fleets_hottest_prefixes_within_the_budget(fleet, run):
    hottest, hot = chain((1, 10), (2, 4)), chain((3, 8), cache_salt="acme", lora=kv.Lora("sql", "cd"))
    cold = chain((1, 10), (4, 6))
    use(fleet, (hottest, 3), (hot, 4), (cold, 1))
    use(fleet, (hottest, 3))
    done = warm(run, fleet, "--budget", 24 * BLOCK_BYTES)
    assert (done["bytes"], done["tokens"], done["stopped"]) == (24 * BLOCK_BYTES, 24 * BLOCK_TOKENS, "budget")
    assert warm(run, fleet, "--budget", 24 * BLOCK_BYTES)["bytes"] == 0
    kit.check_store(fleet.folder / "new")
    owners = {(e.header.tenant, e.header.adapter, e.header.computed_at) for e in kit.entries(fleet.folder / "new")}
    assert (hot.tenant, "sql", hot.computed_at) in owners
    with kit.open_store(fleet.folder / "new") as alone:
        assert [load(alone, prompt) for prompt in (hottest, hot, cold)] == [14, 8, 12]


@pytest.mark.parametrize("ns", [TWO_RANKS, HYBRID, kit.namespace(parts=[kit.part(window=12)])])
def test_warm_brings_every_part(folder, run, ns):
    prompt = chain((1, 45), ns=ns)
    use(folder, (prompt, 1))
    assert warm(run, folder)["skipped"] == {}
    with kit.open_store(folder.folder / "new") as alone:
        assert alone.lookup(prompt) == 45


def test_warm_passes_over_what_is_gone_damaged_or_of_another_model(folder, run):
    use(folder, (chain((1, 4)), 9), (chain((1, 4), (2, 3)), 1))
    folder.storage.delete(folder.names()[:1])
    use(folder, (chain((3, 5)), 3))
    folder.flip(folder.names()[0], -1)
    use(folder, (chain((4, 6)), 2), (chain((5, 6), ns=OTHER), 50))
    done = warm(run, folder, "--model", "test")
    assert (done["warmed"], sum(done["skipped"].values()), done["bytes"]) == (1, 3, 10 * BLOCK_BYTES)


def test_warm_evicts_nothing(folder, run):
    use(folder, (chain((1, 300)), 1))
    with kit.open_store(folder.folder / "new", disk_size="2MiB") as node:
        save(node, chain((2, 100)))
    assert warm(run, folder)["stopped"] == "budget"
    with kit.open_store(node.path) as node:
        assert node.lookup(chain((2, 100))) == 100 and 100 < node.lookup(chain((1, 300))) < 156


def test_warm_names_what_is_wrong_with_its_arguments(folder, run):
    assert "--shared URL" in run("warm", "--from-shared", "--store", folder.folder / "new", code=2, text=True).err
    assert "takes no prompts" in warm(run, folder, "prompts.jsonl", code=2, text=True).err
    assert "no kvoffload shared tier" in warm(run, folder, "--best-effort")["error"]
