"""What is particular to Valkey: small values, eviction, clusters, TLS and ACLs, against real servers."""

import contextlib
import itertools
import logging
import os
import re

import pytest

import kvoffload as kv
from kvoffload.tiers.shared import valkey_durability
from kvoffload.tiers.shared.opening import open_storage
from kvoffload.tiers.shared.storage import SharedError
from kvoffload.tiers.shared.valkey_client import Client
from tests.tiers import kit
from tests.tiers.kit import chain, load, save
from tests.tiers.shared import certificates
from tests.tiers.shared.conftest import require
from tests.tiers.shared.fleet import WIDE, counts
from tests.tiers.shared.server import free_ports
from tests.tiers.shared.test_docs import STORAGE_PAGE
from tests.tiers.shared.test_storage import NAME, OPERATIONS, doctor, failures
from tests.tiers.shared.valkey import ENVIRONMENT, PASSWORD, VALKEY, Valkey

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    """Starts a server that the test has to itself."""
    require(VALKEY)
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(contextlib.closing(Valkey(tmp_path, **settings)))


@pytest.fixture
def own(start, fleet_at):
    return fleet_at((server := start()).url, ENVIRONMENT, server)


def after_command(monkeypatch, method, count, then):
    """`then` runs once, after this many calls of the client's method."""
    real, calls = getattr(Client, method), itertools.count(1)

    def counted(*arguments, **options):
        reply = real(*arguments, **options)
        if next(calls) == count:
            then()
        return reply

    monkeypatch.setattr(Client, method, counted)


def test_no_value_or_command_is_large_and_a_lookup_reads_only_headers(own):
    own.server.call("CONFIG", "SET", "commandlog-request-larger-than", 1_100_000)
    own.server.call("CONFIG", "SET", "commandlog-reply-larger-than", 1_100_000)
    own.seed(prompt := chain((1, 32), ns=WIDE), compression="off")
    node, sent = own.node(), int(own.server.info("stats")["total_net_output_bytes"])
    assert node.lookup(prompt) == 32
    assert int(own.server.info("stats")["total_net_output_bytes"]) - sent < 50_000
    assert load(node, prompt) == 32
    assert [own.server.call("COMMANDLOG", "LEN", f"large-{it}") for it in ("request", "reply")] == ["0", "0"]
    key = own.server.call("KEYS", "*.pack*")
    assert int(own.server.call("HLEN", key)) > 64 and int(own.server.call("HSTRLEN", key, 1)) <= 2**18


def test_a_running_node_never_scans_the_servers_keys(own, run, quick_polls):
    own.seed(chain((1, 4)), chain((2, 4), cache_salt="acme"))
    run("purge", "--shared", own.url, "--salt", "acme", "--yes")
    own.server.call("CONFIG", "RESETSTAT")
    with own.node() as node:
        assert load(node, chain((1, 4))) == 4 and save(node, chain((3, 4)))
    assert "cmdstat_smembers" in (used := own.server.info("commandstats")) and "cmdstat_scan" not in used


def test_an_object_is_invisible_until_it_is_whole(valkey, monkeypatch):
    seen, data = [], os.urandom(3_000_000)
    after_command(monkeypatch, "pipeline", 2, lambda: seen.extend([valkey.storage.read(NAME, 0, 1), valkey.names("")]))
    assert valkey.storage.create(NAME, data)
    assert seen == [None, []] and valkey.read(NAME) == data


@pytest.mark.parametrize("commands", [1, 3], ids=["midway", "just before the rename"])
def test_an_upload_that_is_evicted_begins_again(own, monkeypatch, commands):
    after_command(monkeypatch, "pipeline", commands, lambda: own.server.call("FLUSHALL"))
    assert own.storage.create(NAME, data := os.urandom(3_000_000))
    assert own.read(NAME) == data and own.server.call("DBSIZE") == "1"


@pytest.mark.parametrize("method", ["call", "read_fields"])
def test_a_reader_never_gets_halves_of_two_objects(valkey, monkeypatch, method):
    valkey.storage.create(NAME, b"a" * 3_000_000)
    after_command(monkeypatch, method, 1, lambda: valkey.storage.replace(NAME, b"b" * 3_000_000))
    assert valkey.read(NAME) == b"b" * 3_000_000


