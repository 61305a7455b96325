"""`kvoffload serve`: one RAM tier for a node, which outlives its engines, and which they outlive."""

import errno
import json
import os
import random
import signal
import socket
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from kvoffload.client.connection import Connection
from kvoffload.service import addresses, proofs, protocol
from kvoffload.service.loads import LOADS_AT_ONCE
from kvoffload.tiers.ram import arena
from tests.rig.service import NodeService, this_service
from tests.service.node import HeldCopy, Worker
from tests.tiers import kit
from tests.tiers.encryption.support import NEW, key_file
from tests.tiers.kit import BLOCK_BYTES, chain, kv_for, wait_for

PROMPT = chain((1, 40))
ROOM = 256  # blocks in 2 MiB
SMALL = {"ram_size": "2MiB", "staging_size": "2MiB", "min_free": 0}


@pytest.fixture
def service(path):
    with NodeService(path, disk_size=0, **SMALL) as running:
        yield running


def fill(worker, tokens):
    for token in tokens:
        worker.save(chain((token, 32)))


def test_a_killed_engines_successor_hits_its_ram_and_no_memory_leaks(service, path):
    def die_amid_copies():
        worker, never = Worker(path), threading.Event()
        worker.save(PROMPT)
        worker.save(chain((2, 8)), copy=lambda: HeldCopy(never))
        _, out = worker.start_load(PROMPT, copy=lambda: HeldCopy(never))
        wait_for(out.any)
        kit.die()

    kit.join(kit.fork(die_amid_copies))
    assert service.metric("staging_bytes"), "a device's copy may outlast its process"
    wait_for(lambda: service.metric("staging_bytes") == 0)
    with Worker(path) as successor:
        assert successor.service_pid == service.process.pid
        assert (successor.load(PROMPT), successor.tiers, successor.load(chain((2, 8)))) == (40, {"ram": 40}, 0)
    assert service.metric("ram_bytes") == 40 * BLOCK_BYTES and not list((path / "packs").iterdir())


def test_a_block_on_its_way_is_a_hit_only_for_its_own_engine_and_only_if_it_is_valid(service, path):
    with Worker(path) as saver, Worker(path) as other:
        for prompt, is_valid in ((PROMPT, True), (chain((2, 40)), False)):
            landed = threading.Event()
            saver.save(prompt, copy=lambda: HeldCopy(landed), is_valid=lambda: is_valid)  # noqa: B023
            assert (saver.probe(prompt), other.probe(prompt), other.load(prompt)) == (40, 0, 0)
            load, out = saver.start_load(prompt)
            assert load.wait(0.05) is None and not out.any()
            landed.set()
            assert load.wait() == other.load(prompt) == 40 * is_valid


def test_leased_blocks_keep_their_bytes_while_the_tier_turns_over(service, path):
    class Late(HeldCopy):
        pieces = ()

        def start_copy(self, pieces, may_wait):
            self.pieces = pieces
            return self

    with Worker(path) as slow, Worker(path) as other:
        slow.save(PROMPT)
        target = Late(ended := threading.Event())
        load = slow.store.start_load(kit_range(PROMPT), target)
        wait_for(lambda: target.pieces)
        fill(other, range(10, 60))
        assert other.probe(PROMPT) == 0
        service.kill()
        assert np.array_equal(np.concatenate([it.rows() for it in target.pieces]), kv_for(PROMPT))
        ended.set()
        assert load.wait() == 40


def kit_range(prompt):
    from kvoffload.service.loads import LoadRange

    return LoadRange(prompt, 0, 0, len(prompt), len(prompt))


@pytest.mark.slow
def test_a_stopped_client_holds_up_no_other(service, path):
    def stop_amid_copies():
        worker, never = Worker(path), threading.Event()
        fill(worker, range(6))
        for token in range(6):
            worker.start_load(chain((token, 32)), copy=lambda: HeldCopy(never))
        worker.save(PROMPT, copy=lambda: HeldCopy(never))
        os.kill(os.getpid(), signal.SIGSTOP)

    os.waitpid(child := kit.fork(stop_amid_copies), os.WUNTRACED)
    try:
        with Worker(path) as worker:
            fill(worker, range(10, 60))
            assert (worker.load(chain((59, 32))), worker.load(PROMPT)) == (32, 0)
            assert 0 < service.metric("leased_bytes") <= (1 << 20) + 32 * BLOCK_BYTES
            wait_for(lambda: service.metric("silent_clients") == 1)
    finally:
        os.kill(child, signal.SIGKILL)
        kit.join(child)


