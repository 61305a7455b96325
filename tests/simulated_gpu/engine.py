"""A real vLLM on the simulated GPU: it schedules asynchronously, and a step's output is there when the device is done.

The runner is the CPU's, and calls the connector through the GPU runner's own wrapper, in that runner's order.
"""

import functools
import types

from tests.rig import Engine, variations
from tests.simulated_gpu.device import SimulatedGpu, Traits, built_driver

STEP_SECONDS, SECONDS_PER_TOKEN = 0.02, 30e-6  # Llama-3-8B on an H200
PEER = "OffloadingConnector"

_gpu = None  # Set in the engine's process.


def simulated_engine(model, store=None, *, traits=None, computes=True, before=None, **arguments):
    """As `Engine`. Unless it `computes`, a forward pass only queues its time, and every token is the same."""
    setup = functools.partial(_set_up, traits or Traits(), built_driver(), computes, before)
    return Engine(model, store, before=setup, **arguments)


def peer_config(ram_size, **extra):
    """The `kv_transfer_config` of vLLM's own offloading."""
    extra = {"cpu_bytes_to_use": ram_size, **extra}
    return {"kv_connector": PEER, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def device_counts(llm=None):
    """`SimulatedGpu.counts`, for `Engine.call`."""
    return _gpu.counts()


def _set_up(traits, library, computes, before):
    global _gpu
    _gpu = SimulatedGpu(traits, library).install()
    variations.async_scheduling()
    _queue_forward_passes(computes)
    _call_as_the_gpu_runner()
    _give_the_peer_the_device()
    if before:
        before()


def _queue_forward_passes(computes):
    import torch
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner

    load_model = Runner.load_model

    def load_and_wrap(runner, *args, **kwargs):
        load_model(runner, *args, **kwargs)
        compute = type(runner.model).__call__
        zeros = torch.zeros(runner.max_num_tokens, runner.model_config.get_hidden_size(), dtype=runner.dtype)

        def forward(model, *, positions, **inputs):
            tokens = positions.shape[-1]
            if computes:  # which sees the pages as the stream would: with what it waited for, and nothing else
                _gpu.compute.launch(0)
                _gpu.compute.synchronize()
            hidden = compute(model, positions=positions, **inputs) if computes else zeros[:tokens]
            _gpu.compute.launch(STEP_SECONDS + tokens * SECONDS_PER_TOKEN)
            return hidden

        type(runner.model).__call__ = forward  # the connector refuses a model whose `forward` is not its own

    Runner.load_model = load_and_wrap


def _call_as_the_gpu_runner():
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.cpu import standalone_model_runner as cpu
    from vllm.v1.worker.gpu.kv_connector import get_kv_connector

    class Output(AsyncModelRunnerOutput):
        def __init__(self, runner):
            self.computed, self.take_results = _gpu.compute.record_event(), runner.kv_connector.transfer_results_taker()
            self.output = None

        def get_output(self):
            self.computed.synchronize()
            if self.take_results:
                self.take_results(self.output)
            return self.output

        def get_kv_connector_output(self):
            return self.output.kv_connector_output

    runner_class = cpu.StandaloneCPUModelRunner
    execute, sample = runner_class.execute_model, runner_class.sample_tokens

    def execute_model(runner, scheduler_output, *args, **kwargs):
        if scheduler_output.kv_connector_metadata is not None:
            runner.kv_connector.handle_preemptions(scheduler_output)
        return execute(runner, scheduler_output, *args, **kwargs)

    def sample_tokens(runner, grammar_output):
        if runner.execute_model_state is None:
            return None
        pending = Output(runner)
        pending.output = sample(runner, grammar_output)
        return pending

    cpu.get_kv_connector = lambda config, caches: get_kv_connector(config, None, caches, None)
    runner_class.execute_model, runner_class.sample_tokens = execute_model, sample_tokens


def _give_the_peer_the_device():
    """vLLM's own streams, events and pinning for CUDA, with the simulated GPU where they name torch's."""
    import torch
    from vllm.platforms import PlatformEnum
    from vllm.v1.kv_offload.cpu.endpoints import local
    from vllm.v1.kv_offload.cpu.engines import torch as copies
    from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
    from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

    def copy(sources, targets, sizes, is_src_access_order_any):
        _gpu.copy_batch(targets.numpy(), sources.numpy(), sizes.numpy())

    class Runtime(DeviceRuntime):
        capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

        def create_copy_engine(self, *, device_to_cpu, **unused):
            return copies.TorchCopyEngine(copies.TorchEngineConfig(_gpu, copy), device_to_cpu=device_to_cpu)

        def register_host(self, address, size):
            return not _gpu.cudaHostRegister(address, size, 0)

        def unregister_host(self, address):
            _gpu.cudaHostUnregister(address)

    copies.torch = types.SimpleNamespace(Event=_gpu.Event, accelerator=_gpu, empty=torch.empty)
    local.PIN_MEMORY = True
    DeviceRuntimeFactory._registry[PlatformEnum.CPU] = lambda: Runtime
