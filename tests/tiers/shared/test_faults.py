"""Damage, deletion and outages cost a recompute, and mend by themselves."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kvoffload.threads import ThreadPool
from kvoffload.tiers.disk.tier import DiskTier
from kvoffload.tiers.shared import lookups, uploads
from kvoffload.tiers.shared.folder import Folder
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.storage import SharedError
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, chain, load, save
from tests.tiers.shared.fleet import counts, probe

REPOSITORY = Path(__file__).parents[3]
PROMPT = chain((1, 256), (2, 20))  # two packs


def flip_block_5(fleet, name):
    fleet.flip(name, -15 * BLOCK_BYTES + 9)


def cut_within_block_5(fleet, name):
    fleet.storage.replace(name, fleet.read(name)[: -15 * BLOCK_BYTES + 9])


def swap_blocks_5_and_6(fleet, name):
    data = fleet.read(name)
    a, b, c = (len(data) - blocks * BLOCK_BYTES for blocks in (15, 14, 13))
    fleet.storage.replace(name, data[:a] + data[b:c] + data[a:b] + data[c:])


DAMAGE = {
    "flipped": (flip_block_5, 5),
    "cut": (cut_within_block_5, 5),
    "swapped": (swap_blocks_5_and_6, 5),
    "header": (lambda fleet, name: fleet.flip(name, 60), 0),
    "emptied": (lambda fleet, name: fleet.storage.replace(name, b""), 0),
    "another pack": (lambda fleet, name: fleet.storage.replace(name, fleet.read(fleet.names()[0])), 0),
    "deleted": (lambda fleet, name: fleet.storage.delete([name]), 0),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_only_sound_blocks_are_served_and_the_next_save_heals(fleet, kind):
    damage, sound = DAMAGE[kind]
    fleet.seed(PROMPT)
    damage(fleet, fleet.names()[1])
    node = fleet.node()
    assert load(node, PROMPT) == 256 + sound
    assert counts(node)["errors.damaged_shared_packs"] == (kind not in ("cut", "deleted"))
    assert save(node, PROMPT, start=256 + sound)
    assert load(fleet.node(), PROMPT) == 276


def test_the_sound_blocks_of_a_damaged_pack_are_found_as_soon_as_the_load_ends(folder, monkeypatch):
    folder.seed(chain((1, 8)))
    folder.flip(folder.names()[0], -1)
    node, commit = folder.node(), DiskTier.commit
    monkeypatch.setattr(DiskTier, "commit", lambda *arguments: time.sleep(0.1) or commit(*arguments))
    assert (load(node, chain((1, 8))), node.lookup(chain((1, 8)))) == (7, 7)


def test_a_pack_that_expires_between_its_header_and_its_blocks_is_no_damage(folder, monkeypatch):
    folder.seed(chain((1, 8)))
    node, read = folder.node(), Folder.read

    def expire_first(self, name, start, stop):
        if start:
            self.delete([name])
        return read(self, name, start, stop)

    monkeypatch.setattr(Folder, "read", expire_first)
    assert load(node, chain((1, 8)), start=3) == 0
    assert (counts(node)["miss.absent"], counts(node)["errors.damaged_shared_packs"]) == (1, 0)


def test_a_pack_damaged_on_the_local_disk_is_not_uploaded(folder):
    with kit.open_store(folder.folder / "old") as alone:
        save(alone, chain((1, 8)))
    kit.flip(kit.pack_path(alone.path, kit.entries(alone.path)[0]), 4096 + 3 * BLOCK_BYTES)
    save(folder.node("old"), chain((1, 8)))
    assert [header.blocks for header in folder.headers()] == [3]


def test_a_filesystem_without_hard_links(folder, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    folder.seed(chain((1, 4)))
    assert not folder.storage.create(folder.names()[0], b"second")
    assert load(folder.node(), chain((1, 4))) == 4


@pytest.fixture
def hung_mount(monkeypatch):
    """Reads block while the event is clear."""
    awake, read = threading.Event(), Folder.read
    awake.set()
    monkeypatch.setattr(Folder, "read", lambda *arguments: awake.wait() and read(*arguments))
    yield awake
    awake.set()


def test_a_hung_mount_holds_up_neither_the_scheduler_nor_close(folder, hung_mount, monkeypatch):
    monkeypatch.setattr(lookups, "PROBE_SECONDS", 0.2)
    folder.seed(chain((1, 8)))
    node = folder.node()
    assert save(node, chain((1, 3)))
    hung_mount.clear()
    assert node.probe(chain((1, 8))) is None
    assert probe(node, chain((1, 8))) == 3
    kit.wait_for(lambda: counts(node)["errors.shared_outage"])
    assert (node.lookup(chain((1, 9))), load(node, chain((1, 9)))) == (3, 3)
    assert save(node, chain((2, 3)))
    node.close(timeout=0.5)
    assert counts(node)["dropped_uploads.closed"] == 1


def test_a_late_download_reaches_no_sink(folder, hung_mount):
    folder.seed(chain((1, 8)))
    node, delivered = folder.node(load_timeout=0.3), []
    kit.wait_for(lambda: node.lookup(chain((1, 8))) == 8)
    hung_mount.clear()
    late = node.submit_load(chain((1, 8)), 0, 0, 8, lambda first, blocks: delivered.append(first))
    assert (late.wait(), late.shortfall) == (0, "timeout")
    hung_mount.set()
    kit.wait_for(lambda: load(node, chain((1, 8))) == 8)
    assert delivered == []


def test_an_unmounted_folder_is_an_outage_and_the_queue_stays_bounded(folder, quick_polls, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_QUEUED_CELLS", 5)
    node, mount = folder.node(), folder.folder / "shared"
    kit.wait_for(lambda: folder.names(".json", "nodes"))
    mount.rename(folder.folder / "away")
    kit.wait_for(lambda: counts(node)["errors.shared_outage"])
    assert all(save(node, chain((number, 2))) for number in range(8))
    assert counts(node)["dropped_uploads.queue_full"] == 3
    assert not mount.exists()
    (folder.folder / "away").rename(mount)
    kit.wait_for(lambda: len(folder.names()) == 5)


def test_a_bare_mount_point_is_no_empty_tier_while_running_or_at_a_start(folder, quick_polls, monkeypatch, caplog):
    mount, away, is_mount = folder.folder / "shared", folder.folder / "away", os.path.ismount
    monkeypatch.setattr(os.path, "ismount", lambda path: not away.exists() if Path(path) == mount else is_mount(path))
    with folder.node("node") as node:
        assert save(node, chain((1, 4)))
        kit.wait_for(lambda: folder.names(".json", "nodes"))
        mount.rename(away)
        mount.mkdir()
        kit.wait_for(lambda: counts(node)["errors.shared_outage"])
        assert save(node, chain((2, 4)))
    node = folder.node("node")
    assert node.lookup(chain((1, 4))) == 0  # it may have been purged meanwhile
    assert f"nothing is mounted at {mount}" in caplog.text and os.listdir(mount) == []
    away.replace(mount)
    kit.wait_for(lambda: node.lookup(chain((1, 4)), local=True) == 4)


def test_a_tier_that_was_emptied_fills_again(folder):
    folder.seed(chain((1, 4)), name="node")
    shutil.rmtree(folder.folder / "shared")
    node = folder.node("node")
    assert node.lookup(chain((1, 4))) == 0 and save(node, chain((1, 6)))
    assert load(folder.node(), chain((1, 6))) == 6


def test_a_check_that_fails_in_any_way_is_made_again(folder, quick_polls, monkeypatch):
    folder.seed(chain((1, 4)))
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "list", lambda *arguments: [][0])
        node = folder.node()
        kit.wait_for(lambda: counts(node)["errors.shared_outage"])
    kit.wait_for(lambda: node.lookup(chain((1, 4))) == 4)


def test_a_request_that_gets_no_thread_fails_and_does_not_hang(folder, monkeypatch):
    monkeypatch.setattr(ThreadPool, "submit", lambda *arguments: False)
    with pytest.raises(SharedError, match="no thread"):
        Link(folder.url).each(str, [1])


def test_a_frozen_server_trips_the_breaker_and_it_recovers(served, monkeypatch):
    served.seed(chain((1, 8)))
    node = served.node()
    assert save(node, chain((2, 4)))
    with served.server.frozen(), monkeypatch.context() as patch:
        patch.setattr(lookups, "PROBE_SECONDS", 0.3)
        assert probe(node, chain((1, 8))) == 0
        kit.wait_for(lambda: counts(node)["errors.shared_outage"])
        assert (node.lookup(chain((2, 6))), load(node, chain((2, 6)))) == (4, 4)
        assert counts(node)["miss.shared_down"] >= 2
        assert save(node, chain((3, 4)))
    kit.wait_for(lambda: node.lookup(chain((1, 8))) == 8)
    other = served.node()
    kit.wait_for(lambda: other.lookup(chain((3, 4))) == 4)


def test_a_process_exits_cleanly_while_its_requests_hang(served, monkeypatch):
    for cloud in ("AWS", "AZURE", "GOOGLE"):  # so that no request ends before the process does
        monkeypatch.setenv(f"{cloud}_TIMEOUT", "1h")
    code = """if True:
        import sys
        from tests.tiers import kit
        store = kit.open_store(sys.argv[1], shared=sys.argv[2])
        print(flush=True)
        input()
        store.save(kit.chain((1, 4)), kit.kv_for(kit.chain((1, 4))))
        store.close(timeout=0.5)
    """
    command = [sys.executable, "-c", code, served.folder / "node", served.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=REPOSITORY) as process:
        process.stdout.readline()
        with served.server.frozen():
            process.communicate("\n")
    assert process.returncode == 0


@pytest.mark.slow
def test_a_forked_child_goes_on_without_s3_and_leaves_its_parent_working(bucket):
    bucket.seed(chain((1, 8)))
    node = bucket.node()

    def child():
        assert node.lookup(chain((1, 8))) == 0
        assert counts(node)["errors.shared_outage"] == 1
        assert save(node, chain((2, 4))) and load(node, chain((2, 4))) == 4

    assert kit.join(kit.fork(child)) == 0
    assert load(node, chain((1, 8))) == 8
