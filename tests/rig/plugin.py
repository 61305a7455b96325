"""The test-only vLLM plugin, found through `site/`, which lets the official wheel generate without a GPU."""

import importlib.util
import os
import sys
import types

from tests.rig.environment import ON_GPU, has_real_kernels


def register():
    from vllm.model_executor.models import registry

    # vLLM inspects a model class in a new interpreter so as not to initialise CUDA, which costs a second import.
    registry._run_in_subprocess = lambda inspect: inspect()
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
