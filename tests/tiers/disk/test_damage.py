import os
import random
import shutil
import struct
import time
import tracemalloc

import msgspec
import numpy as np
import pytest
import xxhash
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import kvoffload as kv
from kvoffload.format import codec
from kvoffload.format.header import PREAMBLE, decode_head
from kvoffload.format.pack import build_pack, valid_blocks
from kvoffload.tiers import record_folder
from kvoffload.tiers.disk import index
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, chain, check_store, flip, load, open_store, pack_path, save

PROMPT = chain((1, 24))


def fill(store):
    """Three packs of eight blocks. Returns the files."""
    for end in (8, 16, 24):
        save(store, PROMPT.head(end))
    return [pack_path(store.path, entry) for entry in kit.entries(store.path)]


def block_offset(position):
    return 4096 + position * BLOCK_BYTES


def swap_blocks(files):
    data = bytearray(files[1].read_bytes())
    third, fourth = slice(block_offset(3), block_offset(4)), slice(block_offset(4), block_offset(5))
    data[third], data[fourth] = data[fourth], data[third]
    files[1].write_bytes(data)


def replace_with(make):
    return lambda files: (files[1].rename(files[1].parents[2] / "outside"), make(files[1]))


DAMAGE = {
    "flipped": (lambda files: flip(files[1], block_offset(3) + 9), 11),
    "cut short": (lambda files: os.truncate(files[1], block_offset(3) + 9), 11),
    "emptied": (lambda files: os.truncate(files[1], 0), 8),
    "deleted": (lambda files: files[1].unlink(), 8),
    "blocks swapped": (swap_blocks, 11),
    "another pack": (lambda files: shutil.copyfile(files[2], files[1]), 8),
    "a link": (replace_with(lambda file: file.symlink_to(file.parents[2] / "outside")), 8),
    "a pipe": (replace_with(os.mkfifo), 8),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_only_sound_leading_blocks_are_served_and_the_next_save_heals(store, kind):
    damage, sound = DAMAGE[kind]
    damage(fill(store))
    assert load(store, PROMPT) == sound
    assert store.counters.snapshot()["miss.damaged"] == 1
    assert store.lookup(PROMPT) == sound
    assert save(store, PROMPT)
    assert load(store, PROMPT) == 24
    check_store(store.path)
    if kind == "a link":
        assert (store.path.parent / "outside").stat().st_size == block_offset(8)


def test_one_save_heals_all_the_damage_in_a_chain(store):
    for file in fill(store):
        flip(file, block_offset(2))
    assert load(store, PROMPT) == 2
    assert save(store, PROMPT)
    assert load(store, PROMPT) == 24


def test_a_tombstone_that_fails_to_read_once_purges_nothing_else(store, monkeypatch):
    fill(store)
    kit.purge_tenant(store.path, "another")
    monkeypatch.setattr(record_folder, "read_small_file", lambda *_: os.read(-1, 1))
    with open_store(store.path) as fresh:
        assert fresh.lookup(PROMPT) == 0
        monkeypatch.undo()
        assert load(fresh, PROMPT) == 24


def test_a_reader_that_cannot_write_forgets_damage_too(store):
    flip(fill(store)[1], block_offset(3))
    with open_store(store.path, mode="read_only") as reader:
        assert (load(reader, PROMPT), reader.lookup(PROMPT)) == (11, 11)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "uint8"])
