"""The rules that every command keeps, whoever adds it."""

import json
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import kvoffload as kv
from kvoffload.cli import app
from tests.cli.support import COMMANDS, HOSTILE, all_bytes, hit, ids
from tests.tiers.kit import NS, chain, namespace, open_store, run_cli, save, snapshot

KVOFFLOAD = [sys.executable, "-m", "kvoffload"]
CREATE_A_STORE = {"demo", "import", "serve", "warm"}
SALT = "a-secret-salt"
ODD = namespace(model=HOSTILE, weights="cd", traits={HOSTILE: HOSTILE, "scale": float("inf")})
READING = [
    ["stats"],
    *(["ls", kind] for kind in ("namespaces", "prefixes", "packs", "pins", "tombstones")),
    ["ls", "prefixes", "--sort", "hits", "--salt", SALT],
    ["show", ODD.id[:6]],
    ["show", ODD.id[:6], NS.id[:6]],
    ["show", chain((1, 4), lora=kv.Lora(HOSTILE, "aa")).hashes[-1].hex()],
    ["explain", "--tokens", ids((1, 6))],
    ["explain", "--tokens", ids((1, 6)), "--salt", SALT, "--adapter", HOSTILE.partition("=")[0]],
    ["report", "--output", "report.html"],
    ["config"],
    ["purge", "--salt", SALT, "--dry-run"],
    ["purge", "--namespace", ODD.id, "--dry-run"],
    ["unpin", "--all", "--dry-run"],
    ["gc", "--max-size", "1", "--dry-run"],
    ["verify"],
    ["migrate"],
]


every_command = pytest.mark.parametrize("name", COMMANDS)


def options(name):
    return {flag for parameter in COMMANDS[name].params for flag in parameter.opts}


def required(name, value):
    needed = [parameter for parameter in COMMANDS[name].params if parameter.required]
    return [word for it in needed for word in ([it.opts[0]] if it.opts[0].startswith("-") else []) + [value]]


@pytest.fixture
def filled(path, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_store(path, keep_tokens=True) as store:
        for tags in ({}, {"cache_salt": SALT}, {"lora": kv.Lora(HOSTILE, "aa")}, {"ns": ODD}):
            save(store, chain((1, 4), **tags))
        hit(store, chain((1, 4)))
    cli("pin", "--tokens", ids((1, 2)), "--salt", SALT, "--label", HOSTILE)
    cli("purge", "--adapter", f"other {HOSTILE}", "--salt", SALT, "--yes")
    return path


def test_no_verb_is_left_out_of_these_tests():
    assert {name.split()[0] for name in COMMANDS} == set(app.COMMANDS)


@every_command
def test_help_has_an_example_with_real_options(name, cli):
    done = cli.bare(*name.split(), "--help")
    examples = [line for line in done.out.partition("Example")[2].splitlines() if f"kvoffload {name}" in line]
    assert done.code == 0 and examples
    for example in examples:
        words = shlex.split(
            example.partition(f"kvoffload {name}")[2].partition("|")[0].partition(" -- ")[0].rstrip("\\")
        )
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options(name)


@every_command
def test_json_is_offered_and_an_unknown_option_is_bad_usage(name, cli):
    assert "--json" in options(name)
    done = cli.bare(*name.split(), "--no-such-option")
    assert (done.code, done.out) == (2, "") and "--no-such-option" in done.err


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in CREATE_A_STORE])
@pytest.mark.parametrize("mistake", ["missing", "under a file"])
def test_a_mistyped_path_gets_one_line_and_creates_nothing(name, mistake, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    wrong = tmp_path / ("typo" if mistake == "missing" else "file/typo")
    store = ["--store", wrong] if "--store" in options(name) else []
    done = cli.bare(*name.split(), *required(name, wrong), *store)
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1)
    assert str(wrong) in done.err
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("arguments", READING, ids=lambda arguments: " ".join(arguments[:2])[:16])
def test_reading_changes_nothing_and_shows_names_as_text_and_no_salt(arguments, filled, cli):
    before = snapshot(filled)
    text, as_json = cli(*arguments), cli(*arguments, "--json")
    assert snapshot(filled) == before
    assert text.out and json.loads(as_json.out, parse_constant=pytest.fail)
    for output in (text.out, text.err, as_json.out, as_json.err):
        assert output.replace("\n", "").isprintable()
        assert SALT not in output
    assert SALT.encode() not in all_bytes(filled.parent)


