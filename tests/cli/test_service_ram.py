"""Commands beside real services: `kvoffload serve`, and one that engines started."""

import contextlib
import signal
import subprocess
import sys

import pytest

from kvoffload.inspection import disk_speed, services
from kvoffload.service import addresses
from kvoffload.tiers.disk.layout import Layout
from tests.cli.support import SQL, ids
from tests.rig.service import NodeService
from tests.service.node import Worker, is_running
from tests.tiers.kit import BLOCK_BYTES, HYBRID, NS, TWO_RANKS, chain, open_store, save, wait_for

SMALL = {"ram_size": "2MiB", "staging_size": "2MiB", "min_free": 0}


@pytest.fixture(autouse=True)
def quick_doctor(monkeypatch):
    monkeypatch.setattr(disk_speed, "_MOST_BYTES", 1 << 20)


def checks(cli, name, code=0):
    return [it for it in cli.json("doctor", code=code)["checks"] if it["name"] == name]


def explained(cli, *stretches, ns=NS, flags=()):
    return cli.json("explain", "--tokens", ids(*stretches), "--namespace", ns.id, *flags)["outcomes"][0]


def prefixes(cli, *flags):
    rows = cli.json("ls", "prefixes", *flags)
    return {row["id"]: (row["parent"], row["blocks"], row["ram_blocks"], row["is_only_in_ram"]) for row in rows}


def tip(*stretches, **tags):
    return chain(*stretches, **tags).hashes[-1].hex()


def await_ram(cli, blocks, engines):
    wait_for(lambda: (it := cli.json("stats"))["ram_blocks"] == blocks and it["services"][0]["engines"] == engines)


def test_kvoffload_serve_with_no_disk(path, cli, monkeypatch):
    with NodeService(path, disk_size=0, **SMALL) as service:
        pid = service.process.pid
        with Worker(path) as worker:
            for each in (chain((1, 4), (2, 2)), chain((1, 4), (3, 3)), chain((5, 2), cache_salt="acme", lora=SQL)):
                worker.save(each)
            for ns, blocks in ((TWO_RANKS, 3), (HYBRID, 4)):
                worker.store.attach(ns)
                worker.save(chain((1, blocks), ns=ns))
            await_ram(cli, 18, engines=1)
            (check,) = checks(cli, "service")
            assert check["status"] == "ok" and f"kvoffload serve (pid {pid}) answers" in check["finding"]
            sizes = {"ram_bytes": 18 * BLOCK_BYTES, "ram_size": 2 << 20, "disk_size": 0}
            assert check["figures"] == {"pid": pid, "engines": 1, **sizes} and not checks(cli, "joining")
            assert f"kvoffload serve (pid {pid}): 1 engine, 144.0 KiB of 2.0 MiB" in cli("stats").out

        assert {row["id"]: row["ram_blocks"] for row in cli.json("ls")} == {NS.id: 11, TWO_RANKS.id: 3, HYBRID.id: 4}
        assert "blocks in RAM" in cli("ls").out and "7 of 7, RAM only" in cli("ls", "prefixes", "--sort", "age").out
        salted = {tip((5, 2), cache_salt="acme", lora=SQL): (None, 2, 2, True)}
        assert prefixes(cli, "--salt", "acme") == salted
        assert prefixes(cli, "--namespace", NS.id) == salted | {
            tip((1, 4)): (None, 4, 4, True),
            tip((1, 4), (2, 2)): (tip((1, 4)), 6, 6, True),
            tip((1, 4), (3, 3)): (tip((1, 4)), 7, 7, True),
        }

        assert explained(cli, (1, 4), (2, 5))["tiers"] == {"ram": 24}
        assert explained(cli, (5, 2), flags=("--salt", "acme", "--adapter", "sql"))["tiers"] == {"ram": 8}
        assert "other_adapter" in {it["kind"] for it in explained(cli, (5, 2), flags=("--salt", "acme"))["reasons"]}
        for ns, kind in ((TWO_RANKS, "missing_part"), (HYBRID, "missing_checkpoint")):
            outcome = explained(cli, (1, 4), ns=ns)
            assert (outcome["hit_tokens"], outcome["reasons"][0]["kind"]) == (0, kind)

        by_prompt = ("purge", "--tokens", ids((1, 1)), "--namespace", NS.id)
        plan = cli.json(*by_prompt, "--dry-run")
        assert (plan["ram"], plan["unmatched"]) == ({"blocks": 9, "bytes": 9 * BLOCK_BYTES, "uncounted": []}, [])
        assert service.metric("ram_bytes") == 18 * BLOCK_BYTES
        said = cli(*by_prompt, "--yes").out
        assert "Deleted 9 blocks in RAM, 72.0 KiB" in said and "Nothing stored" not in said and "No stored" not in said
        assert service.metric("ram_bytes") == 9 * BLOCK_BYTES and explained(cli, (1, 4))["hit_tokens"] == 0
        assert "Nothing stored matches" in cli(*by_prompt, "--yes").out

        code = "import sys; from kvoffload.cli.app import build_app\n"
        code += "for it in sys.argv[2:]: build_app()([*it.split(), '--store', sys.argv[1]], standalone_mode=False)\n"
        commands = ["ls prefixes", "explain --tokens 1,2", "purge --salt acme --dry-run"]
        subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules", path, *commands], check=True)

        with monkeypatch.context() as patch:
            patch.setattr(addresses, "version", lambda: "9.9")
            assert "and this command 9.9" in cli("ls", "prefixes").err
            assert "would not join" in checks(cli, "joining")[0]["finding"]

        service.signal(signal.SIGSTOP)
        monkeypatch.setattr(services, "_GREETING_SECONDS", 0.05)
        for command in (("ls", "prefixes"), ("explain", "--tokens", ids((5, 2)))):
            assert f"RAM of kvoffload serve (pid {pid}), which does not answer" in cli(*command).err
        assert checks(cli, "service", code=1)[0]["status"] == "failed"
        said = cli("purge", "--salt", "acme", "--yes").out
        assert "Not counted: the RAM of kvoffload serve" in said and "Nothing stored" not in said
        monkeypatch.setattr(services, "_GREETING_SECONDS", 30)
        service.signal(signal.SIGCONT)
        assert prefixes(cli, "--salt", "acme") == {}

    assert cli.json("stats")["services"] == [] and cli("ls", "prefixes").err == ""


