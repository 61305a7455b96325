import functools
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.rig import random_tokens, tiny_model, wait_until
from tests.rig.forks import scratch
from tests.rig.once import once
from tests.sglang_connector.rig import BLOCK, Server
from tests.tiers.kit import entries

PROMPT = random_tokens(20 * BLOCK + 5)
FULL_HIT = 20 * BLOCK
NO_RAM = {"ram_size": 0, "compression": "off"}
LORA = {"enable_lora": True, "lora_backend": "torch_native", "max_lora_rank": 8}

long_set = pytest.mark.long


@once
def model(kind="llama", seed=0):
    """One of the rig's tiny models, with what SGLang expects of its config."""
    if kind not in ("mla", "mamba", "gemma3"):
        return tiny_model(kind, seed)
    folder = shutil.copytree(tiny_model(kind, seed), scratch() / f"sglang-{kind}-{seed}")
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096, "rope_theta": 10000.0}
    changes = {"mla": {"rope_parameters": yarn, "moe_layer_freq": 1}, "mamba": {"mamba_chunk_size": 64}}
    config = json.loads((folder / "config.json").read_text()) | changes.get(kind, {})
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "gemma3":  # SGLang ties its head to its embeddings, which would then predict the last token for sure
        weights = load_file(folder / "model.safetensors")
        weights["model.embed_tokens.weight"] *= 0.25
        save_file(weights, folder / "model.safetensors")
    return folder


def generating(tokens, count):
    return {"input_ids": tokens, "sampling_params": {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}}


def computed(server, tokens, *args, **kwargs):
    """What a server answers with neither its own cache nor ours."""
    cached, output = server.from_store(tokens, *args, params={"kvoffload": "off"}, **kwargs)
    assert cached == 0 and min(output.logprobs) < -0.1  # a model that is sure would hide wrong KV
    server.flush()
    return output


@functools.cache
def right():
    """What an engine with no linker answers PROMPT with."""
    with Server(model()) as server:
        return server.ask(PROMPT).output


def await_blocks(store, blocks):
    """Until the disk holds so many, each part counted."""
    wait_until(lambda: (store / "index").exists() and sum(entry.blocks for entry in entries(store)) >= blocks, 20)


def faults(switch):
    """A prelude after which writing a word of `tests/sglang_connector/faults.py` to this file causes that fault."""
    switch.write_text("")
    return f"import os; os.environ['RIG_FAULT_SWITCH'] = {str(switch)!r}"
