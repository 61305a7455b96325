from collections import Counter

import pytest

from kvoffload import InputError, Namespace
from kvoffload.connector.auditor import PASSES_TO_SETTLE, Auditor, Suspect
from kvoffload.format.comparison import Finding, Gap
from kvoffload.settings import resolve

NAMESPACE = Namespace("model", "00", 4, (4,), "float32")
PASSED, FAILED = Finding(Gap(0.0, 0.1, 0)), Finding(Gap(0.5, 0.1, 0), "is somewhere")


def auditor_of(share, counts=None):
    counts = Counter() if counts is None else counts
    return Auditor(lambda: resolve({"audit": share}).audit, lambda name: counts.update([name]), "--store /kv")


def note(auditor, tokens, finding, first_loaded=0):
    chain = NAMESPACE.chain(tokens)
    auditor.note(chain, Suspect(first_loaded, chain.hashes[first_loaded]), finding)


def turns(auditor, hits):
    return [hit for hit in range(1, hits + 1) if auditor.take_turn()]


@pytest.mark.parametrize(
    ("share", "audited"),
    [(None, [100, 200]), (0, []), ("0%", []), ("off", []), (0.005, [200]), (1e-05, []), ("100%", [*range(1, 201)])],
)
def test_hits_are_audited_at_even_intervals(share, audited):
    assert turns(auditor_of(share), 200) == audited


@pytest.mark.parametrize("share", ["5", "-1%", "101%", "often", ""])
def test_what_is_no_share_is_refused(share):
    with pytest.raises(InputError, match=r"audit: .* is not a share"):
        resolve({"audit": share})


def test_after_a_mismatch_every_hit_is_audited_until_enough_have_passed():
    auditor = auditor_of("1%")
    note(auditor, [1] * 8, FAILED)
    for _ in range(PASSES_TO_SETTLE):
        assert auditor.take_turn()
        note(auditor, [2] * 8, PASSED)
    assert turns(auditor, 100) == [100]
    assert len(auditor.trusted(NAMESPACE.chain([1] * 8))) == 0


def test_a_bar_begins_where_the_load_did_and_a_purge_lifts_it():
    auditor = auditor_of("100%")
    note(auditor, [1] * 4 + [2] * 8, FAILED, first_loaded=1)
    assert [len(auditor.trusted(NAMESPACE.chain([1] * 4 + [it] * 12))) for it in (2, 3)] == [1, 4]
    auditor.lift_bars(lambda chain: True)
    assert len(auditor.trusted(NAMESPACE.chain([1] * 4 + [2] * 12))) == 4


def test_three_different_chains_stop_it_and_one_chain_thrice_does_not(caplog):
    auditor = auditor_of("100%", counts := Counter())
    for token in (1, 1, 1, 2):
        note(auditor, [token] * 8, FAILED)
    assert not auditor.has_stopped
    note(auditor, [3] * 8, FAILED)
    assert (auditor.has_stopped, counts) == (True, {"audits.failed": 5})
    assert f"kvoffload purge --namespace {NAMESPACE.id[:12]} --store /kv" in caplog.records[-1].getMessage()


def test_on_an_untested_release_every_hit_is_audited_until_a_hundred_have_passed():
    auditor = Auditor(lambda: 0.01, lambda name: None, "", is_untested=True)
    for _ in range(PASSES_TO_SETTLE):
        assert auditor.take_turn()
        note(auditor, range(8), Finding())  # one that was skipped proves nothing
        note(auditor, range(8), PASSED)
    assert turns(auditor, 200) == [100, 200]
