"""In an outage, the queue of uploads takes memory and work in proportion to what is saved."""

import tracemalloc

import pytest

from kvoffload.tiers.shared import names, uploads
from tests.tiers import kit
from tests.tiers.kit import chain, load, wait_for
from tests.tiers.shared.fleet import counts

CELL = 8
SMALL = kit.namespace(block_bytes=8)


@pytest.fixture
def cut_off(folder, quick_polls, monkeypatch):
    monkeypatch.setattr(names, "PACK_BLOCKS", CELL)
    node = folder.node(disk_size=0, ram_size="64MiB")
    wait_for(lambda: folder.names(".json", "nodes"))
    (folder.folder / "shared").rename(folder.folder / "away")
    wait_for(lambda: counts(node)["errors.shared_outage"])
    return node


def offer_in_runs(node, prompt, grows=False):
    """With `grows`, each save brings a longer chain of its own, as while tokens are generated."""
    for at in range(0, len(prompt), CELL):
        node._runtime.shared.uploads.offer(prompt.head(at + CELL) if grows else prompt, 0, at, at + CELL)


@pytest.mark.parametrize("grows", [False, True])
def test_the_cells_of_a_prompt_share_its_hashes(cut_off, grows):
    prompt = chain((1, 4096), ns=SMALL)
    tracemalloc.start()
    offer_in_runs(cut_off, prompt, grows)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2000 * 4096 // CELL and not counts(cut_off)["dropped_uploads.queue_full"]


def test_a_full_queue_looks_at_each_cell_once(cut_off, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_QUEUED_CELLS", 10)
    offer_in_runs(cut_off, chain((1, 100 * CELL), ns=SMALL))
    assert counts(cut_off)["dropped_uploads.queue_full"] == 90


def test_the_queue_is_bounded_in_bytes_and_has_room_again_once_it_is_sent(cut_off, folder, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_QUEUED_BYTES", 100_000)
    for number in range(10):  # the first cell of each, which keeps 44 kB of hashes alive
        prompt = chain((number, 500), ns=SMALL)
        cut_off.submit_save(prompt, 0, 0, cut_off.reserve(SMALL, 0, CELL))
    wait_for(lambda: counts(cut_off)["dropped_uploads.queue_full"] == 7)
    (folder.folder / "away").rename(folder.folder / "shared")
    wait_for(lambda: len(folder.names()) == 3)
    prompt = chain((11, 500), ns=SMALL)
    assert kit.save(cut_off, prompt) and load(folder.node(), prompt) == 500
