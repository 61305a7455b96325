"""Model families whose kernels need a GPU, for `Engine(tiny_model(), before=...)`.

The KV layers are described by each family's own classes in vLLM, and the engine plans, schedules and caches them as
ever. In place of the forward pass, each page is filled with a digest of the tokens up to its end, and every page that
the model would read is checked before a token is sampled.
"""

import functools
import importlib.util
import sys
import types
import zlib

import numpy as np

FAMILIES = {}
DRAFT_WINDOW = 96


def _family(function):
    FAMILIES[function.__name__] = function
    return function


def _described(config, where, **fields):
    """The KV layer config that one of vLLM's classes gives, with these fields and without its weights."""
    module, _, name = where.rpartition(".")
    kind = getattr(importlib.import_module(f"vllm.{module}"), name)
    concrete = type(name, (kind,), dict.fromkeys(kind.__abstractmethods__))
    layer = object.__new__(concrete)
    vars(layer).update(cache_config=config.cache_config, **fields)
    return layer.get_kv_cache_config(config)


def _latents(config):
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    spec = MLAAttentionSpec(
        block_size=config.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
    )
    return FullAttentionManager.layer_config(spec)


def _linear_attention(config):
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager
    from vllm.v1.kv_cache_interface import MambaSpec

    spec = MambaSpec(shapes=((3, 64), (16, 16)), dtypes=(torch.float32,) * 2, block_size=config.cache_config.block_size)
    return MambaManager.layer_config(spec, enable_prefix_caching=True)


@_family
def deepseek_v41(config):
    import torch

    window = {"head_dim": 512, "window_size": 128, "dtype": torch.bfloat16, "block_size": 64, "bounded_replay": True}
    compressed = {"head_dim": 512, "compress_ratio": 2, "is_kv_source": True, "kv_cache_dtype": "auto"}
    indexer = {"head_dim": 132, "dtype": torch.uint8, "compress_ratio": 2, "sparse_logits": False}
    package = "models.deepseek_v41"
    return {
        "window": _described(config, "v1.attention.backends.mla.sparse_swa.DeepseekV4SWACache", **window),
        "ring": _described(
            config, f"{package}.compressor.CompressorStateCache", block_size=8, state_dim=1024, dtype=torch.float32
        ),
        "compressed": _described(
            config, f"{package}.attention.DeepseekV4Attention", **compressed, kv_cache_torch_dtype=torch.bfloat16
        ),
        "indexer": _described(config, f"{package}.attention.DeepseekV4IndexerCache", **indexer),
    }


@_family
def glm5_next(config):
    import torch

    # The package would import its vision model, which needs torchvision.
    package = importlib.util.module_from_spec(importlib.util.find_spec("vllm.models.glm5next"))
    sys.modules.setdefault(package.__name__, package)
    module = "models.glm5next.common.attention"
    return {
        "latents": _latents(config),
        "indexer": _described(
            config, f"{module}.Glm5NextIndexerCache", head_dim=132, dtype=torch.uint8, _index_kpool=4
        ),
        "ring": _described(config, f"{module}.Glm5NextTailCache", head_dim=128, _index_kpool=4),
        "state": _linear_attention(config),
    }


@_family
def qwen4_exp(config):
    import torch

    module, fields = "models.qwen4_exp.common.qsa_indexer", {"head_size": 128, "dtype": torch.bfloat16}
    return {
        "state": _linear_attention(config),
        "attention": _latents(config),
        "ring": _described(config, f"{module}.QSARawKeyCache", **fields, compress_ratio=4),
        "indexer": _described(config, f"{module}.QSACompressedKeyCache", **fields, compress_ratio=4),
    }


@_family
def hunyuan_v4_flash(config):
    import torch

    pool = "models.hy_v4_flash.common.indexpool_cache.IndexPoolCache"
    return {
        "latents": _latents(config),
        "indexer": _described(config, pool, head_dim=132, dtype=torch.uint8, ratio=2, tail=False),
        "ring": _described(config, pool, ratio=2, tail=True),
    }


