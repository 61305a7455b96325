"""The service that an engine starts when it finds none."""

import os
import shutil
import threading

import pytest

import kvoffload as kv
from kvoffload.client.engine import EngineId, SchedulerStore
from tests.service.node import Worker, is_running, kill
from tests.tiers import kit
from tests.tiers.kit import BLOCK_BYTES, BLOCK_TOKENS, TWO_RANKS, chain, wait_for

PROMPT = chain((1, 40))


def test_engines_share_it_bring_their_ram_and_leave_nothing_running(path):
    before = set(threading.enumerate())
    with Worker(path) as first:
        with Worker(path, ram="2MiB") as second:
            pid = first.service_pid
            assert (second.service_pid, second.store.ram_size) == (pid, 6 << 20) and pid != os.getpid()
            first.save(PROMPT)
            assert (second.probe(chain((1, 50))), second.load(chain((1, 50))), second.tiers) == (40, 40, {"ram": 40})
            assert second.counts["hit_tokens.ram"] == 40 * BLOCK_TOKENS
        first.save(chain((2, 8)))
        assert len(set(threading.enumerate()) - before) <= 6
    wait_for(lambda: not is_running(pid))
    with kit.open_store(path) as store:
        assert (kit.load(store, PROMPT), kit.load(store, chain((2, 8)))) == (40, 8)
    assert kit.cli_json("stats", "--store", path)["counters"]["hit_tokens.ram"] == 40 * BLOCK_TOKENS
    kit.check_store(path)


def test_it_writes_what_a_killed_engine_had_saved_and_ends(path, tmp_path):
    def save_and_die():
        worker = Worker(path)
        worker.save(PROMPT)
        (tmp_path / "pid").write_text(str(worker.service_pid))
        if not kit.fork(lambda: wait_for((tmp_path / "done").exists)):  # a child that outlives it holds nothing up
            return
        kit.die()

    kit.join(kit.fork(save_and_die))
    wait_for(lambda: not is_running(int((tmp_path / "pid").read_text())))
    (tmp_path / "done").touch()
    with kit.open_store(path) as store:
        assert kit.load(store, PROMPT) == 40


def test_an_engine_outlives_it_and_starts_another(path):
    with Worker(path) as worker:
        worker.save(PROMPT)
        assert worker.store.flush()
        kill(pid := worker.service_pid)
        assert worker.load(PROMPT) in (0, 40)
        wait_for(lambda: worker.service_pid != pid and worker.probe(PROMPT) == 40)
        worker.save(chain((2, 8)))
        assert (worker.load(PROMPT), worker.load(chain((2, 8))), worker.counts["errors.service_lost"]) == (40, 8, 1)


def test_it_ends_with_its_folder_and_no_store_appears_in_its_place(path):
    with Worker(path) as worker:
        worker.save(PROMPT)
        assert worker.store.flush()
        shutil.move(path, path.with_name("moved"))
        wait_for(lambda: not is_running(worker.service_pid))
        assert (worker.probe(PROMPT), worker.load(PROMPT), path.exists()) == (0, 0, False)
        shutil.move(path.with_name("moved"), path)
        wait_for(lambda: worker.load(PROMPT) == 40)


def test_engines_with_no_folder_share_only_with_their_data_parallel_siblings():
    def start(group, replica):
        return Worker(None, engine=EngineId(f"{group}{os.getpid()}", replica), disk_size=0)

    with start("a", 0) as first, start("a", 1) as sibling, start("b", 0) as stranger:
        first.save(PROMPT)
        assert sibling.probe(PROMPT) == 40
        assert (sibling.load(PROMPT), stranger.load(PROMPT)) == (40, 0)


def test_a_schedulers_lookup_gives_its_workers_slots_and_counts_all_ranks(path):
    engine, prompt = EngineId("both"), chain((1, 12), ns=TWO_RANKS)
    with Worker(path, engine=engine) as first, Worker(path, engine=engine, rank=1) as second:
        scheduler = SchedulerStore({"store": path, "min_free": 0}, engine)

        def probe():
            return wait_for(lambda: (found := scheduler.probe(prompt)) is not None and [found])[0]

        assert scheduler.expect(prompt).wait(60) and probe() == 0
        assert (first.try_save(prompt, 0), probe()) == (12, 0)
        assert (second.try_save(prompt.head(9), 1), probe(), scheduler.hit_in_ram(prompt)) == (9, 9, 9)
        assert scheduler.bytes_by_tier(prompt, 2, 9, 9) == {"ram": 7 * BLOCK_BYTES, "disk": 0, "shared": 0}
        mapped = first.store._parts.saves._segments._mapped  # a worker keeps only what it can use
        wait_for(lambda: {it.pool for it in mapped.copy().values()} == {(TWO_RANKS.id, 0, BLOCK_BYTES)})
        scheduler.close()


def test_a_store_that_cannot_be_opened_raises_in_the_engine(path):
    path.mkdir()
    (path / "thesis.tex").touch()
    with pytest.raises(kv.InputError, match="not a kvoffload store"):
        Worker(path)
