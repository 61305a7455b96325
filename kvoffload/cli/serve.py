"""`kvoffload serve`."""

import inspect
import logging
from typing import Annotated

import typer

from kvoffload import settings
from kvoffload.cli import common
from kvoffload.service.addresses import OF_ENGINES_ONLY

_REPORTED = ("store", "ram_size", "disk_size", "drives", "shared", "mode")


def serve(
    *,
    store: common.StoreOption = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve /metrics and /health on this port.")
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address for --port.")] = "127.0.0.1",
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON once it serves.")] = False,
    **given: str | list[str] | None,
) -> None:
    """Run the node's cache service, whose RAM all engines of the store share, and which outlives them.

    It runs until SIGTERM or Ctrl-C, and then writes the hottest of what is only in RAM. Settings that are not given
    come from the KVOFFLOAD_ variables and the store's file.

    \b
    Example:
      kvoffload serve --store /var/cache/kv --ram-size 200GiB --disk-size 2TiB
    """
    from kvoffload.connector.startup import check_memory, memory_limit
    from kvoffload.inspection.service_metrics import start_http
    from kvoffload.service.server.running import describe, open_service

    flags = {name: it if isinstance(it, str) else ",".join(it) for name, it in given.items() if it is not None}
    arguments = flags | {"store": common.store_path(store)}
    chosen = settings.resolve(arguments)
    check_memory(chosen.ram_size, chosen.staging_size, memory_limit())
    logging.basicConfig(format="%(asctime)s %(levelname)s kvoffload: %(message)s", force=True)
    service, log = open_service(arguments), logging.getLogger("kvoffload")
    try:
        url = None if port is None else start_http(service, host, port)
        log.info("%s%s", describe(service.core), f"; /metrics and /health are at {url}" if url else "")
        if as_json:
            opened = {name: getattr(service.core.settings, name) for name in _REPORTED}
            print(common.to_json(opened | {"key_id": service.core.keyring.writing_id, "url": url}), flush=True)
    except BaseException:
        service.stop()
        raise
    finally:
        service.run()
    log.info("the service has stopped")


def _option(name: str) -> inspect.Parameter:
    meaning = settings.MEANINGS[name]
    option = typer.Option(metavar="VALUE", help=f"{meaning[0].upper()}{meaning[1:]}.")
    kind = list[str] | None if name == "drives" else str | None  # repeating the flag must not drop a drive
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


# Settings have one definition, so the flags are made from it.
_flags = [_option(name) for name in settings.MEANINGS if name != "store" and name not in OF_ENGINES_ONLY]
_own = [it for it in inspect.signature(serve).parameters.values() if it.kind != it.VAR_KEYWORD]
serve.__signature__ = inspect.Signature([*_own, *_flags])  # type: ignore[attr-defined]
serve.__annotations__ = {it.name: it.annotation for it in (*_own, *_flags)}
