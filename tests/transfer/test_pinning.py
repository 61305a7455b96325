import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from kvoffload.transfer import pinning
from kvoffload.transfer.copier import Copier
from kvoffload.transfer.paged import PagedKV
from kvoffload.transfer.pinning import pin


def test_a_process_without_torch_does_not_import_it():
    code = "from kvoffload.transfer.pinning import *; pin(np.zeros(9, np.uint8))(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_memory_is_locked_in_place_and_released_once(simulate):
    gpu = simulate()
    with mmap.mmap(-1, 8192) as arena:  # closing raises if a reference to the array is kept
        unpin = pin(np.frombuffer(arena, np.uint8))
        assert gpu.counts()["pinned_bytes"] == 8192
        unpin()
        unpin()
    assert not +gpu.counts()


def test_another_thread_pins_on_the_copiers_device_while_the_engine_captures_a_graph(simulate):
    gpu, array = simulate(), np.zeros(4096, np.uint8)
    pinning._gpu = None
    Copier([PagedKV([torch.zeros(2, 64)], 2)], 4096)
    with gpu.capturing(), ThreadPoolExecutor(1) as thread:
        unpin = thread.submit(pin, array).result()
        assert gpu.counts()["pinned_bytes"] == 4096
        thread.submit(unpin).result()
        assert [gpu.counts()[name] for name in ("pinned_bytes", "stray_calls", "refusals")] == [0, 0, 0]
        assert thread.submit(gpu.cudaHostRegister, array.ctypes.data, 4096, 1).result() == 900, "its mode was kept"


def test_a_refusal_is_logged_and_its_error_is_cleared(simulate, monkeypatch, caplog):
    gpu, array, launches = simulate(), np.zeros(4096, np.uint8), []
    monkeypatch.setattr(torch, "ones", lambda *args, **kwargs: launches.append(kwargs))
    pin(array)
    pin(array)()
    assert (launches, gpu.counts()["pinned_bytes"]) == ([{"device": "cuda"}], 4096)
    assert "ram_size" in caplog.text


def test_pages_are_first_touched_on_the_gpus_own_cores(simulate, monkeypatch, tmp_path):
    gpu, allowed, seen = simulate(), os.sched_getaffinity(0), []
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0" / "local_cpus").write_text(f"00000000,{1 << max(allowed):08x}\n")
    monkeypatch.setattr(pinning, "PCI_DEVICES", tmp_path)
    gpu.cudaHostRegister = lambda *_: seen.append(os.sched_getaffinity(0)) or 0
    pin(np.zeros(4096, np.uint8))
    assert (seen, os.sched_getaffinity(0)) == ([{max(allowed)}], allowed)
