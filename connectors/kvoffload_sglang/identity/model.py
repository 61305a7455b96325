"""The model that a scheduler's process loaded: its weights, its adapters, and the config that decides its KV."""

import contextlib
import inspect
import os
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context, get_observability, get_parallel

from kvoffload.connector.functions import digest_code, digest_data
from kvoffload.connector.model_code import module_of
from kvoffload.connector.refusals import Refusal
from kvoffload.connector.rope import is_rescaled_table
from kvoffload.connector.startup import fingerprint_memos
from kvoffload.connector.traits import any_of, as_json, digest_of
from kvoffload.connector.weights import LoadedWeights
from kvoffload.keys.media import hash_media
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
# After any other message to the scheduler, the model is digested again. Adapters have fingerprints of their own.
_HARMLESS_MESSAGES = any_of("""
    (Batch)?Tokenized(Generate|Embedding)ReqInput AbortReq (Open|Close)SessionReqInput ReleaseUocrDocReqInput
    GetInternalStateReq GetHiCacheL3LayoutReq ListExternalCorporaReqInput ConfigureLoggingReq ShutdownReq
    (Load|Unload)LoRAAdapter(FromTensors)?ReqInput
""")
_WRITES = any_of("UpdateWeights?From.* .*WeightUpdateReqInput")
_ENGINE_PACKAGES = ("sglang", "transformers")


class Model(LoadedWeights):
    def __init__(self, scheduler: Any, arguments: Mapping[str, Any]) -> None:
        """Resolve the settings first, so that wrong ones stop the engine before it loads anything."""
        settings = resolve(arguments)
        memo_dir = fingerprint_memos(settings)
        super().__init__(settings.weights_id, memo_dir)
        self.adapters = Adapters(memo_dir)
        self.traits: dict[str, Any] = {}
        self.was_attached = False  # to a linker, after which the tree may hold KV that no linker saw
        self.needs_look = False  # something may have changed the model; the same on all ranks
        self._scheduler = scheduler
        self._is_loading = False

    @property
    def runner(self) -> Any:
        return self._scheduler.tp_worker.model_runner

    @property
    def is_unsettled(self) -> bool:
        """Whether the weights are released, or open to a trainer that may write to them at any moment."""
        updater = self._scheduler.weight_updater
        return updater._session is not None or "weights" in updater.offload_tags

    @property
    def has_waiting_requests(self) -> bool:
        return bool(self._scheduler.waiting_queue)

    def models(self) -> list[Any]:
        return [self.runner.model]

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Wrap the model's first load. The fingerprint starts when the loader knows its files, and runs beside it."""
        self._is_loading = not self._weights_id
        with self._or_refuse("weights_unknown"):
            flags = _flags(get_context().config_bag("model")) | _flags(get_context().config_bag("exec"))
            if self._is_loading and (flags["load_format"] not in _FILE_FORMATS or flags["weight_cache_mode"] != "off"):
                self._refuse("weights_unknown", f"load format {flags['load_format']!r} or a weight cache is in use")
            for name in filter(flags.get, _OTHER_FILES if self._is_loading else ()):
                self._refuse("weights_unknown", f"--{name.replace('_', '-')} names files that are not fingerprinted")
        yield
        self._is_loading = False
        with self._or_refuse("weights_unknown"):
            hooks = _flagged_hooks(self.runner.model)
            self.traits = self.describe() | _engine_traits(self.runner) | _code_traits(self.runner.model, hooks)
            _share_as_in_the_first_step(self.runner.model)
            keyed = [module_of(hook).partition(".")[0] for hook in hooks]
            self.start_watch([*_ENGINE_PACKAGES, *keyed], is_rescaled_table)

    def note_message(self, name: str) -> None:
        """Call it before the scheduler handles a message of this class."""
        if _HARMLESS_MESSAGES.fullmatch(name):
            return
        self.needs_look = True
        if _WRITES.fullmatch(name) and get_parallel().attn_dp_enabled:
            self.changed(name)
        elif _WRITES.fullmatch(name):
            self.note_write(name)
        else:
            self.suspect(name)

    def check(self) -> Refusal | None:
        super().check()
        # With data-parallel attention, KV also depends on experts in ranks whose digests these ranks never see.
        if not self.is_as_loaded and get_parallel().attn_dp_enabled:
            self.changed("an update")
        return self.refusal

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


def _share_as_in_the_first_step(model: Any) -> None:
    """MLA lends a projection to its second attention kernel at its first step, which would pass for changed code."""
    for module in list(model.modules()):
        if hasattr(module, "kv_b_proj") and getattr(getattr(module, "attn_mha", None), "kv_b_proj", module) is None:
            module.attn_mha.kv_b_proj = module.kv_b_proj


def _flagged_hooks(model: Any) -> list[Any]:
    """The functions that --forward-hooks has put on the model."""
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    return list(filter(inspect.isfunction, hooks)) if get_observability().forward_hooks else []


def _code_traits(model: Any, hooks: list[Any]) -> dict[str, Any]:
    """What decides KV besides SGLang's code and the checkpoint. Most models have none of these."""
    modules = list(model.modules())
    is_transformers = any(cls.__name__ == "TransformersBase" for it in modules for cls in type(it).__mro__)
    # DeepSeek V4.1 hashes n-grams through a table that it builds from the tokenizer.
    token_maps = [it.token_map for it in modules if type(it).__name__ == "EngramHasher"]
    traits = {
        "transformers": is_transformers and ".".join(transformers.__version__.split(".")[:2]),
        "tokenizer": token_maps and hash_media(token_maps),
        "hooks": hooks and digest_of([(digest_code(hook), sorted(digest_data(hook).items())) for hook in hooks]),
    }
    return {name: value for name, value in traits.items() if value}


def _flags(bag: Any) -> dict[str, Any]:
    """The values that SGLang resolved for one group of its flags."""
    return dict(bag._fields) | {name: value for inner in bag._subs.values() for name, value in _flags(inner).items()}


def _device(kind: str) -> str:
    """Name the device's kind and generation, since kernels lay out a page to suit the hardware."""
    if kind == "cpu":
        return f"cpu {platform.machine()}"
    capability = getattr(torch.get_device_module(kind), "get_device_capability", lambda: ("",))()
    return f"{'rocm' if torch.version.hip else kind} {capability[0] if isinstance(capability, tuple) else ''}"
