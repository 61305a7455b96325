"""LMCache in its server mode with a filesystem tier, as vLLM's `LMCacheMPConnector` uses it."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx

from tests.rig import Engine, wait_until
from tests.rig.forks import Fork
from tests.rig.server import free_port


@contextlib.contextmanager
def lmcache_engine(model: str, folder: Path, chunk_tokens: int, **arguments: object) -> Iterator[Engine]:
    """A new engine beside a new server, whose RAM is empty."""
    port, http_port = free_port(), free_port()
    flags = {
        "--host": "127.0.0.1",
        "--port": port,
        "--http-host": "127.0.0.1",
        "--http-port": http_port,
        "--supported-transfer-mode": "auto",
        "--chunk-size": chunk_tokens,
        "--l1-size-gb": 1,
        "--l1-init-size-gb": 1,
        "--eviction-policy": "LRU",
        "--l2-adapter": json.dumps({"type": "fs", "base_path": str(folder), "use_odirect": True}),
    }
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port},
    }
    server = Fork()
    try:
        server.start(_serve, [str(word) for flag in flags.items() for word in flag])
        try:
            wait_until(lambda: _is_healthy(http_port))
        except AssertionError:
            sys.exit(f"LMCache's server did not start:\n{server.log[-4000:]}")
        with Engine(model, before=_hide_numba_from_vllm, kv_transfer_config=connector, **arguments) as engine:
            yield engine
    finally:
        server.kill()


def _serve(flags: list[str]) -> None:
    from lmcache.cli.main import main

    main(["server", "--disable-observability", *flags])


def _is_healthy(port: int) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/healthcheck", trust_env=False).is_success
    return False


def _hide_numba_from_vllm() -> None:
    """vLLM looks through every module for Triton kernels, and trips over what LMCache imports."""
    from vllm.triton_utils import dispatcher

    rebind = dispatcher._rebind_kernels

    def rebind_without_numba(overrides: object) -> None:
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(("numba", "llvmlite"))}
        try:
            rebind(overrides)
        finally:
            sys.modules.update(hidden)

    dispatcher._rebind_kernels = rebind_without_numba
