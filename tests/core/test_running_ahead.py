import pytest

from stanchion.core.constraints import BadWords, MinTokens
from stanchion.core.recovery import Recovery
from stanchion.types.config import Speculation
from stanchion.types.request import Request
from stanchion.types.step import LAST_SAMPLED, RECALLED, Drawn, LateMasks, Sampler
from tests.core.test_scheduler import add, make
from tests.support.simulation_crowd import Clock, Dear

AHEAD = {"runs_ahead": True, "recalls": True, "steps_in_flight": 2}


def commit(scheduler, work, token=7):
    scheduler.commit(work, [Drawn(token, 0.0, 1, [], [])])


def test_each_step_is_scheduled_before_the_last_returns_and_none_past_the_limit():
    scheduler = make(**AHEAD)
    sequence = scheduler.add(Request([1, 2, 3, 4], Sampler(presence_penalty=1), max_tokens=3))
    (first,), (second,) = scheduler.schedule(), scheduler.schedule()
    assert (second.span.start, second.span.tokens, [*second.span.tables[0]]) == (
        4,
        [LAST_SAMPLED],
        [0, 1],
    )
    assert scheduler.schedule() == []
    commit(scheduler, first)
    (third,) = scheduler.schedule()
    assert third.draws[0].history == RECALLED
    commit(scheduler, second, 8)
    assert scheduler.schedule() == []
    commit(scheduler, third, 9)
    assert sequence.ended and sequence.tokens.tolist() == [1, 2, 3, 4, 7, 8, 9]


def test_a_row_past_a_stop_token_is_dropped_and_holds_its_pages_until_it_returns():
    scheduler = make(**AHEAD)
    sequence = add(scheduler, [1, 2], max_tokens=9, stop_tokens=frozenset([7]))
    (first,), (second,) = scheduler.schedule(), scheduler.schedule()
    commit(scheduler, first)
    assert sequence.ended and scheduler.cache.pools[0].used == 1
    commit(scheduler, second)
    assert sequence.generated == 1 and scheduler.cache.pools[0].used == 0


def test_rows_run_ahead_until_a_draft_would_pay_and_then_all_wait():
    scheduler = make(**AHEAD, speculation=Speculation(2, 1, 2))
    for prompt in [1, 2], [3, 4]:
        add(scheduler, prompt, max_tokens=9)
    first, second = scheduler.schedule(), scheduler.schedule()
    assert [work.span.tokens for work in second] == [[LAST_SAMPLED]] * 2
    for works, tokens in (first, (1, 5)), (second, (2, 6)):
        assert scheduler.schedule() == []
        for work, token in zip(works, tokens, strict=True):
            commit(scheduler, work, token)
    assert [work.span.tokens for work in scheduler.schedule()] == [[2, 1, 2], [6]]
    assert scheduler.schedule() == []


def proven(scheduler):
    recovery = Recovery(scheduler)
    recovery.next_step()
    answer(recovery, 1)
    return recovery


def answer(recovery, *tokens):
    recovery.step_done([Drawn(token, 0.0, 1, [], []) for token in tokens])


def test_a_mask_follows_its_step_once_the_token_before_is_back_and_a_repeat_carries_it():
    recovery = proven(scheduler := make(**AHEAD))
    add(scheduler, [1, 2], max_tokens=9, constraints=(BadWords([[7, 1]]),))
    first, second = recovery.next_commands()
    assert [step.draws[0].awaits_mask for step in (first, second)] == [False, True]
    assert recovery.next_commands() == []
    answer(recovery, 7)
    late, third = recovery.next_commands()
    assert late.masks[0][0] == 0b11111101 and third.draws[0].awaits_mask

    recovery.step_failed("by chance")
    assert recovery.next_commands() == [LateMasks([])]  # or the worker would wait for ever
    answer(recovery, 0)
    (again,) = recovery.next_commands()
    assert again.spans == second.spans and again.draws[0].mask == late.masks[0]


def test_a_row_whose_mask_finds_no_time_is_dropped_and_run_again():
    recovery = proven(scheduler := make(**AHEAD, clock=(clock := Clock())))
    dear = Dear(clock, 0)
    served, passed = (add(scheduler, [n], max_tokens=9, constraints=(dear,)) for n in (1, 2))
    recovery.next_commands()
    dear.seconds = 1
    answer(recovery, 7, 7)
    _, third = recovery.next_commands()
    assert len(third.spans) == 1 and clock.now == 1
    answer(recovery, 8, 8)
    assert (served.generated, passed.generated, scheduler.stats.void_rows) == (2, 1, 1)
    _, fourth = recovery.next_commands()
    assert [(span.start, span.tokens) for span in fourth.spans] == [(1, [7])]


@pytest.mark.parametrize("owner, count", [(None, 6), ("one request", 2)])
def test_masks_of_different_requests_are_made_together(owner, count):
    together = {"clock": (clock := Clock()), "prepare_masks": clock.prepare_masks}
    scheduler = make(masks_at_once=3, **together)
    for token in range(1, 8):
        add(scheduler, [token], owner=owner, constraints=(Dear(clock, 0.03),))
    assert len(scheduler.schedule()) == count
    assert round(clock.now, 6) == 0.06


def test_a_mask_that_follows_the_count_alone_is_made_ahead():
    scheduler = make(**AHEAD)
    add(scheduler, [1, 2], max_tokens=9, constraints=(MinTokens(2, [0]),))
    (first,), (second,) = scheduler.schedule(), scheduler.schedule()
    commit(scheduler, first)
    (third,) = scheduler.schedule()
    assert second.draws[0].mask[0] == 0xFE and not third.draws[0].mask
