import random

from hypothesis import given
from hypothesis import strategies as st

from kvoffload.tiers.ram.arena import Arena
from tests.tiers import kit

PAGE = 4096


def test_touching_ahead_changes_no_byte_and_claims_each_page_once():
    arena = Arena(16 * PAGE)
    arena.whole().fill(9)
    touch = arena.claim_untouched(4 * PAGE)
    assert arena.claim_untouched(4 * PAGE) is None
    touch()
    assert (arena.whole() == 9).all() and arena.take(16 * PAGE) is not None


def test_saves_keep_their_bytes_while_pages_are_touched_ahead(tmp_path):
    rng = random.Random(0)
    chains = [kit.chain((token, rng.randint(1, 30))) for token in range(60)]
    with kit.open_store(tmp_path, ram_size="12MiB") as store:
        for chain in chains:
            store.save(chain, kit.kv_for(chain))
        assert store.flush()
        assert [kit.load(store, chain) for chain in chains] == list(map(len, chains))
        assert store.counters.snapshot()["hit_tokens.disk"] == 0


@given(st.lists(st.tuples(st.integers(1, 20000), st.integers(0, 10))))
def test_the_arena_never_hands_out_bytes_that_a_view_still_holds(steps):
    arena, held = Arena(64 << 10), {}
    for number, (size, place) in enumerate(steps):
        held.pop(place, None)
        if (extent := arena.take(size)) is not None:
            extent.array(size)[:] = number % 256
            kept = extent.split(extent.address + size // 2)[1] if number % 2 else extent
            held[place] = (kept.array(size - size // 2).reshape(1, -1), number % 256)
        extent = kept = None
        assert all((view == value).all() for view, value in held.values())
    held.clear()
    assert arena.take(64 << 10) is not None
