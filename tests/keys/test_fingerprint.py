import mmap
import os
import pwd
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvoffload.connector.files import Reading
from kvoffload.errors import InputError
from kvoffload.keys import file_digests, file_times
from kvoffload.keys.fingerprint import fingerprint, fingerprint_since

WEIGHTS = random.Random(0).randbytes(file_digests.REMEMBER_FROM_BYTES)
IS_ON_LIVE_DISK = file_times.is_on_live_disk
UNSAMPLED = 10_000  # an offset between two of the stamp's samples


@pytest.fixture(autouse=True)
def memos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(file_times, "is_on_live_disk", lambda descriptor: True)  # which a container's /tmp is not
    return tmp_path / "cache" / "kvoffload" / "fingerprints"


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "model", {"config.json": b"{}", "model.safetensors": WEIGHTS})


@pytest.fixture
def reads(monkeypatch):
    """The large files that were read in full."""
    paths, read = [], file_digests._read_digest

    def recording(stamp):
        if stamp.size >= file_digests.REMEMBER_FROM_BYTES:
            paths.append(stamp.path)
        return read(stamp)

    monkeypatch.setattr(file_digests, "_read_digest", recording)
    return paths


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def flip(path, offset=UNSAMPLED):
    """Change one byte in place, and keep the size and the mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([(os.pread(file.fileno(), 1, offset)[0] + 1) % 256]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def of_a_copy(folder):
    with tempfile.TemporaryDirectory() as scratch:
        return fingerprint(shutil.copytree(folder, Path(scratch, "copy")))


def report_ctime(monkeypatch, ctime_ns):
    """Stand in for a filesystem that keeps other times than this one."""
    fstat = os.fstat

    def altered(fd):
        real = fstat(fd)
        kept = {name: getattr(real, name) for name in ("st_dev", "st_ino", "st_size")}
        return SimpleNamespace(**kept, st_mtime_ns=0, st_ctime_ns=ctime_ns(real))

    monkeypatch.setattr(file_digests, "os", SimpleNamespace(**{**vars(os), "fstat": altered}))


def test_golden_vectors(model):
    assert fingerprint(model) == "fa0e74a36ed32426282ca2a6af6927e0ae17b00d6844964bbb3870c1403db128"
    assert (
        fingerprint(model / "model.safetensors") == "959bfdc2b965f5b5d5ac57ca547f455e6665ae7bf13675bd335f0d39505b3f7e"
    )


def test_a_copy_with_papers_beside_it_is_the_same_model(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "größe 2")
    extras = ["README.md", "LICENSE", ".git/HEAD", ".cache/huggingface/x.lock", "tokenizer.json", "assets/logo.png"]
    write(copy, dict.fromkeys(extras, b"extra"))
    os.mkfifo(copy / "pipe")
    (copy / "loop").symlink_to(copy)
    assert fingerprint(str(copy)) == fingerprint(model)
    assert fingerprint((copy / "model.safetensors").rename(copy / "x")) == fingerprint(model / "model.safetensors")


@pytest.mark.parametrize(
    "name", ["config.json", "modeling.py", "weights.unknown", "shards/2.safetensors", "readme.bin"]
)
def test_every_other_file_counts(model, name):
    before = fingerprint(model)
    assert fingerprint(write(model, {name: b"new"})) != before


trees = st.dictionaries(st.sampled_from(["a", "ab", "b", "d/a", "da"]), st.sampled_from([b"", b"a", b"b"]), min_size=1)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(trees, min_size=2, max_size=4))
def test_different_folders_never_hash_alike(contents):
    with tempfile.TemporaryDirectory() as scratch:
        digests = [fingerprint(write(Path(scratch, str(n)), files)) for n, files in enumerate(contents)]
    assert [[a == b for a in digests] for b in digests] == [[a == b for a in contents] for b in contents]


def test_an_unchanged_file_is_read_once(model, reads):
    assert fingerprint(model) == fingerprint(model)
    assert len(reads) == 1


def test_a_rewrite_with_the_same_size_and_mtime_is_noticed(model):
    digests = set()
    for _ in range(5):
        digests.add(fingerprint(model))
        flip(model / "model.safetensors")
    assert len(digests) == 5


def test_a_write_within_the_tick_of_the_last_one_is_noticed(model, monkeypatch):
    second = time.time_ns() // 10**9 * 10**9
    report_ctime(monkeypatch, lambda _: second)

    def sleep(seconds):
        if seconds > 2:  # the last moment at which a write can leave a time in whole seconds as it is
            flip(model / "model.safetensors")

    before = fingerprint_with_clock(monkeypatch, lambda _: None, shutil.copytree(model, model.with_name("before")))
    after = fingerprint_with_clock(monkeypatch, sleep, model)
    assert before != after == fingerprint_with_clock(monkeypatch, lambda _: None, model)


def fingerprint_with_clock(monkeypatch, sleep, folder):
    monkeypatch.setattr(file_digests, "time", SimpleNamespace(time=time.time, time_ns=time.time_ns, sleep=sleep))
    return fingerprint(folder)


def test_other_weights_are_noticed_where_times_are_fixed(model, monkeypatch):
    report_ctime(monkeypatch, lambda _: 0)
    before = fingerprint(model)
    flip(model / "model.safetensors")
    assert fingerprint(model) != before


def test_a_reading_notices_a_rewrite_where_times_are_fixed(model, monkeypatch):
    report_ctime(monkeypatch, lambda _: 0)
    assert Reading(model, model.iterdir(), None).finish() == [of_a_copy(model)]
    reading = Reading(model, model.iterdir(), None)
    flip(model / "model.safetensors")
    with pytest.raises(InputError, match="changed while"):
        reading.finish()


def test_ranks_that_start_together_share_a_read_where_times_are_fixed(model, monkeypatch, reads):
    report_ctime(monkeypatch, lambda _: 0)
    started_at = time.time_ns()
    assert len({fingerprint_since(model, None, started_at) for _ in range(3)}) == len(reads) == 1
    fingerprint_since(model, None, time.time_ns())
    assert len(reads) == 2


def test_a_write_through_a_mapping_that_stays_open_is_noticed(model):
    if subprocess.check_output(["stat", "-f", "-c", "%T", model], text=True).strip() == "tmpfs":
        pytest.skip("tmpfs does not track writes through mappings")
    with (model / "model.safetensors").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[UNSAMPLED] ^= 1
        before = fingerprint(model)
        mapping[UNSAMPLED] ^= 2
        assert fingerprint(model) != before


@pytest.mark.parametrize(
    "change", [lambda model: flip(model / "model.safetensors"), lambda model: write(model, {"2.safetensors": b"2"})]
)
def test_a_change_during_hashing_gives_the_new_digest(model, monkeypatch, change):
    before, read, pending = of_a_copy(model), file_digests._read_digest, [change]

    def read_then_change(stamp):
        digest = read(stamp)
        if stamp.size == len(WEIGHTS) and pending:
            pending.pop()(model)
        return digest

    monkeypatch.setattr(file_digests, "_read_digest", read_then_change)
    assert before != fingerprint(model) == of_a_copy(model)


def test_a_file_that_keeps_changing_is_refused_and_not_remembered(model, monkeypatch, memos):
    read = file_digests._read_digest
    monkeypatch.setattr(file_digests, "_read_digest", lambda stamp: flip(Path(stamp.path)) or read(stamp))
    with pytest.raises(InputError, match="keeps changing"):
        fingerprint(model / "model.safetensors")
    assert not memos.exists()


@pytest.mark.parametrize("damage", [lambda memo: flip(memo, 3), lambda memo: os.truncate(memo, 32), Path.unlink])
def test_a_damaged_memo_is_replaced(model, memos, reads, damage):
    before = fingerprint(model)
    damage(*memos.iterdir())
    assert fingerprint(model) == fingerprint(model) == before
    assert len(reads) == 2


def test_memos_that_others_can_write_are_not_believed(model, memos, reads):
    fingerprint(model)
    memos.chmod(0o777)
    fingerprint(model)
    assert len(reads) == 2


@pytest.mark.slow
def test_processes_remember_at_once(model, memos, reads):
    code = "import sys; from kvoffload.keys.fingerprint import fingerprint; print(fingerprint(sys.argv[1]))"
    children = [subprocess.Popen([sys.executable, "-c", code, model], stdout=subprocess.PIPE) for _ in range(4)]
    assert {child.communicate()[0].decode().strip() for child in children} == {fingerprint(model)}
    assert len(list(memos.iterdir())) == 1
    with open(model / "model.safetensors") as file:
        assert reads == [] or not IS_ON_LIVE_DISK(file.fileno())  # the children see the filesystem as it is


def test_a_given_folder_remembers_for_its_group(model, tmp_path, memos, reads):
    tmp_path.chmod(0o2775)
    assert fingerprint(model, memo_dir=tmp_path / "memos") == fingerprint(model, memo_dir=tmp_path / "memos")
    assert (len(reads), memos.exists()) == (1, False)
    assert (tmp_path / "memos").stat().st_mode & 0o777 == 0o770


def test_an_unwritable_home_remembers_in_the_temporary_folder(model, tmp_path, reads):
    (tmp_path / "cache").touch()  # unlike a mode, this stops root too
    assert fingerprint(model) == fingerprint(model)
    assert len(reads) == 1


def test_a_uid_without_home_or_passwd_entry(model, tmp_path, monkeypatch, reads):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert fingerprint(model) == fingerprint(model)
    assert (len(reads), (tmp_path / "~").exists()) == (1, False)


def test_nowhere_to_remember(model, tmp_path, reads):
    write(tmp_path, {"cache": b"", "tmp": b""})
    assert fingerprint(model, memo_dir=tmp_path / "cache" / "memos") == fingerprint(model)
    assert len(reads) == 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    blobs = {"blobs/c": b"{}", "blobs/aa": WEIGHTS, "blobs/bb": WEIGHTS[::-1], "refs/main": b"aa", "refs/v2": b"bb"}
    repo = write(tmp_path / "hub" / "models--acme--tiny", blobs)
    for commit in ("aa", "bb"):
        (repo / "snapshots" / commit).mkdir(parents=True)
        (repo / "snapshots" / commit / "config.json").symlink_to("../../blobs/c")
        (repo / "snapshots" / commit / "model.safetensors").symlink_to(f"../../blobs/{commit}")
    return repo


def test_a_hub_snapshot_equals_a_plain_copy(hub, model):
    assert fingerprint("acme/tiny") == fingerprint(hub / "snapshots" / "aa") == fingerprint(model)
    assert fingerprint("acme/tiny", revision="v2") == fingerprint("acme/tiny", revision="bb") != fingerprint(model)


def test_a_blob_is_not_known_by_its_name(hub):
    before = fingerprint("acme/tiny")
    flip(hub / "blobs" / "aa")
    assert fingerprint("acme/tiny") != before


def test_bad_input_names_the_cause(hub, tmp_path):
    (hub / "blobs" / "bb").unlink()
    os.mkfifo(tmp_path / "pipe")
    causes = {
        tmp_path / "absent": "no such file or folder",
        "acme/other": "is not downloaded",
        hub / "snapshots" / "bb": "model.safetensors leads nowhere",
        write(tmp_path / "streamed", {"config.json": b"{}", "README.md": b""}): "holds no weights",
        tmp_path / "pipe": "neither a regular file nor a folder",
        "": "needs a path",
        None: "needs a path",
    }
    for source, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            fingerprint(source)


def test_a_checkpoint_is_its_loaded_weights_its_configs_and_its_code(tmp_path):
    from kvoffload.keys.fingerprint import fingerprint_checkpoint

    def digest_with(name, text="x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return fingerprint_checkpoint(tmp_path, ["model.safetensors"], None)

    digest_with("model.safetensors")
    digests = [digest_with("config.json")]
    assert digests == [fingerprint(tmp_path)]
    unread = ("values.yaml", "original/params.json", "original/convert.py", "pytorch_model.bin", "scores.json")
    assert set(map(digest_with, unread)) == set(digests)
    digests.append(digest_with("modeling.py", "from .layers.rope import x; open('table.npy')"))
    read = ("hf_quant_config.json", "layers/rope.py", "table.npy", "mask_embedding.pt", "audio_tokenizer/model.bin")
    digests += [*map(digest_with, read), digest_with("model.safetensors", "y")]
    assert len(set(digests)) == len(digests)
