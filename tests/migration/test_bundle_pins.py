import time

import pytest
from msgspec.structs import replace

import kvoffload as kv
from kvoffload.maintenance import bundle_pins
from kvoffload.maintenance.purge import apply_purge
from kvoffload.tiers.records import Pin
from tests.migration.test_bundles import export, fill, import_, loaded
from tests.tiers.kit import NS, catalog_of, chain, namespace, run_cli, snapshot

STORED, SALTED, OTHER = chain((1, 4)), chain((2, 3), cache_salt="acme"), chain((3, 2), ns=namespace(weights="cd"))
HOUR = 3600 * 10**9


def pin(path, *pins):
    with catalog_of(path, writable=True) as catalog:
        for each in pins:
            catalog.records.pins.add(each)
    return path


def pins(path):
    with catalog_of(path) as catalog:
        return set(catalog.records.pins.all().values())


def test_pins_arrive_with_their_labels_and_ends_and_a_second_import_writes_nothing(tmp_path):
    source, node, bundle = fill(tmp_path / "source", STORED, OTHER), tmp_path / "node", tmp_path / "bundle"
    timed = replace(Pin.of(chain((9, 2)), "not stored yet"), expires_at=time.time_ns() + HOUR)
    wanted = {Pin.of(STORED.head(3), "support bot"), timed}
    pin(source, *wanted, Pin.of(OTHER), replace(Pin.of(STORED), expires_at=1))
    assert export(source, bundle, namespace_ids=[NS.id]).pins == 2
    assert import_(node, bundle, dry_run=True).pins == 2 and not node.exists()
    report = import_(node, bundle)
    assert (report.pins, report.dropped, report.namespaces, pins(node)) == (2, {}, [NS.id], wanted)
    before = snapshot(node)
    assert import_(node, bundle).pins == 0 and snapshot(node) == before
    run_cli("gc", "--store", node, "--max-size", 1)
    assert loaded(node, STORED) == [3]


def test_an_import_shortens_no_pin_and_brings_back_none_that_was_purged(tmp_path):
    source, node = fill(tmp_path / "source", STORED, SALTED), fill(tmp_path / "node", STORED)
    unstored, lasting = chain((9, 2)), Pin.of(STORED, "ours")
    pin(source, replace(lasting, expires_at=time.time_ns() + HOUR), Pin.of(SALTED), Pin.of(unstored))
    export(source, tmp_path / "bundle")
    with catalog_of(pin(node, lasting), writable=True) as catalog:
        apply_purge(catalog, [{"tenant": SALTED.tenant}, {"root": unstored.hashes[0].hex()}])
    assert (import_(node, tmp_path / "bundle").pins, pins(node)) == (0, {lasting})


def test_pins_that_find_no_room_are_reported_and_damaged_ones_refuse_the_bundle(tmp_path, monkeypatch):
    source = pin(fill(tmp_path / "source", STORED), Pin.of(STORED.head(1)), latest := Pin.of(STORED))
    monkeypatch.setattr(bundle_pins, "_ROOM_BYTES", 400)
    report = export(source, tmp_path / "bundle")
    assert report.is_partial and "oldest 1 of 2 pins" in report.problems[0]
    assert import_(tmp_path / "node", tmp_path / "bundle").pins == 1 and pins(tmp_path / "node") == {latest}
    monkeypatch.setattr(bundle_pins, "that_fit", lambda held: [replace(latest, hashes=b"odd")])
    export(source, tmp_path / "bundle")
    with pytest.raises(kv.InputError, match="its pins are damaged"):
        import_(tmp_path / "other", tmp_path / "bundle")
    assert not (tmp_path / "other").exists()
