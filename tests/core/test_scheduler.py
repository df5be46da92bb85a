from itertools import repeat

from stanchion.core.config import SchedulerConfig
from stanchion.core.scheduler import Scheduler
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.config import Speculation
from stanchion.types.errors import InvalidRequestError, RequestFaultError
from stanchion.types.request import Request
from stanchion.types.step import GREEDY, NO_TOKEN, NOT_FINITE, Drawn


def make(pages=64, **settings):
    cache = CacheShape((CacheGroup(4, 1),), (pages,), min(200, pages * 4))
    defaults = {"vocab_size": 1000, "max_sequences": 16, "step_tokens": 100, "balance_rows": 10}
    return Scheduler(SchedulerConfig(**({"cache": cache} | defaults | settings)))


def add(scheduler, prompt, max_tokens=1, owner=None, **fields):
    return scheduler.add(Request(list(prompt), GREEDY, max_tokens, **fields), owner)


def step(scheduler, token=7):
    """Runs a step that samples `token` everywhere. Returns each span's start and length."""
    works = scheduler.schedule()
    scheduler.commit(works, repeat(Drawn(token, 0.0, 1, [], [])))
    return [(work.span.start, len(work.span.tokens)) for work in works]


def finish(scheduler, prompt, **fields):
    sequence = add(scheduler, prompt, **fields)
    while step(scheduler):
        pass
    return sequence.cached_tokens


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler = make()
    for last in range(4):
        add(scheduler, [*range(40), last])
    assert step(scheduler) == [(0, 41)]
    assert step(scheduler) == [(40, 1)] * 3


def test_a_request_that_waits_for_a_prefix_does_not_hold_up_the_next():
    scheduler = make()
    for prompt in (range(20), range(20), range(100, 110)):
        add(scheduler, prompt)
    assert step(scheduler) == [(0, 10), (0, 20)]


def test_a_follower_computes_the_prefix_itself_if_its_leader_leaves():
    scheduler = make(step_tokens=8)
    leader = add(scheduler, range(21))
    add(scheduler, range(21))
    step(scheduler)
    scheduler.end(leader)
    assert step(scheduler) == [(8, 8)]


def test_a_running_stream_advances_in_every_step_of_a_long_prompt():
    scheduler = make(step_tokens=10)
    add(scheduler, [1], max_tokens=50)
    step(scheduler)
    add(scheduler, range(100, 127))
    assert [step(scheduler) for _ in range(3)] == [[(1 + i, 1), (9 * i, 9)] for i in range(3)]


def test_without_chunking_a_prompt_is_whole_even_past_the_budget():
    scheduler = make(step_tokens=10, chunking=False)
    add(scheduler, range(30))
    add(scheduler, range(100, 130))
    assert [step(scheduler), step(scheduler)] == [[(0, 30)], [(0, 30)]]


def test_the_cache_is_split_by_salt_and_can_be_switched_off():
    scheduler = make()
    salts = (b"", b"", b"a", b"a", b"b")
    assert [finish(scheduler, range(9), salt=salt) for salt in salts] == [0, 8, 0, 8, 0]
    scheduler = make(prefix_caching=False)
    assert [finish(scheduler, range(9)) for _ in range(2)] == [0, 0]


def test_a_fully_cached_prompt_still_computes_its_last_token():
    scheduler = make()
    assert [finish(scheduler, range(8)) for _ in range(2)] == [0, 4]


def test_a_scored_prompt_reads_no_cached_prefix():
    scheduler = make()
    finish(scheduler, range(9))
    assert finish(scheduler, range(9), prompt_logprobs=0) == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = make(pages=6)
    old, recent = range(9), range(100, 109)
    for prompt in (recent, old, recent, range(200, 209)):
        finish(scheduler, prompt)
    assert finish(scheduler, old) == 4


def test_pages_are_reused_before_new_memory_is_touched():
    scheduler = make(prefix_caching=False)
    for _ in range(5):
        finish(scheduler, range(9))
    sequence = add(scheduler, range(9), max_tokens=2)
    step(scheduler)
    assert sorted(sequence.tables[0].pages) == [0, 1, 2]


def test_the_lowest_priority_waits_longest_and_is_preempted_first():
    scheduler = make(pages=4)
    humble = add(scheduler, [1], max_tokens=15, priority=1)
    urgent = add(scheduler, [2], max_tokens=15, priority=-1)
    while not scheduler.stats.preemptions:
        step(scheduler)
    assert (list(scheduler.running), scheduler.waiting) == ([urgent], {humble})
    while step(scheduler):
        pass
    assert scheduler.stats.preemptions == 1


def test_a_fault_leaves_nothing_in_the_cache_and_a_plain_refusal_evicts_nothing():
    for marker, kind, kept in (
        (NOT_FINITE, RequestFaultError, 0),
        (NO_TOKEN, InvalidRequestError, 16),
    ):
        scheduler = make(step_tokens=8)
        add(scheduler, range(20))
        while step(scheduler, token=marker):
            pass
        assert type(scheduler.take_updates()[-1].error) is kind
        assert finish(scheduler, range(20)) == kept


def test_a_constraint_that_raises_fails_only_its_request():
    class Broken:
        def allowed(self, generated):
            raise KeyError("lost")

    scheduler = make()
    add(scheduler, [1], constraints=(Broken(),))
    add(scheduler, [2, 3])
    assert step(scheduler) == [(0, 2)]
    errors = [update.error for update in scheduler.take_updates() if update.error]
    assert [type(error) for error in errors] == [RequestFaultError]
    assert scheduler.cache.usage == 0


def test_drafts_stop_at_max_tokens_and_never_take_a_prompts_budget():
    scheduler = make(speculation=Speculation(8, 1, 2), balance_rows=10_000, step_tokens=10)
    add(scheduler, [7] * 4, max_tokens=3)
    assert step(scheduler) == [(0, 6)]
    add(scheduler, [7] * 3, max_tokens=50)
    add(scheduler, range(100, 130))
    assert step(scheduler) == [(0, 3), (0, 7)]
