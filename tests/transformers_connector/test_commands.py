import json
import os
import site
import subprocess
import sys
import venv
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvoffload import InputError, fingerprint
from kvoffload.cli.app import build_app
from kvoffload_transformers import demo
from tests.rig.models import _tokenizer
from tests.transformers_connector.tiny import make_model

CHECKOUT = Path(__file__).parents[2]
PROMPT = "The key is in the blue drawer. " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model().save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(monkeypatch):
    """Runs a command, and the demo's jobs, in this process."""

    def here(job):
        events = []
        demo._answer(job, events.append)
        return events

    entry = EntryPoint("transformers", "kvoffload_transformers.demo:run", "kvoffload.demo")
    monkeypatch.setattr("kvoffload.cli.demo.entry_points", lambda group: EntryPoints([entry]))
    monkeypatch.setattr(demo, "_in_new_process", here)
    return lambda verb, *arguments: CliRunner().invoke(build_app(verb), [verb, *arguments], catch_exceptions=False)


@pytest.mark.slow
def test_the_wheel_runs_the_demo_outside_the_checkout(folder, tmp_path):
    def call(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    venv.create(tmp_path / "venv", with_pip=True, symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    # Our dependencies come from here. The checkout does not, since the .pth files of such a folder are not read.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = call(python, "-c", "import kvoffload as a, kvoffload_transformers as b; print(a.__file__, b.__file__)")
    assert where.count(str(packages)) == 2

    result = json.loads(call(python.with_name("kvoffload"), "demo", "--model", folder, "--prompt", PROMPT, "--json"))
    first, restart, salted = (result["runs"][name] for name in ("first", "restart", "salted"))
    assert [first["cached_tokens"], restart["cached_tokens"], salted["cached_tokens"]] == [0, 96, 0]
    assert result["tokens_equal"] and first["token_ids"] == restart["token_ids"] and len(first["token_ids"]) == 24
    assert first["pid"] != restart["pid"]


def test_the_demo_tells_what_it_saw_also_in_a_used_store(run, folder, tmp_path):
    for first_hit in ("0", "96"):
        result = run("demo", "--model", folder, "--prompt", PROMPT, "--store", str(tmp_path / "store"))
        rows = [line.split()[-3] for line in result.stdout.splitlines() if line.endswith(" s")]
        assert (result.exit_code, rows) == (0, [first_hit, "96", "0"])
        assert "are equal" in result.stdout and "salted request missed" in result.stdout


def test_the_demo_fails_when_the_cache_does(run, folder, monkeypatch):
    monkeypatch.setattr("kvoffload.tiers.disk.tier.build_pack", lambda *args: 1 / 0)
    result = run("demo", "--model", folder, "--prompt", PROMPT)
    assert result.exit_code == 1 and "found nothing on disk" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_is_the_prompt(run, folder, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text(PROMPT + "é", encoding)
    result = run(
        "demo", "--model", folder, "--prompt-file", str(tmp_path / "prompt.txt"), "--max-new-tokens=1", "--json"
    )
    expected = _tokenizer().apply_chat_template([{"role": "user", "content": PROMPT + "é"}], add_generation_prompt=True)
    assert json.loads(result.stdout)["runs"]["first"]["prompt_tokens"] == len(expected["input_ids"])


def test_bad_input_to_the_demo_names_the_cause(run, folder, tmp_path):
    (tmp_path / "binary").write_bytes(b"caf\xe9")
    for arguments, cause in [
        (["--prompt", " "], "is empty"),
        (["--prompt", "x" * 9000], "give a shorter prompt"),
        (["--prompt", "x", "--prompt-file", "x"], "not both"),
        (["--prompt-file", str(tmp_path / "absent")], "No such file"),
        (["--prompt-file", str(tmp_path / "binary")], "not valid UTF-8"),
        (["--store", str(tmp_path / "binary")], "is a file"),
    ]:
        with pytest.raises(InputError, match=cause):
            run("demo", "--model", folder, *arguments)
    with pytest.raises(InputError, match="no such folder"):
        run("demo", "--model", str(tmp_path / "absent"))


def test_the_fingerprint_command(run, folder):
    assert run("fingerprint", folder).stdout == f"{fingerprint(folder)}\n"
    assert json.loads(run("fingerprint", folder, "--json").stdout) == {"fingerprint": fingerprint(folder)}
