"""Feeds any bytes to each parser of stored data. Fuzz with `python -m tests.stress.parsers -max_total_time=300`.

Checksums are made right first, since otherwise nothing would get past them. A parser may refuse its input with
DamageError, and whatever it accepts must be safe to use. Fuzzing needs `pip install atheris`.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import xxhash

import kvoffload as kv
from kvoffload.format import header
from kvoffload.format.pack import build_pack, valid_blocks
from kvoffload.policy.policy import Policy
from kvoffload.settings import Settings
from kvoffload.tiers import records
from kvoffload.tiers.disk import tables
from kvoffload.tiers.disk.journal import JournalItem
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.entry import Entry, Stretch
from kvoffload.tiers.learned import LearnedFile

CHAIN = kv.Namespace("m", "ab", 2, (64,), "bfloat16", {"a": [1]}).chain(range(6), lora=kv.Lora("a", "aa"))
PACK = build_pack(CHAIN, 0, 0, np.ones((3, 128), np.uint8), compress=True, keep_tokens=False)
_scratch = tempfile.TemporaryDirectory()
LAYOUT = Layout(Path(_scratch.name))
LAYOUT.create()


def use(entry):
    entry.matching(CHAIN.hashes)
    assert entry.used(1, 5).cut(1).disk_bytes() <= entry.disk_bytes()
    tables._order_rows(entry, 0)
    tables._usage_key(entry.header)
    valid_blocks(entry.header, 0, PACK.payload)


def pack_header(data):
    body = data.ljust(header.round_up(header.PREAMBLE.size + len(data)) - header.PREAMBLE.size, b"\0")
    head = header.PREAMBLE.pack(b"KVOPACK\n", 1, len(data), 0, xxhash.xxh3_64_intdigest(body)) + body
    found = header.decode_head(head)[0]
    use(Entry(found, 4096, (Stretch(found.blocks, found.created_at, 0),)))


def pack_payload(data):
    assert (valid_blocks(PACK.header, 0, np.frombuffer(data, np.uint8)) == 1).all()


def index_entry(data):
    use(tables.decode_record(b"", xxhash.xxh3_64_digest(data) + data, Entry))


def journal(data):
    tables.decode_record(b"", xxhash.xxh3_64_digest(data) + data, list[JournalItem])


def small_file(data):
    for folder in (LAYOUT.namespaces, LAYOUT.pins, LAYOUT.tombstones):
        (folder / f"{CHAIN.namespace.id}.json").write_bytes(data)
    found = records.Records(LAYOUT)
    found.unreadable()
    found.tombstones.summary().cover(PACK.header)


def new_policy():
    return Policy("disk", Settings, lambda: 4096)


def learned(data):
    (LAYOUT.root / "reuse-disk.json").write_bytes(data)
    LearnedFile(LAYOUT, policy := new_policy())
    assert all(0 <= rank < 2**64 for _, rank in policy.save(CHAIN, 0, 0, 3).ranks(0))


def taught():
    policy = new_policy()
    for token in range(40):
        policy.save(CHAIN.namespace.chain([token % 9] * 6), 0, 0, 3)
    return policy.reuse.learned()


SAMPLES = {
    header.decode_head: [PACK.head[:600]],
    pack_header: [msgspec.msgpack.encode(PACK.header)],
    pack_payload: [PACK.payload.tobytes()],
    index_entry: [msgspec.msgpack.encode(Entry(PACK.header, 4096, (Stretch(1, 9, 2), Stretch(3, 8, 0)), (7, 6)))],
    journal: [msgspec.msgpack.encode([JournalItem(b"key", PACK.header.id)])],
    small_file: [
        json.dumps(CHAIN.namespace.to_dict()).encode(),
        msgspec.json.encode(records.Pin.of(CHAIN)),
        msgspec.json.encode(records.Tombstone({"tenant": "ab"}, 5)),
    ],
    learned: [taught()],
}
PARSERS = list(SAMPLES)


def parse(data):
    """The first byte picks the parser."""
    with contextlib.suppress(kv.DamageError):
        PARSERS[data[0] % len(PARSERS) if data else 0](data[1:])


def corpus():
    return [bytes([number]) + sample for number, parser in enumerate(PARSERS) for sample in SAMPLES[parser]]


if __name__ == "__main__":
    import atheris

    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("kvoffload.") else ():
            members = vars(value).values() if isinstance(value, type) else [value]
            for function in members:
                if getattr(function, "__module__", None) == name and hasattr(function, "__code__"):
                    atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as seeds:
        for number, sample in enumerate(corpus()):
            Path(seeds, str(number)).write_bytes(sample)
        atheris.Setup([*sys.argv, "-rss_limit_mb=1024", "-timeout=10", seeds], parse)
        atheris.Fuzz()
