"""Old folders hold a real engine's KV, and real engines are served what was migrated."""

import json
import shutil
import stat

import pytest

from kvoffload.warmup.reading import require_prompts
from tests.migration.kit import old_hashes, write_log
from tests.migration.old_tier import write_old_tier
from tests.rig import BLOCK, Engine, Prompt, random_tokens, run_forked, tiny_adapter, tiny_model
from tests.tiers.kit import check_store, cli_json, run_cli, snapshot

pytestmark = pytest.mark.engine

SAMPLE, LONG = random_tokens(4 * BLOCK + 5, seed=1), random_tokens(8 * BLOCK + 5, seed=2)
BRANCH = LONG[: 3 * BLOCK + 7] + random_tokens(3 * BLOCK, seed=3)
PROMPTS, HITS = [SAMPLE, LONG, BRANCH], [4 * BLOCK, 8 * BLOCK, 6 * BLOCK]
RPC = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}


def one_by_one(engine, prompts):
    """Each without the help of the engine's own cache."""
    return [(engine.forget(), engine.ask(prompt))[1] for prompt in prompts]


def tokens_of(answers):
    return [answer.tokens for answer in answers]


def namespace_ids(store):
    return {path.stem for path in (store / "namespaces").iterdir()}


def import_arguments(tmp_path, *requests):
    log = write_log(tmp_path / "log.jsonl", *(requests or ({"prompt": prompt} for prompt in PROMPTS)))
    return ("migrate", "import", tmp_path / "old", "--requests", log, "--store", tmp_path / "store", "--trust-source")


@pytest.mark.parametrize(
    ("kind", "old", "blocks_per_file", "new", "seed"),
    [
        ("llama", {}, 1, {}, None),
        ("llama", {"prefix_caching_hash_algo": "xxhash_cbor", "tensor_parallel_size": 2}, 2, {}, "77"),
        ("llama", {"prefix_caching_hash_algo": "sha256_cbor"}, 1, {"tensor_parallel_size": 2}, None),
        ("gemma3", {"prefix_caching_hash_algo": "xxhash"}, 1, {}, "77"),
    ],
    ids=["default", "from-tp2-in-pairs", "to-tp2", "sliding-window"],
)
def test_a_running_engine_hits_what_was_imported(tmp_path, kind, old, blocks_per_file, new, seed):
    with Engine(tiny_model(kind), env=RPC | ({"PYTHONHASHSEED": seed} if seed else {}), **old) as engine:
        uncached = one_by_one(engine, PROMPTS)
        engine.forget()
        engine.call(write_old_tier, tmp_path / "old", PROMPTS, blocks_per_file)
    before = snapshot(tmp_path / "old")
    with Engine(tiny_model(kind), tmp_path / "store", **new) as engine:
        engine.ask(SAMPLE)
    with Engine(tiny_model(kind), tmp_path / "store", **new) as engine:
        report = cli_json(*import_arguments(tmp_path), *(["--seed", seed] if seed else []))
        answers = one_by_one(engine, PROMPTS)
    assert [answer.cached for answer in answers] == HITS
    assert tokens_of(answers) == tokens_of(uncached)
    assert report["blocks"] >= 11 and report["proof"]["blocks"] == 4 and not report["dropped"]
    assert cli_json(*import_arguments(tmp_path), *(["--seed", seed] if seed else []))["blocks"] == 0
    assert snapshot(tmp_path / "old") == before
    check_store(tmp_path / "store")


def test_a_folder_of_other_weights_at_the_same_path_is_refused(tmp_path):
    model = shutil.copytree(tiny_model(seed=1), tmp_path / "model")
    with Engine(model) as engine:
        engine.call(write_old_tier, tmp_path / "old", PROMPTS)
    shutil.copytree(tiny_model(), model, dirs_exist_ok=True)
    with Engine(model, tmp_path / "store") as engine:
        engine.ask(SAMPLE)
    before = snapshot(tmp_path / "store")
    done = run_cli(*import_arguments(tmp_path))
    assert done.returncode == 2 and "does not hold what this engine computes" in done.stderr
    assert snapshot(tmp_path / "store") == before