def test_what_a_dead_writer_left_expires_and_is_purged(own, run, monkeypatch):
    own.seed(chain((1, 8), ns=WIDE, cache_salt="acme"), compression="off")
    data = own.read(name := own.names()[0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_command(patch, "pipeline", 1, lambda: 1 / 0)
        own.storage.create(name, data)
    assert int(own.server.call("TTL", own.server.call("KEYS", "*incoming*"))) > 0
    run("purge", "--shared", own.url, "--salt", "acme", "--yes")
    assert own.server.call("KEYS", "*incoming*") == own.server.call("KEYS", "*.pack*") == ""


@pytest.mark.parametrize("damage", [("HDEL", 2), ("HSET", 2, "short"), ("HDEL", "meta"), ("HSET", "meta", "x")])
def test_a_hash_that_somebody_has_edited_is_a_miss_and_heals(own, damage):
    own.seed(prompt := chain((1, 100)))
    own.server.call(damage[0], own.server.call("KEYS", "*.pack*"), *damage[1:])
    node = own.node()
    assert (loaded := load(node, prompt)) < 100
    assert save(node, prompt, start=loaded) and load(own.node(), prompt) == 100


@pytest.mark.parametrize("policy", ["volatile-lru", "volatile-lfu", "volatile-ttl", "volatile-random"])
def test_a_full_server_evicts_packs_and_keeps_taking_them_but_keeps_its_records(start, fleet_at, run, policy, caplog):
    fleet = fleet_at((server := start(maxmemory="48mb", maxmemory_policy=policy)).url, ENVIRONMENT)
    fleet.seed(chain((0, 2), cache_salt="acme"))
    run("purge", "--shared", fleet.url, "--salt", "acme", "--yes")
    records = [fleet.names(".json", folder) for folder in ("tombstones", "namespaces")]
    with fleet.node(compression="off") as node:
        for number in range(1, 61):  # 120 MiB
            assert save(node, chain((number, 256)))
    assert int(server.info("stats")["evicted_keys"]) >= 30
    assert counts(node)["uploaded.blocks"] >= 55 * 256
    reader = fleet.node()
    assert sum(load(reader, chain((number, 256))) == 256 for number in range(41, 61)) >= 5
    assert all(records) and records == [fleet.names(".json", folder) for folder in ("tombstones", "namespaces")]
    run("purge", "--shared", fleet.url, "--salt", "another", "--yes")
    assert len(fleet.names(".json", "tombstones")) == 2
    assert "maxmemory-policy" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ({"maxmemory_policy": "allkeys-lru"}, "may evict tombstones"),
        ({"maxmemory_policy": "noeviction"}, "takes no more packs"),
        ({"maxmemory": 0}, "has no maxmemory"),
    ],
)
def test_doctor_and_the_log_warn_of_other_policies(start, fleet_at, run, caplog, quick_polls, settings, finding):
    fleet = fleet_at(start(**settings).url, ENVIRONMENT)
    check = doctor(run, fleet.url)["shared_server"]
    assert check["status"] == "warning" and finding in check["finding"] and "volatile-lru" in check["remedy"]
    with fleet.node() as node:
        kit.wait_for(lambda: counts(node)["shared_requests.get"] > 5)
    assert caplog.text.count(finding) == 1


def test_a_full_server_that_evicts_nothing_is_named(start, fleet_at):
    fleet = fleet_at(start(maxmemory="8mb", maxmemory_policy="noeviction").url, ENVIRONMENT)
    with pytest.raises(SharedError, match="out of memory"):
        fleet.storage.create(NAME, bytes(2**24))
    assert fleet.storage.read(NAME, 0, 1) is None and list(fleet.storage.list("incoming")) == []


def test_a_cluster_spreads_the_packs_and_any_node_leads_to_it(valkey_cluster):
    prompts = [chain((number, 2)) for number in range(40)]
    valkey_cluster.seed(*prompts)
    nodes, prefix = valkey_cluster.server.nodes, valkey_cluster.url.split("/", 3)[3]
    assert all(node.call("KEYS", f"{prefix}/*.pack*") for node in nodes)
    reader = valkey_cluster.node(shared=f"{nodes[2].url}/{prefix}".replace("valkey:", "redis:"))
    assert [load(reader, prompt) for prompt in prompts] == [2] * 40