def test_loads_that_wait_for_a_hung_copy_hold_up_no_other_engines(service, path):
    stuck, brief, other_prompt = threading.Event(), threading.Event(), chain((2, 8))
    with Worker(path, load_timeout=60) as hung, Worker(path) as other:
        try:
            hung.save(PROMPT, copy=lambda: HeldCopy(stuck))
            waiting = [hung.start_load(PROMPT)[0] for _ in range(2 * LOADS_AT_ONCE)]
            assert hung.probe(PROMPT) == 40  # which the service reads after those loads
            other.save(other_prompt, copy=lambda: HeldCopy(brief))
            load, _ = other.start_load(other_prompt)
            brief.set()
            assert (load.wait(), {it.poll() for it in waiting}) == (8, {None})
        finally:
            stuck.set()
        assert {it.wait() for it in waiting} == {40}


@pytest.mark.slow
def test_an_engine_that_was_once_refused_waits_for_a_later_restart_all_the_same(path):
    with NodeService(path, **SMALL) as refusing, Worker(path, ttl="1h") as worker:
        assert worker.service_pid != refusing.process.pid
        refusing.kill()
        with NodeService(path, ttl="1h", **SMALL) as service:
            wait_for(lambda: worker.service_pid == service.process.pid)
            service.kill()
        time.sleep(2)
        assert (worker.store.is_up, worker.service_pid) == (False, service.process.pid)


@pytest.mark.slow
def test_an_engine_misses_while_it_is_stopped_or_gone_and_joins_again(path):
    with NodeService(path, **SMALL) as service, Worker(path, load_timeout=0.2) as worker:
        worker.save(PROMPT)
        assert worker.store.flush()
        service.signal(signal.SIGSTOP)
        assert (worker.load(PROMPT), worker.probe(PROMPT)) == (0, 0)
        wait_for(lambda: not worker.store.is_up)
        assert (worker.store.probe(PROMPT), worker.try_save(chain((2, 8)))) == (0, 0)
        service.signal(signal.SIGCONT)
        wait_for(lambda: worker.load(PROMPT) == 40)
        salted = chain((3, 8), cache_salt="acme")
        worker.save(salted)
        assert worker.store.flush()
        service.kill()
        kit.purge_tenant(path, "acme")
        with NodeService(path, **SMALL) as successor:
            wait_for(lambda: worker.service_pid == successor.process.pid and worker.load(PROMPT) == 40)
            assert worker.load(salted) == 0, "it catches up on purges before it loads"


@pytest.mark.slow
def test_an_engine_that_started_first_moves_over_to_it(path):
    with Worker(path) as worker:
        worker.save(PROMPT)
        with NodeService(path, **SMALL) as service:
            wait_for(lambda: worker.service_pid == service.process.pid and worker.load(PROMPT) == 40)
            worker.save(chain((2, 8)))
            wait_for(lambda: service.metric("ram_bytes") == 48 * BLOCK_BYTES)


def test_it_says_what_it_opened_and_writes_its_hottest_blocks_at_sigterm(path):
    with NodeService(path, disk_writes_per_day="1MiB", disk_size="1GiB", **SMALL) as service:
        assert f"serves {path}: 2.0 MiB of RAM, 1.0 GiB on disk, no shared tier, no encryption" in service.log
        assert service.get("/health") == "ok\n"
        with Worker(path) as worker:
            for token in range(10, 30):
                worker.save(chain((token, 32)))
                worker.load(chain((token, 32)))
                worker.store.flush()
            worker.save(PROMPT)
            assert worker.load(PROMPT) == worker.load(PROMPT) == 40
            worker.store.flush()
            assert service.metric("engines") == 1 and service.metric("hit_tokens_total", "ram") > 0
        with kit.open_store(path, mode="read_only") as store:
            assert store.lookup(PROMPT) == 0
        assert service.stop() == 0
    with kit.open_store(path) as store:
        assert kit.load(store, PROMPT) == 40


