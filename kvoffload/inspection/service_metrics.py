"""A running service's `/metrics` and `/health`."""

import socket
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kvoffload.errors import InputError
from kvoffload.inspection.prometheus import DRIVE_UP, Family, counter_families, families_text
from kvoffload.service.server.loop import Service

_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def start_http(service: Service, host: str, port: int) -> str:
    """Answer on a thread of its own, and return the URL."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    status, text = HTTPStatus.OK, metrics_text(service)
                case "/health" if service.is_healthy:
                    status, text = HTTPStatus.OK, "ok\n"
                case "/health":
                    status, text = HTTPStatus.SERVICE_UNAVAILABLE, "the service is stopping, or its loop is stuck\n"
                case _:
                    status, text = HTTPStatus.NOT_FOUND, "there are /metrics and /health\n"
            self.send_response(status)
            self.send_header("Content-Type", _TEXT)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="kvoffload-http", daemon=True).start()
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"


def metrics_text(service: Service) -> str:
    core = service.core
    counters = counter_families(core.counters.snapshot(), "of this service and its engines")
    return families_text("kvoffload_service", str(core.settings.store), [*_levels(service), *counters])


def _levels(service: Service) -> Iterator[Family]:
    ram, clients = service.core.ram, service.clients.copy()
    for name, meaning, value in (
        ("engines", "Engines that have joined.", len({it.session.hello.engine for it in clients} - {None})),
        ("silent_clients", "Their processes that have stopped answering.", sum(it.session.is_silent for it in clients)),
        ("ram_bytes", "Bytes of KV in the RAM tier.", ram.used),
        ("ram_limit_bytes", "The size of the RAM tier.", ram.capacity),
        ("staging_bytes", "Empty slots that workers hold, and blocks on their way.", ram.arena.used() - ram.used),
        ("leased_bytes", "Blocks that workers are copying out.", sum(it.loads.leased_bytes for it in clients)),
        ("mapped_bytes", "All the memory that the service has set aside for KV.", ram.arena.mapped),
    ):
        yield name, meaning, [({}, value)]
    if (disk := service.core.disk) and (drives := disk.catalog.drives).listed:
        up = {drive.path for drive in drives.writable()}
        yield "drive_up", DRIVE_UP, [({"drive": path}, int(path in up)) for path in drives.listed]
