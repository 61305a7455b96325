"""Nodes with stores of their own around one shared tier, and a view of that tier's objects from outside."""

import contextlib
import itertools

from kvoffload.format.header import decode_head
from kvoffload.tiers.shared import controls
from kvoffload.tiers.shared.link import Link
from kvoffload.tiers.shared.opening import open_storage
from tests.tiers import kit

# Cells of 8 blocks, as a real model has, would take 2 MiB blocks. These make cells of 32.
WIDE = kit.namespace(block_bytes=2**19)


class Fleet:
    def __init__(self, folder, url, server=None):
        self.folder, self.url, self.server = folder, url, server
        self.storage = open_storage(url, create=True)
        self._open = contextlib.ExitStack()
        self._numbers = itertools.count()

    def node(self, name=None, **settings):
        path = self.folder / (name or f"node{next(self._numbers)}")
        settings = {"shared": self.url, "staging_size": "256MiB", "load_timeout": 60} | settings
        store = kit.open_store(path, **settings)
        self._open.callback(store.close, 2)
        return store

    def seed(self, *chains, **settings):
        """Another node has computed these, and is gone."""
        with self.node(**settings) as store:
            for chain in chains:
                for part in range(len(chain.namespace.parts)):
                    assert kit.save(store, chain, part)

    def admit_plain_nodes(self):
        """As `kvoffload config --shared URL encrypted=false` does."""
        with contextlib.closing(Link(self.url, create=True)) as link:
            controls.change(link, {controls.ENCRYPTED: "false"})

    def names(self, ending=".pack", folder="packs"):
        """In order of depth."""
        found = [item.name for item in self.storage.list(folder) if item.name.endswith(ending)]
        return sorted(found, key=lambda name: (int(name.split(".")[1]), name) if folder == "packs" else name)

    def read(self, name):
        return bytes(self.storage.read(name, 0, 2**30).data)

    def headers(self):
        return [decode_head(self.read(name))[0] for name in self.names()]

    def flip(self, name, offset):
        data = bytearray(self.read(name))
        data[offset] ^= 0x10
        self.storage.replace(name, bytes(data))

    def close(self):
        self._open.close()


def counts(store):
    return store.counters.snapshot()


def probe(store, chain):
    """As a scheduler asks."""
    return kit.wait_for(lambda: [blocks] if (blocks := store.probe(chain)) is not None else None)[0]
