"""The model that a scheduler's process loaded: its weights, its adapters, and the config that decides its KV."""

import contextlib
import os
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context, get_observability

from kvoffload.connector.startup import fingerprint_memos
from kvoffload.connector.traits import any_of, as_json, digest_of
from kvoffload.connector.weights import LoadedWeights
from kvoffload.settings import resolve
from kvoffload_sglang import versions
from kvoffload_sglang.identity.adapters import Adapters

# Formats whose loader reads the files that it names and nothing else.
_FILE_FORMATS = ("auto", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
# Flags that bring weights, scales or a config from files that the loader does not name.
_OTHER_FILES = (
    "quantization_param_path",
    "modelopt_checkpoint_restore_path",
    "kt_weight_path",
    "decrypted_config_file",
)
# These groups of SGLang's flags are taken whole, less what is harmless, so that a new flag can only cause a miss.
_GROUPS = ("model", "exec", "parallel", "mm", "lora")
_HARMLESS_FLAGS = any_of("""
    model_path load_format revision download_dir model_checksum json_model_override_args trust_remote_code
    .*startup_weight_load.* weight_loader_.* weight_cache_.* remote_instance_.* custom_weight_loader .*_port
    delete_ckpt_after_loading checkpoint_engine_.* modelexpress_config
    .*cuda_?graph.* .*watermark.* .*return_.* sampling_.* grammar_backend enable_custom_logit_processor
    enable_memory_saver enable_(draft_)?weights_cpu_backup .*flashinfer_autotune.* .*nvtx.* pre_warm_nccl
    expert_distribution_.* .*_explicitly_set eplb_.* torch_compile_max_bs .*_timeout
    mamba_(max_states_per_path|path_state_cap|track_interval) hybrid_cache_checkpoints_level pp_.*_(batch_size|depth)
    dist_.* nnodes node_rank dp_size num_dp_ranks load_balance_method enable_p2p_check
    allow(ed)?_.*media.* media_url_.* mm_.*(worker_num|cache.*|transport) limit_mm_.*
    enable_lora.* max_lora_.* max_.*_loras lora_(paths|target_modules|backend|strict_loading|drain_.*) device_lora_.*
""")
# These may hold credentials, so the namespace has only their digests, as it has of every variable.
_SECRET_FLAGS = ("model_loader_extra_config",)
# Kubernetes sets some of these for a service named sglang. A PER_TOKEN variable chooses a quantization.
_HARMLESS_VARIABLES = any_of("""
    .*_(IP|HOST|ADDR|DIR|PATH|KEY|(?<!PER_)TOKEN|SECS) .*_(PORT|TIMEOUT|INTERVAL)(_.*)? .*_TOKEN_RATIO(_.*)?
    .*_(LOG|LOGGING|TRACE|PROFILE|PROFILER)(?!_TAU)(_.*)? .*MOONCAKE_.* SGLANG_HICACHE_.* HF_HUB_.* DISABLE_OPENAPI_DOC
    .*HEALTH.* SGLANG_(RUN_ID|PLUGINS|DP_RANK|DISTRIBUTED_INIT_METHOD_OVERRIDE|SET_CPU_AFFINITY|CPU_OMP_THREADS_BIND)
    SGLANG_(BUILD_.*|IMAGE_TAG) SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND
""")


class Model(LoadedWeights):
    def __init__(self, scheduler: Any, arguments: Mapping[str, Any]) -> None:
        """Resolve the settings first, so that wrong ones stop the engine before it loads anything."""
        settings = resolve(arguments)
        memo_dir = fingerprint_memos(settings)
        super().__init__(settings.weights_id, memo_dir)
        self.adapters = Adapters(memo_dir)
        self.traits: dict[str, Any] = {}
        self.was_attached = False  # to a linker, after which the tree may hold KV that no linker saw
        self._scheduler = scheduler
        self._is_loading = False

    @property
    def runner(self) -> Any:
        return self._scheduler.tp_worker.model_runner

    def models(self) -> list[Any]:
        return [self.runner.model]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the model's first load. The fingerprint starts when the loader knows its files, and runs beside it."""
        flags = _flags(get_context().config_bag("model")) | _flags(get_context().config_bag("exec"))
        self._is_loading = not self._weights_id
        if self._is_loading and (flags["load_format"] not in _FILE_FORMATS or flags["weight_cache_mode"] != "off"):
            self._refuse("weights_unknown", f"load format {flags['load_format']!r} or a weight cache is in use")
        for name in filter(flags.get, _OTHER_FILES if self._is_loading else ()):
            self._refuse("weights_unknown", f"--{name.replace('_', '-')} names files that are not fingerprinted")
        yield
        self._is_loading = False
        with self._or_refuse("weights_unknown"):
            self.traits = self.describe() | _engine_traits(self.runner)

    def note_files(self, folder: str, files: list[str]) -> None:
        """Start fingerprinting the files that the loader is about to read, for the model or for an adapter."""
        if self.adapters.is_loading:
            self.adapters.note_folder(folder)
        elif self._is_loading:
            self._begin_reading(folder, files)


def _engine_traits(runner: Any) -> dict[str, Any]:
    flags = {name: value for group in _GROUPS for name, value in _flags(get_context().config_bag(group)).items()}
    flags["forward_hooks"] = get_observability().forward_hooks  # which may change any activation
    config = runner.model_config
    return {
        "engine": f"sglang {versions.installed()}",
        "device": _device(runner.device),
        "model": {
            "class": as_json(type(runner.model)),
            "hf_config": as_json(config.hf_config),
            "dtype": str(config.dtype),
            "quantization": as_json(config.quantization),
            "kv_cache_dtype": str(runner.kv_cache_dtype),
        },
        "backend": type(runner.attn_backend).__name__,
        "flags": {
            name: digest_of(value) if name in _SECRET_FLAGS else as_json(value)
            for name, value in flags.items()
            if value is not None and not _HARMLESS_FLAGS.fullmatch(name)
        },
        "variables": {
            name: digest_of(value)
            for name, value in os.environ.items()
            if (name.startswith(("SGLANG_", "SGL_")) or name in vars(type(envs)))
            and not _HARMLESS_VARIABLES.fullmatch(name)
        },
    }


def _flags(bag: Any) -> dict[str, Any]:
    """The values that SGLang resolved for one group of its flags."""
    return dict(bag._fields) | {name: value for inner in bag._subs.values() for name, value in _flags(inner).items()}


def _device(kind: str) -> str:
    """Name the device's kind and generation, since kernels lay out a page to suit the hardware."""
    if kind == "cpu":
        return f"cpu {platform.machine()}"
    capability = getattr(torch.get_device_module(kind), "get_device_capability", lambda: ("",))()
    return f"{'rocm' if torch.version.hip else kind} {capability[0] if isinstance(capability, tuple) else ''}"
