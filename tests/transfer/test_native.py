"""The C routines beside numpy and xxhash. `test_paged.py` has them move pages."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import xxhash

from kvoffload import native
from tests.rig.environment import ROOT
from tests.transfer.support import noise

STREAMED = 1 << 20
SAVE_AND_EXAMINE = """
import pathlib, numpy, kvoffload as kv
from kvoffload.inspection import doctor
namespace = kv.Namespace(model="m", weights="00", block_tokens=1, block_shape=(8,), dtype="uint8")
with kv.Store("store", min_free=0) as store:
    store.save(namespace.chain([1]), numpy.ones((1, 8), "uint8"))
doctor._engines = doctor._speed = lambda *_: ()  # which take seconds
print(*(check.status for check in doctor.examine(pathlib.Path("store"), None) if check.name == "c_routines"))
"""


@pytest.mark.skipif(not (os.environ.get("CI") or shutil.which("cc")), reason="no C compiler")
def test_the_install_built_them_and_xxhash_lends_its_function():
    assert native.is_built() and native._xxh3


@pytest.mark.parametrize("size", [0, 1, STREAMED - 1, STREAMED, STREAMED + 77])
@pytest.mark.parametrize(("target_offset", "source_offset"), [(0, 0), (1, 0), (63, 5), (64, 33)])
def test_a_copy_changes_its_target_and_nothing_around_it(routines, size, target_offset, source_offset):
    actual, source = noise(size + 200).numpy(), noise(size + 200, seed=1).numpy()[source_offset:][:size]
    expected = actual.copy()
    expected[target_offset:][:size] = source
    native.copy(actual[target_offset:][:size], source)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    "sides",
    [
        lambda data: (data[::2], data[1::2]),
        lambda data: (data[9:], data[:-9]),
        lambda data: (data.reshape(4, -1), data[:STREAMED].copy()),
        lambda data: (data.view("<u2"), data.view(">u2").copy()),
    ],
    ids=["strided", "overlapping", "broadcast", "byte order"],
)
def test_copies_that_are_not_bytes_in_a_row_are_numpys(sides):
    actual, expected = noise(4 * STREAMED).numpy(), noise(4 * STREAMED).numpy()
    native.copy(*sides(actual))
    np.copyto(*sides(expected))
    assert np.array_equal(actual, expected)


def test_a_read_only_target_is_refused():
    with pytest.raises(ValueError, match="read-only"):
        native.copy(np.frombuffer(bytes(4), np.uint8), np.ones(4, np.uint8))


@pytest.mark.parametrize("block_bytes", [1, 16, 240, 241, 1 << 16, (1 << 16) + 1, STREAMED + 1])
@pytest.mark.parametrize("step", [1, 2])
def test_checksums_are_xxhashs(routines, block_bytes, step):
    blocks, seeds = noise(3 * block_bytes * step).numpy()[::step].reshape(3, -1), [0, 7, 2**64 - 1]
    expected = [xxhash.xxh3_64_digest(block.tobytes(), seed) for block, seed in zip(blocks, seeds, strict=True)]
    assert native.hash_blocks(blocks, seeds) == b"".join(expected)
    assert native.hash_blocks(blocks[:0], []) == b""
    with pytest.raises(ValueError, match="3 blocks cannot have 2 seeds"):
        native.hash_blocks(blocks, seeds[:2])


@pytest.mark.parametrize("compiler", ["cc", "false", "no-such-compiler"])
def test_a_wheel_has_them_if_they_compile_and_is_pure_otherwise(tmp_path, compiler):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": compiler}, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    compiles = compiler == "cc" and bool(shutil.which("cc"))
    assert wheel.name.endswith("-any.whl") != compiles

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    checked = run(ROOT / "deploy/check_wheel.py")
    assert (checked.returncode == 0, str(tmp_path) in checked.stdout) == (compiles, compiles), checked
    if compiler == "false":
        (tmp_path / "store").mkdir()
        logged = run("-c", SAVE_AND_EXAMINE)
        assert logged.stderr.count("without its C routines, since it was installed without a compiler") == 1
        assert logged.stdout == "warning\n"
