import json
import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.rig import Server, random_tokens, tiny_model, wait_until
from tests.vllm_connector.identity.support import HIT, TOKENS, uncached

DOCS = Path(__file__).parents[3] / "docs"


def scrape(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(server, name, **labels):
    found = [s for s in scrape(server) if s.name == f"vllm:kvoffload_{name}" and labels.items() <= s.labels.items()]
    assert found, f"{name} has no series {labels}"
    return sum(sample.value for sample in found)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("metrics") / "store"
    options = {"settings": {"ram_size": 0}, "env": {"VLLM_LOG_STATS_INTERVAL": "0.5"}, "enable_prefix_caching": False}
    with Server(tiny_model(), store, **options) as server:
        server.packs = store / "packs"
        yield server


@pytest.mark.engine
def test_hits_damage_and_bypasses_reach_the_metrics_and_the_log_line(server):
    assert value(server, "misses_total", reason="damaged") == 0
    server.ask(TOKENS)
    # Counts travel with the engine's steps.
    wait_until(lambda: server.ask([1], 1) and value(server, "saved_total") == 5)
    (pack,) = (path for path in server.packs.rglob("*") if path.is_file())
    assert server.ask(TOKENS).cached == HIT
    server.ask(random_tokens(100, seed=1), kv_transfer_params={"kvoffload": "off"})
    assert value(server, "hit_tokens_total", tier="disk") == HIT
    assert value(server, "requests_total", result="hit") == value(server, "load_seconds_count") == 1
    assert value(server, "bypasses_total", reason="request") == 1
    by_source = [s for s in scrape(server) if s.name.endswith("cached_by_source_total") and s.value]
    assert [(sample.labels["source"], sample.value) for sample in by_source] == [("disk", HIT)]
    wait_until(lambda: server.ask([1], 1) and "load_tokens_per_second{" in server.client.get("/metrics").text)
    assert value(server, "load_tokens_per_second", tier="disk") > 0 == value(server, "stopped")
    assert value(server, "bytes_total", operation="written") == pack.stat().st_size
    assert min(value(server, f"{timing}_seconds_sum") for timing in ("lookup", "load", "save")) > 0
    wait_until(lambda: re.search(rf"KV Transfer metrics: .*hit_tokens\.disk={HIT}\b", server.log))

    with pack.open("r+b") as file:
        file.seek(pack.stat().st_size // 2)
        file.write(bytes(4096))
    assert server.ask(TOKENS).tokens == uncached()
    wait_until(lambda: server.ask([1], 1) and value(server, "errors_total", kind="damaged_packs"))
    assert value(server, "misses_total", reason="damaged") == value(server, "errors_total", kind="damaged_packs") == 1
    assert not [sample for sample in scrape(server) if sample.name == "vllm:kvoffload_other_total"]


@pytest.mark.engine
def test_the_dashboard_the_alerts_and_the_manual_name_what_is_exported(server):
    exported = set(re.findall(r"^# TYPE (\S+)", server.client.get("/metrics").text, re.MULTILINE))
    samples = scrape(server)
    panels = json.loads((DOCS / "monitoring/grafana.json").read_text())["panels"]
    (group,) = yaml.safe_load((DOCS / "monitoring/alerts.yaml").read_text())["groups"]
    for query in [target["expr"] for panel in panels for target in panel["targets"]]:
        assert {name.removesuffix("_bucket") for name in re.findall(r"vllm:\w+", query)} <= exported, query
    for rule in group["rules"]:
        assert set(re.findall(r"vllm:\w+", rule["expr"])) <= exported
        # An alert sees a first fault only in a series that was there at zero.
        for name, label, choices in re.findall(r'(vllm:\w+)\{(\w+)=~?"([^"]+)"', rule["expr"]):
            values = [sample.labels[label] for sample in samples if sample.name == name]
            assert all(any(re.fullmatch(choice, value) for value in values) for choice in choices.split("|")), rule
    ours = {name for name in exported if name.startswith("vllm:kvoffload_") and not name.endswith("_created")}
    assert set(re.findall(r"vllm:kvoffload_\w+", (DOCS / "metrics.md").read_text())) == ours


@pytest.mark.slow
def test_each_change_is_handed_over_once_and_no_logger_changes_anothers_payload():
    from kvoffload.connector.stats import StatsTap
    from kvoffload.tiers.counters import Counters
    from kvoffload_vllm.telemetry.stats import Stats

    counters = Counters()
    tap = StatsTap(counters)
    assert tap.take() is None
    counters.add("bytes.read", 5)
    tap.observe("load", 0.001)
    first = tap.take()
    counters.add("bytes.read", 2)
    tap.observe("load", 0.003)
    total = Stats(first).aggregate(Stats(tap.take()))
    assert total.reduce() == {"bytes.read": 7, "load.median_ms": 2.0, "load.max_ms": 3.0}
    assert first == {"bytes.read": 5, "load": [0.001]}
    assert tap.take() is None


@pytest.mark.engine
def test_an_engine_whose_volume_is_missing_says_so_before_its_first_request(tmp_path):
    (tmp_path / "mount").symlink_to(tmp_path / "not/mounted")
    with Server(tiny_model(), tmp_path / "mount/store") as server:
        assert wait_until(lambda: value(server, "stopped", reason="unsupported"), 30) == 1


@pytest.mark.engine
def test_an_engine_that_serves_uncached_says_so_for_as_long_as_it_does(tmp_path):
    with Server(tiny_model(), tmp_path, load_format="dummy") as server:
        wait_until(lambda: value(server, "stopped", reason="identity"))  # before any request
        for _ in range(2):
            server.ask(TOKENS)
            assert value(server, "stopped", reason="identity") == value(server, "stopped") == 1
