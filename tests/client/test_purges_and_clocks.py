"""A purge is final, whichever way a clock is off and however late an upload lands."""

import contextlib
import shutil
import time

import pytest

from kvoffload.tiers import records as local_records
from kvoffload.tiers.shared import records
from kvoffload.tiers.shared.link import Link
from tests.tiers import kit
from tests.tiers.kit import chain, load, open_store, save, wait_for
from tests.tiers.shared.conftest import folder, quick_polls, run  # noqa: F401
from tests.tiers.shared.test_purge import public, purge, secret

# ruff: noqa: F811

DAY_NS = 86400 * 10**9


@contextlib.contextmanager
def clock_off_by(error_ns):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() + error_ns)
        yield


@pytest.mark.parametrize(("at_save", "at_purge"), [(DAY_NS, 0), (0, -DAY_NS), (0, DAY_NS)])
def test_a_purge_bars_a_restored_backup_and_lets_caching_go_on(path, at_save, at_purge):
    with clock_off_by(at_save), open_store(path) as store:
        assert save(store, secret()) and save(store, public())
    shutil.copytree(path / "packs", path.parent / "backup")
    with clock_off_by(at_purge):
        kit.purge_tenant(path, "acme")
    shutil.copytree(path.parent / "backup", path / "packs", dirs_exist_ok=True)
    (path / "index/data.mdb").unlink()
    with open_store(path) as store:
        assert (load(store, secret()), load(store, public())) == (0, 6)
        wait_for(lambda: save(store, secret()))
        assert load(store, secret()) == 6


def test_many_purges_from_the_future_are_noted_in_one_pass_with_one_warning(path, caplog, monkeypatch):
    open_store(path).close()
    with clock_off_by(DAY_NS), kit.catalog_of(path, writable=True) as catalog:
        for tenant in range(100):
            catalog.records.tombstones.add(kit.tombstone(f"tenant {tenant}"))
    passes, seen_ahead = [], local_records._seen_ahead
    monkeypatch.setattr(local_records, "_seen_ahead", lambda names: passes.append(1) or seen_ahead(names))
    open_store(path).close()
    assert len(list((path / "tombstones").glob("*.ahead"))) == 100 and len(passes) < 20
    assert sum("dated in the future, like 99 more" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("error_ns", [DAY_NS, -DAY_NS])
def test_a_purge_of_the_fleet_goes_by_the_tiers_clock(folder, run, error_ns):
    with folder.node("away") as node:
        assert save(node, secret())
    with clock_off_by(error_ns):
        purge(run, folder)
    node = folder.node("away")
    assert load(node, secret()) == 0
    wait_for(lambda: save(node, secret()))
    assert load(folder.node(), secret()) == 6


def test_a_tombstone_from_the_future_counts_from_when_the_tier_got_it(folder):
    folder.seed(secret())
    with contextlib.closing(Link(folder.url)) as link:
        records.add_tombstones(link, [kit.tombstone("acme", DAY_NS)])  # as the release writes it
    node = folder.node()
    assert load(node, secret()) == 0
    wait_for(lambda: save(node, secret()))
    assert load(folder.node(), secret()) == 6


def test_a_node_that_closes_before_its_next_poll_takes_its_late_upload_back(folder, run):
    computed_before, node = secret(), folder.node()
    assert save(node, public())
    purge(run, folder)
    assert save(node, computed_before) and len(folder.names()) == 2
    node.close()
    assert [header.tenant for header in folder.headers()] == [None]


@pytest.mark.parametrize("remedy", ["gc", "restart"])
def test_the_late_upload_of_a_node_that_died_is_reported_and_deleted(folder, run, remedy):
    def upload_and_die():
        computed_before, node = secret(), folder.node("dead")
        save(node, public())
        assert kit.run_cli("purge", "--shared", folder.url, "--salt", "acme", "--yes").returncode == 0
        assert save(node, computed_before)
        kit.die()

    def undeleted():
        return run("purge", "--status", "--shared", folder.url, code=None)["undeleted"]

    assert kit.join(kit.fork(upload_and_die)) == -9
    assert undeleted() == 1
    assert "kvoffload gc --shared" in run("purge", "--status", "--shared", folder.url, code=1, text=True).out
    run("gc", "--shared", folder.url) if remedy == "gc" else folder.node("dead").close()
    assert (undeleted(), [header.tenant for header in folder.headers()]) == (0, [None])


def test_what_came_after_the_tier_was_emptied_can_be_purged_by_model(folder, run, quick_polls):
    node = folder.node()
    assert save(node, public())
    (folder.folder / "shared/kvoffload-1").rename(folder.folder / "gone")  # at once, since the node is writing there
    wait_for(lambda: save(node, chain((2, 4))) and folder.names())  # it drops what it has as it notices the loss
    wait_for(lambda: folder.names(".json", "namespaces"))
    assert purge(run, folder, "--model", "test")["blocks"] == 4
    assert folder.names() == []


def test_packs_whose_model_is_unknown_fail_a_purge_by_model_and_go_by_namespace(folder, run):
    other = kit.namespace(weights="cd")
    folder.seed(public(), chain((2, 4), ns=other))
    folder.storage.delete([f"namespaces/{other.id}.json"])
    done = run("purge", "--shared", folder.url, "--model", "test", "--yes", code=1, text=True)
    assert f"--namespace {other.id[:8]}" in done.err
    assert purge(run, folder, "--namespace", other.id[:8])["blocks"] == 4
