"""SGLang for `kvoffload warm`, `explain`, `purge` and `pin`. Importing this imports neither SGLang nor torch.

Offline, its own server runs as a child, since any other way in might fill another namespace.
"""

import contextlib
import functools
import json
import math
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kvoffload.connector.warming import check_model_path, configured_store, flag_value
from kvoffload.errors import InputError
from kvoffload.keys import Namespace, fingerprint
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.opening import required_path
from kvoffload.warmup.child import check_running, running
from kvoffload.warmup.clock import Clock
from kvoffload.warmup.engines import Engine
from kvoffload.warmup.prompt import Encoded, Prompt
from kvoffload.warmup.tokenizing import local_encoder
from kvoffload_sglang import versions
from kvoffload_sglang.plugin import LINKER_NAME, our_settings

_CONFIG_FLAG = "--unified-cache-external-linker-config"
_LINKER_FLAGS = ("--enable-unified-cache-external-linker", "--unified-cache-external-linker-backend", "dynamic")


def adapter_digest(path: str) -> str:
    return fingerprint(path)


def encoder(model: str, arguments: Sequence[str], namespace: Namespace) -> Callable[[Prompt], Encoded]:
    template = flag_value(arguments, "--chat-template")
    if template and not template.endswith(".jinja"):
        raise InputError("only SGLang itself renders its own chat templates: give a .jinja file, or token ids")
    return local_encoder(model, Path(template) if template else None)


@contextlib.contextmanager
def start(model: str, arguments: Sequence[str], store: Path | None, clock: Clock) -> Iterator[Engine]:
    if versions.installed() is None:
        raise InputError("SGLang is not installed in this environment")
    from kvoffload.warmup.client import Client
    from kvoffload.warmup.server import Server

    check_model_path(model)
    store, config_flags = _store_and_flags(arguments, store)
    Layout(store).holds_store()  # refuses a wrong folder now, and not after the weights have loaded
    with socket.create_server(("127.0.0.1", 0)) as listener:  # SGLang has no private socket, so a key guards the port
        port, key = listener.getsockname()[1], secrets.token_hex()
    # The last flag wins, so a server's own command line can be passed as it is.
    ours = [*_LINKER_FLAGS, *config_flags, "--host", "127.0.0.1", "--port", str(port), "--api-key", key]
    with running("sglang.launch_server", ["--model-path", model, *arguments, *ours], store, clock) as child:
        watch = functools.partial(check_running, "SGLang", child)
        with contextlib.closing(Client(f"http://127.0.0.1:{port}", key, clock, math.inf, watch=watch)) as client:
            yield Server(client, None, store)


def _store_and_flags(arguments: Sequence[str], store: Path | None) -> tuple[Path, list[str]]:
    """Return the store, and the flags that configure the linker for it unless the arguments do that."""
    if (given := flag_value(arguments, _CONFIG_FLAG)) is None:
        config = {"linker": LINKER_NAME, "linker_module_path": __package__, "linker_extra_config": {"ram_size": 0}}
        return required_path(store), [_CONFIG_FLAG, json.dumps(config)]
    return configured_store(_CONFIG_FLAG, given, LINKER_NAME, our_settings, store), []