def test_a_node_outlasts_a_restart_and_puts_the_records_back(start, fleet_at, run, quick_polls):
    fleet = fleet_at((server := start()).url, ENVIRONMENT)
    node = fleet.node()
    assert save(node, chain((1, 4)))
    run("purge", "--shared", fleet.url, "--salt", "acme", "--yes")
    run("purge", "--status", "--shared", fleet.url, "--wait", "60s")
    tombstones = fleet.names(".json", "tombstones")
    server.kill()
    kit.wait_for(lambda: counts(node)["errors.shared_outage"])
    assert load(node, chain((1, 6))) == 4
    server = start(port=server.port)
    kit.wait_for(lambda: tombstones[0] in server.call("KEYS", "*"))
    assert node.lookup(chain((1, 4))) == 0
    assert save(node, chain((2, 4)))
    other = fleet.node()
    kit.wait_for(lambda: other.lookup(chain((2, 4))) == 4)


@pytest.mark.parametrize(
    "persistence",
    [{"save": "3600 1"}, {"appendonly": "yes"}, {"appendonly": "yes", "appendfsync": "no"}],
    ids=["snapshots", "log", "log that is never synced"],
)
def test_a_purge_and_the_off_switch_survive_a_crash(start, fleet_at, run, persistence):
    fleet = fleet_at((server := start(**persistence)).url, ENVIRONMENT)
    fleet.seed(chain((1, 4), cache_salt="acme"), chain((1, 4)), name="down")
    run("config", "--shared", fleet.url, "mode=read_only")
    run("purge", "--shared", fleet.url, "--salt", "acme", "--yes")
    used = server.info("commandstats").keys() & {"cmdstat_bgsave", "cmdstat_waitaof", "cmdstat_bgrewriteaof"}
    assert len(used) == 1
    server.kill()
    start(port=server.port, **persistence)
    node = fleet.node("down")
    assert (load(node, chain((1, 4), cache_salt="acme")), load(node, chain((1, 4)))) == (0, 4)
    assert node.mode == "read_only"


def test_after_a_crash_without_persistence_a_node_that_was_down_serves_nothing_old(own, start, run):
    own.seed(chain((1, 4), cache_salt="acme"), name="down")
    run("purge", "--shared", own.url, "--salt", "acme", "--yes")
    assert not list(own.folder.glob("*.rdb"))
    own.server.kill()
    start(port=own.server.port)
    own.seed(chain((2, 4)))
    with own.node("down") as node:
        assert load(node, chain((1, 4), cache_salt="acme")) == 0
    assert kit.entries(node.path) == []


