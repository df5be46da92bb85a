import pytest

from stanchion.core import masks, queue, scheduler, shares
from stanchion.core.cache import CacheManager
from stanchion.core.offload import Offload
from stanchion.core.pages import PagePool
from stanchion.core.pictures import PictureSlots
from stanchion.core.sequence import Sequence
from stanchion.core.slots import SlotPool
from stanchion.core.tables import PageTable
from stanchion.types.cache import NO_PAGE
from stanchion.types.step import LateMasks
from stanchion.worker.endings import Endings
from tests.support.simulation import simulate
from tests.support.simulation_crowd import CHECKS, Crowd


def test_every_request_gets_its_solo_output_under_any_load_and_faults():
    events = simulate(range(800))
    features = {"cache_hits", "chunks", "preemptions", "accepted_drafts", "rejected_drafts"}
    features |= {"guesses", "late_masks", "void_rows", "unmasked_drafts"}
    features |= {"drafts_ahead", "guesses_ahead", "later_starts"}
    features |= {"rows_run_ahead", "window_hits", "state_hits", "taken_over", "joined"}
    features |= {"adapter_loads", "waits_for_adapters", "encodings", "emptied_slots"}
    features |= {"restored", "restored_windows", "restored_states"}
    faults = {"raise", "crash", "sicken", "restarts", "blamed", "aborted"}
    assert {name for name, count in events.items() if count >= 50} >= features | faults
    assert all(events[check.__name__] for check in CHECKS)


def test_it_notices_a_cache_that_outlives_its_worker(monkeypatch):
    monkeypatch.setattr(PagePool, "forget", lambda self: None)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


def test_it_notices_pages_shared_between_different_prefixes(monkeypatch):
    def unchained(self, block):
        return bytes([block, *self.tokens[block * self._stride : (block + 1) * self._stride]])

    monkeypatch.setattr(Sequence, "key", unchained)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


def test_it_notices_a_token_that_was_drawn_without_its_late_mask(monkeypatch):
    def unmasked(work, drafts, vocab_size):
        masks = [b"" for draw in work.draws if draw.awaits_mask]
        work.draws, work.awaits_mask = LateMasks(masks).given_to(work.draws), False
        return masks

    monkeypatch.setattr(scheduler, "give_masks", unmasked)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


def test_it_notices_a_worker_that_goes_on_from_another_place_than_the_scheduler(monkeypatch):
    before = Endings._before

    def with_no_draft_accepted(self, span):
        ending = before(self, span)
        return ending._replace(sampled=ending.sampled[:1])

    monkeypatch.setattr(Endings, "_before", with_no_draft_accepted)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


def test_it_notices_a_page_that_is_freed_while_a_relative_span_names_it(monkeypatch):
    advance = CacheManager.advance
    monkeypatch.setattr(CacheManager, "advance", lambda c, s, done, _: advance(c, s, done, done))
    with pytest.raises(AssertionError, match="names a free page"):
        simulate(range(800))


def test_it_notices_a_window_that_is_freed_too_soon(monkeypatch):
    free = PageTable.free_behind

    def too_soon(self, computed, checkpoints):
        free(self, min(computed + 1, len(self.pages) * self.group.page_size), checkpoints)

    monkeypatch.setattr(PageTable, "free_behind", too_soon)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


def test_it_notices_a_checkpoint_that_no_span_wrote(monkeypatch):
    of_span = PageTable.of_span

    def ends_only(self, start, end):
        first, needed = self.group.first_page(start), (*self.behind(start), *self.behind(end))
        pages = enumerate(of_span(self, start, end), first)
        return [p if i in needed or not self.group.is_recurrent else NO_PAGE for i, p in pages]

    monkeypatch.setattr(PageTable, "of_span", ends_only)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))


@pytest.mark.parametrize(
    "module, name, unfair, check",
    [
        (shares, "rows_until_due", lambda sequence: sequence.arrival, CHECKS[0]),
        (shares, "by_priority", lambda sequence: 0, CHECKS[1]),
        (queue, "outranks", lambda sequence, victim: False, CHECKS[2]),
        (shares, "rows_until_due", lambda sequence: sequence.gap, CHECKS[3]),
        (masks, "interleave", lambda line, party: sorted(line, key=queue.by_arrival), CHECKS[4]),
    ],
    ids=[
        "prompts by arrival",
        "no priority",
        "no preemption for a seat",
        "shortest prompt first",
        "masks by arrival",
    ],
)
def test_it_notices_an_unfair_scheduler(monkeypatch, module, name, unfair, check):
    monkeypatch.setattr(module, name, unfair)
    with pytest.raises(AssertionError):
        for seed in range(100):
            check(Crowd(seed))


@pytest.mark.parametrize(
    "owner, name, fault",
    [
        (SlotPool, "forget", lambda self: None),
        (PictureSlots, "reach", lambda self, sequence, end: end),
        (Sequence, "cut_before", lambda self, position: position),
        (Offload, "_is_overwriting", lambda self: False),
    ],
    ids=["slots outlive a worker", "no limit on pictures", "a cut range", "a late save"],
)
def test_it_notices_a_fault_in_slots_or_offload(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        simulate(range(800))
