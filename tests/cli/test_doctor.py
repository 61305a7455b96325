import json
import os
import types

import pytest

from kvoffload.inspection import disk_speed
from kvoffload.inspection.models import token_size
from kvoffload_vllm import inspection
from tests.tiers.kit import BLOCK_BYTES, TWO_RANKS, chain, open_store, save, snapshot

LLAMA_8B = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


@pytest.fixture
def examine(cli, monkeypatch):
    monkeypatch.setattr(disk_speed, "_MOST_BYTES", 4 << 20)

    def examine(*flags, code=0):
        checks = {check["name"]: check for check in cli.json("doctor", *flags, code=code)["checks"]}
        assert all(bool(check["remedy"]) == (check["status"] != "ok") for check in checks.values())
        return checks

    return examine


def test_a_sound_store_is_measured_and_left_as_it_was(path, cli, examine):
    with open_store(path, disk_size="1MiB") as store:
        save(store, chain((1, 2), ns=TWO_RANKS))
    before, checks = snapshot(path), examine("--model", "test")
    assert snapshot(path) == before
    assert {checks[name]["status"] for name in ("permissions", "settings", "index", "space", "vllm")} == {"ok"}
    size, rate = checks["model"]["figures"]["bytes_per_token"], checks["disk_speed"]["figures"]["read_bytes_per_second"]
    assert size == 2 * BLOCK_BYTES // 4 and checks["break_even"]["figures"]["tokens_per_second"] == rate // size
    assert "direct_io" in cli("doctor").out


def test_an_empty_folder_can_be_checked_before_it_is_a_store(path, examine):
    path.mkdir()
    assert examine()["disk_speed"]["figures"]["write_bytes_per_second"] > 0
    assert os.listdir(path) == []


def test_faults_come_with_remedies(path, examine):
    with open_store(path, disk_size="900PB") as store:
        save(store, chain((1, 2)))
    for folder in (path, path / "packs"):
        folder.chmod(0o755)
    (path / "index" / "data.mdb").unlink()
    checks = examine()
    assert {checks[name]["status"] for name in ("permissions", "index", "space")} == {"warning"}
    (path / "kvoffload.toml").write_text('min_free = "900PB"\n')
    (path / "pins" / "broken.json").write_text("{")
    assert {name for name, check in examine(code=1).items() if check["status"] == "failed"} == {"space", "records"}
    (path / "kvoffload.toml").write_text("disk_size = 200GiB\n")
    assert examine(code=1)["settings"]["status"] == "failed"


def test_filesystems(path, examine, monkeypatch):
    path.mkdir()
    monkeypatch.setattr("kvoffload.tiers.disk.layout.filesystem_type", lambda root: "tmpfs")
    monkeypatch.delattr(os, "O_DIRECT")
    checks = examine()
    assert (checks["filesystem"]["status"], checks["direct_io"]["status"]) == ("warning", "warning")
    monkeypatch.setattr("kvoffload.tiers.disk.layout.filesystem_type", lambda root: "nfs4")
    assert "network filesystem" in examine(code=1)["store"]["finding"]


@pytest.mark.parametrize(
    ("version", "status"),
    [("0.29.1", "failed"), ("0.30.1", "ok"), ("0.32.0+cpu", "ok"), ("0.99.0", "warning"), (None, "warning")],
)
def test_engine_versions(version, status, monkeypatch):
    found = [types.SimpleNamespace(version=version)] if version else []
    monkeypatch.setattr(inspection.metadata, "distributions", lambda name: found)
    assert inspection.check_version().status == status


@pytest.mark.parametrize(
    ("config", "size"),
    [
        (LLAMA_8B, 128 << 10),
        ({"text_config": LLAMA_8B, "dtype": "float32"}, 256 << 10),
        (LLAMA_8B | {"head_dim": 256, "layer_types": ["sliding_attention", "full_attention"] * 16}, 128 << 10),
        (LLAMA_8B | {"full_attention_interval": 4}, 32 << 10),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 70272),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 36864),
    ],
)
def test_bytes_per_token(config, size, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert token_size(str(tmp_path)).bytes == size


@pytest.mark.parametrize("config", ["", "[]", "{}", '{"num_hidden_layers": "many"}'])
def test_a_config_that_does_not_tell(config, store, cli, tmp_path):
    (tmp_path / "config.json").write_text(config)
    assert "config.json" in cli.refusal("doctor", "--model", tmp_path)