@_family
def dflash(config):
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager, FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec

    spec = AttentionSpec(block_size=config.cache_config.block_size, num_kv_heads=2, head_size=32, dtype=torch.bfloat16)
    return {
        "target": FullAttentionManager.layer_config(spec),
        "drafter": DFlashSlidingWindowManager.layer_config(spec, sliding_window=DRAFT_WINDOW, num_speculative_tokens=7),
    }


def simulate(family):
    return functools.partial(_install, FAMILIES[family])


def _install(family):
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner
    from vllm.v1.worker.cpu_worker import CPUWorker

    def layer_configs(runner):
        return {f"layers.{n}.{name}": layer for n in range(2) for name, layer in family(runner.vllm_config).items()}

    def initialize(runner, cache_config, **unused):
        runner.kv_caches, runner.simulation = [], _Simulation(runner.vllm_config, cache_config)

    Runner.get_kv_cache_layer_configs, Runner.initialize_kv_cache = layer_configs, initialize
    Runner.execute_model = lambda runner, output, *unused: runner.simulation.step(output)
    Runner._init_kv_zero_meta = Runner.shutdown = lambda runner: None
    CPUWorker.get_supported_kv_cache_layouts = lambda worker: ["BLHNC"]
    CPUWorker._should_warm_up_model = lambda worker: False


class _Simulation:
    def __init__(self, config, cache_config):
        import torch
        from vllm.v1.worker.cpu.kv_connector import get_kv_connector
        from vllm.v1.worker.utils import allocate_kv_cache

        self._groups = cache_config.kv_cache_groups
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self._caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout)
        self._connector = get_kv_connector(config, self._caches)

    def step(self, output):
        from vllm.v1.outputs import ModelRunnerOutput

        from tests.rig import engine

        if not output.num_scheduled_tokens:
            return self._connector.no_forward(output)
        scheduler = engine.scheduler_of(engine._llm)
        self._connector.pre_forward(output)
        names = list(output.num_scheduled_tokens)
        sampled = [self._forward(scheduler, name, output.num_scheduled_tokens[name]) for name in names]
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=sampled,
            kv_connector_output=self._connector.post_forward(output.finished_req_ids),
        )

    def _forward(self, scheduler, name, count):
        request = scheduler.requests[name]
        tokens, stop = np.array(request.all_token_ids), request.num_computed_tokens
        start, is_last = stop - count, stop == request.num_tokens
        written_from = max(start, request.replay_start and request.replay_start + scheduler.prefix_replay_tokens)
        for group, table in zip(self._groups, scheduler.kv_cache_manager.get_blocks(name).blocks, strict=True):
            pages = types.SimpleNamespace(group=group, table=table, tokens=tokens)
            size, kind = group.block_size, group.manager_cls.__name__
            if not group.prefix_cacheable:  # whatever it holds, it may be another group's block next
                for block in table:
                    self._fill(group, block, 0xFF)
            elif kind == "MambaManager":
                if start and not start % size:
                    self._check(pages, start // size - 1)
                self._fill(group, table[(stop - 1) // size], _digest(tokens[:stop]))
            else:
                for at in range(written_from // size, stop // size):
                    self._fill(group, table[at], _digest(tokens[: (at + 1) * size]))
                first = max(0, stop - group.sliding_window_reach) if group.sliding_window_reach else 0
                for at in range(first // size, stop // size) if is_last else ():
                    self._check(pages, at)
        return [[_digest(tokens) % 94], []][not is_last]

    def _fill(self, group, block, value):
        for name in () if block.is_null else group.layer_names:
            self._bytes(name, block)[:] = _pattern(name, value, self._bytes(name, block))

    def _check(self, pages, at):
        block, value = pages.table[at], _digest(pages.tokens[: (at + 1) * pages.group.block_size])
        for name in pages.group.layer_names:
            held = self._bytes(name, block)
            assert not block.is_null and held.equal(_pattern(name, value, held)), f"wrong KV in block {at} of {name}"

    def _bytes(self, name, block):
        import torch

        return self._caches[name][block.block_id].view(torch.uint8)


def _digest(tokens):
    return zlib.crc32(tokens.tobytes())


def _pattern(name, value, like):
    import torch

    generator = np.random.default_rng([zlib.crc32(name.encode()), value])
    return torch.from_numpy(generator.integers(0, 64, like.shape, np.uint8))
