import pytest

from stanchion.core.pages import PagePool
from stanchion.core.sequence import Sequence
from tests.support.simulation import simulate


def test_every_request_gets_its_solo_output_under_any_load_and_faults():
    events = simulate(range(800))
    features = {"cache_hits", "chunks", "preemptions", "accepted_drafts", "rejected_drafts"}
    features.add("rows_run_ahead")
    faults = {"raise", "crash", "sicken", "restarts", "blamed", "aborted"}
    assert {name for name, count in events.items() if count >= 50} >= features | faults


def test_it_notices_a_cache_that_outlives_its_worker(monkeypatch):
    monkeypatch.setattr(PagePool, "forget", lambda self: None)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


def test_it_notices_pages_shared_between_different_prefixes(monkeypatch):
    def unchained(self, page, size):
        return bytes([page, *self.tokens[page * size : (page + 1) * size]])

    monkeypatch.setattr(Sequence, "key", unchained)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))
