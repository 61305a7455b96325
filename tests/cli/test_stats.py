import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from kvoffload.keys import tenant_digest
from tests.cli.support import SQL, hit
from tests.tiers.kit import BLOCK_BYTES, HYBRID, NS, TWO_RANKS, allocated, chain, namespace, open_store, save


def test_an_empty_store(store, cli):
    found = cli.json("stats")
    assert (found["blocks"], found["stale_blocks"], found["namespaces"]) == (0, 0, [])
    assert "0 tokens" in cli("stats").out


def test_a_block_counts_once_however_many_parts_it_has(store, cli):
    for part in (0, 1):
        save(store, chain((1, 5), ns=TWO_RANKS), part)
    save(store, chain((1, 3), ns=HYBRID))
    save(store, chain((1, 3), ns=HYBRID), part=1, start=2)
    found = cli.json("stats")
    assert (found["blocks"], found["tokens"], found["raw_bytes"]) == (8, 32, 14 * BLOCK_BYTES)
    assert [(row["id"], row["blocks"]) for row in found["namespaces"]] == [(TWO_RANKS.id, 5), (HYBRID.id, 3)]


def test_by_schema_adapter_and_tenant(store, cli, path):
    save(store, chain((1, 100)))
    save(store, chain((1, 4), lora=SQL))
    save(store, chain((1, 3), lora=SQL, cache_salt="acme"))
    save(store, chain((1, 2), ns=namespace(key_schema=1)))
    found = cli.json("stats")
    assert (found["blocks"], found["stale_blocks"]) == (109, 2)
    assert {row["key_schema"]: row["blocks"] for row in found["key_schemas"]} == {2: 107, 1: 2}
    assert [(row["name"], row["digest"], row["blocks"]) for row in found["adapters"]] == [("sql", SQL.digest, 7)]
    assert [(row["id"], row["blocks"]) for row in found["tenants"]] == [(tenant_digest("acme"), 3)]
    assert 0.9 < found["disk_bytes"] / allocated(path) <= 1
    assert all(word in cli("stats").out for word in ("Stale blocks", "sql", tenant_digest("acme")[:12]))


def test_the_limit_is_the_stores_own_and_compression_shows(path, cli, monkeypatch):
    with open_store(path, disk_size="64MiB", compression="zstd") as store:
        store.save(chain((1, 8)), np.zeros((8, BLOCK_BYTES), np.uint8))
    monkeypatch.setenv("KVOFFLOAD_DISK_SIZE", "1GiB")
    found = cli.json("stats")
    assert found["disk_size"] == 64 << 20 and found["raw_bytes"] > 10 * found["stored_bytes"] > 0


def test_lifetime_counts_add_up_over_processes(path, cli):
    for _ in range(2):
        with open_store(path) as store:
            save(store, chain((1, 4)))
            hit(store, chain((1, 4)))
            store.counters.add("prompt_tokens.looked_up", 64)
            store.counters.add("miss.timeout")
    counters = cli.json("stats")["counters"]
    assert (counters["hit_tokens.disk"], counters["miss.timeout"]) == (32, 2)
    assert "25.0% of 128" in cli("stats").out and "2 timeout" in cli("stats").out


def test_prometheus_reads_it(path, cli):
    odd = namespace(model='a "quoted\\ \n name', weights="cd")
    with open_store(path) as store:
        save(store, chain((1, 4)))
        save(store, chain((1, 2), ns=odd))
        store.counters.add("miss.timeout", 3)
    families = text_string_to_metric_families(cli("stats", "--prometheus").out)
    samples = {(s.name, *(s.labels[k] for k in sorted(s.labels))): s.value for f in families for s in f.samples}
    assert samples["kvoffload_store_blocks", str(path)] == 6
    assert samples["kvoffload_store_namespace_blocks", "test", NS.id, str(path)] == 4
    assert samples["kvoffload_store_namespace_blocks", odd.model, odd.id, str(path)] == 2
    assert samples["kvoffload_store_miss_total", "timeout", str(path)] == 3
