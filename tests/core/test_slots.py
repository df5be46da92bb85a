from array import array
from itertools import repeat

from stanchion.core.work import make_step
from stanchion.types.adapters import Adapter
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.errors import InvalidRequestError
from stanchion.types.pictures import Picture, Placement
from stanchion.types.step import Drawn
from tests.core.test_scheduler import add, finish, make, step

A, B, C = (Adapter(name) for name in (b"a", b"b", b"c"))


def placed(*positions, tokens=8, name="picture", side=0):
    return [
        Placement(at, Picture(f"{name}{at}".encode(), tokens, side, side, b"")) for at in positions
    ]


def encodings(scheduler):
    """Runs to the end. Returns how many pictures each step encoded."""
    counts = []
    while works := scheduler.schedule():
        counts.append(sum(map(bool, make_step(works).moves.pictures.values())))
        scheduler.commit(works, repeat(Drawn(7, 0.0, 1, [], [])))
    return counts


def test_a_joined_range_overruns_the_budget_beside_a_stream():
    scheduler = make(step_tokens=10)
    add(scheduler, [1], max_tokens=9)
    step(scheduler)
    add(scheduler, range(50), joined=[(5, 45)])
    assert [step(scheduler)[1] for _ in range(3)] == [(0, 5), (5, 40), (45, 5)]


def test_a_joined_range_is_shared_whole_or_not_at_all():
    scheduler = make()
    finish(scheduler, range(40), joined=[(6, 30)])
    assert finish(scheduler, [*range(29), *range(100, 111)], joined=[(6, 30)]) == 4
    assert finish(scheduler, [*range(31), *range(100, 109)], joined=[(6, 30)]) == 4
    assert finish(scheduler, [*range(33), *range(100, 107)], joined=[(6, 30)]) == 32


def test_a_joined_range_that_no_window_can_hold_fails_alone():
    scheduler = make(cache=CacheShape((CacheGroup(4, 1, 7),), (6,), 200))
    wide, other = add(scheduler, range(50), joined=[(0, 40)]), add(scheduler, range(99, 110))
    for _ in range(2):
        step(scheduler)
    errors = {update.sequence: update.error for update in scheduler.take_updates()}
    assert isinstance(errors[wide], InvalidRequestError) and other.generated == 1


def test_a_picture_is_encoded_once_for_all_chunks_and_requests_of_one_salt():
    scheduler = make(step_tokens=5)
    for first in 1, 2:
        add(scheduler, [first] * 20, pictures=placed(4))
    assert sum(encodings(scheduler)) == 1
    add(scheduler, [1] * 20, pictures=placed(4), salt=b"another tenant")
    assert sum(encodings(scheduler)) == 1


def test_a_hit_past_a_picture_encodes_nothing_and_another_picture_gets_no_hit():
    scheduler = make(picture_tokens=8)
    finish(scheduler, range(20), pictures=placed(4))
    assert finish(scheduler, range(20), pictures=placed(4, name="other")) == 4
    add(scheduler, range(20), pictures=placed(4))
    assert encodings(scheduler) == [0]


def test_a_prompt_may_have_more_pictures_than_the_pool_holds():
    scheduler = make(picture_tokens=16)
    add(scheduler, range(50), pictures=placed(0, 10, 20, 30, 40))
    assert encodings(scheduler) == [2, 2, 1]


def test_a_step_encodes_one_large_picture_or_a_few_small_ones():
    for side, wanted in (256, [4, 2]), (512, [1] * 6), (2000, [1] * 6):
        scheduler = make(step_tokens=100)
        for name in "ab":
            add(scheduler, range(20), pictures=placed(0, 5, 10, tokens=4, name=name, side=side))
        assert encodings(scheduler) == wanted


def test_a_large_picture_gets_its_turn_among_endless_small_ones():
    scheduler = make(picture_tokens=16, step_tokens=6)
    large = add(scheduler, range(30), pictures=placed(8, tokens=20))
    for n in range(40):
        if scheduler.unfinished < 4:
            add(scheduler, [n] * 9, pictures=placed(0, name=n))
        step(scheduler)
    assert large.ended


def test_generated_rows_count_on_from_the_largest_coordinate():
    scheduler = make()
    add(scheduler, [1, 2], 2, coordinates=array("i", [0, 0, 9, 0, 1, 1]).tobytes())
    step(scheduler)
    assert array("i", scheduler.schedule()[0].span.coordinates).tolist() == [10] * 3


def test_a_busy_adapter_gives_up_its_slot_and_base_requests_never_wait():
    scheduler = make(pages=200, max_sequences=64, adapter_slots=1)
    add(scheduler, [1], 5, adapter=A)
    step(scheduler)
    waiting = [add(scheduler, [1], 5, adapter=adapter) for adapter in (B, C)]
    for _ in range(20):
        add(scheduler, [1], 5, adapter=A)
        base = add(scheduler, [1])
        step(scheduler)
        assert base.ended
    assert all(sequence.ended for sequence in waiting)


def test_a_waiting_adapter_closes_one_slot_and_not_to_a_higher_priority():
    scheduler = make(adapter_slots=2)
    for adapter in A, B, C:
        add(scheduler, [1], 9, adapter=adapter)
    step(scheduler)
    late = [add(scheduler, [1], adapter=a, priority=p) for a, p in ((A, 0), (B, 0), (A, -1))]
    step(scheduler)
    assert [sequence.ended for sequence in late] == [False, True, True]


def test_an_urgent_adapter_takes_the_slot_whose_holders_are_least_urgent():
    scheduler = make(adapter_slots=2)
    holders = [add(scheduler, [1], 9, adapter=a, priority=p) for a, p in ((A, 1), (A, 3), (B, 2))]
    step(scheduler)
    urgent = add(scheduler, [1], adapter=C)
    step(scheduler)
    assert urgent.ended and [holder.generated for holder in holders] == [2, 2, 1]
    for _ in range(8):
        step(scheduler)
    assert all(holder.ended for holder in holders)


def test_an_adapter_in_line_takes_a_slot_once_its_last_equal_has_left():
    scheduler = make(adapter_slots=1)
    equal, lesser = (add(scheduler, [1], n, adapter=A, priority=p) for n, p in ((3, 0), (20, 1)))
    step(scheduler)
    urgent = add(scheduler, [1], adapter=B)
    for _ in range(2):
        step(scheduler)
    assert equal.ended and not urgent.ended
    step(scheduler)
    assert urgent.ended and lesser.generated == 3
