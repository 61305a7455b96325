"""The test-only vLLM plugin, found through `site/`, which lets the official wheel generate without a GPU."""

import importlib.util
import inspect
import os
import sys
import types

from tests.rig.environment import ON_GPU, has_real_kernels


def register():
    import torch
    from vllm.model_executor.models import registry

    # vLLM inspects a model class in a new interpreter so as not to initialise CUDA, which costs a second import.
    registry._run_in_subprocess = lambda function: function()
    if not hasattr(torch.accelerator, "empty_host_cache"):  # which vLLM calls at its end, and torch 2.11 lacks
        torch.accelerator.empty_host_cache = lambda: None
    if not ON_GPU:
        _fit_to_the_cpu()


def _fit_to_the_cpu():
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    # The CPU platform insists on spawn for the sake of OpenMP. With one thread, fork (the GPU default) is safe.
    check_config = CpuPlatform.check_and_update_config

    def check_config_and_keep_forking(config):
        check_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        if config.model_config and config.model_config.is_hybrid:
            _fit_hybrids()

    CpuPlatform.check_and_update_config = staticmethod(check_config_and_keep_forking)

    if importlib.util.find_spec("torchvision") is None:
        # vLLM's LLaVA imports a helper for Pixtral, which it does not call, from a module that needs torchvision.
        name = "transformers.models.pixtral.image_processing_pixtral"
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name]._num_image_tokens = None

    if not has_real_kernels():
        from tests.rig import kernels

        # Anything but x86 gets vLLM's own Triton-free model runner.
        CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
        kernels.install()


def _fit_hybrids():
    """As on a GPU, a prefill hands out the state from the middle of a step, in releases whose CPU scan can."""
    import torch
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.ops.cpu import mamba_ssm

    from tests.rig import state_kernels

    if not has_real_kernels():
        torch.cpu._is_avx512_bf16_supported = lambda: False  # or vLLM takes kernels with packed weights
    if "chunk_states" in inspect.signature(mamba_ssm.ops.mamba_chunk_scan_fwd_cpu).parameters:
        from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter

        MambaPrefillCheckpointExporter.export = state_kernels.export_checkpoints
    elif hasattr(MambaMixer2, "get_cache_checkpoint_alignment"):
        MambaMixer2.get_cache_checkpoint_alignment = lambda mixer: None
    elif "get_kv_cache_spec" in vars(MambaMixer2):
        del MambaMixer2.get_kv_cache_spec
