"""A group that a request reads only from some block on, as a drafter's, is needed only from there."""

from dataclasses import replace

import pytest

from tests.tiers.kit import chain, namespace, open_store, part, save

DRAFTED = namespace(parts=[part(group=0), part(group=1, window=4)])
PROMPT = chain((1, 10), ns=DRAFTED)


@pytest.mark.parametrize("tier", ["ram", "disk", "shared"])
def test_the_hit_goes_as_far_as_the_blocks_that_are_read(tmp_path, tier):
    (tmp_path / "shared").mkdir()
    settings = {"ram": {"disk_size": 0, "ram_size": "8MiB"}, "shared": {"shared": f"file://{tmp_path / 'shared'}"}}
    with open_store(tmp_path / "a", **settings.get(tier, {})) as writer:
        assert save(writer, PROMPT) and save(writer, PROMPT.head(9), part=1, start=7)
        with open_store(tmp_path / "b", **settings["shared"]) as other:
            store = other if tier == "shared" else writer
            hits = [store.lookup(replace(PROMPT, tails={1: first})) for first in (6, 7, 8, 9, 10, 30)]
            assert (store.lookup(PROMPT), hits) == (0, [6, 9, 9, 9, 10, 10])
