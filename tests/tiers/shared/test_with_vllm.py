"""Real engines with stores of their own, which meet only in the bucket."""

import contextlib
import threading

import pytest

from tests.rig import BLOCK, Engine, random_tokens, tiny_model, wait_until
from tests.rig.service import this_service
from tests.tiers.encryption.support import IDS, NEW, key_file
from tests.tiers.kit import entries
from tests.tiers.shared.seaweed import s3_environment
from tests.tiers.shared.valkey import ENVIRONMENT
from tests.vllm_connector.support import in_its_service

pytestmark = pytest.mark.engine

BLOCKS = 9
CACHED = BLOCKS * BLOCK


def engine(fleet, endpoint, name, kind="llama", settings=None, **arguments):
    settings = {"shared": fleet.url, "compression": "off", "load_timeout": 30} | (settings or {})
    return Engine(tiny_model(kind), fleet.folder / name, settings=settings, env=s3_environment(endpoint), **arguments)


def prompts(count):
    return [random_tokens(CACHED + 10, seed=seed) for seed in range(count)]


@pytest.mark.parametrize(("kind", "ranks"), [("llama", 1), ("gemma3", 2)])
def test_the_second_engines_first_request_hits(bucket, seaweed, kind, ranks):
    (prompt,) = prompts(1)
    with Engine(tiny_model(kind), tensor_parallel_size=ranks) as uncached:
        right = uncached.ask(prompt).tokens
    for name, cached in (("first", 0), ("second", CACHED)):
        with engine(bucket, seaweed.endpoint, name, kind, tensor_parallel_size=ranks) as replica:
            answer = replica.ask(prompt)
        assert (answer.tokens, answer.cached) == (right, cached)
    assert {entry.header.part for entry in entries(bucket.folder / "second")} == {h.part for h in bucket.headers()}


def test_engines_with_a_key_share_through_valkey_and_hit_after_a_restart(valkey, tmp_path):
    (prompt,), keys = prompts(1), key_file(tmp_path, NEW)
    with Engine(tiny_model()) as uncached:
        right = uncached.ask(prompt).tokens
    for name, shared, cached in (("first", valkey.url, 0), ("second", valkey.url, CACHED), ("second", None, CACHED)):
        settings = {"shared": shared, "encryption_key_file": str(keys), "load_timeout": 30}
        with Engine(tiny_model(), tmp_path / name, settings=settings, env=ENVIRONMENT) as replica:
            answer = replica.ask(prompt)
        assert (answer.tokens, answer.cached) == (right, cached)
    headers = [*valkey.headers(), *(entry.header for entry in entries(tmp_path / "second"))]
    assert {header.key_id for header in headers} == {IDS[NEW]}


def test_every_request_is_right_whatever_happens_to_the_server_or_the_objects(proxied, proxy, seaweed):
    damaged, deleted, frozen, killed, *spare = everything = prompts(7)
    names = {}
    with engine(proxied, proxy.endpoint, "first") as first:
        for prompt in (damaged, deleted):
            first.ask(prompt)
            wait_until(lambda: len(proxied.names()) > len(names))
            names[id(prompt)] = (set(proxied.names()) - set(names.values())).pop()
        first.generate(everything[2:])
    with Engine(tiny_model()) as uncached:
        right = {id(prompt): uncached.ask(prompt).tokens for prompt in everything}

    def cached(prompt):
        answer = second.ask(prompt)
        assert answer.tokens == right[id(prompt)]
        return answer.cached

    def is_download(request):
        return request.path.endswith(".pack") and int(request.headers.get("range", "-0").rpartition("-")[2]) > 10**5

    with engine(proxied, proxy.endpoint, "second", settings={"load_timeout": 3}) as second:
        proxied.flip(names[id(damaged)], -1)
        assert cached(damaged) == CACHED - BLOCK

        def delete_once_it_was_found(request):
            if is_download(request):
                seaweed.client().delete(request.path.split("/", 2)[2])

        proxy.intercept = delete_once_it_was_found
        assert cached(deleted) == 0
        assert names[id(deleted)] in "".join(request.path for request in proxy.requests if is_download(request))
        proxy.intercept = lambda request: None

        with contextlib.ExitStack() as freeze:
            thawed = threading.Event()
            freeze.callback(thawed.set)
            proxy.midway = lambda request: (freeze.enter_context(seaweed.frozen()), thawed.wait())
            assert cached(frozen) == 0
            assert cached(spare.pop()) == 0
            proxy.midway = lambda request: None
        wait_until(lambda: second.call(is_sharing))
        assert cached(spare.pop()) == CACHED

        def kill_the_server(request):
            seaweed.kill()
            raise ConnectionResetError

        proxy.midway = kill_the_server
        assert cached(killed) == 0
        assert not seaweed.is_running
        second.forget()
        assert (cached(damaged), cached(spare.pop())) == (CACHED, 0)


def is_sharing(llm):
    return in_its_service(lambda: this_service().core.shared.is_up())
