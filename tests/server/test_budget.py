"""The parts that keep a request's memory small and counted."""

import asyncio
import json
from array import array
from collections import deque
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stanchion.api.body import QUICK_VALUES, parse_json
from stanchion.api.budget import Budget, request_budget
from stanchion.api.encoding import LazyText, encode
from stanchion.engine.reply import PackedTokens
from stanchion.server.state import ServerState
from stanchion.types.errors import InvalidRequestError, UnavailableError
from stanchion.types.step import Drawn


def granted(*reservations):
    return [reservation.granted.is_set() for reservation in reservations]


def leave(*reservations):
    async def all_at_once():
        for reservation in reservations:
            with reservation:
                pass
        await asyncio.sleep(0)

    asyncio.run(all_at_once())


def test_a_small_reservation_passes_waiting_large_ones_and_a_middling_one_does_not():
    budget = Budget(1200, 800)
    first, second, middling, small = (budget.reserve(size) for size in (800, 800, 200, 25))
    urgent = budget.reserve(790, priority=-1)
    assert granted(first, second, middling, small, urgent) == [True, False, False, True, False]
    leave(first)
    assert granted(urgent, second) == [True, False]


def test_scratch_is_waited_for_and_given_back_and_gets_nobody_refused():
    async def check():
        budget = Budget(1200, 800)
        first, second = (budget.reserve(100, scratch=size) for size in (5000, 600))
        with first, second:
            assert granted(first, second) == [True, False] and budget.free == 400
            with budget.reserve(5, scratch=20) as passer:
                passer.free_scratch()
                assert budget.passing.held[None] == 5
            first.free_scratch()
            await second.granted.wait()
            assert budget.free == 400
        assert budget.free == 1200 and not budget.passing.held

    asyncio.run(check())


@given(st.lists(st.integers(1, 512), min_size=1, max_size=8), st.integers(-1, 0))
def test_whatever_one_client_reserves_another_finds_room(sizes, priority):
    budget = request_budget(1 << 20)
    for size in sorted(sizes, reverse=True):
        for _ in range(20):
            budget.reserve(size << 10, priority, "greedy")
    assert granted(budget.reserve(1 << 12, client="modest")) == [True]


@pytest.mark.parametrize("client", ["the same", "another"])
def test_the_largest_reservation_gets_its_turn_among_endless_small_ones(client):
    budget = Budget(1200, 800)
    small = deque(budget.reserve(20, client="the same") for _ in range(20))
    large = budget.reserve(800, client=client)
    assert granted(large) == [False]
    for _ in range(20):
        small.append(budget.reserve(20, client="the same"))
        leave(small.popleft())
    assert granted(large, small[0]) == [True, True]


def test_a_burst_does_not_walk_the_queue_for_each_arrival():
    budget = Budget(1200, 800)
    budget.fits = Mock(wraps=budget.fits)
    first, second, *rest = (budget.reserve(800) for _ in range(100))
    assert budget.fits.call_count == 100
    leave(first)
    assert granted(second) == [True] and budget.waiting == rest


def test_a_client_that_waits_for_its_own_memory_holds_up_no_other():
    budget = Budget(1200, 800)
    own, waiting = (budget.reserve(size, client="greedy") for size in (200, 800))
    assert granted(own, waiting, budget.reserve(600, client="other")) == [True, False, True]


def test_a_full_budget_leaves_room_to_grow_and_growth_leaves_room_for_others():
    budget = Budget(1200, 800)
    first, *_, last = (budget.reserve(10) for _ in range(120))
    assert granted(first, last) == [True, False]
    first.cover(100)
    with pytest.raises(UnavailableError, match="--request-memory-bytes"):
        first.cover(first.size + budget.free)
    with pytest.raises(InvalidRequestError, match="--request-memory-bytes"):
        first.cover(801)
    assert granted(budget.reserve(10, client="another")) == [True]


@given(st.lists(st.tuples(st.integers(0, 800), *[st.integers(0, 2)] * 2)), st.randoms())
def test_every_reservation_gets_its_turn_and_the_budget_is_never_passed(wanted, chance):
    budget = Budget(1200, 800)
    left = [budget.reserve(size, priority, client) for size, priority, client in wanted]
    while left:
        holders = [reservation for reservation in left if reservation.granted.is_set()]
        assert holders and sum(holder.size for holder in holders) == 1200 - budget.free <= 1200
        leaving = chance.choice(left if chance.random() < 0.2 else holders)
        left.remove(leaving)
        leave(leaving)
    assert budget.free == 1200 and not (budget.waiting or budget.held or budget.passing.held)


def test_the_queue_is_walked_once_for_all_who_leave_together():
    budget = Budget(1200, 800)
    *leaving, last = (budget.reserve(800) for _ in range(100))
    budget.grant = Mock(wraps=budget.grant)
    leave(*leaving)
    assert budget.grant.call_count == 1 and granted(last) == [True]


def test_one_client_cannot_take_every_place():
    state = ServerState(64, 1 << 30)
    with ExitStack() as places:
        for _ in range(64):
            places.enter_context(state.place("greedy"))
        for client in range(8):
            with pytest.raises(UnavailableError):
                places.enter_context(state.place("greedy"))
            places.enter_context(state.place(client))
        with pytest.raises(UnavailableError):
            places.enter_context(state.place("one too many"))
    with state.place("greedy"):
        pass


FLOATS = st.floats(width=32, allow_nan=False)
IDS = st.integers(0, 2**31 - 1)


@given(st.lists(st.tuples(IDS, FLOATS, IDS, st.dictionaries(IDS, FLOATS))))
def test_packing_tokens_loses_nothing(rows):
    tokens = [Drawn(*head, list(top), list(top.values())) for *head, top in rows]
    packed = PackedTokens()
    packed.extend(tokens)
    assert list(packed) == tokens and len(packed) == len(tokens)


VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.text() | st.floats(-9, 9),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(VALUES, st.randoms())
def test_a_lazy_value_is_written_as_its_eager_form(value, chance):
    def lazy(value):
        if isinstance(value, dict):
            return {key: lazy(item) for key, item in value.items()}
        if isinstance(value, list):
            return chance.choice((list, iter))([lazy(item) for item in value])
        return LazyText(iter(value)) if isinstance(value, str) and chance.random() < 0.5 else value

    assert json.loads(b"".join(encode(lazy(value)))) == value


def test_an_array_is_drawn_on_only_as_it_is_written():
    numbers = iter(range(1000))
    pieces = encode({"a": [numbers], "b": array("i", range(10_000))})
    start = b"".join(next(pieces) for _ in range(6))
    assert next(numbers) == 2
    assert json.loads(start + b"".join(pieces))["b"] == list(range(10_000))


@given(VALUES)
def test_a_body_of_many_values_parses_as_a_small_one(value):
    body = {"commas": "," * (QUICK_VALUES + 1), "value": value}
    assert parse_json(json.dumps(body).encode()) == body
