"""KV that the last release stored from SGLang."""

import re
import shlex

import pytest

from tests.release import LATEST, release_paths
from tests.rig import random_tokens
from tests.sglang_connector.rig import Server
from tests.sglang_connector.support import FULL_HIT, NO_RAM, PROMPT, await_blocks, long_set, model, right

pytestmark = pytest.mark.engine

OTHER = random_tokens(len(PROMPT), seed=1)


def stored_by_the_release(path, **arguments):
    """Return what it answered OTHER with."""
    prelude = f"import sys; sys.path[:0] = {release_paths(LATEST)}; import kvoffload.store"
    with Server(model(), path, settings=NO_RAM, prelude=prelude, **arguments) as server:
        server.ask(PROMPT)
        output = server.ask(OTHER).output
        await_blocks(path, 40)
    return output


def test_an_engine_still_hits(path):
    stored_by_the_release(path)
    with Server(model(), path) as server:
        assert server.ask(PROMPT) == (FULL_HIT, right())


@long_set
def test_the_transformers_backend_starts_cold_and_its_warning_carries_the_kv_over(path, cli):
    expected = stored_by_the_release(path, model_impl="transformers")
    with Server(model(), path, model_impl="transformers") as server:
        assert server.ask(PROMPT).cached == 0
        await_blocks(path, 60)
        done = cli.bare(*shlex.split(re.search("starts cold.* run: kvoffload (.*)", server.log)[1]))
        assert done.code == 0, done
        assert server.ask(OTHER) == (FULL_HIT, expected)
