"""A real vLLM on the CPU whose forward pass is a wait of a GPU's length. Scheduler, runner and connector are real.

The model is the tests' tiny one, whose KV is a 64th of Llama-3-8B's. Packs hold as many tokens as that model's do, so
there are as many packs a second as on a GPU.
"""

import time
from pathlib import Path
from typing import Any

from tests.rig import BLOCK, Engine, tiny_model
from tests.vllm_connector.support import worker_connector

STEP_SECONDS, SECONDS_PER_PROMPT_TOKEN = 0.02, 30e-6
PYTHON_SECONDS, TORCH_CALLS = 0.004, 200  # of each step, in which the engine competes for the GIL
TOKEN_BYTES, PACK_TOKENS, BATCH_TOKENS = 2048, 128, 8192
PREFILL_BYTES_PER_SECOND = TOKEN_BYTES / SECONDS_PER_PROMPT_TOKEN
SETTINGS = {"load": "auto", "ram_size": "256MiB", "staging_size": "16MiB"}  # a 64th of 16 GiB, and of the default


def paced_engine(store: Path | None = None, *, pool_tokens: int = 65536, settings: dict | None = None) -> Engine:
    sizes = {"max_model_len": 8192, "max_num_batched_tokens": BATCH_TOKENS}
    engine = Engine(
        tiny_model(),
        store,
        settings=SETTINGS | (settings or {}),
        before=_scale_packs,
        kv_cache_memory_bytes=pool_tokens * TOKEN_BYTES,
        **sizes,
    )
    engine.call(lambda llm: _replace_forward(llm.llm_engine.model_executor.driver_worker.model_runner.model))
    if store:  # as pinning it for a GPU does
        engine.call(lambda llm: _touch(worker_connector().store._runtime.ram.arena))
    return engine


def _touch(arena: Any) -> None:
    if touch := arena.claim_untouched(arena.size):
        touch()


def _scale_packs() -> None:
    from kvoffload.format import header
    from kvoffload.service import write_queue

    header.PACK_BLOCKS = PACK_TOKENS // BLOCK
    write_queue.GROUP_BYTES = write_queue.GROUP_BYTES // header.PACK_BYTES * PACK_TOKENS * TOKEN_BYTES


def _replace_forward(model: Any) -> None:
    import torch

    hidden, scratch = torch.zeros(BATCH_TOKENS, model.config.hidden_size), torch.zeros(1)

    def forward(input_ids: Any, positions: Any, **unused: Any) -> Any:
        began, tokens = time.perf_counter(), positions.shape[-1]
        for _ in range(TORCH_CALLS):
            scratch.zero_()  # which lets go of the GIL, as a kernel's launch does
            until = time.thread_time() + PYTHON_SECONDS / TORCH_CALLS
            while time.thread_time() < until:
                pass
        # Whatever delayed the launches delays the step too.
        late = max(0.0, time.perf_counter() - began - PYTHON_SECONDS)
        time.sleep(max(0.0, began + late + STEP_SECONDS + tokens * SECONDS_PER_PROMPT_TOKEN - time.perf_counter()))
        return hidden[:tokens]

    model.forward = forward
