import base64
import logging
import os
import sys

import pytest

import kvoffload as kv
from kvoffload.tiers.key_file import read_keyring
from tests.tiers import kit
from tests.tiers.encryption.support import IDS, NEW, OLD, key_file, open_with, prompt

A, B = NEW.hex(), OLD.hex()


def written(folder, content, mode=0o600):
    (path := folder / "keys").write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)
    return path


@pytest.mark.parametrize(
    "content",
    [
        f"{A}\n{B}",
        f"\ufeff{A}\r\n{B}\r\n\r\n",
        f"{A}\r{B}\r",
        f"{A}\r\n{B}\r\n".encode("utf-16"),
        f"# since May\n  {A.upper()}\xa0\t# the new one\n\n\ufeff{B}\n{A}\n",
        f"# cl\xe9s\n{A}\n{B}\n".encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert read_keyring(written(tmp_path, content)).ids == (IDS[NEW], IDS[OLD])


def test_a_secret_as_kubernetes_mounts_it(tmp_path):
    (tmp_path / "link").symlink_to(written(tmp_path, A, 0o440))
    assert read_keyring(tmp_path / "link").ids == (IDS[NEW],)


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        ("", 0o600, "holds no key"),
        (f"# {A}\n", 0o600, "holds no key"),
        (f"{A}\n{B[:-1]}\n", 0o600, "line 2 has 63 characters"),
        (f"{A[:-1]}g\n", 0o600, "line 1 has other characters"),
        (f"{A} {B}\n", 0o600, "line 1 has 129 characters"),
        (base64.b64encode(NEW), 0o600, "line 1 has 44 characters"),
        (bytes(range(200, 232)), 0o600, "raw bytes"),
        ("".join(f"{number:064x}\n" for number in range(17)), 0o600, "more than 16 keys"),
        (f"{A}\n" * 2000, 0o600, "larger than 64KiB"),
        (A, 0o644, "readable by every user of this machine: chmod o-rw"),
        (A, 0o602, "writable by every user"),
    ],
)
def test_a_bad_file_is_named_and_not_quoted_and_nothing_is_created(tmp_path, path, content, mode, cause):
    with pytest.raises(kv.InputError, match=f"encryption_key_file: {tmp_path}/keys .*{cause}") as refusal:
        kv.Store(path, encryption_key_file=written(tmp_path, content, mode))
    assert not [key for key in (A, B) if key[:16] in str(refusal.value)]
    assert not path.exists()


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe", 0o600)
    for name, cause in (("missing", "No such file"), ("pipe", "not a regular file"), (".", "Is a directory")):
        with pytest.raises(kv.InputError, match=cause):
            read_keyring(tmp_path / name)


@pytest.mark.parametrize("value", [A, f" 0x{A}\n", f"{A},{B}", base64.b64encode(NEW).decode(), NEW, [A]])
def test_a_key_in_place_of_the_path_is_not_echoed(path, value):
    with pytest.raises(kv.InputError, match="never the key itself") as refusal:
        kv.Store(path, encryption_key_file=value)
    assert A[:16] not in str(refusal.value) and "defg" not in str(refusal.value)


def test_without_cryptography_the_remedy_is_named(tmp_path, path, monkeypatch):
    keys = key_file(tmp_path, NEW)
    monkeypatch.delitem(sys.modules, "kvoffload.format.cipher")
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(kv.InputError, match=r"kvoffload\[encryption\]"):
        kv.Store(path, encryption_key_file=keys)
    with kit.open_store(path) as store:
        assert kit.save(store, prompt(2)) and kit.load(store, prompt(2)) == 2


def test_no_key_reaches_a_log_a_file_or_an_output(tmp_path, path, cli, caplog, monkeypatch):
    monkeypatch.setattr("kvoffload.inspection.disk_speed._MOST_BYTES", 4 << 20)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.DEBUG)
    with open_with(path, OLD, keep_tokens=True) as store:
        assert kit.save(store, prompt(3))
        said = f"{store!r} {store.settings} {store._runtime.disk.keyring!r}"
    refusal = cli.refusal("config", f"encryption_key_file={A}")
    assert "never the key itself" in refusal
    keys = key_file(tmp_path, NEW, OLD)
    cli("config", f"encryption_key_file={keys.name}")
    assert cli.json("config")["encryption_key_file"] == {"value": str(keys), "origin": "file"}
    assert str(keys) in (path / "kvoffload.toml").read_text()
    for command in (["config"], ["stats"], ["doctor"], ["verify"], ["migrate"], ["report"], ["migrate", "rekey"]):
        said += refusal + "".join(str(cli(*command, *form)) for form in ((), ("--json",)))
    assert IDS[NEW] in said
    files = b"".join(data or b"" for name, (_, data) in kit.snapshot(tmp_path).items() if "keys-" not in name.name)
    for key in (OLD, NEW):
        assert key.hex() not in said + caplog.text and key not in files and key.hex().encode() not in files
