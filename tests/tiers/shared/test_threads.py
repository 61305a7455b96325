"""A process at its limit of threads."""

import threading

from tests.tiers.kit import chain, load, save, wait_for
from tests.tiers.shared.fleet import Fleet


def test_uploads_go_on_by_themselves_after_no_thread_could_be_started(tmp_path, monkeypatch):
    def start(thread):
        if thread.name == "kvoffload-upload" and is_at_limit:
            raise RuntimeError("can't start new thread")
        real(thread)

    real, is_at_limit = threading.Thread.start, True
    monkeypatch.setattr(threading.Thread, "start", start)
    monkeypatch.setattr("kvoffload.service.shared_tier.POLL_SECONDS", 0.05)
    (tmp_path / "shared").mkdir()
    fleet = Fleet(tmp_path, f"file://{tmp_path}/shared")
    try:
        node = fleet.node()
        monkeypatch.setattr(node._runtime.shared, "flush", lambda deadline: None)
        assert all(save(node, chain((token, 2))) for token in range(8))
        assert fleet.names() == []
        is_at_limit = False
        wait_for(lambda: len(fleet.names()) == 8)
        other = fleet.node(ram_size="1MiB")
        assert other.prefetch(chain((7, 2))).wait() == load(other, chain((7, 2))) == 2
        assert other.counters.snapshot()["hit_tokens.ram"] == 8
    finally:
        fleet.close()
