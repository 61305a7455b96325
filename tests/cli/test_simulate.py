import gzip
import json
import random
from xml.etree import ElementTree

import pytest

from benchmarks.trace import lru_hits
from tests.rig import tiny_model
from tests.tiers.kit import catalog_of, chain, open_store, save
from tests.warmup.bodies import BODIES, TEMPLATE
from tests.warmup.support import pictured, prose


def conversations(count, longest=8):
    """Each request goes on from a point of an earlier one. An id stands for a block and all before it."""
    rng, requests, fresh = random.Random(0), [[]], iter(range(10**9))
    for _ in range(count):
        earlier = rng.choice(requests[-30:])
        head = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
        requests.append(head + [next(fresh) for _ in range(rng.randint(0 if head else 1, longest))])
    return requests[1:]


def trace(requests):
    """With a partial block at the end of each, as real traces have."""
    lines = ({"timestamp": 0, "input_length": 512 * len(ids) + 7, "hash_ids": [*ids, -1]} for ids in requests)
    return "".join(f"{json.dumps(line)}\n" for line in lines)


@pytest.fixture
def simulate(cli):
    def simulate(data, *flags, code=0):
        done = cli.bare("simulate", "-", "--json", *flags, stdin=data.encode() if isinstance(data, str) else data)
        assert done.code == code, done
        return json.loads(done.out) | {"errors": done.err}

    return simulate


@pytest.mark.parametrize(("count", "longest"), [(1100, 8), (40, 400)])
def test_its_curves_are_exact_lru_the_optimum_and_the_policy_between(count, longest, simulate):
    requests = conversations(count, longest)
    found = simulate(trace(requests), "--capacity", "1%,5%", "--capacity", "100%")
    assert found["distinct_blocks"] == len({block for ids in requests for block in ids})
    assert len({point["hit_tokens"] for point in found["capacities"]}) == 3
    for point in found["capacities"]:
        tokens = sum(512 * len(ids) + 7 for ids in requests)
        assert point["lru_hit_rate"] == 512 * lru_hits(requests, point["blocks"]) / tokens
        assert 0.98 * point["lru_hit_rate"] <= point["hit_rate"] == point["hit_tokens"] / tokens
        assert max(point["hit_rate"], point["lru_hit_rate"]) <= point["optimal_hit_rate"]


def test_the_optimum_of_a_cycle_keeps_what_fits(simulate):
    (point,) = simulate(trace([[1], [2], [3], [4]] * 5), "--capacity", "50%")["capacities"]
    assert (point["lru_hit_rate"], round(point["optimal_hit_rate"] * 20 * 519 / 512)) == (0, 8)


def test_ram_in_front_keeps_hits_that_a_write_budget_costs(simulate):
    text = trace(conversations(600))
    free, tight, with_ram = (
        simulate(text, "--capacity", "50%", *flags)["capacities"][0]
        for flags in ([], ["--disk-writes-per-day", "10%"], ["--disk-writes-per-day", "10%", "--ram-size", "10%"])
    )
    assert 0.05 < tight["written_tokens"] / free["written_tokens"] <= 0.1
    assert 0 < tight["hit_tokens"] < with_ram["hit_tokens"] <= free["hit_tokens"]


def test_a_budget_in_bytes_goes_by_the_traces_timestamps(simulate):
    lines = ({"timestamp": 432_000 * n, "input_length": 512, "hash_ids": [n]} for n in range(401))  # for two days
    flags = ("--capacity", "100%", "--bytes-per-token", 1, "--disk-writes-per-day", 100 * 512)
    (point,) = simulate("\n".join(map(json.dumps, lines)), *flags)["capacities"]
    assert 180 <= point["written_tokens"] / 512 <= 200


def test_the_unit_of_a_timestamp_is_known_or_asked_for(simulate, cli):
    def trace_of(timestamp, **more):  # for two days
        lines = ({"timestamp": timestamp(432 * n), "input_length": 16, "hash_ids": [n]} | more for n in range(401))
        return "\n".join(map(json.dumps, lines))

    flags = ("--capacity", "100%", "--bytes-per-token", 1, "--disk-writes-per-day", 100 * 16)
    expected = simulate(trace_of(lambda seconds: str(1000 * seconds)), *flags, "--block-tokens", 16)
    assert 180 <= expected["capacities"][0]["written_tokens"] / 16 <= 200
    assert simulate(trace_of(lambda seconds: seconds + 0.25, chat_id=1, parent_chat_id=-1), *flags) == expected
    for start in (0.25, 1_772_625_600):
        text, sized = trace_of(lambda seconds, start=start: start + seconds), (*flags, "--block-tokens", 16)
        done = cli.bare("simulate", "-", *sized, stdin=text.encode())
        assert done.code == 2 and "--field timestamp=seconds" in done.err
        assert (
            simulate(text.replace("hash_ids", "ids"), *sized, "--field=timestamp=seconds", "--field=ids=hash_ids")
            == expected
        )
    assert simulate(text, "--block-tokens", 16)["requests"] == 401


