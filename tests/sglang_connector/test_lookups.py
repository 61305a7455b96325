"""The queue of lookups by itself, with no engine."""

import weakref
from unittest import mock

from kvoffload_sglang.attempt import Attempt
from kvoffload_sglang.lookups import Lookups
from tests.tiers.kit import chain


class Request:
    def finished(self):
        return False


def test_a_long_queue_behind_a_slow_index_costs_a_poll_one_estimate_for_each_request():
    slacks, model, store = [], mock.Mock(), mock.Mock(expect=lambda _: None, probe=lambda *_, local: None)
    store.settings.load_timeout, model.computing_seconds.return_value = 600, 1.0
    model.may_await_lookup = lambda start, stop, waited, slack: slacks.append(slack()) or True
    lookups, requests = Lookups(store, model, *[mock.Mock()] * 3, [0], 10**6), [Request() for _ in range(400)]
    for number, request in enumerate(requests):
        lookups.add(attempt := Attempt(number, weakref.ref(request), None, 100, 0, mode="on", chain=chain((1, 2))))
        if number % 2:  # the others have nothing to look up, and only wait for their turn
            lookups.await_answer(attempt)
    lookups.poll()
    assert slacks == list(range(1, 201)) and model.computing_seconds.call_count <= 200
    lookups.remove(0)
    lookups.poll()
    assert slacks[200:] == list(range(200))
