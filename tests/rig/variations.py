"""What a GPU engine does and the CPU platform does not, for `Engine(before=...)`. Each runs in the engine's process."""

import inspect
import types


def any_layout(kernel_block=None):
    """Attend through the logical axes of a page, so that VLLM_KV_CACHE_LAYOUT may choose any physical order."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
    from vllm.v1.kv_cache_interface import KVCacheLayout

    from tests.rig import kernels

    def update(impl, layer, key, value, cache, slots):
        kernels.cpu_attn_reshape_and_cache(key, value, *cache.chunk(2, -1), slots, None, 1.0, 1.0, "auto")

    def forward(impl, layer, query, key, value, cache, batch, output, **unused):
        if batch is not None:
            key_cache, value_cache = cache.chunk(2, -1)
            kernels.cpu_attention_with_kv_cache(
                query=query,
                key_cache=key_cache,
                value_cache=value_cache,
                output=output,
                query_start_loc=batch.query_start_loc,
                seq_lens=batch.seq_lens,
                block_table=batch.block_table,
                scale=impl.scale,
                causal=True,
                sliding_window=impl.sliding_window,
            )
        return output

    CPUAttentionBackendImpl.do_kv_cache_update = update
    CPUAttentionBackendImpl.forward = forward
    CPUAttentionBackend.supported_kv_cache_layouts = classmethod(lambda cls: tuple(KVCacheLayout))
    if kernel_block:
        CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *spec: [kernel_block])


def fp8_on_any_cpu():
    """vLLM's own fp8 kernels need AVX-512, and the rig's do not."""
    from vllm.v1.attention.backends import cpu_attn

    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
    cpu_attn._get_attn_isa = lambda *args, **kwargs: "vec"


FP8 = {"kv_cache_dtype": "fp8", "before": fp8_on_any_cpu}


def _overrule_platform(change):
    from vllm.platforms.cpu import CpuPlatform

    check_config = CpuPlatform.check_and_update_config

    def check_and_change(config):
        check_config(config)
        change(config)

    CpuPlatform.check_and_update_config = staticmethod(check_and_change)


def async_scheduling():
    """The default on a GPU: a step is scheduled before the tokens of the one before are known."""

    def turn_on(config):
        config.scheduler_config.async_scheduling = True

    _overrule_platform(turn_on)


class _GpuCalls:
    """The GPU runner's own wrapper of a connector, driven as that runner does with a drafter and full CUDA graphs."""

    def __init__(self, config, caches):
        from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

        is_before_036 = "kv_cache_config" not in inspect.signature(ActiveKVConnector).parameters
        self._wrapper = ActiveKVConnector(*((config, caches) if is_before_036 else (config, None, caches, None)))
        self._handle_preemptions = getattr(self._wrapper, "handle_preemptions", lambda output: None)
        connector = self._wrapper.kv_connector
        assert self._wrapper._polls and not connector.requires_piecewise_for_cudagraph({})
        connector.wait_for_layer_load = connector.save_kv_layer = lambda *args, **kwargs: None  # a replay skips them

    def __getattr__(self, name):
        return getattr(self._wrapper, name)

    def pre_forward(self, output, *args):
        self._wrapper.poll()
        self._handle_preemptions(output)
        self._wrapper.pre_forward(output, *args)

    def no_forward(self, output):
        self._handle_preemptions(output)
        return self._wrapper.no_forward(output)

    def post_forward(self, finished):
        take_results = self._wrapper.transfer_results_taker()
        output = types.SimpleNamespace(kv_connector_output=self._wrapper.post_forward(finished, defer_finalize=True))
        self._wrapper.finalize_step()
        self._wrapper.poll()
        take_results(output)
        return output.kv_connector_output


def gpu_connector_calls():
    """Loads are polled between steps, saves follow the results, and nothing is called by layer."""
    from vllm.v1.worker.cpu import standalone_model_runner as runner

    usual = runner.get_kv_connector
    runner.get_kv_connector = lambda config, caches: (_GpuCalls if config.kv_transfer_config else usual)(config, caches)


def receive_between_stages():
    """The older runner makes room for an earlier stage's output in its warm-up, which an eager CPU engine skips."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    from tests.rig.environment import has_real_kernels

    load_model = CPUWorker.load_model

    def load_and_make_room(worker, *args, **kwargs):
        load_model(worker, *args, **kwargs)
        runner = worker.model_runner
        make = runner.model.make_empty_intermediate_tensors
        runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)

    if has_real_kernels():
        CPUWorker.load_model = load_and_make_room


def prefix_caching_for_mla():
    def turn_on(config):
        config.cache_config.enable_prefix_caching = config.scheduler_config.enable_chunked_prefill = True

    _overrule_platform(turn_on)


def without_images():
    """Let Llama 4 start with no image processor, which needs torchvision."""
    import sys
    import types

    name = "transformers.models.llama4.image_processing_llama4"
    absent = sys.modules[name] = types.ModuleType(name)
    absent.find_supported_resolutions = absent.get_best_fit = None
    from vllm.model_executor.models import mllama4
    from vllm.multimodal import encoder_budget

    encoder_budget.get_mm_max_toks_per_item = lambda *args, **kwargs: {}
    mllama4.Mllama4DummyInputsBuilder.get_dummy_text = lambda *args: ""


LLAMA4 = {
    "before": without_images,
    "language_model_only": True,
    "kv_cache_memory_bytes": 128 << 20,
    "max_num_batched_tokens": 1024,
}