def test_a_service_that_engines_started_because_they_could_not_join(path, cli, monkeypatch):
    with open_store(path) as store:
        for each in (chain((1, 4)), chain((7, 2))):
            save(store, each)
    with NodeService(path, **SMALL), contextlib.ExitStack() as stack:
        with Worker(path, disk_size=0, ttl="1h") as worker:
            pid = worker.service_pid
            wait_for(lambda: worker.try_save(chain((1, 4), (2, 3)), start=2) == 7)
            wait_for(lambda: cli.json("stats")["ram_blocks"] == 5)
            assert {(it["pid"] == pid, it["is_standalone"]) for it in cli.json("stats")["services"]} == {
                (True, False),
                (False, True),
            }
            assert explained(cli, (1, 4), (2, 3))["tiers"] == {"ram": 20, "disk": 8}
            on_disk = {tip((1, 4)): (None, 4, 2, False), tip((7, 2)): (None, 2, 0, False)}
            assert prefixes(cli) == on_disk | {tip((1, 4), (2, 3)): (tip((1, 4)), 7, 5, True)}
            assert [it["status"] for it in checks(cli, "service")] == ["ok", "ok"]
            (joining,) = checks(cli, "joining")
            assert f"(pid {pid}): it keeps blocks for longer than this engine's ttl" in joining["finding"]

            for name, stand_in, why in (
                ("is_same_user", lambda link: False, "admits only its engines' user"),
                ("connect_to", lambda address: None, "is out of reach"),
            ):
                with monkeypatch.context() as patch:
                    patch.setattr(addresses, name, stand_in)
                    done = cli("explain", "--tokens", ids((1, 4), (2, 3)))
                    assert "(16 from disk)" in done.out and f"(pid {pid}), which {why}" in done.err
                    assert checks(cli, "service")[1]["status"] == "warning"
                    assert why in cli.json("purge", "--model", "test", "--dry-run")["ram"]["uncounted"][0]
            assert cli.json("purge", "--model", "test", "--yes")["ram"]["blocks"] == 5
            asking = stack.enter_context(services.running_services(Layout(path)))
            assert asking[1].state()
        wait_for(lambda: not is_running(pid))  # though a command is still connected
