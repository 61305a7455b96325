"""Runs a command as a container runtime would: in new namespaces, as another user, on a read-only root.

This machine's programs, its Python and the checkout stand in for the image. They are mounted into a new root, which
also lets a user reach a Python that lies in root's home. It needs root, and imports the standard library alone.
"""

import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import sys
from pathlib import Path

NEW_MOUNTS, NEW_IPC, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x20000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 0x1000, 0x4000, 0x40000
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 1, 4, 24, 38
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")

_libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    if getattr(_libc, name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def run(spec, main=None):
    """Run the spec's command, or `main` in its place, as process 1. Exit as that does."""
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    call("unshare", NEW_PIDS)
    if first := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(first, 0)[1]) % 256)
    call("unshare", NEW_MOUNTS | NEW_IPC | NEW_NETWORK)
    with socket.socket() as link:
        fcntl.ioctl(link, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _change_root(spec["root"], spec["mounts"])
    _become(spec["uid"], spec["gid"], spec["groups"])
    os.environ.clear()
    os.environ.update(spec["env"])
    if main:
        sys.argv = spec["command"]
        main()
        os._exit(0)
    os.execvp(spec["command"][0], spec["command"])


def _change_root(root, volumes):
    """Each volume is (path, source, is_read_only), and a source of None is memory."""
    _mount(None, "/", None, _RECURSIVE | _PRIVATE)
    _mount("tmpfs", root, "tmpfs", 0)
    os.umask(0o022)
    code = {os.path.realpath(it) for it in (sys.prefix, sys.base_prefix, Path(__file__).parents[2])}
    image = [(it, it, True) for it in (*_SYSTEM, *code) if os.path.exists(it)] + [(it, it, False) for it in _DEVICES]
    for path, source, is_read_only in sorted([*image, *volumes], key=lambda mount: mount[0]):
        target = Path(root + path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch() if path in _DEVICES else target.mkdir(exist_ok=True)
        _mount(source or "tmpfs", target, "tmpfs", _BIND if source else 0)
        if is_read_only:
            _mount(None, target, None, _REMOUNT | _BIND | _READ_ONLY)
    for path, kind, flags in (("/proc", "proc", 0), ("/sys", "sysfs", _READ_ONLY)):
        os.mkdir(root + path)
        _mount(kind, root + path, kind, flags)
    _mount(None, root, None, _REMOUNT | _BIND | _READ_ONLY)
    os.chroot(root)
    os.chdir("/")


def _mount(source, target, kind, flags):
    names = [it and os.fsencode(it) for it in (source, target, kind)]
    call("mount", *names, ctypes.c_ulong(flags), None)


def _become(uid, gid, groups):
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)
    # A change of user resets both.
    call("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    run(json.loads(sys.argv[1]))
