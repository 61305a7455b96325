"""A real S3 server on loopback, with dummy credentials and its telemetry off."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

WEED = Path(__file__).parents[3] / ".venv-tools/seaweedfs/bin/weed"
BUCKET = "kvcache"
WRITER = ("dummy-writer-id", "dummy-writer-secret")
READER = ("dummy-reader-id", "dummy-reader-secret")
_PR_SET_PDEATHSIG = 1


def s3_environment(endpoint, credentials=WRITER):
    """With explicit credentials and an endpoint, no client looks for a metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": credentials[0],
        "AWS_SECRET_ACCESS_KEY": credentials[1],
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Seaweed:
    def __init__(self, folder):
        self.folder = Path(folder)
        services = [f"{name}.port{kind}" for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = dict(zip(services, _free_ports(len(services)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        (self.folder / "buckets.json").write_text(
            json.dumps({"identities": [_identity(WRITER, ["Admin"]), _identity(READER, ["Read", "List"])]})
        )
        self._start()

    def _start(self):
        options = self._ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 8192,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer": "true",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "buckets.json",
            "s3.ip.bind": "127.0.0.1",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        libc = ctypes.CDLL(None)
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self.folder,
                env={"HOME": str(self.folder)},
                stdout=log,
                stderr=log,
                preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        try:
            self._wait_until_writable()
        except BaseException:
            self.kill()
            raise

    def client(self, prefix=None):
        """obstore's own view of the bucket."""
        from obstore.store import S3Store

        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.endpoint,
            region="us-east-1",
            access_key_id=WRITER[0],
            secret_access_key=WRITER[1],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    @contextlib.contextmanager
    def frozen(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    @property
    def is_running(self):
        return self._process.poll() is None

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        for name, port in self._ports.items():  # it puts these there whatever it is told
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    def _wait_until_writable(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                # This creates the bucket. A write of several chunks then waits some 15 s for a new server's volumes.
                self.client().put("ready", bytes(2**24), use_multipart=False)
                return
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    log = (self.folder / "log").read_text()[-3000:]
                    raise RuntimeError(f"SeaweedFS did not start:\n{log}") from error
                time.sleep(0.1)


def _identity(credentials, actions):
    key, secret = credentials
    return {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
