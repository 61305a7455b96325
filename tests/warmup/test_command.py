import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.rig.server import free_port
from tests.tiers.kit import run_cli, wait_for
from tests.warmup.support import prose, write_lines

RECORDS = [{"prompt": prose(40, seed)} for seed in range(4)]


def start(*arguments, **options):
    command = [sys.executable, "-m", "kvoffload", "warm", "--json", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def events(output):
    return [json.loads(line) for line in output.splitlines()]


def test_bad_lines_are_named_the_rest_is_warmed_and_the_exit_code_is_1(server, store, tmp_path):
    path = write_lines(tmp_path / "p.jsonl", [RECORDS[0], "{oops", {"prompt": "x" * (17 << 20)}, RECORDS[1]])
    done = run_cli("warm", path, "--server", server.url, "--store", store)
    assert done.returncode == 1 and "4 prompts, 80 tokens: 2 warmed, 0 already cached, 2 failed" in done.stdout
    assert f"{path}:2: it is not JSON" in done.stderr and f"{path}:3: it is longer than" in done.stderr
    done = run_cli("warm", "-", "--server", server.url, "--store", store, "--json", input=path.read_text())
    *problems, summary = (event for event in events(done.stdout) if event["type"] != "progress")
    assert [problem["where"] for problem in problems] == ["stdin:2", "stdin:3"]
    assert summary.items() >= {"type": "summary", "prompts": 4, "tokens": 80, "cached": 2, "failed": 2}.items()


def test_a_dry_run_prints_its_plan_and_imports_no_torch(server, store, tmp_path):
    path = write_lines(tmp_path / "log.jsonl", RECORDS * 2)
    arguments = ["warm", path, "--server", server.url, "--store", store, "--budget", "160KiB", "--dry-run"]
    done = run_cli(*arguments, prefix=["env", "PYTHONPROFILEIMPORTTIME=1"])
    assert done.returncode == 0 and "httpx" in done.stderr and "torch" not in done.stderr
    assert "Would store 160.0 KiB" in done.stdout and f"80.0 KiB  {path}:" in done.stdout and not server.requests


@pytest.mark.slow
@pytest.mark.parametrize(("how", "code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_resumes(server, store, tmp_path, how, code):
    release = threading.Event()
    server.before = lambda body: len(server.requests) == 3 and release.wait(60) and (500, {}, {})
    arguments = [write_lines(tmp_path / "p.jsonl", RECORDS), "--server", server.url, "--store", store]
    with start(*arguments, "--concurrency", 1) as process:
        while json.loads(process.stdout.readline())["warmed"] < 2:
            pass
        wait_for(lambda: len(server.requests) == 3)
        process.send_signal(how)
        rest = events(process.stdout.read())
    release.set()
    assert process.returncode == code and (how == signal.SIGKILL or rest[-1]["stopped"] == "cancelled")
    summary = events(run_cli("warm", *arguments, "--json").stdout)[-1]
    assert (summary["cached"], summary["warmed"], len(server.requests)) == (2, 2, 5)


@pytest.mark.slow
def test_best_effort_exits_with_0_whatever_happens(plain, tmp_path):
    path, release = write_lines(tmp_path / "p.jsonl", RECORDS), threading.Event()
    plain.before = lambda body: release.wait(120)
    cases = {
        "no server": [path, "--server", f"127.0.0.1:{free_port()}"],
        "a server that hangs": [path, "--server", plain.url],
        "input that never ends": ["-", "--server", plain.url],
        "no file": [tmp_path / "absent", "--server", plain.url],
        "a wrong budget": [path, "--server", plain.url, "--budget", "lots"],
    }
    running = {
        name: start(*arguments, "--deadline", "1s", "--best-effort", stdin=subprocess.PIPE)
        for name, arguments in cases.items()
    }
    for name, process in running.items():
        with process:
            summary = events(process.stdout.read())[-1]
        assert process.returncode == 0 and (summary["stopped"] == "deadline" or summary["error"]), name
    release.set()
    assert run_cli("warm", *cases["no server"], "--deadline", "100ms").returncode == 1
    assert run_cli("warm", *cases["no file"]).returncode == 2
