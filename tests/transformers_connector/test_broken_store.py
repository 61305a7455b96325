import os
import threading

import pytest

from kvoffload import InputError, Store
from kvoffload.tiers.disk.files import PackFiles
from kvoffload_transformers import CachedModel
from kvoffload_transformers.layout import Layout
from tests.tiers.faults import Hang
from tests.transformers_connector.tiny import hit, prompt


def test_only_sound_blocks_are_served_and_the_next_call_heals(model, wrap, tmp_path):
    cached = wrap(model)
    hit(cached)
    (pack,) = (tmp_path / "store" / "packs").iterdir()
    data = bytearray(pack.read_bytes())
    data[-1 - cached.chain(prompt()[0]).namespace.parts[0].block_bytes] ^= 1  # in the third block of four
    pack.write_bytes(data)
    assert [hit(cached), hit(cached)] == [32, 64]


def test_a_store_emptied_or_deleted_under_the_model(model, wrap, tmp_path):
    cached = wrap(model)
    hit(cached)
    (tmp_path / "store").rename(tmp_path / "old")
    assert [hit(cached), hit(cached)] == [0, 0]
    (tmp_path / "store").mkdir()
    assert [hit(cached), hit(cached)] == [0, 64]


def test_a_hung_read_is_a_miss(model, wrap, monkeypatch):
    cached = wrap(model, load_timeout=0.5)
    hit(cached)
    hang = Hang(monkeypatch, os, "preadv")
    try:
        assert hit(cached) == 0
        assert cached.store.counters.snapshot()["miss.timeout"] == 1
    finally:
        hang.wake()


def test_a_hung_write_holds_up_no_call(model, wrap, monkeypatch):
    cached = wrap(model, staging_size="1MiB")
    hang = Hang(monkeypatch, os, "pwritev")
    try:
        for seed in range(4):
            tokens = prompt(600, seed)
            assert cached.generate(tokens, max_new_tokens=1).equal(model.generate(tokens, max_new_tokens=1))
        assert cached.store.counters.snapshot()["dropped_saves.queue_full"]
    finally:
        hang.wake()


def test_prefill_waits_where_generate_would_drop(model, wrap):
    cached, tokens = wrap(model, staging_size="1MiB"), prompt(2200)[0]
    cached.prefill(tokens)
    assert cached.store.flush()
    assert hit(cached, tokens[None]) == 2192


def test_a_call_right_after_a_save_hits(model, wrap, monkeypatch):
    monkeypatch.setattr("kvoffload_transformers.exchange._SAVE_GRACE_SECONDS", 60)
    cached, write = wrap(model), PackFiles._write
    monkeypatch.setattr(PackFiles, "_write", lambda *args: (threading.Event().wait(0.2), write(*args)))
    cached.generate(prompt(), max_new_tokens=1)
    assert hit(cached) == 64


def test_a_failure_halfway_through_filling_the_cache(model, wrap, monkeypatch):
    cached, fill = wrap(model), Layout.fill
    hit(cached)
    monkeypatch.setattr(Layout, "fill", lambda *args: (fill(*args), 1 / 0))
    assert hit(cached, bypass="error") == 0


def test_an_unusable_volume_serves_uncached_and_says_so(model, tmp_path, caplog):
    (tmp_path / "store").symlink_to(tmp_path / "unmounted" / "volume")
    with CachedModel(model, tmp_path / "store") as cached:
        assert [hit(cached, bypass="store") for _ in range(2)] == [0, 0]
    assert "cannot create a store" in caplog.text


def test_a_closed_store(model, tmp_path):
    with Store(tmp_path / "store") as store:
        cached = CachedModel(model, store)
    assert cached.generate(prompt(), max_new_tokens=2).equal(model.generate(prompt(), max_new_tokens=2))
    assert cached.last.bypass == "store"


def test_modes(model, wrap):
    hit(wrap(model), prompt(40))
    reader = wrap(model, mode="read_only")
    assert [hit(reader), hit(reader), hit(wrap(model, mode="off"), bypass="off")] == [32, 32, 0]


def test_bad_input_is_an_error(model, tmp_path):
    (tmp_path / "file").touch()
    for arguments, settings, cause in [
        ((model, tmp_path / "file"), {}, "is a file"),
        ((model, tmp_path / "store"), {"disk_size": "10 parsecs"}, "disk_size"),
        (("a/name", tmp_path / "store"), {}, "not a str"),
    ]:
        with pytest.raises(InputError, match=cause):
            CachedModel(*arguments, **settings)
    assert os.listdir(tmp_path) == ["file"]
