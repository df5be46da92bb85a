import pytest

from stanchion.engine.sizing import smallest_cache
from stanchion.types.cache import CacheGroup, CacheShape
from tests.core.test_scheduler import add, finish, make, step

STATES = CacheGroup(16, 1, 3, True), CacheGroup(16, 1, 1, True)
MODELS = {
    "recurrent": (CacheGroup(16, 1), *STATES),
    "small blocks": (CacheGroup(4, 1), *STATES),
    "large blocks": (CacheGroup(32, 1), *STATES),
    "mixed windows": (CacheGroup(16, 1), CacheGroup(16, 1, 63)),
    "windows alone": (CacheGroup(16, 1, 63),),
}
each_model = pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)
SYSTEM = [*range(370)]


def roomy(groups, **settings):
    return make(cache=CacheShape(groups, (4000,) * len(groups), 10_000), **settings)


@each_model
def test_a_prefix_is_reused_once_two_requests_have_parted_there(groups):
    scheduler = roomy(groups)
    hits = [finish(scheduler, SYSTEM + [own] * 90) for own in (1, 2, 3)]
    assert 370 - 32 < hits[2] <= 370


@each_model
def test_requests_that_arrive_together_compute_their_prefix_once(groups):
    scheduler = roomy(groups)
    sequences = [add(scheduler, SYSTEM + [own] * 90) for own in (1, 2, 3)]
    while step(scheduler):
        pass
    assert [sequence.cached_tokens > 370 - 32 for sequence in sequences] == [False, True, True]


@each_model
@pytest.mark.parametrize("length", [300, 305, 321])
def test_the_last_turn_is_reused_with_or_without_its_reasoning(groups, length):
    scheduler, history = roomy(groups), [*range(length)]
    finish(scheduler, history, max_tokens=200)
    assert finish(scheduler, history + [7] * 200 + [500] * 20) >= length + 200 - 32
    assert finish(scheduler, history[:-5] + [500] * 20) >= length - 48


@each_model
def test_a_reply_that_was_cut_short_is_reused_too(groups):
    scheduler = roomy(groups)
    sequence = add(scheduler, [1], max_tokens=500)
    for _ in range(200):
        step(scheduler)
    scheduler.end(sequence)
    assert finish(scheduler, [*sequence.tokens, 500]) == 192


def test_a_long_prompt_leaves_few_states():
    scheduler = roomy(MODELS["recurrent"], step_tokens=512)
    finish(scheduler, range(9000))
    assert len(scheduler.cache.pools[2]._page_of) == 4  # two on the way, and two at its end
    assert finish(scheduler, [*range(8500), 1]) == 8192


def test_a_passing_window_is_evicted_before_a_checkpoint():
    scheduler = make(cache=CacheShape(MODELS["mixed windows"], (1000, 30), 4000))
    finish(scheduler, SYSTEM)
    finish(scheduler, range(1000, 4000 - 1))
    assert finish(scheduler, [*SYSTEM, 1]) == 368


@each_model
def test_the_smallest_cache_takes_a_whole_context_in_full_chunks(groups):
    scheduler = make(cache=smallest_cache(groups, 4096))
    sequence = add(scheduler, range(4000), max_tokens=96)
    assert [step(scheduler) for _ in range(40)] == [[(100 * i, 100)] for i in range(40)]
    while step(scheduler):
        pass
    assert sequence.generated == 96 and not scheduler.stats.preemptions


def test_states_bound_the_seats_so_nobody_is_preempted_for_one():
    scheduler = make(cache=CacheShape(MODELS["recurrent"], (1000, 8, 8), 200))
    sequences = [add(scheduler, [own] * 40, max_tokens=50) for own in range(9)]
    while step(scheduler):
        assert len(scheduler.running) <= 3
    assert all(sequence.ended for sequence in sequences) and not scheduler.stats.preemptions
