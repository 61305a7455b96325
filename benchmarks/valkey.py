"""The shared tier on Valkey over loopback: a verified fetch beside the client's raw reads of the same values."""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import glide_sync as glide

from benchmarks.measure import Report
from benchmarks.shared import compare_fetches, kv_blocks
from kvoffload.tiers.shared.valkey import VALUES_PER_COMMAND
from tests.tiers.shared.server import VARIABLES
from tests.tiers.shared.valkey import ENVIRONMENT, PASSWORD, VALKEY, Valkey


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if not VALKEY.exists():
        sys.exit("this benchmark needs Valkey: run scripts/install-servers")
    for name in [name for name in os.environ if name.startswith((*VARIABLES, "KVOFFLOAD_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
    report = Report()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Valkey(folder, maxmemory="8gb")) as server:
        address, login = glide.NodeAddress("127.0.0.1", server.port), glide.ServerCredentials(PASSWORD)
        client = glide.GlideClient.create(
            glide.GlideClientConfiguration([address], credentials=login, request_timeout=60_000)
        )

        def packs() -> list[tuple[bytes, list[bytes]]]:
            return [(key, client.hkeys(key)) for key in client.custom_command(["KEYS", "*.pack*"])]

        def read(pack: tuple[bytes, list[bytes]]) -> int:
            key, fields = pack
            groups = (fields[at : at + VALUES_PER_COMMAND] for at in range(0, len(fields), VALUES_PER_COMMAND))
            return sum(len(value) for group in groups for value in client.hmget(key, group))

        blocks = kv_blocks(arguments.blocks)
        compare_fetches(report, Path(folder), f"{server.url}/speed", "GLIDE", packs, read, blocks, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