def test_a_purge_waits_for_the_replica(own, tmp_path, run):
    own.server.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    (home := tmp_path / "replica").mkdir()
    with contextlib.closing(Valkey(home, primaryauth=PASSWORD)) as replica:
        replica.call("REPLICAOF", "127.0.0.1", own.server.port)
        own.seed(chain((1, 4), cache_salt="acme"))
        kit.wait_for(lambda: replica.call("KEYS", "*.pack*"))
        with replica.frozen(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(valkey_durability, "_WAIT_MS", "100")
            assert "replica" in run("purge", "--shared", own.url, "--salt", "acme", "--yes", code=1, text=True).err
        run("purge", "--shared", own.url, "--salt", "acme", "--yes")
        assert replica.call("KEYS", "*.pack*") == "" and replica.call("KEYS", "*tombstones/*")


def test_a_purge_takes_a_snapshot_on_each_primary_of_a_cluster(valkey_cluster, run):
    valkey_cluster.seed(chain((1, 4)))
    nodes = valkey_cluster.server.nodes
    try:
        for node in nodes:
            node.call("CONFIG", "SET", "save", "3600 1")
        run("purge", "--shared", valkey_cluster.url, "--salt", "acme", "--yes")
        assert [node.info("persistence")["rdb_changes_since_last_save"] for node in nodes] == ["0"] * 3
        assert all((node.folder / "dump.rdb").exists() for node in nodes)
    finally:
        for node in nodes:
            node.call("CONFIG", "SET", "save", "")


def test_packs_expire_with_the_ttl(valkey):
    valkey.seed(chain((1, 4)), ttl="2h")
    key = valkey.server.call("KEYS", f"{valkey.url.split('/', 3)[3]}/*.pack*")
    assert 7000 < int(valkey.server.call("TTL", key)) <= 7200


def test_a_replica_and_a_closed_port_are_named(own, run):
    (closed,) = free_ports(1)
    own.server.call("REPLICAOF", "127.0.0.1", closed)
    assert "name its primary" in doctor(run, own.url, code=1)["shared"]["finding"]
    assert "no connection" in doctor(run, f"valkey://127.0.0.1:{closed}", code=1)["shared"]["finding"]


def test_a_forked_child_uses_the_tier_and_so_does_its_parent(valkey):
    valkey.seed(chain((1, 8)))
    node = valkey.node()

    def child():
        assert load(node, chain((1, 8))) == 8 and save(node, chain((2, 4)))

    assert kit.join(kit.fork(child)) == 0
    assert load(valkey.node(), chain((2, 4))) == 4 and node.lookup(chain((1, 8))) == 8


def test_tls_with_a_private_authority_and_a_client_certificate(start, fleet_at, variables, tmp_path, run):
    (port,), pem = free_ports(1), certificates.issue(tmp_path)
    files = {"cert": "server.pem", "key": "server.key", "ca_cert": "authority.pem"}
    start(tls_port=port, **{f"tls_{name}_file": pem / file for name, file in files.items()})
    client = {"VALKEY_CLIENT_CERT": pem / "client.pem", "VALKEY_CLIENT_KEY": pem / "client.key"}
    fleet = fleet_at(f"valkeys://127.0.0.1:{port}", ENVIRONMENT | client)
    assert "VALKEY_CA_BUNDLE" in doctor(run, fleet.url, code=1)["shared"]["finding"]
    variables(ENVIRONMENT | client | {"VALKEY_CA_BUNDLE": pem / "authority.pem"})
    fleet.seed(chain((1, 300)))
    assert load(fleet.node(shared=fleet.url.replace("valkeys", "rediss")), chain((1, 300))) == 300
    variables(ENVIRONMENT | {"VALKEY_CLIENT_CERT": pem / "client.pem"})
    with pytest.raises(kv.InputError, match="both"):
        open_storage(fleet.url)


def test_a_wrong_password_is_named_and_no_password_is_shown(valkey, variables, caplog):
    caplog.set_level(logging.DEBUG)
    for environment in ({"VALKEY_PASSWORD": "hunter2"}, {}):
        variables(environment)
        with valkey.node(ram_size="8MiB") as node:
            assert not save(node, chain((1, 4))) and load(node, chain((1, 6))) == 4
        failed = kit.run_cli("stats", "--json", "--shared", valkey.url)
        assert (failed.returncode, failed.stdout, len(failed.stderr.splitlines())) == (1, "", 1)
        assert "VALKEY_PASSWORD" in failed.stderr and "VALKEY_PASSWORD" in caplog.text
        assert "hunter2" not in caplog.text + failed.stderr
    variables({"REDIS_PASSWORD": PASSWORD})
    assert open_storage(valkey.url).read("purges", 0, 1) is None


@pytest.fixture
def user(own, variables):
    """Logs in as the user of the manual's ACL, less some commands."""

    def user(*denied):
        rule = re.search(r"ACL SETUSER (.*?)```", STORAGE_PAGE, re.DOTALL)[1].replace(
            "~kv/", f"~{own.url.split('/', 3)[3]}/"
        )
        own.server.call("ACL", "SETUSER", *rule.replace(">PASSWORD", ">hunter2").split(), *denied)
        variables({"VALKEY_USERNAME": rule.split()[0], "VALKEY_PASSWORD": "hunter2"})

    return user


def test_a_purge_that_the_acl_keeps_from_the_disk_holds_and_fails(own, user, run):
    own.server.call("CONFIG", "SET", "save", "3600 1")
    user("-bgsave")
    own.seed(chain((2, 4), cache_salt="acme"))
    assert "+bgsave" in run("purge", "--shared", own.url, "--salt", "acme", "--yes", code=1, text=True).err
    assert own.names() == []


def test_the_manuals_acl_is_enough_for_engines_and_commands(own, user, run):
    own.server.call("CONFIG", "SET", "save", "3600 1")
    user()
    own.seed(chain((1, 300)), chain((2, 4), cache_salt="acme"))
    assert load(own.node(), chain((1, 300))) == 300
    assert {name: check["status"] for name, check in doctor(run, own.url).items()} == dict.fromkeys(OPERATIONS, "ok")
    assert run("purge", "--shared", own.url, "--salt", "acme", "--yes")["blocks"] == 4
    assert run("gc", "--shared", own.url, "--max-size", 0)["packs"] == 2


@pytest.mark.parametrize(("command", "operation"), [("hset", "create"), ("scan", "list"), ("hmget", "read")])
def test_doctor_names_the_command_that_the_acl_denies(own, user, run, command, operation):
    user(f"-{command}")
    checks = doctor(run, own.url, code=1)
    assert failures(checks).keys() == {f"shared_{operation}"}
    assert f"+{command}" in checks[f"shared_{operation}"]["remedy"]
