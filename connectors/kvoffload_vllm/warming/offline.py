"""Warming with no server: `vllm serve` itself runs as a child, on a private socket and no port.

Any other way in would have defaults, adapters and chat rendering of its own, and might fill another namespace.
"""

import contextlib
import functools
import json
import math
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvoffload.connector.warming import check_model_path, configured_store, flag_value
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.opening import required_path
from kvoffload.warmup.child import check_running, running
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import Engine
from kvoffload_vllm.multi_connector import CONNECTOR_NAME, our_arguments
from kvoffload_vllm.warming.encoding import require_vllm

_MAIN = "vllm.entrypoints.cli.main"


@contextlib.contextmanager
def start(model: str, arguments: Sequence[str], store: Path | None, clock: Clock) -> Iterator[Engine]:
    require_vllm()
    from kvoffload.warmup.client import Client
    from kvoffload.warmup.server import Server

    check_model_path(model)
    store, connector_flags = _store_and_flags(arguments, store)
    Layout(store).holds_store()  # refuses a wrong folder now, and not after the weights have loaded
    with tempfile.TemporaryDirectory(prefix="kvoffload-") as folder:
        socket, key = f"{folder}/vllm", secrets.token_hex()
        # The last flag wins, so a server's own command line can be passed as it is.
        ours = [*connector_flags, "--uds", socket, "--api-key", key, "--disable-uvicorn-access-log"]
        ours.append("--enable-scale-out")  # for the /render routes
        with running(_MAIN, ["serve", model, *arguments, *ours], store, clock) as child:
            watch = functools.partial(check_running, "vLLM", child)
            client = Client("http://localhost", key, clock, math.inf, socket=socket, watch=watch)
            with contextlib.closing(client):
                yield Server(client, None, store)


def _store_and_flags(arguments: Sequence[str], store: Path | None) -> tuple[Path, list[str]]:
    """Return the engine's store, and the flags that add the connector unless the arguments do that."""
    if (given := flag_value(arguments, "--kv-transfer-config", "--kv_transfer_config")) is None:
        if any(argument.replace("_", "-").startswith("--kv-transfer-config.") for argument in arguments):
            return required_path(store), []
        config = {"kv_connector": CONNECTOR_NAME, "kv_role": "kv_both", "kv_connector_extra_config": {"ram_size": 0}}
        return required_path(store), ["--kv-transfer-config", json.dumps(config)]
    return configured_store("--kv-transfer-config", given, CONNECTOR_NAME, our_arguments, store), []
