"""The commands beside a real engine."""

import contextlib
import io
import json

import pytest
from PIL import Image

from kvoffload.cli.app import build_app
from kvoffload.cli.prompts import PromptOptions
from kvoffload.warmup.reading import require_prompts
from tests.cli.support import all_bytes
from tests.rig import BLOCK, Engine, Prompt, Server, random_tokens, run_forked, tiny_adapter, tiny_model
from tests.vllm_connector.support import hold_up, ignore_purges, let_go
from tests.warmup.support import chat, prose, request

pytestmark = pytest.mark.engine
SALT = "a-secret-salt"


def worker_store():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group().store


def flushed_counts(llm):
    worker_store().flush()
    return worker_store().counters.snapshot()


def run_all(*commands):
    """For commands that import vLLM's tokenizers, in a process that already has them."""
    results = []
    for command in commands:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            build_app(command[0])([*map(str, command), "--json"], standalone_mode=False)
        results.append(json.loads(out.getvalue()))
    return results


def test_a_purge_reaches_the_ram_tier_the_save_queue_and_the_engines_own_cache(path, cli):
    in_ram, queued, inherited = (Prompt(random_tokens(4 * BLOCK + 1, seed), salt=SALT) for seed in range(3))
    bystander = Prompt(in_ram.tokens, salt="another")
    with Engine(tiny_model(), path, settings={"ram_size": "64MiB"}) as engine:
        expected, _ = engine.generate([in_ram, bystander])
        engine.call(flushed_counts)
        engine.forget()
        assert engine.ask(in_ram).cached == engine.call(flushed_counts)["hit_tokens.ram"] == 4 * BLOCK
        engine.ask(inherited)
        engine.call(flushed_counts)
        engine.call(hold_up, "os.pwritev")
        engine.call(ignore_purges)
        engine.ask(queued)

        assert cli.json("purge", "--salt", SALT, "--yes")["blocks"] == 8
        engine.call(let_go)
        dropped = engine.call(flushed_counts)["dropped_saves.purged"]
        assert dropped and cli.json("ls", "packs", "--salt", SALT) == []

        # For a moment the engine may still serve its own copy. Neither that nor what follows it is stored.
        longer = Prompt(inherited.tokens + random_tokens(2 * BLOCK, 9), salt=SALT)
        assert engine.ask(longer).cached == 4 * BLOCK
        assert engine.call(flushed_counts)["dropped_saves.purged"] > dropped
        assert cli.json("ls", "packs", "--salt", SALT) == []

        engine.forget()
        answers = engine.generate([in_ram, queued, inherited, bystander])
        assert [answer.cached for answer in answers] == [0, 0, 0, 4 * BLOCK] and answers[0].tokens == expected.tokens
        engine.call(flushed_counts)
        engine.forget()
        again = engine.ask(in_ram)
        assert (again.cached, again.tokens) == (4 * BLOCK, expected.tokens)
        assert SALT not in engine.log
    assert SALT.encode() not in all_bytes(path)


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_explain_predicts_the_engines_own_count(kind, path, cli):
    tokens = random_tokens(6 * BLOCK + 5)
    prompts = [tokens, tokens[: 6 * BLOCK], tokens[: 3 * BLOCK + 9] + [7] * 70, random_tokens(80, 1)]
    with Engine(tiny_model(kind), path) as engine:
        engine.ask(tokens)
    cli("config", "mode=read_only")
    predicted = [cli.json("explain", "--tokens", json.dumps(prompt))["hit_tokens"] for prompt in prompts]
    with Engine(tiny_model(kind), path) as engine:
        for prompt, tokens_hit in zip(prompts, predicted, strict=True):
            assert engine.ask(prompt).cached == tokens_hit
            engine.forget()
    assert predicted[0] == 6 * BLOCK and predicted[-1] == 0


def test_explain_names_the_setting_that_changed(path, cli):
    for theta, seed in ((10000.0, 0), (20000.0, 1)):
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
        with Engine(tiny_model(), path, hf_overrides=rope) as engine:
            engine.ask(random_tokens(100, seed))
    stored, missing = cli.json("explain", "--tokens", json.dumps(random_tokens(100)))["outcomes"]
    assert (stored["hit_tokens"], missing["hit_tokens"]) == (3 * BLOCK, 0)
    assert "rope_theta" in missing["reasons"][-1]["message"]
    assert [20000.0, 10000.0] in missing["reasons"][-1]["details"]["differences"].values()


def test_chats_and_text_are_explained_pinned_purged_and_simulated(path, tmp_path):
    adapter, body, text = tiny_adapter(tmp_path / "sql"), {"messages": chat(prose(200)), "model": "sql"}, prose(100, 1)
    (file := tmp_path / "request.json").write_text(json.dumps(body))
    with Server(tiny_model(), path, enable_lora=True, lora_modules=[f"sql={adapter}"]) as server:
        chat_hit, text_hit = ((request(server, record)[0] - 1) // BLOCK * BLOCK for record in (body, {"prompt": text}))
    explain_chat, explain_text = ["explain", file, "--store", path], ["explain", "--prompt", text, "--store", path]
    changes = ([verb, file, "--store", path, *flags] for verb, *flags in (["pin"], ["purge", "--yes"]))
    (log := tmp_path / "log.jsonl").write_text(f"{json.dumps(body)}\n" * 2)
    simulate = ["simulate", log, "--model", tiny_model(), "--block-tokens", BLOCK]
    by_folder = [*explain_chat, "--adapter", f"sql={adapter}"]
    before, same, _, purged, after, other, simulated = run_forked(
        run_all, explain_chat, by_folder, *changes, explain_chat, explain_text, simulate
    )
    assert before["hit_tokens"] == same["hit_tokens"] == simulated["capacities"][-1]["hit_tokens"] == chat_hit > 0
    assert (purged["pins"], after["hit_tokens"], other["hit_tokens"]) == (1, 0, text_hit)


def test_explain_tells_one_image_from_another(path, tmp_path):
    images = [tmp_path / f"{colour}.png" for colour in ("red", "blue")]
    for image in images:
        Image.new("RGB", (40, 40), image.stem).save(image)
    (prompt,) = require_prompts(PromptOptions(prose(100)).sources(None, [str(images[0])]))
    with Server(tiny_model("llava"), path, settings={"keep_tokens": True}) as server:
        stored = (request(server, prompt.body())[0] - 1) // BLOCK * BLOCK
    same, other = run_forked(
        run_all, *(["explain", "--prompt", prose(100), "--image", i, "--store", path] for i in images)
    )
    assert (same["hit_tokens"], other["hit_tokens"]) == (stored, 0) and stored
    assert other["outcomes"][0]["reasons"][0]["kind"] == "other_media"
