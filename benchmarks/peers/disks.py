"""vLLM's filesystem tier, between its RAM tier and the disk. Like ours, it uses direct I/O and does not sync."""

import ctypes
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


class VllmFiles:
    """Calls the tier's C routines. It gives one request to one thread, so more `threads` stand for as many requests."""

    def __init__(self, folder: Path, blocks: int, threads: int) -> None:
        from vllm.v1.kv_offload.tiering.fs import io

        if not io._HAS_FSIO_C:
            raise RuntimeError("this vLLM cannot load its C routines; use scripts/benchmark")
        self._io, self._folder, self._blocks, self._pool = io, folder, blocks, ThreadPoolExecutor(threads)
        self._shares = [share.tolist() for share in np.array_split(np.arange(blocks), threads)]

    def saving(self, prompt: int, slots: list[np.ndarray]):
        for path in self._paths(prompt):  # a tier that has run for a while has all its folders
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return self._running(self._io.batch_store_block, prompt, slots)

    def loading(self, prompt: int, slots: list[np.ndarray]):
        return self._running(self._io.batch_load_block, prompt, slots)

    def delete(self, prompt: int) -> None:
        for path in self._paths(prompt):
            os.unlink(path)

    def close(self) -> None:
        self._pool.shutdown()

    def _paths(self, prompt: int) -> list[str]:
        names = (hashlib.sha256(b"%d %d" % (prompt, block)).hexdigest() for block in range(self._blocks))
        return [f"{self._folder}/{name[:3]}/{name[3:5]}_g0/{name}.bin" for name in names]

    def _running(self, routine, prompt: int, slots: list[np.ndarray]):
        """The routines take one region and offsets into it, so they get a view that spans all the slots."""
        paths, size, addresses = self._paths(prompt), slots[0].nbytes, [slot.ctypes.data for slot in slots]
        base = min(addresses)
        view = memoryview((ctypes.c_char * (max(addresses) + size - base)).from_address(base))
        calls = [
            ([paths[i] for i in share], view, [addresses[i] - base for i in share], size) for share in self._shares
        ]
        return lambda: list(self._pool.map(lambda arguments: routine(*arguments), calls))
