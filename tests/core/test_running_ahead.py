from array import array

import pytest

from stanchion.core.constraints import OnlyTokens
from stanchion.types.config import Speculation
from stanchion.types.request import Request
from stanchion.types.step import LAST_SAMPLED, Drawn, Sampler
from tests.core.test_scheduler import add, make

AHEAD = {"runs_ahead": True, "steps_in_flight": 2}


def commit(scheduler, work, token=7):
    scheduler.commit(work, [Drawn(token, 0.0, 1, [], [])])


def test_each_step_is_scheduled_before_the_last_returns_and_none_past_the_limit():
    scheduler = make(**AHEAD)
    sequence = scheduler.add(Request([1, 2, 3, 4], Sampler(presence_penalty=1), max_tokens=3))
    (first,), (second,) = scheduler.schedule(), scheduler.schedule()
    assert (second.span.start, second.span.tokens, len(second.span.pages)) == (4, [LAST_SAMPLED], 2)
    assert scheduler.schedule() == []
    commit(scheduler, first)
    (third,) = scheduler.schedule()
    assert array("i", third.draws[0].history).tolist() == [1, 2, 3, 4, 7, LAST_SAMPLED]
    commit(scheduler, second, 8)
    assert scheduler.schedule() == []
    commit(scheduler, third, 9)
    assert sequence.ended and sequence.tokens.tolist() == [1, 2, 3, 4, 7, 8, 9]


def test_a_row_past_a_stop_token_is_dropped_and_holds_its_pages_until_it_returns():
    scheduler = make(**AHEAD)
    sequence = add(scheduler, [1, 2], max_tokens=9, stop_tokens=frozenset([7]))
    (first,), (second,) = scheduler.schedule(), scheduler.schedule()
    commit(scheduler, first)
    assert sequence.ended and scheduler.pool.used == 1
    commit(scheduler, second)
    assert sequence.generated == 1 and scheduler.pool.used == 0


@pytest.mark.parametrize(
    "settings, fields",
    [({"speculation": Speculation(2, 1, 2)}, {}), ({}, {"constraints": (OnlyTokens([7]),)})],
)
def test_a_request_whose_next_step_depends_on_its_token_waits(settings, fields):
    scheduler = make(**AHEAD | settings)
    add(scheduler, [1, 2], max_tokens=9, **fields)
    assert scheduler.schedule() and not scheduler.schedule()
