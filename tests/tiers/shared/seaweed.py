"""A real S3 server on loopback, with dummy credentials and its telemetry off."""

import json
import shutil
from pathlib import Path

from tests.tiers.shared.server import NO_PROXY, TOOLS, Server, free_ports

WEED = TOOLS / "seaweedfs/bin/weed"
BUCKET = "kvcache"
OPEN_BUCKET = "unsigned"  # behind the stand-in for Google Cloud Storage
WRITER = ("dummy-writer-id", "dummy-writer-secret")
READER = ("dummy-reader-id", "dummy-reader-secret")


def s3_environment(endpoint, credentials=WRITER):
    """With explicit credentials and an endpoint, no client looks for a metadata service."""
    return NO_PROXY | {
        "AWS_ACCESS_KEY_ID": credentials[0],
        "AWS_SECRET_ACCESS_KEY": credentials[1],
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Seaweed(Server):
    def __init__(self, folder):
        self.folder = Path(folder)
        services = [f"{name}.port{kind}" for name in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = dict(zip(services, free_ports(len(services)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        identities = [_identity(WRITER, ["Admin"]), _identity(READER, ["Read", "List"])]
        identities.append({"name": "anonymous", "actions": [f"{it}:{OPEN_BUCKET}" for it in ("Read", "Write", "List")]})
        (self.folder / "buckets.json").write_text(json.dumps({"identities": identities}))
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
        command = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
        super().__init__(folder, command, self._create_buckets)

    def client(self, prefix=None, bucket=BUCKET):
        """obstore's own view of the bucket."""
        from obstore.store import S3Store

        return S3Store(
            bucket,
            prefix=prefix,
            endpoint=self.endpoint,
            region="us-east-1",
            access_key_id=WRITER[0],
            secret_access_key=WRITER[1],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def close(self):
        self.kill()
        for name, port in self._ports.items():  # it puts these there whatever it is told
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    def _create_buckets(self):
        # A write of several chunks waits some 15 s for a new server's volumes.
        self.client().put("ready", bytes(2**24), use_multipart=False)
        self.client(bucket=OPEN_BUCKET).put("ready", b"")


def _identity(credentials, actions):
    key, secret = credentials
    return {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
