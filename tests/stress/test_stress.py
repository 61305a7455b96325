"""The soak and the fuzz targets, small, so that they keep working."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stress import parsers, service_soak, soak


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    counts = soak.soak(tmp_path, kills=20, files=200, seed=0)
    assert {name: counts[name] for name in soak.FAILURES} == dict.fromkeys(soak.FAILURES, 0)
    assert counts["loaded"] and counts["checked_for_loss"] and counts["damaged_files"] == 200
    assert counts["purges"] and counts["stops"] and counts["spoilt_settings"]


@settings(max_examples=300)
@given(st.sampled_from(parsers.corpus()), st.integers(1, 700), st.binary(max_size=4), st.integers(0, 4))
def test_parsers_refuse_or_survive_any_edit(sample, position, inserted, removed):
    position = 1 + position % (len(sample) - 1)
    parsers.parse(sample[:position] + inserted + sample[position + removed :])


@pytest.mark.slow
def test_the_service_and_its_clients_survive_being_killed_and_stopped(tmp_path):
    assert service_soak.soak(tmp_path, faults=10)["hits"] > 50
