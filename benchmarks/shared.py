"""The shared tier on SeaweedFS over loopback: a verified fetch beside obstore's raw read, and requests for each use."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import kvoffload as kv
from benchmarks.measure import Report, interleaved, ratios, seconds
from kvoffload.service.downloads import MAX_DOWNLOADERS
from kvoffload.units import MIB
from tests.tiers.shared.proxy import Proxy
from tests.tiers.shared.seaweed import BUCKET, WEED, Seaweed, s3_environment

# Llama-3-8B in bfloat16: 2 MiB a block.
NAMESPACE = kv.Namespace("llama-8b", "ab", 16, (32, 2, 8, 16, 128), "bfloat16")
BLOCK_BYTES = NAMESPACE.parts[0].block_bytes
_TAIL_BLOCKS = 16


def kv_blocks(count: int) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(BLOCK_BYTES // 2, np.float32)
    block = (values.view(np.uint32) >> 16).astype(np.uint16)
    return np.stack([np.roll(block, number) for number in range(count)]).view(np.uint8)


def count_requests(report: Report, folder: Path, proxy: Proxy, blocks: np.ndarray) -> None:
    """As a proxy sees them, and for packs alone: the rest goes by time and not by traffic."""
    url, tokens = f"s3://{BUCKET}/requests", len(blocks) * NAMESPACE.block_tokens
    prompt, out = NAMESPACE.chain(range(tokens)), np.empty_like(blocks)
    longer = NAMESPACE.chain(range(tokens + _TAIL_BLOCKS * NAMESPACE.block_tokens))

    def count(name: str, store: kv.Store, work: Callable[[], object]) -> None:
        proxy.requests.clear()
        work()
        assert store.flush()
        for method in ("GET", "PUT"):
            report.figure(f"{method} requests for {name}", [len(proxy.packs(method))], "requests")

    def hit(store: kv.Store, chain: kv.Chain) -> None:
        assert store.lookup(chain) == store.load(prompt, out.data) == len(prompt)
        assert np.array_equal(out, blocks)

    settings = {"shared": url, "ram_size": 0, "load_timeout": 60}
    with kv.Store(folder / "writer", **settings) as writer, kv.Store(folder / "reader", **settings) as reader:
        count(f"a miss of {tokens} tokens", writer, lambda: writer.lookup(prompt))
        count("its save", writer, lambda: writer.save(prompt, blocks.data))
        count(f"a shared hit of {tokens} tokens", reader, lambda: hit(reader, prompt))
        count("a local hit", reader, lambda: hit(reader, prompt))
        count(f"a local hit with {_TAIL_BLOCKS} new blocks", reader, lambda: hit(reader, longer))
        count("their save", reader, lambda: reader.save(longer, blocks[:_TAIL_BLOCKS].data, start=len(prompt)))


def compare_fetches(
    report: Report,
    folder: Path,
    url: str,
    client: str,
    list_packs: Callable[[], Sequence[Any]],
    read_raw: Callable[[Any], int],
    blocks: np.ndarray,
    rounds: int,
) -> None:
    """`read_raw` reads one of the listed packs with the storage's own `client`, and returns its length."""
    prompt = NAMESPACE.chain(range(len(blocks) * NAMESPACE.block_tokens))
    with kv.Store(folder / "source", shared=url, compression="off", ram_size=0) as source:
        source.save(prompt, blocks.data)
    packs = list_packs()

    def fetch_raw() -> None:
        assert sum(pool.map(read_raw, packs)) >= blocks.nbytes

    def fetch(store: kv.Store) -> float:
        """Neither contender copies the bytes on to a device."""
        loads = []

        def load() -> None:
            loads.append(store.submit_load(prompt, 0, 0, len(prompt), lambda first, verified: None))
            loads[0].wait()

        took = seconds(load)
        assert loads[0].tiers == {"shared": len(prompt)}
        return took

    def fetch_and_keep() -> float:
        took = fetch(node)
        assert node.flush() and node.lookup(prompt, local=True) == len(prompt)
        # The node forgets, but its memory and connections stay warm. Packs go first, or it could index them again.
        for pack in (node.path / "packs").iterdir():
            pack.unlink()
        (node.path / "index" / "data.mdb").unlink()
        assert node.lookup(prompt, local=True) == 0
        return took

    (folder / "empty").mkdir()
    settings = {"shared": url, "shared_mode": "read_only", "ram_size": 0, "load_timeout": 60, "compression": "off"}
    with (
        ThreadPoolExecutor(MAX_DOWNLOADERS) as pool,
        kv.Store(folder / "node", **settings) as node,
        kv.Store(folder / "empty", mode="read_only", **settings) as diskless,
    ):
        contenders = {
            f"{client}, raw": lambda: seconds(fetch_raw),
            "verified": lambda: fetch(diskless),
            "verified and kept on disk": fetch_and_keep,
        }
        times = interleaved(contenders, rounds)
    for name, took in times.items():
        report.figure(f"fetch, {name}", [blocks.nbytes / MIB / each for each in took], "MiB/s")
    raw = times.pop(f"{client}, raw")
    for name, took in times.items():
        report.ratio(f"Shared fetch, {name}, against {client}'s raw parallel read", ratios(raw, took), at_least=0.8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.blocks < _TAIL_BLOCKS:
        parser.error(f"--blocks must be at least {_TAIL_BLOCKS}")
    if not WEED.exists():
        sys.exit("this benchmark needs SeaweedFS: run scripts/install-servers")
    blocks = kv_blocks(arguments.blocks)
    report = Report()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Seaweed(tempfile.mkdtemp(dir=folder))) as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "KVOFFLOAD_"))]:
            del os.environ[name]
        with contextlib.closing(Proxy(server.port)) as proxy:
            os.environ.update(s3_environment(proxy.endpoint))
            count_requests(report, Path(folder), proxy, blocks)
        os.environ.update(s3_environment(server.endpoint))
        client = server.client("speed")

        def packs() -> list[str]:
            return [item["path"] for item in client.list().collect() if item["path"].endswith(".pack")]

        def read(name: str) -> int:
            return len(client.get(name).bytes())

        compare_fetches(report, Path(folder), f"s3://{BUCKET}/speed", "obstore", packs, read, blocks, arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