def test_dynamos_trace_is_replayed_in_order_of_arrival_with_models_apart(simulate):
    def ended(second, first_id, model="a", block_size=64):
        replay = {"trace_block_size": block_size, "input_length": 70, "input_sequence_hashes": [first_id, 2**64 - 1]}
        request = {"model": model, "request_received_ms": 1000 * second, "replay": replay}
        return {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}

    tool = {"schema": "dynamo.request.trace.v1", "event_type": "tool_end"}
    events = [tool, ended(0, 1), ended(2, 2), {"event": ended(1, 1)}, ended(3, 2, "b"), ended(4, 1, block_size=16)]
    found = simulate("\n".join(map(json.dumps, events)), "--capacity", "33%", code=1)
    assert (found["requests"], found["block_tokens"], found["distinct_blocks"]) == (4, 64, 3)
    assert found["capacities"][0]["lru_hit_rate"] == 64 / 280 and "stdin:6" in found["errors"]


@pytest.mark.slow
def test_a_table_counts_with_its_questions_or_not_at_all(simulate, cli):
    rows = "".join(f"Be brief and exact.,{prose(100, seed)}\n" for seed in range(8))
    table, flags = f"system_prompt,question\n{rows}", ("--model", tiny_model(), "--capacity", "100%")
    done = cli.bare("simulate", "-", *flags, stdin=table.encode())
    assert done.code == 2 and "--field question=user" in done.err
    found = simulate(table, *flags, "--field", "question=user")
    assert found == simulate(table.replace("question", "prompt", 1), *flags)
    assert found["requests"] == 8 and found["capacities"][0]["hit_rate"] < 0.3


def test_it_predicts_a_real_store(path, simulate):
    requests, hits = conversations(150), 0
    with open_store(path, disk_size="1MiB") as store:
        for ids in requests:
            hits += store.lookup(each := chain(*((block, 1) for block in ids)))
            save(store, each)
    with catalog_of(path) as catalog:
        held = sum(entry.blocks for entry in catalog.entries())
    # Headers and the index make a real store's room waver, the more so for blocks as small as these.
    sizes = f"{held * 4 // 5 * 512},{held * 5 // 4 * 512},100%"
    low, high, most = simulate(trace(requests), "--bytes-per-token", 1, "--capacity", sizes)["capacities"]
    assert low["hit_tokens"] <= hits * 512 <= high["hit_tokens"] < most["hit_tokens"]


def test_a_request_log_keeps_tenants_and_adapters_apart(simulate):
    tags = [{}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"model": "sql"}]
    found = simulate("".join(json.dumps({"prompt": list(range(40)), **more}) + "\n" for more in tags))
    assert (found["distinct_blocks"], found["capacities"][-1]["hit_tokens"], found["prompt_tokens"]) == (8, 64, 240)


def test_the_table_and_the_plot(cli, tmp_path):
    (tmp_path / "trace").write_text(trace([[1, 2], [3, 4], [1, 2], [1, 2]]))
    flags = ("--bytes-per-token", "2KiB", "--capacity", "2MiB,4MiB", "--plot", tmp_path / "plot.svg")
    rows = [line.split() for line in cli.bare("simulate", tmp_path / "trace", *flags).out.splitlines()[-2:]]
    assert rows == [
        ["2.0", "MiB", "1,024", "50%", "6.0", "MiB", "24.8%", "49.7%", "24.8%", "#" * 20],
        ["4.0", "MiB", "2,048", "100%", "4.0", "MiB", "49.7%", "49.7%", "49.7%", "#" * 40],
    ]
    plot = ElementTree.parse(tmp_path / "plot.svg")
    first, second = ({axis: float(dot.get(axis)) for axis in ("cx", "cy")} for dot in plot.findall("{*}circle"))
    assert first["cx"] < second["cx"] and first["cy"] > second["cy"]
    assert {"2.0 MiB", "49.7%", "LRU", "optimum"} <= {text.text for text in plot.findall("{*}text")}