@given(offset=st.integers(0, 10**6), bit=st.integers(0, 7))
def test_a_flip_in_a_compressed_pack_never_yields_wrong_bytes(dtype, offset, bit):
    prompt = kv.Namespace("m", "ab", 1, (1024 // {"bfloat16": 2, "float32": 4, "uint8": 1}[dtype],), dtype).chain(
        range(4)
    )
    blocks = np.random.default_rng(0).integers(60, 64, (4, 1024), dtype=np.uint8)
    pack = build_pack(prompt, 0, 0, blocks, compress=True, keep_tokens=False)
    stored, offset = pack.payload.copy(), offset % pack.payload.size
    stored[offset] ^= 1 << bit
    served = valid_blocks(pack.header, 0, stored)
    assert pack.header.codec == "zstd"
    assert len(served) >= pack.header.blocks_within(offset)
    assert np.array_equal(served, blocks[: len(served)])


def overwrite_middle(file):
    with open(file, "r+b") as opened:
        opened.seek(8192)
        opened.write(random.Random(0).randbytes(file.stat().st_size - 8192))


INDEX_DAMAGE = {
    "deleted": lambda file: file.unlink(),
    "folder deleted": lambda file: shutil.rmtree(file.parent),
    "emptied": lambda file: os.truncate(file, 0),
    "cut short": lambda file: os.truncate(file, 8192),
    "overwritten": lambda file: file.write_bytes(random.Random(0).randbytes(file.stat().st_size)),
    "pages overwritten": overwrite_middle,
    "locks deleted": lambda file: [lock.unlink() for lock in file.parents[1].glob("*.lock")],
    "locks overwritten": lambda file: [
        lock.write_bytes(b"\x09\0\0\0" + b"x" * 200) for lock in file.parents[1].glob("*.lock")
    ],
}


@pytest.mark.parametrize("kind", INDEX_DAMAGE)
@pytest.mark.parametrize("when", ["open", "closed", "read_only"])
def test_hits_return_from_the_packs_when_the_index_is_lost(store, kind, when):
    fill(store)
    if when != "open":
        store.close()
    INDEX_DAMAGE[kind](store.path / "index" / "data.mdb")
    before = kit.snapshot(store.path)
    with store if when == "open" else open_store(store.path, mode="on" if when == "closed" else when) as again:
        assert load(again, PROMPT) == 24
        assert save(again, chain((2, 3))) == (when != "read_only")
    if when == "read_only":
        assert kit.snapshot(store.path) == before
    else:
        check_store(store.path)


def test_a_record_that_rots_unnoticed_by_the_filesystem_is_caught(store):
    fill(store)
    file = store.path / "index" / "data.mdb"
    with open(file, "r+b") as opened:
        data = opened.read()
        opened.seek(0)
        opened.write(data.replace(PROMPT.hashes[3], chain((2, 4)).hashes[3]))
    with open(store.path / "read.lock", "r+b") as lock:  # rot leaves the file's times alone
        lock.write(index._seal_of(file.stat()))
    assert load(store, PROMPT) == 24
    check_store(store.path)


def test_after_a_reboot_the_index_follows_the_files_and_keeps_its_history(path, monkeypatch):
    with open_store(path) as store:
        files = fill(store)
        load(store, PROMPT.head(5))
    assert kit.join(kit.fork(lambda: save(open_store(path), chain((2, 4))))) == 0  # which never closes the store
    first = next(entry for entry in kit.entries(path) if entry.header.root == PROMPT.hashes[0])
    os.truncate(files[2], block_offset(2))  # as power loss might leave it
    monkeypatch.setattr(index, "_BOOT_ID", "another")
    with open_store(path) as store:
        assert store.lookup(PROMPT) == 18
    assert [it.stretches for it in kit.entries(path) if it.header.id == first.header.id] == [first.stretches]
    check_store(path)


def test_a_pack_that_power_loss_cut_under_a_synced_index_costs_its_own_blocks(path, monkeypatch):
    with open_store(path) as store:
        files = fill(store)
    os.truncate(files[2], block_offset(2))
    monkeypatch.setattr(index, "_BOOT_ID", "another")
    with open_store(path) as store:
        assert load(store, PROMPT) == 18
        assert save(store, PROMPT)
        assert load(store, PROMPT) == 24
    check_store(path)


@pytest.mark.parametrize("what", ["*", "packs", "incoming", "namespaces"])
def test_a_store_emptied_under_a_live_engine_recovers(store, what):
    fill(store)
    for found in store.path.glob(what):
        shutil.rmtree(found) if found.is_dir() else found.unlink()
    assert load(store, PROMPT) == (0 if what in ("*", "packs") else 24)
    assert save(store, chain((2, 4)))
    assert load(store, chain((2, 4))) == 4


def forged_head(**changes):
    """A header with any values at all, under a right checksum."""
    header = build_pack(PROMPT, 0, 0, kit.kv_for(PROMPT)[:2], compress=False, keep_tokens=False).header
    encoded = msgspec.msgpack.encode(msgspec.structs.asdict(header) | changes)
    body = encoded.ljust(4096 - PREAMBLE.size, b"\0")
    return PREAMBLE.pack(b"KVOPACK\n", 1, len(encoded), 0, xxhash.xxh3_64_intdigest(body)) + body


@pytest.mark.parametrize(
    "changes",
    [
        {"block_bytes": 2**50},
        {"block_bytes": 2**29},
        {"block_bytes": 0},
        {"depth": -1},
        {"id": "../../etc/passwd"},
        {"namespace": "a" * 32 + "\n"},
        {"hashes": b"x" * 33},
        {"checksums": b""},
        {"dtype": "object"},
        {"codec": "pickle"},
        {"codec": "zstd", "ends": [9, 3]},
        {"codec": "zstd", "ends": [9, 2**39]},
        {"has_tokens": True},
        {"created_at": 2**64 - 1},
    ],
    ids=str,
)
def test_a_forged_header_is_refused(changes):
    assert decode_head(forged_head())[0].blocks == 2
    with pytest.raises(kv.DamageError):
        decode_head(forged_head(**changes))


def test_absurd_sizes_and_bombs_are_refused_in_bounded_memory(store):
    files = fill(store)
    with open(files[2], "r+b") as file:
        file.seek(12)
        file.write(struct.pack("<II", 2**32 - 1, 2**32 - 1))
        file.truncate(2**36)
    (store.path / "index" / "data.mdb").unlink()
    bomb = np.frombuffer(zstandard.compress(bytes(64 << 20)), np.uint8)
    tracemalloc.start()
    try:
        assert store.lookup(PROMPT) == 16
        assert len(codec.expand(bomb, [bomb.size], "uint8", np.empty((1, BLOCK_BYTES), np.uint8))) == 0
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert not files[2].exists()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_eviction_never_reaches_a_file_outside(path, tmp_path, link):
    outside = tmp_path / "outside"
    with open_store(path, disk_size="4MiB") as store:
        file = fill(store)[0]
        file.rename(outside)
        link(outside, file)
        (path / "packs" / "notes.txt").write_text("mine")
        before = outside.read_bytes()
        for token in range(10, 200):
            save(store, chain((token, 3)))
        assert not os.path.lexists(file)
    assert outside.read_bytes() == before
    assert (path / "packs" / "notes.txt").read_text() == "mine"


def test_a_link_in_place_of_a_folder_is_refused(path, tmp_path):
    open_store(path).close()
    (path / "packs").rmdir()
    (path / "packs").symlink_to(tmp_path)
    with pytest.raises(kv.StoreError, match="symbolic link"):
        open_store(path)


def test_a_damaged_tombstone_bars_everything_before_it(store):
    fill(store)
    (store.path / "tombstones" / f"{'0' * 32}.json").write_text("{")
    written_at = time.time_ns()
    os.utime(store.path / "tombstones" / f"{'0' * 32}.json", ns=(written_at, written_at))
    assert (load(store, PROMPT), save(store, PROMPT)) == (0, False)
    assert save(store, chain((1, 24))) and load(store, PROMPT) == 24