def test_names_survive_json(filled, cli):
    assert HOSTILE in [row["model"] for row in cli.json("ls")]
    assert cli.json("stats")["adapters"][0]["name"] == cli.json("ls", "pins")[0]["label"] == HOSTILE


def test_reading_a_store_whose_index_is_lost_leaves_it_lost(filled, cli):
    (filled / "index" / "data.mdb").unlink()
    before = snapshot(filled)
    assert cli.json("stats")["blocks"] == 16
    assert len(cli.json("ls", "prefixes")) == 4
    assert cli.json("explain", "--tokens", ids((1, 4)))["hit_tokens"] == 16
    assert snapshot(filled) == before


@pytest.mark.slow
def test_no_command_imports_torch_or_numpy_to_look_at_a_store(filled):
    code = """if True:
        import contextlib, json, sys
        from kvoffload.cli.app import build_app
        for arguments in json.loads(sys.argv[1]):
            build_app(arguments[0])([*arguments, "--store", sys.argv[2]], standalone_mode=False)
            assert "torch" not in sys.modules, arguments
            assert "numpy" not in sys.modules or arguments[0] not in ("stats", "ls", "show"), arguments
        build_app()
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, json.dumps(READING), filled], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("arguments", [["stats"], ["report", "-o", "-"]], ids=["short", "long"])
def test_a_closed_pipe_ends_it_quietly(arguments, filled):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*KVOFFLOAD, *arguments, "--store", filled], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_terminal_that_knows_only_ascii_still_gets_an_answer(path):
    with open_store(path) as store:
        save(store, chain((1, 1), ns=namespace(model="mod\u00e8le")))
    done = run_cli("ls", "--store", path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "mod\\xe8le" in done.stdout


@pytest.mark.parametrize("no_color", ["", "1"])
def test_progress_goes_to_a_terminal_and_honours_no_color(no_color, filled):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    command = [*KVOFFLOAD, "ls", "--json", "--store", filled]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        drawn = b""
        with pytest.raises(OSError):  # how a terminal says that its other end has closed
            while chunk := os.read(ours, 4096):
                drawn += chunk
        assert len(json.load(process.stdout)) == 2
    os.close(ours)
    assert b"Reading the index" in drawn
    assert (b"\x1b[38;" in drawn) == (not no_color)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("sta", "stats"), ("purge --salt-", "--salt-file"), ("ls pre", "prefixes"), ("config tt", "ttl")],
)
def test_shell_completion(typed, offered, cli, monkeypatch):
    monkeypatch.setenv("_KVOFFLOAD_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"kvoffload {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert cli.bare().out.split() == [offered]


def test_a_list_of_folders_is_no_store_but_a_comma_in_a_name_is(cli, tmp_path):
    disks = f"{tmp_path}/nvme0,{tmp_path}/nvme1"
    with pytest.raises(kv.InputError, match=r"lists several folders.*and the list as drives"):
        kv.Store(disks)
    assert "lists several folders" in cli.bare("stats", "--store", disks.replace(",", ", ")).err
    assert not list(tmp_path.glob("nvme0*"))
    Path(disks).mkdir(parents=True)  # as an earlier release did
    for folder in (disks, tmp_path / "llama,v2"):
        with open_store(folder) as store:
            assert save(store, chain((1, 3)))
        assert json.loads(cli.bare("stats", "--json", "--store", folder).out)["blocks"] == 3
