"""Routing, and streams that move between replicas, without workers."""

from array import array

import pytest

from stanchion.core import recovery, routing
from stanchion.core.keys import prompt_keys
from stanchion.core.recovery import RESTARTS_TO_GIVE_UP
from stanchion.engine.fleet import Fleet
from stanchion.engine.replica import Stream
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, Drawn
from tests.core.test_scheduler import make
from tests.support.simulation_fleet import simulate

TOKEN = Drawn(7, 0.0, 1, [], [])


def bring_up(fleet, replica):
    replica.recovery.next_step()
    replica.recovery.step_done([TOKEN])
    fleet.came_up(replica)


def started(size, **settings):
    fleet = Fleet(make(**settings).config, size)
    for replica in fleet.replicas:
        bring_up(fleet, replica)
    return fleet


def add(fleet, prompt, max_tokens=1):
    tokens = array("i", prompt)
    request = Request(tokens, GREEDY, max_tokens, keys=prompt_keys(tokens, b"", 4))
    return fleet.add(Stream(sum(replica.load.received for replica in fleet.replicas), request))


def finish(fleet):
    for replica in fleet.replicas:
        while steps := replica.next_commands():
            replica.recovery.step_done([TOKEN] * len(steps[0].draws))
            fleet.take_outputs(replica)


def sizes(fleet):
    return [replica.unfinished for replica in fleet.replicas]


def test_landmarks_are_few_and_one_is_near_the_end_of_any_prefix():
    marks = routing.landmarks(lambda block: block, 1 << 20, 16)
    assert len(marks) < 256
    for blocks in 1, 31, 33, 1000, 65_535:
        assert 15 * blocks <= routing.shared_length(marks, range(blocks)) <= 16 * blocks


def test_idle_replicas_take_turns_and_a_conversation_returns_by_its_reply():
    fleet, homes = started(3), []
    for first in range(3):
        homes.append(add(fleet, [first], max_tokens=20))
        finish(fleet)
    assert homes == [0, 1, 2]
    assert [add(fleet, [first, *[7] * 20, 1, 2]) for first in (2, 2, 1)] == [2, 2, 1]


def test_a_popular_prefix_spreads_over_every_replica():
    fleet = started(8)
    for last in range(64):
        add(fleet, [*range(100), last])
    assert min(sizes(fleet)) >= 4


def test_a_long_prompt_weighs_more_than_a_short_one_and_a_small_hit_draws_nothing():
    fleet = started(2)
    prompts = range(190), [500], [0, 1, 2, 3, *[9] * 40]
    assert [add(fleet, prompt) for prompt in prompts] == [0, 1, 1]


def test_a_replica_that_comes_back_takes_from_the_queue_of_another():
    fleet = started(2, max_sequences=4)
    fleet.lost(fleet.replicas[1], "killed")
    for first in range(10):
        add(fleet, [first])
    assert sizes(fleet) == [10, 0]
    bring_up(fleet, fleet.replicas[1])
    fleet.take_outputs(fleet.replicas[1])
    assert sizes(fleet) == [6, 4]


@pytest.mark.parametrize("size, left", [(2, 1), (3, 0)])
def test_a_prompt_that_was_running_at_a_loss_is_kept_from_the_last_replica(size, left):
    fleet = started(size)
    home = fleet.replicas[add(fleet, [*range(20), 1], max_tokens=9)]
    home.next_commands()
    home.recovery.step_done([TOKEN])
    add(fleet, [*range(20), 2])
    assert len(home.next_commands()[0].spans) == 2
    fleet.lost(home, "crashed")
    assert [sequence.generated for sequence in home.scheduler.waiting] == [0] * left
    fleet.lost(home, "no start")
    assert not home.unfinished


def test_a_reset_reaches_the_stores_of_every_replica():
    fleet = started(2, offloads=True)
    fleet.reset_prefix_cache()
    assert fleet.stirred == {0, 1}
    assert [[sent.clears for sent in r.next_commands()] for r in fleet.replicas] == [[True]] * 2


def test_it_gives_up_only_when_no_replica_will_start():
    fleet = started(2)
    for replica in fleet.replicas:
        assert not fleet.has_given_up
        for _ in range(RESTARTS_TO_GIVE_UP + 1):
            fleet.lost(replica, "no start")
    assert fleet.has_given_up


@pytest.mark.parametrize("size, seeds", [(2, 60), (5, 30), (64, 7)])
def test_every_stream_gets_its_solo_output_however_replicas_are_lost(size, seeds):
    events = simulate(range(seeds), size)
    assert all(events[name] for name in ("moved_in_mid_reply", "cache_hits", "blamed", "held"))


def test_the_simulation_notices_a_record_of_faults_that_is_left_behind(monkeypatch):
    monkeypatch.setattr(recovery.Recovery, "adopt", lambda *arguments: None)
    monkeypatch.setattr("tests.support.simulation_fleet.MOST_TICKS", 500)
    with pytest.raises(AssertionError, match=r"never finish|took down too many"):
        simulate(range(30), 5)