def test_a_trace_as_people_save_it(simulate):
    text = trace(conversations(10))
    expected = simulate(text)
    for data in (
        gzip.compress(text.encode()),
        text.replace("\n", "\r\n\r\n").encode("utf-16"),
        f"\ufeff# a comment\n{text}".replace('"timestamp": 0', '"timestamp": NaN').encode(),
        *(json.dumps([json.loads(line) for line in text.splitlines()], indent=indent) for indent in (None, 2)),
    ):
        assert simulate(data) == expected


def test_bad_lines_are_reported_by_number_and_the_rest_is_used(simulate):
    found = simulate(
        trace([[1]]) + '{"input_length": 5\n{"input_length": 64, "hash_ids": [1, 2, 3]}\n' + trace([[1]]), code=1
    )
    assert (found["requests"], found["bad_lines"], found["capacities"][-1]["hit_tokens"]) == (2, 2, 512)
    assert "stdin:2" in found["errors"] and "stdin:3" in found["errors"] and "--block-tokens" in found["errors"]


@pytest.mark.parametrize(
    ("data", "flags", "cause"),
    [
        ("", [], "stdin: it holds no"),
        ('{"prompt": "text"}', [], "--model"),
        (trace([[1]]), ["--capacity", "1GiB"], "--bytes-per-token"),
        (trace([[1]]), ["--bytes-per-token", "1", "--disk-writes-per-day", "1GiB"], "timestamps"),
        (trace([[1]]), ["--capacity", "0%"], "not a share"),
        (trace([[1]]), ["--engines", "8"], "need --pool-size"),
        (trace([[1]]), ["--pool-size", "80GiB"], "--bytes-per-token"),
        (trace([[1]]), ["--pool-size", "80", "--bytes-per-token", "1"], "does not hold one block"),
        (trace([[1]]), ["--pool-size", "50%", "--ram-size", "1GiB,lots", "--bytes-per-token", "1"], "'lots'"),
        (trace([[1]]), ["--pool-size", "50%", "--disk-writes-per-day", "10%"], "needs a disk"),
        (trace([[1, 2]]), ["--ram-size", "50%,100%", "--plot", "/dev/null"], "one curve"),
        (trace([[1]]), ["--plot", "/no/such/plot.svg"], "/no/such"),
    ],
)
def test_bad_input(data, flags, cause, cli):
    done = cli.bare("simulate", "-", *flags, stdin=data.encode())
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1) and cause in done.err


def agent(*requests, **more):
    turns = [
        it if isinstance(it, dict) else {"t": it[0], "in": 64 * len(it[1]) + 5, "hash_ids": it[1]} for it in requests
    ]
    return {"block_size": 64, "hash_id_scope": "local", "requests": turns} | more


@pytest.mark.parametrize(("scope", "hits"), [("local", 2 + 2), ("global", 2 + 2 + 3)])
def test_an_agents_ids_mean_nothing_outside_its_conversation(scope, hits, simulate, cli, tmp_path):
    records = [agent((0, [1, 2]), (9, [1, 2, 3]), hash_id_scope=scope)] * 2
    found = simulate("\n".join(map(json.dumps, records)))
    assert (found["requests"], found["block_tokens"], found["capacities"][-1]["hit_tokens"]) == (4, 64, hits * 64)
    for number, record in enumerate(records):
        (tmp_path / f"{number}.json").write_text(json.dumps(record, indent=1))
    assert json.loads(cli.bare("simulate", tmp_path, "--json").out)["capacities"] == found["capacities"]


def test_agents_and_subagents_take_turns_by_time(simulate):
    def hits(*records):
        return simulate("\n".join(map(json.dumps, records)), "--capacity", "50%")["capacities"][0]["lru_hit_rate"]

    assert hits(agent((0, [1]), (1, [1])), agent((2, [1]), (3, [1]))) == 128 / (4 * 69)
    assert hits(agent((0, [1]), (2, [1])), agent((1, [1]), (3, [1]))) == 0
    assert hits(agent((10, [1]), {"t": 11, "requests": agent((0, [2]), (2, [2]))["requests"]}, (12, [1]))) == 0
    found = simulate(json.dumps([agent((0, [1])), agent((0, [1]), block_size=16), agent({"in": 9000})]), code=1)
    assert (found["requests"], found["bad_lines"]) == (1, 2) and "16 tokens, and not 64" in found["errors"]


