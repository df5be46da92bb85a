from array import array

from stanchion.core import sequence as sequences
from stanchion.core.config import RowCosts
from stanchion.core.keys import prompt_keys
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.request import Request
from stanchion.types.step import GREEDY
from tests.core.test_scheduler import add, finish, make, step


def test_a_wide_request_gives_up_half_its_seats_to_another_and_none_to_itself():
    scheduler = make(pages=500)
    first = [add(scheduler, [1], 99, owner="first") for _ in range(40)]
    step(scheduler)
    assert not scheduler.stats.preemptions
    for _ in range(40):
        add(scheduler, [2], 99, owner="second")
    step(scheduler)
    assert [sequence for sequence in first if sequence in scheduler.running] == first[:8]
    assert len(scheduler.running) == 16


def test_a_seat_is_taken_by_a_higher_priority_and_not_by_an_equal():
    scheduler = make(max_sequences=1)
    holder = add(scheduler, [1], 99)
    step(scheduler)
    add(scheduler, [2], 99)
    step(scheduler)
    assert list(scheduler.running) == [holder]
    urgent = add(scheduler, [3], 2, priority=-1)
    step(scheduler), step(scheduler), step(scheduler)
    assert urgent.ended and list(scheduler.running) == [holder]


def test_equal_prompts_go_one_at_a_time_and_a_short_one_goes_between():
    scheduler = make(pages=500, step_tokens=50)
    for own in (1, 2):
        add(scheduler, [own] * 100)
    assert [step(scheduler) for _ in range(3)] == [[(0, 50)], [(50, 50)], [(0, 50)]]
    add(scheduler, [3] * 10)
    assert step(scheduler) == [(0, 10), (50, 40)]


def test_streams_that_fill_the_step_leave_a_prompt_a_quarter():
    scheduler = make(pages=500, step_tokens=8)
    for _ in range(8):
        add(scheduler, [1], 99)
    step(scheduler)
    add(scheduler, range(50))
    assert step(scheduler) == [(1, 1)] * 6 + [(0, 2)]


def test_the_threshold_bounds_each_prompts_part_of_a_step():
    scheduler = make(chunk_tokens=30)
    add(scheduler, range(70))
    add(scheduler, range(100, 170))
    assert [step(scheduler) for _ in range(3)] == [[(0, 30)] * 2, [(30, 30)] * 2, [(60, 10)] * 2]


def test_a_short_request_passes_a_long_one_that_waits_for_pages():
    scheduler = make(pages=50)
    add(scheduler, [1] * 120, 50)
    step(scheduler), step(scheduler)
    long, short = add(scheduler, [2] * 120), add(scheduler, [3] * 5)
    step(scheduler)
    assert short.ended and long in scheduler.waiting and not scheduler.stats.preemptions


def test_a_short_request_does_not_wait_for_a_prefix_that_is_far_from_its_turn():
    scheduler = make(pages=500, step_tokens=20)
    for own in (1, 2):
        add(scheduler, [own] * 190)
    step(scheduler)
    short = add(scheduler, [2] * 9)
    step(scheduler)
    assert short.ended


def test_choices_neither_hash_nor_copy_a_prompt_whose_keys_were_made_ahead(monkeypatch):
    scheduler, prompt = make(), array("i", range(41))
    finish(scheduler, prompt, salt=b"tenant")
    request = Request(prompt, GREEDY, 1, salt=b"tenant", keys=prompt_keys(prompt, b"tenant", 4))
    monkeypatch.delattr(sequences, "next_key")
    choices = [scheduler.add(request, "owner") for _ in range(3)]
    assert all(choice.tokens is prompt for choice in choices)
    assert step(scheduler) == [(40, 1)] * 3
    assert prompt == array("i", range(41))


def test_a_client_with_many_requests_gives_a_seat_to_another_client():
    scheduler, request = make(), Request([1], GREEDY, 9)
    for _ in range(40):
        scheduler.add(request, client="greedy")
    step(scheduler)
    small = scheduler.add(Request([2], GREEDY, 1), client="modest")
    step(scheduler)
    assert small.ended and scheduler.stats.preemptions == 1


def test_a_step_takes_fewer_rows_if_they_are_scored_or_deep():
    cache = CacheShape((CacheGroup(16, 1),), (1000,), 9000)
    scheduler = make(cache=cache, step_tokens=1024, row_costs=RowCosts(1 / 1024, 4))
    add(scheduler, [1] * 8000, prompt_logprobs=0)
    assert step(scheduler) == [(0, 1024 // (1 + 4))]
    scheduler = make(cache=cache, step_tokens=1024, row_costs=RowCosts(1 / 1024, 4))
    add(scheduler, [1] * 8000)
    assert [step(scheduler) for _ in range(4)][2:] == [[(2048, 1024)], [(3072, 1024 // 2)]]
