"""The chart's commands and variables, run as pods that share nothing but their volumes."""

import configparser
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.chart import Release
from tests.deploy.node import Node
from tests.docs.pages import ROOT
from tests.rig import BLOCK, ON_GPU, random_tokens, tiny_model, wait_until
from tests.rig.environment import ENGINE_DEFAULTS
from tests.tiers.disk.test_neighbours import as_root, in_namespaces
from tests.tiers.kit import BLOCK_BYTES

pytestmark = [as_root, in_namespaces, pytest.mark.slow]

SECRETS = {"kv-keys": {"keys": "5a" * 32 + "\n"}}
VALUES = {"ramSize": "64MiB", "stagingSize": "16MiB", "encryption": {"secretName": "kv-keys"}}
ENGINE = {"enabled": True, "model": "/models/tiny", "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}}}
CLIENT = """
from tests.service.node import Worker
from tests.tiers.kit import chain, wait_for

worker = Worker("/var/cache/kv")
"""


def client(script):
    return ["python", "-c", CLIENT + script]


def metric(pod, name, label=""):
    lines = pod.request("GET", "/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{name}{{") and label in line)


def make_store(node, group, owner=0):
    """As the manual has an operator do."""
    store = node.host_path("/var/cache/kv")
    subprocess.run(["install", "-d", "-o", str(owner), "-g", str(group), "-m", "2770", store], check=True)
    return store


def vllm_main():
    from vllm.entrypoints.cli.main import main

    main()


