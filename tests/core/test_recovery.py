import pytest

from stanchion.core.recovery import RESTARTS_TO_GIVE_UP, Recovery, Suspicion
from stanchion.types.errors import WorkerLostError
from stanchion.types.step import NOT_FINITE, Drawn
from tests.core.test_scheduler import add, make


def answer(recovery, token=7):
    step = recovery.next_step()
    recovery.step_done([Drawn(token, 0.0, 1, [], [])] * len(step.draws))


def started(*prompts, **settings):
    scheduler = make(**settings)
    recovery = Recovery(scheduler)
    answer(recovery)
    for prompt in prompts:
        add(scheduler, prompt)
    return scheduler, recovery


def first_tokens(step):
    return [span.tokens[0] for span in step.spans]


def errors(scheduler):
    return [update.sequence.tokens[0] for update in scheduler.take_updates() if update.error]


def test_if_both_halves_of_a_failed_step_pass_nobody_is_blamed():
    scheduler, recovery = started([1], [2], [3], [4])
    recovery.next_step()
    recovery.step_failed("out of memory")
    for half in ([1, 2], [3, 4]):
        assert first_tokens(recovery.next_step()) == half
        recovery.step_done([Drawn(7, 0.0, 1, [], [])] * 2)
    assert recovery.next_step() is None
    assert not errors(scheduler) and not scheduler.running


def test_a_suspect_is_blamed_after_two_more_crashes_alone_and_a_canary():
    scheduler, recovery = started([1], [2])
    for running in ([1, 2], [1], [1]):
        assert not errors(scheduler)
        assert first_tokens(recovery.next_step()) == running
        recovery.worker_lost("segfault")
        assert not errors(scheduler)
        answer(recovery)  # the canary
    assert errors(scheduler) == [1]
    assert first_tokens(recovery.next_step()) == [2]


def test_a_failed_canary_blames_the_worker_instead():
    scheduler, recovery = started([1])
    for _ in range(3):
        recovery.next_step()
        recovery.step_failed("device error")
    with pytest.raises(WorkerLostError, match="not finite"):
        answer(recovery, NOT_FINITE)
    recovery.worker_lost("sick")
    answer(recovery)
    answer(recovery)
    assert [update.finish_reason for update in scheduler.take_updates()][-1] == "length"


def sicken(recovery):
    """Every step fails, the canary too, and the worker is replaced."""
    with pytest.raises(WorkerLostError, match="test prompt failed"):
        while recovery.next_step():
            recovery.step_failed("device error")
    recovery.worker_lost("sick")
    answer(recovery)


def test_a_request_that_sickens_each_worker_is_blamed_in_the_end():
    scheduler, recovery = started([1])
    for _ in range(3):
        assert not errors(scheduler)
        sicken(recovery)
    assert errors(scheduler) == [1]


def test_failures_on_a_worker_that_was_sick_already_do_not_count():
    scheduler, recovery = started([1], [2])
    sicken(recovery)
    answer(recovery)
    for _ in range(2):
        assert first_tokens(recovery.next_step()) == [1]
        recovery.step_failed("out of memory")
    answer(recovery)
    assert not errors(scheduler) and not scheduler.running


def test_a_crash_in_the_step_after_a_failed_one_is_not_repeated():
    _, recovery = started([1], [2], [3], [4], steps_in_flight=2, step_tokens=2)
    assert [first_tokens(recovery.next_step()) for _ in range(2)] == [[1, 2], [3, 4]]
    recovery.step_failed("out of memory")
    recovery.worker_lost("segfault")
    answer(recovery)
    answer(recovery)
    assert first_tokens(recovery.next_step()) == [3]


def test_it_gives_up_only_when_restarts_fail_in_a_row():
    _, recovery = started()
    for _ in range(2):
        for _ in range(RESTARTS_TO_GIVE_UP):  # the loss itself, then failed restarts
            recovery.worker_lost("no start")
        assert not recovery.has_given_up
        answer(recovery)
    for _ in range(RESTARTS_TO_GIVE_UP + 1):
        recovery.worker_lost("no start")
    assert recovery.has_given_up


def test_a_crash_just_after_a_blamed_request_arrives_is_no_failed_restart():
    """Or the request that crashed would be let go, and take down a third replica."""
    recovery = Recovery(scheduler := make())
    recovery.next_step()
    recovery.step_done([Drawn(1, 0.0, 1, [], [])])
    recovery.adopt(crashing := add(scheduler, [1]), Suspicion(until=1, failures=1))
    recovery.next_step()
    recovery.adopt(add(scheduler, [2]), Suspicion(until=1, failures=3))
    recovery.worker_lost("crashed")
    assert recovery.holds(crashing, others_up=9)


def test_a_worker_that_falls_sick_after_a_sound_start_is_no_failed_restart():
    scheduler, recovery = started()
    recovery.adopt(suspect := add(scheduler, [1]), Suspicion(until=1, failures=3))
    recovery.next_step()
    recovery.worker_lost("a test prompt failed")
    assert recovery.holds(suspect, others_up=9)
    recovery.worker_lost("its replacement did not start")
    assert not recovery.holds(suspect, others_up=9)


def test_a_crash_in_company_counts_against_a_suspect_whose_failures_were_forgiven():
    scheduler, recovery = started(steps_in_flight=2, step_tokens=1)
    suspect = add(scheduler, [1, 2])
    assert recovery.next_step() and recovery.next_step()
    recovery.adopt(suspect, Suspicion(until=1, failures=0))
    recovery.worker_lost("crashed")
    assert recovery.suspicion_of(suspect).failures == 1
