"""Pins and tombstones in memory follow their files, at a cost that does not depend on how many there are."""

import contextlib
import dataclasses
import os
import random
import shutil
import time

import msgspec
import pytest

from kvoffload import Store
from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers import record_folder
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.opening import open_existing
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


def snapshot(records):
    for folder in (records.pins, records.tombstones):
        folder.write_snapshots()


def with_snapshots(layout):
    write(layout.tombstones, tombstone("a"))
    write(layout.pins, Pin.of(CHAINS[-1]))
    records = crowded(layout)
    time.sleep(0.05)  # a tick of the filesystem's clock
    snapshot(records)
    return records


def files_read(monkeypatch):
    paths, read = [], record_folder.read_small_file
    monkeypatch.setattr(record_folder, "read_small_file", lambda path, most: paths.append(path) or read(path, most))
    return paths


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
        if rng.random() < 0.3:
            snapshot(records)
        assert verdicts(records) == verdicts(fresh := Records(layout))
        assert (records.pins.all(), records.tombstones.all()) == (fresh.pins.all(), fresh.tombstones.all())
        seen.update(verdicts(records))
    assert seen == {(depth, is_purged) for depth in (0, 2, 3, 5) for is_purged in (False, True)}


def test_a_change_in_a_large_folder_looks_at_its_own_file_alone(layout, monkeypatch):
    records, looked_at, version = crowded(layout), [], record_folder._version
    monkeypatch.setattr(record_folder, "_version", lambda name, at: looked_at.append(name) or version(name, at))
    write(layout.tombstones, tombstone("a"))
    write(layout.pins, Pin.of(CHAINS[0]))
    assert verdicts(records)[0] == (3, True) and len(looked_at) == 2


def test_a_new_process_reads_only_the_files_that_came_after_the_snapshots(layout, monkeypatch):
    expected, read = verdicts(with_snapshots(layout)), files_read(monkeypatch)
    started = Records(layout)
    with monkeypatch.context() as patch:
        patch.setattr(record_folder, "_file_names", None)  # nor is a folder listed
        assert verdicts(started) == expected == [(0, True)] * 4 + [(2, False)] * 2 + expected[6:]
    assert expected[-1] == (5, False) and not read
    write(layout.tombstones, tombstone("b"))
    started.pins.remove(Pin.of(CHAINS[-1]).id)
    assert verdicts(started) == verdicts(Records(layout)) == [(0, True)] * 8
    assert len(read) == 2 and len(started.pins.all()) == 100


def test_a_pin_in_a_snapshot_expires(layout, monkeypatch):
    write(layout.pins, msgspec.structs.replace(Pin.of(CHAINS[0]), expires_at=(end := time.time_ns() + HOUR)))
    with_snapshots(layout)
    assert verdicts(records := Records(layout))[0] == (3, True)
    monkeypatch.setattr(time, "time_ns", lambda: end)
    assert verdicts(records)[0] == verdicts(Records(layout))[0] == (0, True)


def test_a_restore_that_brings_back_old_snapshots_and_times_undoes_no_purge(layout):
    with_snapshots(layout)
    before = layout.tombstones.stat()
    write(layout.tombstones, tombstone("b"))
    os.utime(layout.tombstones, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert all(is_purged for _, is_purged in verdicts(Records(layout)))


def test_damaged_snapshots_are_passed_over(layout, monkeypatch):
    expected, read = verdicts(with_snapshots(layout)), files_read(monkeypatch)
    for path in [*layout.root.glob("*.summary"), *layout.root.glob("*.all")]:
        path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    assert verdicts(Records(layout)) == expected and len(read) == 202


def test_a_store_keeps_snapshots_from_which_a_purge_takes_its_pins(layout):
    def holders():
        return {it.name for it in layout.root.glob("pins.*") if CHAINS[0].hashes[0][:8] in it.read_bytes()}

    write(layout.pins, Pin.of(CHAINS[0]))
    crowded(layout)
    time.sleep(0.05)
    Store(layout.root, ram_size=0).close()
    assert holders() == {"pins.all", "pins.summary"}
    with contextlib.closing(open_existing(layout.root, writable=True)) as catalog:
        assert apply_purge(catalog, [{"root": CHAINS[0].hashes[0].hex()}]).pins
    assert not holders()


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
