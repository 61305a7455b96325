"""Disk tiers behind one shape: `save` a tensor of blocks until written, and `load` it into the caller's tensor.

All use direct I/O and none syncs.
"""

import asyncio
import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

os.environ |= {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "ERROR", "DO_NOT_TRACK": "1"}


class VllmFiles:
    """The C routines of vLLM's filesystem tier, straight to and from the caller's memory.

    The tier gives a request's blocks to one thread. With more `jobs`, it is as if that many requests shared the work.
    """

    def __init__(self, folder: Path, blocks: torch.Tensor, jobs: int = 1) -> None:
        from vllm.v1.kv_offload.tiering.fs import io

        if not io._HAS_FSIO_C:
            raise RuntimeError("this vLLM cannot load its C routines; use scripts/benchmark")
        self._io, self._jobs, self._pool = io, jobs, ThreadPoolExecutor(jobs)
        names = [hashlib.sha256(b"%d" % block).hexdigest() for block in range(len(blocks))]
        self._paths = [f"{folder}/{name[:3]}/{name[3:5]}_g0/{name}.bin" for name in names]

    def save(self, blocks: torch.Tensor) -> None:
        self._run(self._io.batch_store_block, blocks)

    def load(self, out: torch.Tensor) -> None:
        self._run(self._io.batch_load_block, out)

    def close(self) -> None:
        self._pool.shutdown()

    def _run(self, routine, tensor: torch.Tensor) -> None:
        view, size = tensor.view(torch.uint8).numpy().data, tensor[0].nbytes
        shares = [share.tolist() for share in np.array_split(np.arange(len(tensor)), self._jobs)]
        calls = [([self._paths[i] for i in share], view, [i * size for i in share], size) for share in shares]
        list(self._pool.map(lambda arguments: routine(*arguments), calls))


class LmcacheDisk:
    """LMCache's LocalDiskBackend. It moves only its own memory objects, so there is a copy in and a copy out."""

    _cpu = None

    def __init__(self, folder: Path, blocks: torch.Tensor) -> None:
        from lmcache.inprocess.v1.config import LMCacheEngineConfig
        from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
        from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend
        from lmcache.utils import CacheEngineKey
        from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

        from kvoffload.transfer.host import aligned_bytes

        config = LMCacheEngineConfig.from_defaults(
            local_cpu=False, local_disk=str(folder), max_local_disk_size=100.0, extra_config={"use_odirect": True}
        )
        if LmcacheDisk._cpu is None:  # one pool for all rounds, whose pages are already touched
            pool = torch.from_numpy(aligned_bytes(2 * blocks.nbytes)).zero_()
            LmcacheDisk._cpu = LocalCPUBackend(config, dst_device="cpu", memory_allocator=TensorMemoryAllocator(pool))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._disk = LocalDiskBackend(config, self._loop, self._cpu, dst_device="cpu")
        self._keys = [CacheEngineKey("model", 1, 0, block, blocks.dtype) for block in range(len(blocks))]

    def save(self, blocks: torch.Tensor) -> None:
        from lmcache.v1.memory_management import MemoryFormat

        written = threading.Semaphore(0)
        for key, block in zip(self._keys, blocks, strict=True):
            memory = self._cpu.allocate(block.shape, block.dtype, MemoryFormat.KV_2LTD)
            memory.tensor.copy_(block)
            self._disk.submit_put_task(key, memory, on_complete_callback=lambda _: written.release())
            memory.ref_count_down()
        for _ in self._keys:
            written.acquire()

    def load(self, out: torch.Tensor) -> None:
        for block, memory in zip(out, self._disk.batched_get_blocking(self._keys), strict=True):
            block.copy_(memory.tensor)
            memory.ref_count_down()

    def close(self) -> None:
        self._disk.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
