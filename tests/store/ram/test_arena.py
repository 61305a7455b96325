import random

from hypothesis import given
from hypothesis import strategies as st

from kvoffload.store.ram.arena import Arena
from tests.store import kit

PAGE = 4096


def test_touching_ahead_writes_only_pages_that_nobody_has_had_and_gives_them_back():
    arena = Arena(16 * PAGE)
    arena.whole().fill(9)
    held = arena.take(PAGE)
    arena.take(PAGE)  # and returned at once
    arena.touch_ahead(4 * PAGE)
    assert arena.whole()[::PAGE].tolist() == [9, 9, 0, 0, 0] + [9] * 11
    arena.touch_ahead(8 * PAGE)  # would leave others too little
    assert arena.whole()[5 * PAGE :].all()
    del held
    assert arena.take(16 * PAGE) is not None


def test_touches_that_overlap_in_time_do_not_add_up(monkeypatch):
    arena = Arena(16 * PAGE)
    pages = arena.whole()
    pages.fill(9)
    monkeypatch.setattr(arena, "whole", lambda: arena.touch_ahead(2 * PAGE) or pages)
    arena.touch_ahead(2 * PAGE)
    assert pages[::PAGE].tolist() == [0, 0] + [9] * 14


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
        if (array := arena.take(size)) is not None:
            array[:] = number % 256
            held[place] = (array[size // 2 :].reshape(1, -1), number % 256)
        del array
        arena.touch_ahead(size)
        assert all((view == value).all() for view, value in held.values())
    held.clear()
    assert arena.take(64 << 10) is not None
