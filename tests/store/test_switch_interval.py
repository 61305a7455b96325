import os
import sys
import threading

import pytest

from kvoffload.store.gil import PROMPT_SECONDS
from tests.store.kit import chain, kv_for


@pytest.fixture
def held_load(store):
    """Starts a load that goes on until the call that it returns."""
    usual, prompt, ends = sys.getswitchinterval(), chain((1, 2)), []
    store.save(prompt, kv_for(prompt))
    store.flush()

    def start():
        gate = threading.Event()
        load = store.submit_load(prompt, 0, 0, 2, lambda *_: gate.wait())
        ends.append(lambda: gate.set() or load.wait())
        return ends[-1]

    yield start
    for end in ends:
        end()
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("seconds", [0.005, 0.000249, 0.00001])
def test_it_is_short_until_the_last_load_ends_and_then_as_it_was(held_load, seconds):
    sys.setswitchinterval(seconds)
    before = sys.getswitchinterval()
    end_one, end_other = held_load(), held_load()
    assert end_one() == 2
    assert sys.getswitchinterval() == pytest.approx(min(before, PROMPT_SECONDS))
    assert end_other() == 2
    assert sys.getswitchinterval() == before


def test_one_that_the_program_sets_meanwhile_stays(held_load):
    end = held_load()
    sys.setswitchinterval(0.25)
    end()
    assert sys.getswitchinterval() == 0.25


def test_a_child_forked_during_a_load_has_the_usual_one(held_load):
    before = sys.getswitchinterval()
    held_load()
    if not (child := os.fork()):
        os._exit(sys.getswitchinterval() != before)
    assert os.waitpid(child, 0)[1] == 0
