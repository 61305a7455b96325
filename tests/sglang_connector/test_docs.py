"""The examples of docs/sglang.md, with this test's model, store and server in place of theirs."""

import json
import shlex
import subprocess

import pytest

from tests.docs.pages import ROOT, examples, run_shell
from tests.sglang_connector.rig import BLOCK, Server
from tests.sglang_connector.support import FULL_HIT, PROMPT, long_set, model, right

pytestmark = pytest.mark.engine

PAGE = "docs/sglang.md"


def test_the_server_and_the_bypass(warm_store):
    places = {"/models/llama-8b": model(), "/var/cache/kv": warm_store, "8GiB": "64MiB"}
    words = shlex.split(examples(PAGE, "sh", places)[0].replace("\\\n", ""))
    folder, switch, *flags = words[words.index("--model-path") + 1 :]
    arguments = {switch: True} | dict(zip(flags[::2], flags[1::2], strict=True))
    with Server(folder, **{flag[2:].replace("-", "_"): value for flag, value in arguments.items()}) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())
        bypass = examples(PAGE, "sh", {"http://localhost:30000": server.url})[1]
        assert json.loads(run_shell(bypass, no_proxy="127.0.0.1"))["usage"]["prompt_tokens"] > BLOCK
        server.await_metric("bypasses_total", 1, reason="request")


@long_set
def test_the_steps_of_the_gpu_check_run_on_the_cpu(tmp_path):
    command = [ROOT / "scripts/gpu-check", "--sglang", "--rehearse", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert "speed-up over HiCache" in done.stdout and "4 passed" in done.stdout
