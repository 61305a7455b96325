"""Which files have times that prove them unchanged."""

from pathlib import Path

# On these the kernel sets ctime at every write, and no program can. Images keep what their builder chose, an overlay
# shows the times of a layer that may be one, FUSE and network mounts report what a server says, and tmpfs misses
# writes through a mapping.
_TRUSTED_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs")


def has_true_times(descriptor: int, ctime_ns: int) -> bool:
    """Return whether an open file's ctime is that of its last write, so that other content would have another."""
    # A trusted filesystem may have been built as an image too. Builders write times in whole seconds.
    return bool(ctime_ns % 10**9) and is_on_live_disk(descriptor)


def is_on_live_disk(descriptor: int) -> bool:
    """Return whether an open file is on a trusted filesystem that is neither read-only as a whole nor in a file."""
    try:
        facts = dict(line.split(":", 1) for line in Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines())
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        mount = next(line for line in mounts if line.startswith(f"{int(facts['mnt_id'])} "))
        kind, source, options = mount.partition(" - ")[2].split(" ", 2)
    except (OSError, LookupError, ValueError, StopIteration):
        return False
    return kind in _TRUSTED_FILESYSTEMS and not source.startswith("/dev/loop") and options.split(",")[0] == "rw"
