"""The examples of docs/migration.md, with this test's folders in place of theirs."""

import dataclasses
import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

from kvoffload.format.header import decode_head
from kvoffload.maintenance.copy.report import REASONS, CopyReport
from tests.migration.kit import compute, engine_namespace, served
from tests.migration.test_bundles import export, fill
from tests.migration.test_import import NS, PROMPTS, SAMPLE, prepare
from tests.tiers.kit import BLOCK_TOKENS, chain, namespace

PAGE = (Path(__file__).parents[2] / "docs/migration.md").read_text()


@pytest.mark.slow
def test_the_commands_take_a_vllm_folder_to_two_gpus_and_on_to_other_nodes(tmp_path):
    new = engine_namespace(tp=2)
    prepare(tmp_path)
    places = {
        "ssh new-node kvoffload import - --store /var/cache/kv": "kvoffload import - --store node",
        "/var/cache/kv": "store",
        "/mnt/vllm-kv": "old",
        "/srv/image/kv": "image",
        "3f2a9c": NS.id[:6],
        "9c41d7": new.id[:6],
        "--model llama": "--model tiny",
    }
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for example in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL):
        if "migrate rehome" in example:
            compute(tmp_path / "store", new.chain(SAMPLE))
        script = re.sub("|".join(places), lambda found: places[found[0]], example)
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=environment, check=True)
    for store in ("store", "image", "node"):
        assert [served(tmp_path / store, new.chain(p)) for p in PROMPTS] == [len(p) // BLOCK_TOKENS for p in PROMPTS]
    assert served(tmp_path / "store", NS.chain(SAMPLE)) == 0


def test_a_bundle_can_be_read_by_the_table_alone(tmp_path):
    export(fill(tmp_path / "store", chain((1, 2)), chain((1, 2), ns=namespace(weights="cd"))), tmp_path / "bundle")
    data = (tmp_path / "bundle").read_bytes()
    assert struct.unpack_from("<8sI", data) == (b"KVOBNDL\n", 3)
    frames, position = [], 12
    while length := struct.unpack_from("<Q", data, position)[0]:
        frames.append(data[position + 8 : (position := position + 8 + length)])
    assert data[position + 8 :] == xxhash.xxh3_128_intdigest(data[: position + 8]).to_bytes(16, "big")
    assert len({decode_head(pack)[0].namespace for pack in frames[1:]}) == len(json.loads(frames[0])["namespaces"]) == 2


def test_every_field_and_reason_is_described():
    named = [*(field.name for field in dataclasses.fields(CopyReport)), *REASONS]
    assert [name for name in named if f"`{name}`" not in PAGE] == []
