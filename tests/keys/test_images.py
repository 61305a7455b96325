"""Two versions of a model that differ in one byte, on real filesystems whose times do not tell them apart."""

import contextlib
import mmap
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from kvoffload.connector.files import Reading
from kvoffload.errors import InputError
from kvoffload.keys import file_digests
from kvoffload.keys.file_times import is_on_live_disk
from kvoffload.keys.fingerprint import fingerprint

WEIGHTS = random.Random(0).randbytes(file_digests.REMEMBER_FROM_BYTES)
UNSAMPLED = 10_000  # an offset between two of the stamp's samples
FIXED_NS = 10**18 + 5  # not whole seconds, which alone would give an image away
BUILDERS = {
    "squashfs": "mksquashfs {folder} {image} -all-time 0 -mkfs-time 0 -quiet -no-progress",
    "erofs": "mkfs.erofs --quiet --preserve-mtime {image} {folder}",
    "ext4": "mkfs.ext4 -q -O ^has_journal -d {folder} {image} 4M",
}


@pytest.fixture(autouse=True)
def memos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def build(kind, folder, byte):
    """Return an image of the model with this byte in its weights, and the model's fingerprint."""
    command = BUILDERS[kind].format(folder=folder, image=(image := folder.with_suffix(".img"))).split()
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    folder.mkdir()
    (folder / "model.bin").write_bytes(WEIGHTS[:UNSAMPLED] + byte + WEIGHTS[UNSAMPLED + 1 :])
    os.utime(folder / "model.bin", ns=(FIXED_NS, FIXED_NS))
    subprocess.run(command, check=True, capture_output=True)
    if kind == "ext4":
        fix_ctime = ["debugfs", "-w", "-f", "-", image]
        subprocess.run(fix_ctime, input=b"sif model.bin ctime @1\nsif model.bin ctime_extra 20\n", check=True)
    return image, fingerprint(folder)


@contextlib.contextmanager
def mounted(point, *arguments):
    point.mkdir(exist_ok=True)
    if subprocess.run(["mount", *arguments, point]).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


@pytest.mark.parametrize("is_layer", [False, True], ids=["mounted", "under an overlay"])
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_new_image_at_the_same_path_has_its_own_fingerprint(tmp_path, kind, is_layer):
    (tmp_path / "empty").mkdir()
    for name in ("a", "b"):
        image, right = build(kind, tmp_path / name, name.encode())
        with contextlib.ExitStack() as mounts:
            model = mounts.enter_context(mounted(tmp_path / "image", "-o", "loop", image))
            if is_layer:
                layers = f"lowerdir={model}:{tmp_path / 'empty'}"
                model = mounts.enter_context(mounted(tmp_path / "model", "-t", "overlay", "-o", layers, "overlay"))
            assert fingerprint(model) == Reading(model, model.glob("*.bin"), None).finish()[0] == right


def test_an_image_that_is_swapped_during_a_load_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("kvoffload.connector.files._READ_AGAIN_BYTES", 0)  # as for a large model
    (old, _), (new, _) = (build("squashfs", tmp_path / name, name.encode()) for name in ("a", "b"))
    with mounted(tmp_path / "model", "-o", "loop", old) as model:
        reading = Reading(model, model.iterdir(), None)
        reading._digests.result()
    with mounted(model, "-o", "loop", new), pytest.raises(InputError, match="changed while"):
        reading.finish()


def test_a_write_through_a_mapping_on_tmpfs_is_noticed():
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        Path(file.name).write_bytes(WEIGHTS)
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[UNSAMPLED] ^= 1
            before = fingerprint(file.name)
            mapping[UNSAMPLED] ^= 2
            assert fingerprint(file.name) != before


def test_a_local_disk_is_trusted_through_a_read_only_bind_mount(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/file").touch()
    listed = subprocess.check_output(["findmnt", "-no", "FSTYPE,SOURCE", "-T", tmp_path], text=True).split()
    if listed[0] not in ("ext4", "xfs") or "loop" in listed[1]:
        pytest.skip("needs a temporary folder on a local disk")
    with mounted(tmp_path / "bound", "-o", "bind,ro", tmp_path / "disk") as bound, open(bound / "file") as file:
        assert is_on_live_disk(file.fileno())
