"""Where packs go: over all drives, within each one's free space and share of the write budget."""

import os
import shutil
import stat
import time

import pytest

from kvoffload.tiers.disk.drive import Drive
from kvoffload.tiers.disk.placement import NewPack, Placement
from kvoffload.units import MIB
from tests.tiers import kit
from tests.tiers.drives.support import LONG, PACK_BLOCKS, is_on, packs_on, save_in_packs, write_in_one_group
from tests.tiers.faults import route_through_os
from tests.tiers.kit import allocated, chain, check_store, entries, load, open_store, wait_for

PACK_BYTES = PACK_BLOCKS * kit.BLOCK_BYTES + 4096


def give_sizes(monkeypatch, sizes):
    """Make each of these folders a filesystem of its own, of the size that the dictionary has then."""
    usage, lstat = shutil.disk_usage, os.stat

    def drive_of(path):
        return next((it for it in sizes if is_on(it, f"{path}/")), None)

    def disk_usage(path):
        if (drive := drive_of(path)) is None:
            return usage(path)
        return usage(path)._replace(free=sizes[drive] - sum(it.stat().st_size for it in packs_on(drive)))

    class Status:
        def __init__(self, real, device):
            self._real, self.st_dev = real, device

        def __getattr__(self, name):
            return getattr(self._real, name)

    def status(path, **more):
        drive = None if isinstance(path, int) else drive_of(path)
        return Status(lstat(path, **more), list(sizes).index(drive)) if drive else lstat(path, **more)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    monkeypatch.setattr(os, "stat", status)


@pytest.mark.usefixtures("routines")
def test_each_of_four_prompts_that_are_saved_in_step_takes_turns_over_all_drives(path, bays):
    prompts = [chain((token, 32)) for token in range(4)]
    with open_store(path, drives=bays.paths) as store:
        assert save_in_packs(store, *prompts)
    assert (bays.counts(), list((path / "packs").iterdir())) == ([16] * 4, [])
    for prompt in prompts:
        tags = [it.header.id[:8] for it in entries(path) if it.header.root == prompt.hashes[0]]
        assert all(len(set(tags[at : at + 4])) == 4 for at in range(13))
    with open_store(path) as store:  # which remembers them
        assert store.settings.drives == tuple(bays.paths)
        assert [load(store, prompt) for prompt in prompts] == [32] * 4
    check_store(path)


def test_a_prompt_is_read_from_all_drives_at_once(path, bays, monkeypatch):
    with open_store(path, drives=bays.paths) as store:
        assert save_in_packs(store, LONG)
        entered, read = set(), os.preadv

        def read_once_all_are_asked(descriptor, *more):
            entered.update(it for it in bays.paths if is_on(it, descriptor))
            wait_for(lambda: len(entered) == 4, 4)
            return read(descriptor, *more)

        route_through_os(monkeypatch.setattr)
        monkeypatch.setattr(os, "preadv", read_once_all_are_asked)
        assert load(store, LONG) == 32


def test_a_store_without_the_setting_has_no_trace_of_it(path, store):
    assert save_in_packs(store, LONG) and load(store, LONG) == 32
    assert not (path / "drives").exists() and not (path / "kvoffload.toml").exists()
    assert len({it.header.id[:8] for it in entries(path)}) == len(list((path / "packs").iterdir())) == 16
    assert store._runtime.catalog.read(lambda tables: tables._transaction.get(b"d")) is None


def test_drives_are_added_to_a_running_store_whose_packs_still_hit(path, bays, cli):
    later = chain((2, 32))
    with open_store(path) as store:
        assert save_in_packs(store, LONG)
        cli("config", f"drives={bays[0]},{bays[1]}")
        wait_for(lambda: len(store._runtime.catalog.drives.writable()) == 2)
        assert save_in_packs(store, later)
        assert (load(store, LONG), load(store, later), bays.counts()) == (32, 32, [8, 8, 0, 0])
    check_store(path)


def test_a_process_that_has_not_heard_of_a_new_drive_takes_its_packs_for_no_damage(path, bays, monkeypatch):
    monkeypatch.setattr("kvoffload.service.core._SECONDS_BETWEEN_REFRESHES", 60)
    with open_store(path) as unaware, open_store(path, drives=bays.paths) as store:
        assert save_in_packs(store, LONG)
        assert load(unaware, LONG) == load(store, LONG) == 32
        assert "errors.damaged_packs" not in unaware.counters.snapshot()


