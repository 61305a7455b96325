import functools
import shutil

from tests.rig import BLOCK, Engine, Prompt, random_tokens, tiny_model
from tests.rig.engine import scheduler_of

TOKENS = random_tokens(5 * BLOCK + 7)
HIT = 5 * BLOCK


def copy_of(model, folder):
    """Overwrites in place whatever model is there."""
    return shutil.copytree(model, folder, dirs_exist_ok=True)


@functools.cache
def uncached(seed=0, **arguments):
    """The tokens that an engine without a cache answers TOKENS with."""
    with Engine(tiny_model(seed=seed), **arguments) as engine:
        return engine.ask(Prompt(TOKENS)).tokens


def ask_once(model, store, prompt=TOKENS, **arguments):
    with Engine(model, store, **arguments) as engine:
        answer = engine.ask(prompt)
    return answer.cached, answer.tokens


def packs(store):
    return sorted(path.name for path in (store / "packs").rglob("*") if path.is_file())


def assert_refused(engine, reason, remedy):
    """The reason was counted, and logged with its remedy."""
    assert any(f"({reason})" in line and remedy in line for line in engine.log.splitlines()), engine.log[-3000:]
    assert engine.call(counters).get(f"bypass.{reason}", 0) > 0


def counters(llm):
    """Of the scheduler and the worker, which share a process here."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return scheduler_of(llm).connector.store.counters.snapshot() + get_kv_transfer_group().store.counters.snapshot()
