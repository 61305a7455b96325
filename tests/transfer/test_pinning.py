import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvoffload.transfer.pinning import pin


@pytest.fixture
def driver(monkeypatch):
    driver = SimpleNamespace(status=0, calls=[])
    driver.cudaHostRegister = lambda address, size, flags: driver.calls.append((address, size)) or driver.status
    driver.cudaHostUnregister = lambda address: driver.calls.append(address) or 0
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch, "ones", lambda *args, **kwargs: driver.calls.append("launch"))
    return driver


def test_a_process_without_torch_does_not_import_it():
    code = "from kvoffload.transfer.pinning import *; pin(np.zeros(9, np.uint8))(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_memory_is_locked_in_place_and_released_once(driver):
    with mmap.mmap(-1, 8192) as arena:  # closing raises if a reference to the array is kept
        array = np.frombuffer(arena, np.uint8)
        address, unpin = array.ctypes.data, pin(array)
        del array
        unpin()
        unpin()
    assert driver.calls == [(address, 8192), address]


def test_a_refusal_is_logged_and_its_error_is_cleared(driver, caplog):
    driver.status = 2
    array = np.zeros(4096, np.uint8)
    pin(array)()
    assert driver.calls == [(array.ctypes.data, 4096), "launch"]
    assert "ram_size" in caplog.text


def test_pages_are_first_touched_on_the_gpus_own_cores(driver, monkeypatch, tmp_path):
    allowed = os.sched_getaffinity(0)
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0" / "local_cpus").write_text(f"00000000,{1 << max(allowed):08x}\n")
    monkeypatch.setattr("kvoffload.transfer.pinning.PCI_DEVICES", tmp_path)
    driver.cudaHostRegister = lambda *_: driver.calls.append(os.sched_getaffinity(0)) or 0
    pin(np.zeros(4096, np.uint8))
    assert (driver.calls, os.sched_getaffinity(0)) == ([{max(allowed)}], allowed)