@pytest.mark.slow
def test_recorded_requests_of_every_api_count_with_their_tools_times_and_images(simulate, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(TEMPLATE.replace("message.content or ''", "'' + message.content"))
    bodies = [(route, body(0)) for route, body in BODIES.items()] + [
        ("/v1/chat/completions", {"messages": pictured(0)})
    ]
    again = [*bodies, *bodies, ("/v1/responses", {"input": "More", "previous_response_id": "r"})]
    lines = (
        json.dumps({"time": f"2026-03-0{1 + at}T00:00:00Z", "url": route, "body": body})
        for at, (route, body) in enumerate(again)
    )
    log, flags = "\n".join(lines), ("--model", tiny_model(), "--capacity", "100%")
    found = simulate(log, *flags, "--chat-template", template, "--disk-writes-per-day", "1GiB")
    assert (found["requests"], found["errors"]) == (8, "kvoffload: skipped: 1 server_state\n")
    assert 0.46 < found["capacities"][0]["hit_rate"] < 0.55
    assert simulate(log, *flags)["prompt_tokens"] < found["prompt_tokens"] - 6 * 100  # whose template has no tools


def test_ram_adds_to_the_engines_pools(simulate):
    """Prompts that fill 80% of both together, repeated at random."""
    prompts, rng = [list(range(8 * n, 8 * n + 8)) for n in range(40)], random.Random(0)
    text = trace(prompts + rng.choices(prompts, k=200))
    flags = ("--bytes-per-token", 1, "--pool-size", 100 * 512, "--engines", 2)
    points = simulate(text, *flags)["capacities"]
    assert [(it["ram_bytes"] // 512, it["blocks"]) for it in points] == [(ram, 0) for ram in (0, 100, 200, 400, 800)]
    none, _, one_pool, ample, _ = points
    assert 0.5 < none["hit_rate"] / ample["hit_rate"] < 0.75 and none["ram_hit_rate"] == 0
    assert one_pool["hit_tokens"] == ample["hit_tokens"] == 200 * 8 * 512
    for point in points:
        assert point["hit_rate"] == pytest.approx(point["engine_hit_rate"] + point["ram_hit_rate"])
        assert point["hit_rate"] <= point["optimal_hit_rate"]
    (moving,) = simulate(text, *flags, "--routing", "round-robin", "--ram-size", 200 * 512)["capacities"]
    assert moving["engine_hit_rate"] < 0.7 * none["engine_hit_rate"] and moving["hit_rate"] < 0.9 * ample["hit_rate"]
    (with_disk,) = simulate(text, *flags, "--ram-size", 0, "--capacity", "100%")["capacities"]
    assert (with_disk["hit_rate"], with_disk["engine_hit_rate"]) == (ample["hit_rate"], none["engine_hit_rate"])


def test_one_engines_pool_is_an_exact_lru(simulate):
    requests = conversations(200)
    (point,) = simulate(trace(requests), "--bytes-per-token", 1, "--pool-size", 512 * 40, "--ram-size", 0)["capacities"]
    assert point["hit_tokens"] == 512 * lru_hits(requests, 40)


def test_a_system_prompt_does_not_draw_all_requests_to_one_engine(simulate):
    prompts = [[0, 1, 2, 3, 10 + n] for n in range(40)]
    flags = ("--bytes-per-token", 1, "--pool-size", 512 * 24, "--engines", 4, "--ram-size", 0)
    (point,) = simulate(trace(prompts * 5), *flags)["capacities"]
    assert point["hit_tokens"] > 512 * (4 * 196 + 0.7 * 160)


def test_the_table_and_the_plot_of_ram_sizes(cli, tmp_path):
    (tmp_path / "trace").write_text(trace([[1, 2], [3, 4], [1, 2], [1, 2]]))
    flags = ("--pool-size", "50%", "--ram-size", "0,50%,100%", "--plot", tmp_path / "plot.svg")
    rows = [line.split()[:6] for line in cli.bare("simulate", tmp_path / "trace", *flags).out.splitlines()[-3:-1]]
    assert rows == [
        ["0", "24.8%", "0.0%", "24.8%", "49.7%", "24.8%"],
        ["1,024", "24.8%", "24.8%", "49.7%", "49.7%", "49.7%"],
    ]
    plot = ElementTree.parse(tmp_path / "plot.svg")
    assert len(plot.findall("{*}circle")) == 2
    assert "capacity of RAM in tokens" in {text.text for text in plot.findall("{*}text")}


def test_sessions_in_turn_gain_from_the_pool_and_ram_together(simulate):
    """RAM alone could hold a third of them."""
    text = trace([list(range(10 * n, 10 * n + 10)) for n in range(60)] * 8)
    (point,) = simulate(text, "--pool-size", "33%", "--ram-size", "33%")["capacities"]
    assert point["lru_hit_rate"] == 0 and point["hit_rate"] > 0.38 * 7 / 8
