from array import array

import pytest

from stanchion.core.config import SHALLOW, DraftCosts, RowCosts
from stanchion.core.constraints import BadWords, MinTokens
from stanchion.core.recovery import Recovery
from stanchion.core.sequence import Work
from stanchion.core.work import is_long
from stanchion.types.config import Speculation
from stanchion.types.moves import NO_MOVES, Moves
from stanchion.types.request import Request
from stanchion.types.step import LAST_SAMPLED, Drawn, LateMasks, Leeway, Sampler, Span
from tests.core.test_scheduler import add, make
from tests.support.simulation_crowd import Clock, Dear

AHEAD = {"runs_ahead": True, "steps_in_flight": 2}


def ints(*tokens):
    return array("i", tokens).tobytes()


def commit(scheduler, work, token=7):
    scheduler.commit([work], [Drawn(token, 0.0, 1, [], [])])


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
    assert third.draws[0].with_whole_history().history == ints(1, 2, 3, 4, 7, LAST_SAMPLED)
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


def proven(scheduler):
    recovery = Recovery(scheduler)
    recovery.next_step()
    answer(recovery, 1)
    return recovery


def answer(recovery, *tokens, guesses=()):
    recovery.step_done([Drawn(token, 0.0, 1, [], [], b"", guesses) for token in tokens])


def test_no_step_is_sent_behind_a_long_one():
    recovery = proven(scheduler := make(**AHEAD, short_rows=2))
    add(scheduler, [1, 2, 3], max_tokens=9)
    assert [len(step.spans[0].tokens) for step in recovery.next_commands()] == [3]
    answer(recovery, 7)
    assert [step.spans[0].tokens for step in recovery.next_commands()] == [[7], [LAST_SAMPLED]]


def test_a_serial_worker_gets_a_relative_span_and_then_its_repeat_whole():
    recovery = proven(scheduler := make(**AHEAD, short_rows=9))
    add(scheduler, [1, 2], max_tokens=9)
    _, second = recovery.next_commands()
    assert second.spans[0].leeway == Leeway(0, 0)
    answer(recovery, 7)
    recovery.next_commands()
    recovery.step_failed("by chance")
    answer(recovery, 5)  # the step behind it, which has changed how the seat ended
    (again,) = recovery.next_commands()
    assert [(span.start, span.tokens, span.leeway) for span in again.spans] == [(2, [7], None)]


def test_a_scored_prompt_counts_as_longer():
    costs = RowCosts(scoring=2)
    for scores, steps in (None, 2), (0, 1):
        recovery = proven(scheduler := make(**AHEAD, short_rows=4, row_costs=costs))
        add(scheduler, [1, 2, 3], max_tokens=9, prompt_logprobs=scores)
        assert len(recovery.next_commands()) == steps


@pytest.mark.parametrize(
    ("fields", "moves", "wanted"),
    [
        ({"leeway": Leeway(0, 3)}, NO_MOVES, False),
        ({"leeway": Leeway(0, 4)}, NO_MOVES, True),
        ({"guesses": 6}, NO_MOVES, False),
        ({"guesses": 7}, NO_MOVES, True),
        ({"start": SHALLOW + 3}, NO_MOVES, False),
        ({"start": SHALLOW + 4}, NO_MOVES, True),
        ({}, Moves(pictures={0: None}), True),
    ],
)
def test_drafts_guesses_depth_and_moves_make_a_step_of_one_row_long(fields, moves, wanted):
    costs = {"row_costs": RowCosts(per_token=1), "draft_costs": DraftCosts(share=0.5)}
    scheduler = make(**AHEAD, **costs, short_rows=4)
    span = Span(**{"start": 2, "tokens": [7], "tables": [], "scored": 1} | fields)
    work = Work(add(scheduler, [1, 2]), span, [], [], moves)
    assert is_long([work], scheduler.config) == wanted


@pytest.mark.parametrize(("short_rows", "is_suspect"), [(9, False), (None, True)])
def test_a_step_that_a_lost_worker_had_not_begun_is_not_suspected(short_rows, is_suspect):
    recovery = proven(scheduler := make(**AHEAD, short_rows=short_rows))
    sequences = []
    for prompt in [1, 2], [3, 4]:
        sequences.append(add(scheduler, prompt, max_tokens=1))
        assert len(recovery.next_commands()) == 1
    recovery.worker_lost("it hung")
    assert [bool(recovery.suspicion_of(each)) for each in sequences] == [True, is_suspect]


def drafting(**fields):
    """In flight: the rows 8, 3 and 4 from position 3, and a relative span."""
    recovery = proven(scheduler := make(**AHEAD, speculation=Speculation(2, 1, 2)))
    sampler = Sampler(presence_penalty=1)
    sequence = scheduler.add(Request([1, 2], sampler, 30, **fields))
    _, second = recovery.next_commands()
    assert second.spans[0].leeway is None  # no n-gram has matched, so the worker need not wait
    answer(recovery, 7, guesses=[5, 5])
    *_, third = recovery.next_commands()
    assert (third.spans[0].start, third.spans[0].leeway) == (3, Leeway(0, 2))
    answer(recovery, 8, guesses=[3, 4])
    *masks, fourth = recovery.next_commands()
    assert (fourth.spans[0].start, fourth.spans[0].leeway) == (4, Leeway(2, 2))
    return recovery, sequence, masks


def test_a_span_runs_ahead_of_drafts_and_is_repeated_as_what_it_stood_for():
    recovery, sequence, _ = drafting()
    answer(recovery, 3, 9, 0, guesses=[6])
    recovery.next_commands()
    recovery.step_failed("by chance")
    answer(recovery)
    (again,) = recovery.next_commands()
    assert [(span.start, span.tokens, span.leeway) for span in again.spans] == [(5, [9, 6], None)]
    assert again.draws[1].with_whole_history().history == ints(1, 2, 7, 8, 3, 9, 6)
    answer(recovery, 6, 1)
    assert sequence.tokens.tolist() == [1, 2, 7, 8, 3, 9, 6, 1]


def test_drafts_get_late_masks_up_to_one_that_is_forbidden():
    recovery, sequence, (late,) = drafting(constraints=(BadWords([[3, 4]]),))
    assert [mask and mask[0] for mask in late.masks[1:]] == [0b11101111, None]
    answer(recovery, 3, 5, 0)
    assert sequence.tokens.tolist() == [1, 2, 7, 8, 3, 5]


def test_min_tokens_gets_late_masks_only_where_a_relative_span_may_reach_its_end():
    _, _, far = drafting(constraints=(MinTokens(20, [0]),))
    _, _, (near,) = drafting(constraints=(MinTokens(4, [0]),))
    assert not far and [bool(mask) for mask in near.masks] == [True, True, False]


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