def test_disk_size_is_for_all_drives_together_and_eviction_strands_nothing(path, bays):
    with open_store(path, drives=bays.paths, disk_size="1MiB") as store:
        for token in range(5):
            assert save_in_packs(store, last := chain((token, 32)))
        assert (store.lookup(chain((0, 32))), load(store, last)) == (0, 32)
    assert MIB / 2 < sum(allocated(next(it.iterdir()) / "packs") for it in bays.paths) <= MIB
    check_store(path)


def test_a_small_drive_is_passed_over_and_all_evict_in_one_order_once_all_are_full(path, bays, monkeypatch):
    give_sizes(monkeypatch, dict(zip(bays.paths, (count * PACK_BYTES for count in (2, 16, 16, 16)), strict=True)))
    write_in_one_group(monkeypatch)
    with open_store(path, drives=bays.paths) as store:
        for token in range(3):
            assert save_in_packs(store, chain((token, 32)))
        assert bays.counts()[0] == 2 and "evicted_blocks.size" not in store.counters.snapshot()
        for token in range(3, 8):
            assert save_in_packs(store, chain((token, 32)))
        assert [load(store, chain((token, 32))) for token in (0, 6, 7)] == [0, 32, 32]
    assert all(count <= most for count, most in zip(bays.counts(), (2, 16, 16, 16), strict=True))
    check_store(path)


def test_a_drive_that_others_fill_gives_up_its_own_packs_and_no_others(path, bays, monkeypatch):
    give_sizes(monkeypatch, sizes := dict.fromkeys(bays.paths, 100 * PACK_BYTES))
    with open_store(path, drives=bays.paths) as store:
        assert save_in_packs(store, LONG) and save_in_packs(store, newer := chain((2, 32)))
        sizes[bays[2]] = 4 * PACK_BYTES
        wait_for(lambda: bays.counts() == [8, 8, 4, 8])
        assert load(store, newer) == 32
        sizes[bays[2]] = -100 * PACK_BYTES
        wait_for(lambda: bays.counts() == [8, 8, 0, 8])
        assert save_in_packs(store, newest := chain((3, 30))) and load(store, newest) == 30
        assert (sum(bays.counts()), bays.counts()[2]) == (39, 0)
        assert store.counters.snapshot()["evicted_blocks.drive_full"] == 16


@pytest.mark.parametrize("working", [4, 1])
def test_the_drives_that_are_left_do_not_spend_the_write_budget_of_the_others(path, bays, working):
    with open_store(path, drives=bays.paths):
        pass
    for number in range(working, 4):
        bays.unmount(number)
    with open_store(path, disk_writes_per_day="2MiB") as store:
        for token in range(40 * working):
            store.save(prompt := chain((token, PACK_BLOCKS)), kit.kv_for(prompt))
        store.flush()
        assert any(name.startswith("dropped_saves") for name in store.counters.snapshot())
    assert all(0.25 * MIB / 2 < count * PACK_BYTES < 1.1 * MIB / 2 for count in bays.counts()[:working])


def test_a_slow_drive_gets_packs_in_proportion_to_its_speed(tmp_path):
    placement, drives = Placement(), [Drive(tmp_path, tag) for tag in "abcd"]
    for drive, seconds in zip(drives, (1.0, 1.3, 1.0, 10.0), strict=True):
        placement.read_rates[drive.tag].add(100 * MIB, now := time.monotonic(), now + seconds)
    prompt, weights = chain((1, 310)), placement.weights(drives)
    tags = [placement.choose(NewPack(prompt, 0, at, at + 1, MIB), drives, weights).tag for at in range(310)]
    assert [tags.count(tag) for tag in "abcd"] == pytest.approx([100, 100, 100, 10], abs=1)
    # It is never the last to end, and yet it gets short prompts, by which it is measured again.
    assert all(tags[:count].count("d") <= count / 31 for count in range(310))
    firsts = [placement.choose(NewPack(chain((it, 1)), 0, 0, 1, MIB), drives, weights).tag for it in range(2, 64)]
    assert firsts.count("d") == 2


@pytest.mark.parametrize(("of_store", "folders", "files"), [(0o700, 0o700, 0o600), (0o2770, 0o2770, 0o660)])
def test_a_drives_folders_have_the_rights_of_the_stores(path, bays, of_store, folders, files):
    path.mkdir()
    path.chmod(of_store)
    with open_store(path, drives=[bays[0] / "made"]) as store:
        assert save_in_packs(store, LONG)
    found = {(it.is_dir(), stat.S_IMODE(it.stat().st_mode)) for it in [*bays[0].rglob("*"), *path.glob("drives*/*")]}
    assert found == {(True, folders), (False, files)}