@pytest.mark.engine
@pytest.mark.skipif(ON_GPU, reason="these pods have no devices")
def test_an_engine_that_was_killed_hits_the_ram_of_the_services_pod(tmp_path):
    flags = [f"--{name.replace('_', '-')}={it}".removesuffix("=True") for name, it in ENGINE_DEFAULTS.items()]
    release = Release(VALUES | {"diskSize": 0, "settings": {"load": "always"}, "engine": ENGINE | {"args": flags}})
    request = {"prompt": random_tokens(6 * BLOCK + 1), "max_tokens": 8, "temperature": 0}
    main = None if os.environ.get("RIG_FRESH_PODS") else vllm_main

    def ask(engine):
        reply = engine.request("POST", "/v1/completions", json=request | {"ignore_eos": True, "return_token_ids": True})
        assert reply.is_success, reply.text
        cached = (reply.json()["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return cached, reply.json()["choices"][0]["token_ids"]

    with Node(tmp_path, release, SECRETS) as node:
        store = make_store(node, 2000)
        shutil.copytree(tiny_model(), node.claim("models") / "tiny")
        service = node.start("DaemonSet").wait_until_ready()
        engine = node.start("Deployment", main=main).wait_until_ready()
        for kind in ("pid", "net", "mnt", "ipc"):
            assert len({os.readlink(f"/proc/{it}/ns/{kind}") for it in (service.process.pid, engine.process.pid)}) == 2
        assert (service.process.uids().real, engine.process.uids().real) == (2001, 2000)
        assert "through the node's `kvoffload serve`: 64.0 MiB of RAM, no disk, no shared tier, encrypted" in engine.log

        cached, tokens = ask(engine)
        assert cached == 0
        block_bytes = BLOCK * 2 * 4 * 2 * 32 * 4  # K and V, layers, heads, a head's size, float32
        wait_until(lambda: metric(service, "kvoffload_service_ram_bytes") == 6 * block_bytes)
        engine.kill()
        wait_until(lambda: metric(service, "kvoffload_service_engines") == 0)

        engine = node.start("Deployment", main=main).wait_until_ready()
        assert ask(engine) == (6 * BLOCK, tokens)
        wait_until(lambda: metric(engine, "vllm:kvoffload_hit_tokens_total", 'tier="ram"') == 6 * BLOCK, 30)
        assert not list((store / "packs").iterdir())
        assert "WARNING" not in service.stop()


def test_an_engine_that_starts_first_moves_to_the_service_and_gc_empties_their_shared_tier(tmp_path):
    shared = {"url": "file:///mnt/kv", "volume": {"persistentVolumeClaim": {"claimName": "shared"}}}
    values = {"shared": shared, "gc": {"maxSize": "0MiB"}, "settings": {"min_free": 0}, "engine": ENGINE}
    script = """
worker.save(chain((1, 40)))
print("saved", flush=True)
wait_for(lambda: worker.store.service.is_standalone, 100)
wait_for(lambda: worker.probe(chain((1, 40))) == 40)
print("loaded", worker.load(chain((1, 40))), flush=True)
worker.save(chain((2, 40)))
worker.store.close(10)
"""
    with Node(tmp_path, Release(VALUES | values), SECRETS) as node:
        store = make_store(node, 2000)
        engine = node.start("Deployment", client(script))
        engine.wait_for_log("saved")
        service = node.start("DaemonSet").wait_until_ready()
        assert "loaded 40" in engine.output()
        assert "WARNING" not in service.stop()
        for tier in (store, node.claim("shared")):
            assert {it.stat().st_uid for it in tier.rglob("*.pack")} == {2000, 2001}

        assert re.search(r"Removed \d+ packs", node.start("CronJob").output())
        assert not list(node.claim("shared").rglob("*.pack"))


def test_pods_spread_their_kv_over_the_drives_and_start_without_one_that_is_not_mounted(tmp_path):
    drives = ["/mnt/nvme0", "/mnt/nvme1", "/mnt/nvme2"]
    values = VALUES | {"drives": drives, "settings": {"min_free": 0}, "engine": ENGINE}
    with Node(tmp_path, Release(values), SECRETS) as node:
        store, folders = make_store(node, 2000), list(map(node.host_path, drives))
        subprocess.run(["install", "-d", "-g", "2000", "-m", "2770", *folders[:2]], check=True)
        folders[2].mkdir(0o755)
        service = node.start("DaemonSet").wait_until_ready()
        node.start("Deployment", client("worker.save(chain((1, 600))); worker.store.close(10)")).output()
        assert [metric(service, "kvoffload_service_drive_up", it) for it in drives] == [1, 1, 0]
        assert "/mnt/nvme2 cannot be a drive: uid 2001 cannot write" in service.stop()
        assert [bool(list(it.rglob("*.pack"))) for it in (*folders[:2], store)] == [True, True, False]

        # With the service away, the engine's own one reads them, as another user.
        script = "print('loaded', worker.load(chain((1, 600))), worker.tiers)"
        assert "loaded 600 {'disk': 600}" in node.start("Deployment", client(script)).output()
        assert not list(folders[2].iterdir())


def test_the_chart_can_make_the_folder_and_no_pod_outside_the_group_gets_in(tmp_path):
    values = VALUES | {"diskSize": 0, "store": {"prepare": True}, "engine": ENGINE}
    with Node(tmp_path, Release(values), SECRETS) as node:
        service = node.start("DaemonSet").wait_until_ready()
        node.start("Deployment", client("worker.save(chain((1, 40))); worker.store.close(10)")).output()
        assert metric(service, "kvoffload_service_ram_bytes") == 40 * BLOCK_BYTES
        assert "RAM" in node.start("DaemonSet", ["kvoffload", "stats"]).output()

        node.release = Release(values | {"group": 3000})
        with pytest.raises(AssertionError, match="Permission denied"):
            node.start("Deployment", client("")).output()


def test_the_systemd_unit_is_valid_and_its_command_serves_its_group(tmp_path):
    text = (
        (ROOT / "deploy/kvoffload.service").read_text().replace("/opt/kvoffload/bin", str(Path(sys.executable).parent))
    )
    if shutil.which("systemd-analyze"):
        (file := tmp_path / "kvoffload.service").write_text(text)
        checked = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
        assert checked.returncode == 0 and file.name not in checked.stderr, checked.stderr
    (parser := configparser.ConfigParser()).read_string(text)
    unit = parser["Service"]
    with Node(tmp_path) as node:
        (store := make_store(node, 900, owner=900)).chmod(int(unit["CacheDirectoryMode"], 8))
        mounts = [(f"/var/cache/{unit['CacheDirectory']}", str(store), False), ("/tmp", None, False)]
        spec = {"mounts": mounts, "uid": 900, "gid": 900, "groups": [], "env": dict([unit["Environment"].split("=")])}
        service = node.run(spec | {"command": shlex.split(unit["ExecStart"])})
        service.wait_for_log("/health are at")
        member = {"uid": 1000, "gid": 1000, "groups": [900], "command": client("print(worker.store.service)")}
        assert "the node's `kvoffload serve`" in node.run(spec | member).output()
        assert "the service has stopped" in service.stop()
