"""The limits that hold with no setting: on the size of a shared store, on wear, and on free space in a pod."""

import shutil

import pytest

from kvoffload import settings
from kvoffload.tiers.disk.free_space import floor_bytes
from kvoffload.tiers.records import Pin
from tests.tiers import kit
from tests.tiers.kit import chain, load, open_store, save, wait_for


@pytest.mark.parametrize("size", [{"disk_size": "1GiB"}, {}], ids=["given", "default"])
def test_only_config_lowers_the_size_under_a_running_process(tmp_path, caplog, size):
    with open_store(tmp_path, **size) as running:
        limit = running.settings.disk_size
        assert save(running, chain((1, 256)))
        with open_store(tmp_path, disk_size="1MiB") as canary:
            assert canary.settings.disk_size == limit and save(canary, chain((2, 4)))
        assert "kvoffload config --store" in caplog.text and load(running, chain((1, 256))) == 256
        assert settings.resolve({"store": tmp_path}).disk_size == limit
        kit.cli_json("config", "--store", tmp_path, "disk_size=1MiB")
        wait_for(lambda: running.lookup(chain((1, 256))) < 256)


def test_the_processes_of_an_engine_that_restarts_smaller_all_get_its_size(tmp_path, caplog):
    open_store(tmp_path, disk_size="1GiB").close()
    with open_store(tmp_path, disk_size="8MiB") as first, open_store(tmp_path, disk_size="8MiB") as second:
        assert first.settings.disk_size == second.settings.disk_size == 8 << 20 and not caplog.text


def test_the_write_budget_follows_the_size_of_the_store(tmp_path):
    for given, budget in (
        ({}, 10**12),
        ({"disk_size": "3TB"}, 6 * 10**12),
        ({"disk_writes_per_day": "unlimited"}, None),
    ):
        with open_store(tmp_path, **given) as store:
            assert store.settings.disk_writes_per_day == budget


def test_the_default_budget_holds_writes_back_and_the_log_says_so_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(settings, "_LEAST_WRITE_BUDGET", 0)
    with open_store(tmp_path, disk_size="2MiB") as store:
        assert save(store, chain((0, 16))) and "disk_writes_per_day" not in caplog.text
        for number in range(1, 48):
            save(store, chain((number, 16)))
        assert 1 << 20 <= store.counters.snapshot()["bytes.written"] <= 4.5 * 2**20
    assert caplog.text.count("holds back writes") == 1


def test_a_pod_leaves_15_percent_free_unless_told_otherwise(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert floor_bytes(tmp_path, None) <= 1 << 30
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert (floor_bytes(tmp_path, None), floor_bytes(tmp_path, 7)) == (shutil.disk_usage(tmp_path).total * 15 // 100, 7)


def test_gc_removes_a_namespace_with_its_pins_and_age_spares_them(tmp_path):
    gone, kept = chain((1, 4)), chain((1, 4), ns=kit.namespace(weights="cd"))
    with open_store(tmp_path) as store, kit.catalog_of(tmp_path, writable=True) as catalog:
        for prompt in (gone, kept):
            assert save(store, prompt)
            catalog.records.pins.add(Pin.of(prompt))
        gc = ("gc", "--store", tmp_path, "--namespace", gone.namespace.id)
        assert kit.cli_json(*gc, "--older-than", "0")["blocks"] == 0
        assert kit.cli_json(*gc, "--dry-run")["blocks"] == 4 and len(catalog.records.pins.all()) == 2
        kit.cli_json(*gc)
        assert (load(store, gone), load(store, kept)) == (0, 4)
        assert [pin.namespace for pin in catalog.records.pins.all().values()] == [kept.namespace.id]
