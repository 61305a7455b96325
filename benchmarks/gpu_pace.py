"""Llama-3-8B on the simulated GPU, for benchmarks. Scheduler, runner, connector and copy path are the real ones.

The model has the 32 layers and the blocks of 16 tokens, so there are as many pieces, blocks and packs as on a GPU. Its
KV is a 64th as wide: each byte costs the device 64 times its time, and sizes in the copy path are cut to match.
Any number of these engines can run at once, each on a device of its own, and `Engine.kill` ends one as a crash would.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

from tests.rig import Engine
from tests.rig.forks import scratch
from tests.rig.once import once
from tests.rig.service import SETUP
from tests.simulated_gpu.device import Traits
from tests.simulated_gpu.engine import SECONDS_PER_TOKEN, peer_config, simulated_engine

SCALE, BLOCK, TOKEN_BYTES, PACK_TOKENS = 64, 16, 2048, 128
BATCH_TOKENS, POOL_TOKENS, LONGEST_TOKENS = 8192, 65536, 16384
PREFILL_BYTES_PER_SECOND = TOKEN_BYTES / SECONDS_PER_TOKEN
RAM_BYTES = 2 * POOL_TOKENS * TOKEN_BYTES  # a 64th of 16 GiB
SETTINGS = {"load": "auto", "weights_id": "random", "ram_size": RAM_BYTES, "staging_size": "16MiB"}
SERVICE_ENVIRONMENT = {SETUP: "benchmarks.gpu_pace.scale_the_store"}
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 320,
    "max_position_embeddings": LONGEST_TOKENS,
}


def paced_engine(store: Path | None = None, *, settings: dict | None = None, **arguments: Any) -> Engine:
    """An engine with kvoffload on `store`, or in RAM alone if `disk_size` is 0, or else with no connector.

    `pool_tokens` is the size of its own cache. Other arguments go to `Engine`.
    """
    pool_bytes = arguments.pop("pool_tokens", POOL_TOKENS) * TOKEN_BYTES
    sizes = {"block_size": BLOCK, "max_model_len": LONGEST_TOKENS, "max_num_batched_tokens": BATCH_TOKENS}
    model = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16", "model_impl": "vllm"}
    return simulated_engine(
        _model(),
        store,
        settings=SETTINGS | (settings or {}),
        traits=Traits(scale=SCALE),
        computes=False,
        before=_scale_down,
        **model | sizes | {"kv_cache_memory_bytes": pool_bytes, "max_num_seqs": 64} | arguments,
    )


def paced_peer(ram_size: int = RAM_BYTES, extra: dict | None = None, **arguments: Any) -> Engine:
    """The same engine with vLLM's own offloading, and these additions to its config."""
    return paced_engine(kv_transfer_config=peer_config(ram_size, **extra or {}), **arguments)


@once
def _model() -> Path:
    (folder := scratch() / "paced-llama").mkdir()
    (folder / "config.json").write_text(json.dumps(_MODEL))
    return folder


def scale_the_store() -> None:
    """Cut the store's sizes in bytes, in an engine or a service, so that it has as many packs and segments."""
    from kvoffload.format import header
    from kvoffload.service import saves, write_behind, write_queue
    from kvoffload.service.server import saves as slots
    from kvoffload.tiers.ram import arena
    from kvoffload.transfer import host

    header.PACK_BLOCKS = PACK_TOKENS // BLOCK
    for module in (arena, slots, write_behind):
        module.PACK_BYTES //= SCALE
    write_queue.GROUP_BYTES = saves.GROUP_BYTES = write_queue.GROUP_BYTES // SCALE
    saves._KEPT_FOR_LOADS //= SCALE
    arena._USUAL_SEGMENT_BYTES //= SCALE
    host._LARGE_BLOCK_BYTES //= SCALE


def _scale_down() -> None:
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    from kvoffload.transfer import copier, on_device

    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *spec: [BLOCK])
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda cls: [_MODEL["hidden_size"]])
    os.environ |= SERVICE_ENVIRONMENT
    scale_the_store()
    on_device.DIRECT_BYTES //= SCALE
    on_device.STAGING_BYTES //= SCALE
    copier.Copier.__init__ = functools.partialmethod(copier.Copier.__init__, staging_bytes=on_device.STAGING_BYTES)
