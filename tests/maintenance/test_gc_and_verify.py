import os
import shutil
import time

import pytest

from kvoffload.maintenance.gc import apply_gc, plan_gc
from kvoffload.maintenance.verify import verify
from kvoffload.settings import Settings
from kvoffload.tiers.records import Pin
from tests.tiers import kit
from tests.tiers.kit import HYBRID, chain, check_store, cli_json, load, open_store, pack_path, run_cli, save

OTHER = kit.namespace(model="/models/other", weights="cd")
STALE = kit.namespace(key_schema=1)


def gc(path, *arguments):
    """Runs gc, and checks that a dry run prints the same and changes nothing."""
    before = kit.snapshot(path)
    planned = cli_json("gc", "--store", path, "--dry-run", *arguments)
    assert kit.snapshot(path) == before
    done = cli_json("gc", "--store", path, *arguments)
    assert planned == done | {"dry_run": True}
    check_store(path)
    return {reason: totals["blocks"] for reason, totals in done["reasons"].items()}


def fill(path, *prompts):
    with open_store(path) as store:
        assert all(save(store, prompt) for prompt in prompts)


def held(path, *prompts):
    with open_store(path, mode="read_only") as store:
        return [load(store, prompt) for prompt in prompts]


def test_gc_to_a_size_takes_stale_then_cold_and_spares_pins(path):
    prompts = [chain((token, 100)) for token in (1, 2, 3)]
    fill(path, *prompts, chain((4, 50), ns=STALE))
    with kit.catalog_of(path, writable=True) as catalog:
        catalog.records.pins.add(Pin.of(prompts[0].head(10)))
    assert gc(path) == {}
    gc(path, "--max-size", "1.5MiB")
    pinned, cold, hot = held(path, *prompts)
    assert (pinned, hot) == (10, 100) and 60 < cold < 82
    assert {entry.header.key_schema for entry in kit.entries(path)} == {2}


def test_gc_by_age_model_namespace_and_schema(path, monkeypatch):
    old, other = chain((1, 10)), chain((1, 10), ns=OTHER)
    with monkeypatch.context() as patch:
        now = time.time_ns
        patch.setattr(time, "time_ns", lambda: now() - 3 * 86400 * 10**9)
        fill(path, old, other)
    fill(path, old.head(4), other.head(3), chain((1, 5), ns=STALE))
    assert gc(path, "--older-than", "4d") == {}
    assert gc(path, "--older-than", "2d", "--model", "other") == {"age": 7}
    assert gc(path, "--older-than", "2d") == {"age": 6}
    assert gc(path, "--stale") == {"stale": 5}
    assert gc(path, "--namespace", OTHER.id[:6]) == {"namespace": 3}
    assert held(path, old, other) == [4, 0]


def test_gc_takes_what_damage_cut_off_and_what_crashes_left(path):
    prompt = chain((1, 12), ns=HYBRID)
    with open_store(path) as store:
        for end in (4, 8, 12):
            save(store, prompt.head(end))
            save(store, prompt.head(end), part=1, start=end - 1)
        save(store, chain((1, 10), (2, 3), ns=HYBRID))
        pack_path(path, kit.entries(path)[1]).unlink()
        assert load(store, prompt) == 4
    (path / "incoming" / f"{'a' * 32}.pack").write_bytes(bytes(9000))
    (path / "packs" / f"{'b' * 32}.pack").write_bytes(bytes(9000))
    (path / ".1234.aside").touch()
    os.utime(path / ".1234.aside", (0, 0))
    assert gc(path) == {"unreachable": 4 + 3, "leftovers": 0}  # and two checkpoints of those blocks
    assert held(path, prompt) == [4]


def test_blocks_used_after_the_plan_stay_and_a_second_gc_does_no_harm(store):
    save(store, chain((1, 20)))
    with kit.catalog_of(store.path, writable=True) as catalog:
        save(store, chain((2, 20)))
        plan = plan_gc(catalog, Settings(), max_size=0)
        save(store, chain((1, 20), (3, 5)))
        assert apply_gc(catalog, plan).by_reason()["size"]["blocks"] == 20
        assert apply_gc(catalog, plan).cuts == []
    assert held(store.path, chain((1, 20), (3, 5)), chain((2, 20))) == [25, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gc", "--max-size", "10 parsecs"], "not a size"),
        (["gc", "--older-than", "soon"], "not a duration"),
        (["gc", "--model", "tset"], "did you mean 'test'"),
        (["gc", "--namespace", ""], "no namespace"),
        (["gc", "--model", "test", "--max-size", "1GiB"], "whole store"),
        (["verify", "--sample", "0"], "not a share"),
    ],
)
def test_bad_arguments_change_nothing(path, arguments, cause):
    fill(path, chain((1, 4)))
    before = kit.snapshot(path)
    done = run_cli(*arguments, "--store", path)
    assert (done.returncode, cause in done.stderr, kit.snapshot(path)) == (2, True, before)


DAMAGE = {
    "block 3 fails": (lambda path, pack: kit.flip(pack, 4096 + 3 * kit.BLOCK_BYTES), 3),
    "header fails": (lambda path, pack: kit.flip(pack, 4000), 0),
    "cut short": (lambda path, pack: os.truncate(pack, 4096 + 5 * kit.BLOCK_BYTES), 5),
    "missing": (lambda path, pack: pack.unlink(), 0),
    "pages are damaged": (lambda path, pack: os.truncate(path / "index" / "data.mdb", 9000), 8),
    "cannot be read": (lambda path, pack: next((path / "namespaces").iterdir()).write_text("{"), 8),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_verify_names_damage_and_repair_drops_only_that(path, problem):
    fill(path, chain((1, 8)))
    (pack,), (damage, sound) = (path / "packs").iterdir(), DAMAGE[problem]
    fill(path, chain((2, 8)))
    damage(path, pack)
    before = kit.snapshot(path)
    (found,) = cli_json("verify", "--store", path, exit_code=1)["damage"]
    assert problem in found["problem"] and kit.snapshot(path) == before
    assert cli_json("verify", "--store", path, "--repair")["repaired"]
    check_store(path)
    assert held(path, chain((1, 8)), chain((2, 8))) == [sound, 8]


def test_leftovers_are_no_damage(path, tmp_path):
    fill(path, chain((1, 8)))
    fill(tmp_path / "other", chain((2, 8)))
    shutil.copy(next((tmp_path / "other" / "packs").iterdir()), path / "packs")
    (path / "incoming" / f"{'a' * 32}.pack").write_bytes(b"half a pack")
    done = run_cli("verify", "--store", path)
    assert (done.returncode, "Harmless leftovers: 2 files" in done.stdout) == (0, True)


def test_a_copied_store_is_sound_and_what_it_loses_is_still_noticed(path, tmp_path):
    fill(path, chain((1, 8)))
    copy = shutil.copytree(path, tmp_path / "copy")
    check_store(copy)
    next((copy / "packs").iterdir()).unlink()
    with kit.catalog_of(copy) as catalog:
        assert [damage.problem for damage in verify(catalog).damage] == ["it is missing"]


def test_a_sample_reads_its_share_of_the_packs(path):
    fill(path, *(chain((token, 2)) for token in range(20)))
    report = cli_json("verify", "--store", path, "--sample", "25%")
    assert (report["packs"], report["packs_read"], report["blocks_read"]) == (20, 5, 10)