def test_text_and_chats_in_the_log_are_tokenized_as_the_engine_does(tmp_path):
    text, messages = "a few words " * 12, [{"role": "user", "content": "some others " * 12}]
    with Engine(tiny_model()) as engine:
        chat = engine.call(lambda llm: list(llm.chat(messages, use_tqdm=False)[0].prompt_token_ids))
        engine.call(write_old_tier, tmp_path / "old", [SAMPLE, text, chat])
    with Engine(tiny_model(), tmp_path / "store") as engine:
        engine.ask(SAMPLE)
    arguments = import_arguments(tmp_path, {"prompt": SAMPLE}, {"prompt": text}, {"messages": messages})

    def run_command():
        from kvoffload.cli.app import build_app

        assert not build_app("migrate")(list(map(str, arguments)), standalone_mode=False)

    run_forked(run_command)
    with Engine(tiny_model(), tmp_path / "store") as engine:
        assert [answer.cached for answer in one_by_one(engine, [text, chat])] == [4 * BLOCK, len(chat) // BLOCK * BLOCK]


def test_neither_side_of_the_old_collision_gets_its_bytes_through_any_migration(tmp_path):
    store, foo = tmp_path / "store", ("foo", tiny_adapter(tmp_path / "foo"))
    adapter, salted, plain = Prompt(LONG, lora=foo), Prompt(LONG, salt="foo"), Prompt(LONG)
    names = {1: old_hashes(LONG, BLOCK, lora="foo"), 2: old_hashes(LONG, BLOCK, salt="foo")}
    with Engine(tiny_model(), enable_lora=True) as engine:
        _, *uncached = engine.call(write_old_tier, tmp_path / "old", [SAMPLE, adapter, salted, plain], names=names)
    # One file stands for the first block of both, and it holds the adapter's KV.
    assert names[1][0] == names[2][0] and len(list((tmp_path / "old").rglob("*.bin"))) == 4 + 3 * 8 - 1
    assert uncached[0].tokens != uncached[1].tokens

    def check(store, hits, **arguments):
        with Engine(tiny_model(), store, settings={"mode": "read_only"}, enable_lora=True, **arguments) as engine:
            answers = one_by_one(engine, [adapter, salted, plain])
        assert [answer.cached for answer in answers] == hits
        assert tokens_of(answers) == tokens_of(uncached)

    with Engine(tiny_model(), store, enable_lora=True) as engine:
        engine.ask(SAMPLE)
    check(store, [0, 0, 0])

    requests = [{"prompt": LONG, "model": "foo"}, {"prompt": LONG, "cache_salt": "foo"}]
    arguments = import_arguments(tmp_path, {"prompt": SAMPLE}, *requests, {"prompt": LONG})
    report = cli_json(*arguments, cwd=tmp_path)
    assert (report["blocks"], report["dropped"]) == (8, {"unattributed": 15})
    to_warm = tmp_path / report["warm_file"]
    assert [json.loads(line) for line in to_warm.read_text().splitlines()] == requests
    assert [(p.model, p.cache_salt) for p in require_prompts(to_warm)] == [("foo", None), (None, "foo")]
    assert stat.S_IMODE(to_warm.stat().st_mode) == 0o600
    check(store, [0, 0, 8 * BLOCK])

    (old,) = namespace_ids(store)
    with Engine(tiny_model(), store, enable_lora=True, tensor_parallel_size=2) as engine:
        engine.ask(SAMPLE)
    (new,) = namespace_ids(store) - {old}
    cli_json("migrate", "rehome", old, new, "--store", store)
    cli_json("export", tmp_path / "bundle", "--store", store)
    cli_json("import", tmp_path / "bundle", "--store", tmp_path / "node")
    check(tmp_path / "node", [0, 0, 8 * BLOCK], tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("kind", "old_engine", "new_engine"),
    [
        ("llama", {}, {"tensor_parallel_size": 2}),
        ("llama", {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}),
        ("gemma3", {}, {"tensor_parallel_size": 2}),
    ],
    ids=["tp1-to-tp2", "tp2-to-pp2", "sliding-window"],
)
def test_a_rehomed_cache_serves_an_engine_of_another_size(tmp_path, kind, old_engine, new_engine):
    store, prompts, lora = tmp_path / "store", [LONG, BRANCH, Prompt(LONG, salt="acme")], {}
    if not old_engine and kind == "llama":
        prompts.append(Prompt(LONG, lora=("sql", tiny_adapter(tmp_path / "sql"))))
        lora = {"enable_lora": True}
    with Engine(tiny_model(kind), **lora, **new_engine) as engine:
        uncached = one_by_one(engine, prompts)
    with Engine(tiny_model(kind), store, **lora, **old_engine) as engine:
        one_by_one(engine, [SAMPLE, *prompts])
    (old,) = namespace_ids(store)
    with Engine(tiny_model(kind), store, **lora, **new_engine) as engine:
        assert engine.ask(SAMPLE).cached == 0
    (offer,) = (row for row in cli_json("migrate", "--store", store)["migrations"] if row["migration"] == "rehome")
    assert offer["applies"] and offer["command"].split()[3] == old[:12]
    report = cli_json(*offer["command"].split()[1:], "--store", store)
    assert report["proof"]["blocks"] == 4 and not report["dropped"]
    with Engine(tiny_model(kind), store, **lora, **new_engine) as engine:
        answers = one_by_one(engine, prompts)
    assert [answer.cached for answer in answers] == [8 * BLOCK, 6 * BLOCK, 8 * BLOCK, 8 * BLOCK][: len(prompts)]
    assert tokens_of(answers) == tokens_of(uncached)


@pytest.mark.parametrize("folder", ["newer store", "vllm tier"])
def test_an_engine_leaves_a_newer_store_or_another_cache_alone(tmp_path, folder):
    with Engine(tiny_model()) as engine:
        (uncached,) = engine.call(write_old_tier, tmp_path / "vllm tier", [LONG])
    with Engine(tiny_model(), tmp_path / "newer store") as engine:
        engine.ask(LONG)
    (tmp_path / "newer store/kvoffload-format-1").rename(tmp_path / "newer store/kvoffload-format-3")
    before = snapshot(tmp_path / folder)
    if folder == "vllm tier":
        with pytest.raises(RuntimeError, match="not a kvoffload store"):
            Engine(tiny_model(), tmp_path / folder)
    else:
        with Engine(tiny_model(), tmp_path / folder) as engine:
            assert one_by_one(engine, [LONG, LONG]) == [uncached, uncached] and uncached.cached == 0
            assert "upgrade kvoffload" in engine.log
    assert snapshot(tmp_path / folder) == before
