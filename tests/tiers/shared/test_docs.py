"""The examples, the policy and the arithmetic of docs/shared-tier.md."""

import json
import re
import shlex
from pathlib import Path

import pytest

import kvoffload as kv
from kvoffload.service import shared_tier as tier
from kvoffload.service.fleet_chores import PUBLISH_SECONDS
from kvoffload.tiers.shared import names
from tests.tiers import kit
from tests.tiers.shared.seaweed import READER, s3_environment

PAGE = (Path(__file__).parents[3] / "docs/shared-tier.md").read_text()
STORAGE_PAGE = (Path(__file__).parents[3] / "docs/shared-storage.md").read_text()
LLAMA_8B = kv.Part(block_shape=(32, 2, 8, 16, 128), dtype="bfloat16")
GET_PRICE, PUT_PRICE, REPLICAS, DAY = 0.4e-6, 5e-6, 1000, 86400


def examples(language, page=PAGE):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def action_of(request):
    if request.is_listing:
        return "s3:ListBucket"
    if request.method == "POST" and request.path.partition("?")[2].rstrip("=") == "delete":
        return "s3:DeleteObject"
    return {"GET": "s3:GetObject", "HEAD": "s3:GetObject", "PUT": "s3:PutObject"}[request.method]


@pytest.mark.slow
def test_the_commands_run_and_need_exactly_what_the_policy_allows(proxied, proxy, run, monkeypatch):
    def placed(text, store):
        return text.replace("s3://my-bucket/kv", proxied.url).replace("/var/cache/kv", str(proxied.folder / store))

    serve, *commands, warm = examples("sh")
    settings = json.loads(shlex.split(placed(serve, "replica"))[-1])["kv_connector_extra_config"]
    with kv.Store(**settings) as replica:
        assert kit.save(replica, kit.chain((1, 6))) and kit.save(replica, kit.chain((1, 4), cache_salt="acme"))
    monkeypatch.chdir(proxied.folder)
    Path("departed.txt").write_text("acme\n")
    stats, prefixes, verified, collected, purged, status, off, on = (
        run(*shlex.split(placed(line, "replica").replace("5m", "0"))[1:], code=int("--status" in line))
        for line in "".join(commands).splitlines()
    )
    assert (stats["blocks"], len(prefixes), verified["packs_read"], collected["packs"]) == (10, 2, 1, 0)
    assert (off["mode"]["value"], on["mode"]["value"]) == ("off", "on")
    assert purged["blocks"] == 4 and [len(node["pending"]) for node in status["nodes"]] == [1]

    assert run(*shlex.split(placed(*examples("sh", STORAGE_PAGE), "replica"))[1:])["ok"]

    for name, value in s3_environment(proxy.endpoint, READER).items():
        monkeypatch.setenv(name, value)
    assert run(*shlex.split(placed(warm, "new"))[1:])["bytes"] == 6 * kit.BLOCK_BYTES
    allowed = {
        action
        for statement in json.loads(*examples("json", STORAGE_PAGE))["Statement"]
        for action in statement["Action"]
    }
    assert set(map(action_of, proxy.requests)) == allowed


def test_the_costs_follow_from_the_counts():
    def dollars(gets, puts):
        return round(DAY * (gets * GET_PRICE + puts * PUT_PRICE))

    rows = re.findall(r"^\| A [^|]+((?:\| [0-9,]+ ){5})\|$", PAGE, re.MULTILINE)
    table = [[int(cell.replace(",", "")) for cell in row.split("|")[1:]] for row in rows]
    cells, new_cells = (len(names.cells(LLAMA_8B, 0, tokens // 16)) for tokens in (4096, 256))
    counts = [(0, 0), (1 + new_cells, new_cells), (2 * cells, 0), (1 + cells, cells)]
    assert table == [[g, p, g * REPLICAS, p * REPLICAS, dollars(g * REPLICAS, p * REPLICAS)] for g, p in counts]

    gets, puts = (sum(row[at] * share for row, share in zip(table, (0, 90, 8, 2), strict=True)) // 100 for at in (2, 3))
    assert f"{gets:,} GET/s, {puts:,} PUT/s and ${dollars(gets, puts):,} a day" in PAGE
    polls = REPLICAS * (1 / tier.POLL_SECONDS + 6 / PUBLISH_SECONDS)
    reports = 4 * REPLICAS / PUBLISH_SECONDS
    assert f"{polls:.0f} GET/s and ${dollars(polls, reports)} a day" in PAGE
    assert f"Within {tier.POLL_SECONDS:.0f} s" in PAGE
