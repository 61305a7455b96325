"""Folders that stand for drives, which can be unmounted, and prompts of many packs."""

import dataclasses
import os
from pathlib import Path

from tests.tiers.kit import chain, entries, kv_for, wait_for

PACK_BLOCKS = 2
LONG = chain((1, 32))


class Bays:
    def __init__(self, folder, count):
        self.paths = [folder / f"nvme{number}" for number in range(count)]
        for path in self.paths:
            path.mkdir(parents=True)

    def __getitem__(self, number):
        return self.paths[number]

    def unmount(self, number):
        """Leave an empty mount point."""
        self[number].rename(self.unmounted(number))
        self[number].mkdir()

    def mount(self, number):
        self.unmounted(number).rename(self[number])  # which fails if anything was written to the mount point

    def unmounted(self, number):
        return self[number].with_suffix(".unmounted")

    def counts(self):
        return [len(packs_on(path)) for path in self.paths]

    def first_block_on(self, number, store_path):
        """The depth of the shallowest pack that the index has on this drive."""
        ids = {pack.stem for pack in packs_on(self[number])}
        return min(entry.header.depth for entry in entries(store_path) if entry.header.id in ids)


def packs_on(drive):
    return sorted(Path(drive).glob("kvoffload-drive-*/packs/*.pack"))


def save_in_packs(store, *prompts):
    """Save prompts in step with each other, two blocks at a time."""
    blocks = [kv_for(prompt) for prompt in prompts]
    for start in range(0, len(prompts[0]), PACK_BLOCKS):
        for prompt, rows in zip(prompts, blocks, strict=True):
            so_far = dataclasses.replace(prompt, hashes=prompt.hashes[: start + PACK_BLOCKS])
            store.save(so_far, rows[start : start + PACK_BLOCKS], start=start)
    return store.flush()


def await_state(store, path, state):
    drives = store._runtime.catalog.drives
    wait_for(lambda: (drive := drives.at(path)) and drive.state == state, 20)


def is_on(drive, place):
    """Whether a descriptor or a name, as a system call gets it, lies on this drive."""
    name = os.readlink(f"/proc/self/fd/{place}") if isinstance(place, int) else str(place)
    return name.startswith(f"{drive}/")


def write_in_one_group(monkeypatch):
    """However slowly a prompt is saved, its packs wait for the flush."""
    for name in ("QUIET_SECONDS", "LINGER_SECONDS"):
        monkeypatch.setattr(f"kvoffload.service.write_queue.{name}", 60)
