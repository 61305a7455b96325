"""Writes what a real engine computed as vLLM's filesystem tier would.

That tier cannot run inside a CPU engine, so its parts are driven here: the connector's config and registration of the
KV tensors, the host region's rows, and `FileSystemTierManager` with its `FileMapper`. Only the GPU copy is ours.
"""

import copy
import tempfile
import threading
from types import SimpleNamespace

import numpy as np

from tests.rig.engine import generate, scheduler_of


def write_old_tier(llm, root, prompts, blocks_per_file=1, names=None):
    """For `Engine.call`. `names` gives block hashes to use in place of the engine's, by the prompt's position."""
    scheduler, requests = scheduler_of(llm), []
    add_request = scheduler.add_request
    scheduler.add_request = lambda request: (requests.append(request), add_request(request))[1]
    answers = [generate(llm, [prompt], 8)[0] for prompt in prompts]
    scheduler.add_request = add_request

    config = _offloading_config(llm, scheduler.kv_cache_config, blocks_per_file)
    pool, files = scheduler.kv_cache_manager.block_pool, {}
    for number, request in enumerate(requests):
        hashes = request.block_hashes[: request.num_prompt_tokens // config.cache.tokens_per_hash]
        for stop in range(blocks_per_file, len(hashes) + 1, blocks_per_file):
            for group in range(len(config.groups)):
                blocks = [pool.get_cached_block(name, [group]) for name in hashes[stop - blocks_per_file : stop]]
                if all(blocks):
                    name = (names or {}).get(number, hashes)[stop - 1]
                    files.setdefault((name, group), [block.block_id for (block,) in blocks])
    _write(root, config, files, llm.collective_rpc(_pages, args=(list(files.values()),)))
    return answers


def _offloading_config(llm, kv_cache_config, blocks_per_file):
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config

    vllm_config = copy.copy(llm.llm_engine.vllm_config)
    extra = {"blocks_per_chunk": blocks_per_file}
    vllm_config.kv_transfer_config = SimpleNamespace(engine_id="old", kv_connector_extra_config=extra)
    return build_offloading_config(vllm_config, kv_cache_config)


def _pages(worker, block_ids):
    """For each tensor that the offloading connector registers, the pages of each file."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker

    layers, registered = worker.vllm_config.compilation_config.static_forward_context, []
    connector = SimpleNamespace(
        vllm_config=worker.vllm_config,
        kv_cache_config=worker.model_runner.kv_cache_config,
        _init_worker=registered.append,
    )
    caches = {name: layer.kv_cache for name, layer in layers.items() if hasattr(layer, "kv_cache")}
    OffloadingConnectorWorker.register_kv_caches(connector, caches)
    return [np.stack([entry.tensor[ids].numpy().ravel() for ids in block_ids]) for entry in registered[0].tensors]


def _write(root, config, files, pages_by_rank):
    import torch
    from vllm.utils.math_utils import round_up
    from vllm.v1.kv_offload.base import ReqContext, make_offload_key
    from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
    from vllm.v1.kv_offload.tiering import base, manager
    from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager

    slot = config.worker_kv_bytes_per_block * config.cache.blocks_per_chunk
    row = round_up(slot * len(pages_by_rank), SharedOffloadRegion.BLOCK_SIZE_ALIGNMENT)
    with tempfile.TemporaryDirectory() as folder:
        for rank, pages in enumerate(pages_by_rank):
            region = SharedOffloadRegion("old", len(files), rank, row, slot, mmap_path=f"{folder}/rows", populate=False)
            for tensor in pages:
                region.create_next_worker_view(tensor.shape[1]).copy_(torch.from_numpy(tensor))
        spec = SimpleNamespace(config=config, blocks_per_chunk=config.cache.blocks_per_chunk)
        keys, rows = [make_offload_key(name, group) for name, group in files], region.create_kv_memoryview()
        if hasattr(base, "ParentContext"):  # from 0.36
            rows = base.ParentContext(threading.Lock(), rows)
            job = manager.TieringTransferJob(0, ReqContext("old"), keys, False, chunk_ids=np.arange(len(keys)))
        else:
            job = base.TransferJob(0, keys, np.arange(len(keys)), False, ReqContext("old"))
        tier = FileSystemTierManager(spec, rows, "fs", str(root), 1, 1)
        tier.submit_store(job)
        tier.drain_jobs()
        assert [job.success for job in tier.get_finished_jobs()] == [True]
        tier.shutdown()
