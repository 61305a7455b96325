"""A proxy in front of the S3 server, which records requests and can answer some the way a busy S3 does."""

import contextlib
import http.client
import http.server
import ssl
import threading
import time
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    size: int
    at: float  # which tells a request from its retry

    @property
    def is_listing(self):
        return "list-type=2" in self.path


def s3_error(status, code, details=""):
    return status, f'<?xml version="1.0" encoding="UTF-8"?><Error><Code>{code}</Code>{details}</Error>'.encode()


class Proxy:
    """`intercept(request)` may give (status, body) to answer in the server's place. `midway` runs amid a long body."""

    def __init__(self, port, certificates=None):
        """With the folder of `certificates.issue`, it speaks TLS."""
        self.requests, self._upstream = [], port
        self.intercept = self.midway = lambda request: None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.endpoint = f"{'https' if certificates else 'http'}://127.0.0.1:{self._server.server_port}"
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def packs(self, method):
        return [
            request for request in self.requests if request.method == method and unquote(request.path).endswith(".pack")
        ]

    def forward(self, method, path, body, headers):
        """The status, headers and body of the server's answer."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._upstream)) as upstream:
            upstream.request(method, path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        kept = [(name, value) for name, value in response.getheaders() if name.lower() != "transfer-encoding"]
        return (
            response.status,
            kept + ([] if response.getheader("content-length") else [("content-length", len(data))]),
            data,
        )

    def reply(self, status, data):
        return status, [("content-length", len(data))], data

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        """Clients give up and servers are killed here on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server.proxy, self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        proxy.requests.append(request := Request(self.command, self.path, headers, len(body), time.monotonic()))
        answer = proxy.intercept(request)
        self._answer(
            request, *(proxy.reply(*answer) if answer else proxy.forward(self.command, self.path, body, headers))
        )

    def _answer(self, request, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:20000])
        if len(data) > 20000:
            self.server.proxy.midway(request)
        self.wfile.write(data[20000:])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
