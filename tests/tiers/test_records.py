"""Pins and tombstones in memory follow their files, at a cost that does not depend on how many there are."""

import dataclasses
import random
import shutil
import time

import msgspec
import pytest

from kvoffload.tiers import record_folder
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.records import Pin, Purges, Records, Source, Tombstone, labels_of
from tests.tiers.kit import chain, fork, join, tombstone

CHAINS = [chain((1, 2), (token, blocks), cache_salt=salt) for salt in "ab" for token in (1, 2) for blocks in (1, 3)]
HOUR = 3600 * 10**9


@pytest.fixture
def layout(tmp_path):
    (layout := Layout(tmp_path / "store")).create()
    return layout


def write(folder, record):
    (aside := folder / ".new.aside").write_bytes(msgspec.json.encode(record))
    aside.replace(folder / f"{record.id}.json")


def crowded(layout):
    for number in range(100):
        write(layout.tombstones, tombstone(f"tenant {number}"))
        write(layout.pins, Pin.of(chain((1000 + number, 1))))
    verdicts(records := Records(layout))
    return records


def verdicts(records):
    pins, purges = records.pins.summary(), records.tombstones.summary()
    return [(pins.depth_of(it), purges.cover(Source.of_chain(it))) for it in CHAINS]


@pytest.mark.parametrize("most_listed", [-1, 1000], ids=["watched", "listed"])
def test_a_running_process_agrees_with_a_new_one_after_any_change(layout, monkeypatch, most_listed):
    monkeypatch.setattr(record_folder, "_MOST_LISTED", most_listed)
    rng, records, seen, now = random.Random(0), Records(layout), set(), [time.time_ns()]
    monkeypatch.setattr(time, "time_ns", lambda: now[0])
    monkeypatch.setattr(record_folder, "tick_seconds", lambda _: 10**9)  # the clock leaps, and the files' times do not
    for _ in range(300):
        prompt, action = rng.choice(CHAINS), rng.randrange(8)
        files = sorted([*layout.pins.iterdir(), *layout.tombstones.iterdir()])
        if action < 2:
            ends = rng.choice([None, now[0] + HOUR, now[0] + 2 * HOUR])
            write(layout.pins, msgspec.structs.replace(Pin.of(prompt), expires_at=ends))
        elif action == 2:
            write(layout.tombstones, Tombstone({"tenant": prompt.tenant}, rng.choice([1, now[0], now[0] + 2 * HOUR])))
        elif action == 3:
            records.tombstones.note_ahead(dict.fromkeys(records.tombstones.ahead(), 1))
        elif action == 4:
            now[0] += HOUR
            records.pins.remove_expired()
        elif files:
            rng.choice(files).unlink()
        assert verdicts(records) == verdicts(fresh := Records(layout))
        assert (records.pins.all(), records.tombstones.all()) == (fresh.pins.all(), fresh.tombstones.all())
        seen.update(verdicts(records))
    assert seen == {(depth, is_purged) for depth in (0, 2, 3, 5) for is_purged in (False, True)}


def test_a_change_in_a_large_folder_looks_at_its_own_file_alone(layout, monkeypatch):
    records, looked_at, version = crowded(layout), [], record_folder._version
    monkeypatch.setattr(record_folder, "_version", lambda path: looked_at.append(path) or version(path))
    write(layout.tombstones, tombstone("a"))
    write(layout.pins, Pin.of(CHAINS[0]))
    assert verdicts(records)[0] == (3, True) and len(looked_at) == 2


def test_a_forked_child_does_not_keep_a_purge_from_its_parent(layout):
    def child():
        assert verdicts(records)[0] == (0, True)

    records = crowded(layout)
    write(layout.tombstones, tombstone("a"))
    assert join(fork(child)) == 0
    write(layout.tombstones, tombstone("b"))
    assert all(is_purged for _, is_purged in verdicts(records))


def test_a_purge_is_not_lost_to_a_failed_read_or_a_folder_that_was_replaced(layout, monkeypatch):
    records = crowded(layout)
    write(layout.tombstones, tombstone("a"))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(record_folder, "read_small_file", lambda *_: record_folder.os.read(-1, 1))
        verdicts(records)
    assert [is_purged for _, is_purged in verdicts(records)] == [True] * 4 + [False] * 4
    shutil.copytree(layout.root.rename(layout.root.with_name("moved")), layout.root)
    write(layout.tombstones, tombstone("b"))
    assert all(is_purged for _, is_purged in verdicts(records))


def test_a_purge_by_origin_is_sure_only_of_kv_that_names_the_origin():
    ours, theirs = CHAINS[0], CHAINS[-1]
    purges = Purges([Tombstone({"origin": "import", "tenant": ours.tenant}, time.time_ns())])
    assert purges.cover(Source.of_chain(dataclasses.replace(ours, origin="import+rehome")))
    assert not purges.cover(Source.of_chain(ours)) and not purges.surely_covers(ours)
    assert [purges.of_any_origin.cover(Source.of_chain(it)) for it in (ours, theirs)] == [True, False]
    assert [purges.may_cover(it) for it in (labels_of(ours), labels_of(theirs), None)] == [True, False, True]
