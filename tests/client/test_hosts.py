"""A store that holds some of an engine's ranks, and what it shares with the stores of the others."""

import contextlib

import pytest

from kvoffload.tiers.counters import Counters
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.hosts import Host, delete_all_purged, read_ranks, write_ranks
from kvoffload.tiers.records import Pin, Records, Tombstone
from tests.cli.support import ids
from tests.tiers.kit import (
    TWO_RANKS,
    catalog_of,
    chain,
    cli_json,
    entries,
    open_store,
    purge_tenant,
    run_cli,
    save,
    wait_for,
)

PROMPT = chain((1, 6), ns=TWO_RANKS)


@contextlib.contextmanager
def host_of(path, rank):
    open_store(path).close()
    with catalog_of(path, writable=True) as catalog:
        host = Host(
            catalog.layout,
            Counters(),
            TWO_RANKS.id,
            [rank],
            lambda: None,
            lambda: delete_all_purged(catalog, Counters()),
        )
        with contextlib.closing(host):
            wait_for(lambda: not host.is_adopting)
            yield host


def hold_only(path, ranks):
    open_store(path).close()
    with catalog_of(path, writable=True) as catalog:
        write_ranks(catalog.layout, TWO_RANKS.id, ranks)


def test_a_purge_from_while_the_engine_was_down_reaches_its_namespace_alone(tmp_path):
    with open_store(tmp_path / "second") as store:
        save(store, chain((1, 6), ns=TWO_RANKS, cache_salt="acme"), part=1)
        save(store, other_model := chain((1, 6), cache_salt="acme"))
    open_store(tmp_path / "first").close()
    purge_tenant(tmp_path / "first", "acme")
    Records(Layout(tmp_path / "first")).tombstones.add(Tombstone({"namespace": other_model.namespace.id}, 2**62))
    (tmp_path / "first/tombstones" / f"{'0' * 32}.json").write_text("damaged")
    with host_of(tmp_path / "first", 0) as first, host_of(tmp_path / "second", 1) as second:
        (purge,) = second.adopt(first.take_purges())
        wait_for(lambda: len(entries(tmp_path / "second")) == 1)
        assert wait_for(second.take_purges) == [purge] and first.adopt([purge]) == []
    assert entries(tmp_path / "second")[0].header.namespace == other_model.namespace.id


def test_copied_pins_follow_the_first_hosts_and_a_hosts_own_stay(tmp_path):
    copied, own = Pin.of(PROMPT), Pin.of(PROMPT.head(2), "mine")
    with host_of(tmp_path, 1) as host:
        pins = Records(Layout(tmp_path)).pins
        pins.add(own)
        for given, expected in (([copied, own], {copied.id, own.id}), ([], {own.id})):
            host.adopt((), given)
            wait_for(lambda: not host.is_adopting)
            assert pins.all().keys() == expected


@pytest.mark.parametrize("rank", [0, 1])
def test_explain_goes_by_the_ranks_that_are_kept_here_and_says_so(tmp_path, rank):
    with open_store(tmp_path) as store:
        save(store, PROMPT.head(4), part=rank)
    explain = ("explain", "--tokens", ids((1, 6), extra=1), "--store", tmp_path)
    hold_only(tmp_path, [rank])
    assert f"holds only rank {rank} of the 2 ranks" in run_cli(*explain).stderr
    (outcome,) = cli_json(*explain)["outcomes"]
    assert outcome["hit_tokens"] == 16 and "missing_part" not in {reason["kind"] for reason in outcome["reasons"]}
    hold_only(tmp_path, None)
    assert not run_cli(*explain).stderr and cli_json(*explain)["outcomes"][0]["hit_tokens"] == 0


def test_warm_from_shared_brings_this_hosts_ranks(tmp_path):
    (tmp_path / "shared").mkdir()
    with open_store(tmp_path / "other", shared=(url := f"file://{tmp_path / 'shared'}")) as store:
        assert save(store, PROMPT, part=0) and save(store, PROMPT, part=1)
    hold_only(tmp_path / "here", [1])
    assert run_cli("warm", "--from-shared", "--shared", url, "--store", tmp_path / "here").returncode == 0
    assert [(entry.header.part, entry.blocks) for entry in entries(tmp_path / "here")] == [(1, 6)]


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"a": "b"}', b"\xff" * 9])
def test_a_damaged_record_of_ranks_counts_as_none(tmp_path, content):
    (tmp_path / "ranks.json").write_bytes(content)
    assert read_ranks(Layout(tmp_path)) == {}
