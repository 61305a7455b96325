"""Chains whose right bytes follow from their keys, so that any load can be checked, and a check of a whole store."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from blake3 import blake3

import kvoffload as kv
from kvoffload.keys import tenant_digest
from kvoffload.maintenance.gc import unreachable_entries
from kvoffload.maintenance.purge import apply_purge
from kvoffload.maintenance.verify import verify
from kvoffload.tiers.opening import open_existing
from kvoffload.tiers.records import Tombstone

BLOCK_TOKENS = 4
BLOCK_BYTES = 8192


def namespace(block_bytes=BLOCK_BYTES, model="test", weights="ab", **more):
    shape = {} if "parts" in more else {"block_shape": (block_bytes,), "dtype": "uint8"}
    return kv.Namespace(model=model, weights=weights, block_tokens=BLOCK_TOKENS, **shape, **more)


def part(**fields):
    return kv.Part(block_shape=(BLOCK_BYTES,), **fields)


NS = namespace()
TWO_RANKS = namespace(parts=[part(rank=0), part(rank=1)])
HYBRID = namespace(parts=[part(group=0), part(group=1, window=1)])


def chain(*stretches, ns=NS, **tags):
    """chain((1, 8), (2, 4)) is eight blocks of token 1, then four of token 2."""
    return ns.chain([token for token, blocks in stretches for _ in range(blocks * BLOCK_TOKENS)], **tags)


def kv_for(chain, part=0, start=0):
    size = chain.namespace.parts[part].block_bytes
    data = b"".join(blake3(key + bytes([part])).digest(length=size) for key in chain.keys[start:])
    return np.frombuffer(data, np.uint8).reshape(-1, size)


def save(store, chain, part=0, start=0):
    store.save(chain, kv_for(chain, part, start), part=part, start=start)
    return store.flush()


def load(store, chain, part=0, start=0):
    """How many blocks load. They must be the right ones, and no other row may hold wrong bytes."""
    right = kv_for(chain, part, start)
    out = np.zeros_like(right)
    loaded = store.load(chain, out, part=part, start=start)
    assert np.array_equal(out[:loaded], right[:loaded])
    assert all(not row.any() or np.array_equal(row, good) for row, good in zip(out, right, strict=True))
    return loaded


def open_store(path, **settings):
    return kv.Store(path, **{"ram_size": 0, "staging_size": "16MiB", "min_free": 0} | settings)


def catalog_of(path, writable=False):
    return contextlib.closing(open_existing(Path(path), writable=writable))


def entries(path):
    with catalog_of(path) as catalog:
        return sorted(catalog.entries(), key=lambda entry: (entry.header.part, entry.header.depth))


def pack_path(path, entry):
    return Path(path) / "packs" / f"{entry.header.id}.pack"


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 0x10]))


def allocated(path):
    total = 0
    for folder, _, names in os.walk(path):
        for name in (".", *names):
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return total


def snapshot(path):
    """Every name, time and byte under a folder."""
    found = [Path(path), *Path(path).rglob("*")]
    return {p: (p.lstat().st_mtime_ns, p.read_bytes() if p.is_file() else None) for p in found}


def check_store(path, orphans=False, leftovers=False):
    """No damage, nothing unaccounted for, and no block without its parent or more recent than it."""
    with catalog_of(path) as catalog:
        findings = verify(catalog)
        assert findings.damage == []
        assert leftovers or findings.leftovers == []
        if orphans:
            return
        assert list(unreachable_entries(catalog)) == []
        chained = [entry for entry in catalog.entries() if not entry.header.checkpoint]
    used_at = {}
    for entry in chained:
        for position in range(entry.blocks):
            block = (entry.header.namespace, entry.header.part, entry.header.hash_at(position))
            time_ns = next(stretch.used_at for stretch in entry.stretches if stretch.end > position)
            used_at[block] = max(used_at.get(block, 0), time_ns)
    for entry in chained:
        if entry.header.parent:
            assert used_at[entry.header.namespace, entry.header.part, entry.header.parent] >= entry.stretches[0].used_at


def tombstone(salt, ahead_ns=0):
    return Tombstone({"tenant": tenant_digest(salt)}, time.time_ns() + ahead_ns)


def purge_tenant(path, salt):
    with catalog_of(path, writable=True) as catalog:
        apply_purge(catalog, [{"tenant": tenant_digest(salt)}])


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def fork(function, *arguments):
    """Runs a function in a child, which exits with 0 if it returns. Gives the child's pid."""
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def join(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_cli(*arguments, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "kvoffload", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def cli_json(*arguments, exit_code=0, **options):
    done = run_cli(*arguments, "--json", **options)
    assert done.returncode == exit_code, done.stderr
    return json.loads(done.stdout)