def test_lookups_that_wait_for_a_hung_index_are_bounded_by_their_length(path):
    def hang():
        from kvoffload.service.server import lookups

        lookups._MOST_QUEUED_BLOCKS, lookups._STUCK_SECONDS = 100, 600
        this_service().woken = threading.Event()
        this_service().core.probes.pool.submit(this_service().woken.wait)

    with NodeService(path, disk_size="1GiB", **SMALL) as service, Worker(path) as worker:
        service.call(hang)
        answers = [worker.store.expect(chain((token, 40))) for token in range(10)]
        assert answers[-1].wait(10) and [it.is_set() for it in answers] == [False] * 3 + [True] * 7
        assert worker.counts["miss.lookup_timeout"] == 7
        service.call(lambda: this_service().woken.set())
        assert answers[2].wait(10) and worker.probe(chain((11, 40))) == 0
        assert worker.counts["miss.lookup_timeout"] == 7


def test_a_script_can_wait_for_its_line_of_json(path):
    command = [sys.executable, "-m", "kvoffload", "serve", "--store", path, "--ram-size", "2MiB", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        opened = json.loads(process.stdout.readline())
        process.terminate()
    assert (opened["store"], opened["ram_size"], opened["url"], process.returncode) == (str(path), 2 << 20, None, 0)


def test_a_second_service_is_refused_and_the_socket_is_as_private_as_the_store(service, path):
    done = kit.run_cli("serve", "--store", path)
    assert done.returncode == 1 and "already running" in done.stderr
    assert stat.S_IMODE((path / "live/service.sock").stat().st_mode) == 0o600
    (path / "live/service.sock").unlink()
    wait_for((path / "live/service.sock").exists)
    with Worker(path) as worker:
        wait_for(lambda: worker.service_pid == service.process.pid)


def test_an_engine_with_other_keys_tier_or_version_says_why_and_starts_its_own(
    service, path, tmp_path, caplog, monkeypatch
):
    def cause(**settings):
        caplog.clear()
        with Worker(path, disk_size=0, **settings) as worker:
            assert worker.service_pid != service.process.pid
            worker.save(PROMPT)
            assert worker.load(PROMPT) == 40
        return caplog.text

    (tmp_path / "shared").mkdir()
    assert "it has no key, and this engine the keys" in cause(encryption_key_file=key_file(tmp_path, NEW))
    assert "its shared tier is none" in cause(shared=f"file://{tmp_path}/shared")
    monkeypatch.setattr(addresses, "version", lambda: "9.9")
    assert "and this engine 9.9" in cause()
    assert service.metric("ram_bytes") == 0


def test_in_an_encrypted_store_neither_side_gets_kv_by_merely_naming_the_key(path, tmp_path, monkeypatch, caplog):
    keyed = {"encryption_key_file": key_file(tmp_path, NEW)}
    with NodeService(path, **SMALL, **keyed) as service, Worker(path, **keyed) as worker:
        worker.save(PROMPT)
        assert (worker.service_pid, worker.load(PROMPT)) == (service.process.pid, 40)
        for hello in (protocol.Hello("keyless", 0, True), protocol.Hello()):
            connection = Connection(addresses.connect_in_store(path), 30)
            connection.send(hello)
            connection.send(protocol.StartLoad(0, connection.wire(PROMPT), 0, 0, 40, 0, 10.0))
            connection.channel.socket.settimeout(30)
            while (received := socket.recv_fds(connection.channel.socket, 65536, 8))[0]:
                assert not received[1], "it was given memory"
            connection.channel.close()
        service.call(lambda: setattr(proofs, "make_proof", lambda *given: bytes(32)))  # as one without the key would
        with Worker(path, disk_size=0, **keyed) as wary:
            assert wary.service_pid != service.process.pid and "could not prove" in caplog.text


def test_ram_and_the_off_switch_work_when_it_can_map_no_more_memory(path):
    def refuse_new_memory():
        def refuse(size):
            raise OSError(errno.EMFILE, "Too many open files")

        arena.create_shared_memory = refuse
        pools = this_service().core.ram.arena
        for segment in [it for it in pools.segments.values() if not it.taken]:
            pools.retire(segment)

    with NodeService(path, ram_size="16MiB", staging_size="4MiB", min_free=0) as service, Worker(path) as worker:
        worker.save(PROMPT)
        assert worker.store.flush()
        service.call(refuse_new_memory)
        with Worker(path) as joining:
            assert (joining.load(PROMPT), joining.tiers) == (40, {"ram": 40})
        kit.cli_json("config", "--store", path, "mode=off")
        wait_for(lambda: worker.store.mode == "off")


def test_a_reply_that_cannot_be_encoded_fails_its_call_alone(path):
    with kit.open_store(path) as store:
        kit.save(store, chain((1, 2), ns=kit.namespace(traits={"seed": 2**70})))
    with NodeService(path, **SMALL) as service, Worker(path) as worker:
        assert list(worker.store.inventories()) == []
        worker.save(PROMPT)
        assert worker.load(PROMPT) == 40 and service.metric("errors_total", "service") == 1


def test_an_engine_without_a_disk_writes_nothing_to_the_services(path):
    with NodeService(path, **SMALL), Worker(path, disk_size=0) as worker:
        worker.save(PROMPT)
        assert worker.load(PROMPT) == 40 and worker.store.flush()
        assert not list((path / "packs").iterdir())


def test_ranks_that_want_the_same_blocks_read_them_once(path):
    def slow_down_reads():

        from tests.tiers.faults import route_through_os

        route_through_os()
        read = os.preadv
        os.preadv = lambda *args: time.sleep(0.1) or read(*args)

    with kit.open_store(path, compression="off") as store:
        kit.save(store, PROMPT)
    with NodeService(path, **SMALL) as service, Worker(path) as first, Worker(path, saves=False) as second:
        service.call(slow_down_reads)
        loads = [first.start_load(PROMPT), second.start_load(PROMPT)]
        assert all(load.wait() == 40 and np.array_equal(out, kv_for(PROMPT)) for load, out in loads)
        assert service.metric("bytes_total", "read") == 40 * BLOCK_BYTES


def test_memory_moves_to_a_new_namespace_and_the_old_one_keeps_its_hottest(service, path):
    other = kit.namespace(block_bytes=3 * BLOCK_BYTES, weights="cd")
    with Worker(path) as old, Worker(path, ns=other) as new:
        fill(old, range(10, 40))
        for token in range(40):
            assert old.load(chain((39, 32))) == 32
            new.save(chain((token, 8), ns=other))
        assert new.load(chain((39, 8), ns=other)) == 8
        assert service.metric("mapped_bytes") <= 4 << 20 and service.metric("ram_bytes") > 3 << 19


def test_malformed_messages_harm_no_other_client_and_leak_nothing(service, path):
    import msgspec

    rng, wire = random.Random(0), protocol.WireChain.of(PROMPT)
    opening = [protocol.Hello("bad", 0, True), protocol.Describe(kit.NS.to_dict()), protocol.Attach(kit.NS.id)]
    theft = protocol.Save(0, [protocol.WireChain.of(chain((7, 40)))], [], True, 0, False, [])
    wrong = [
        *(msgspec.structs.replace(theft, runs=[protocol.SavedRun(0, 0, 0, [(it, 0, 4)], 0)]) for it in (0, -1, 99)),
        msgspec.structs.replace(theft, runs=[protocol.SavedRun(3, 0, 0, [(0, 0, 1)], 0)]),
        protocol.GiveBack([(0, 0, 4)]),
        protocol.Landed(5, True),
        protocol.Release(5),
        protocol.StartLoad(0, wire, 0, 0, 41, 0, 1.0),
        protocol.StartLoad(0, wire, 1, 0, 4, 0, 1.0),
        protocol.StartPrefetch(0, wire, [4], 0, 1),
        protocol.Attach("unknown"),
        protocol.Describe({"model": 1}),
        protocol.Hello(),
        protocol.Greeting("1"),
    ]
    bodies = [msgspec.msgpack.encode(it) for it in wrong] + [rng.randbytes(rng.randrange(1, 200)) for _ in range(30)]
    frame = lambda body: len(body).to_bytes(4, "little") + body  # noqa: E731
    with Worker(path) as worker:
        worker.save(PROMPT)
        assert worker.probe(PROMPT) == 40
        for data in (*map(frame, bodies), b"\xff" * 64):
            with addresses.connect_in_store(path) as link:
                link.settimeout(30)
                link.sendall(b"".join(frame(msgspec.msgpack.encode(it)) for it in opening) + data)
                while link.recv(65536):  # the service ends the stream
                    pass
        assert (worker.load(PROMPT), worker.load(chain((7, 40)))) == (40, 0)
        assert service.metric("errors_total", "service") == len(bodies) + 1
    wait_for(lambda: service.metric("staging_bytes") == 0)
