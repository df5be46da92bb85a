from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stanchion.core.config import DraftCosts, SchedulerConfig
from stanchion.core.drafts import lookup
from stanchion.core.scheduler import Scheduler
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.request import Request
from stanchion.types.speculation import DraftChoice, Speculation
from stanchion.types.step import GREEDY, Drawn


def slow_lookup(tokens, count, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for start in range(len(tokens) - length):
            if tokens[start : start + length] == tokens[-length:]:
                return (tokens[start + length :] * count)[:count]
    return []


# 256 and 65536 hold the bytes of 1 at other offsets, so an unaligned match would show.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1), *[st.integers(1, 4)] * 3)
def test_the_draft_follows_the_earliest_match_of_the_longest_suffix(tokens, count, a, b):
    settings = count, min(a, b), max(a, b)
    assert lookup(array("i", tokens), Speculation(*settings)) == slow_lookup(tokens, *settings)


NGRAM, MODEL = Speculation(4, 1, 2), Speculation(4, draft=DraftChoice("draft_model"))


def start(speculation, streams=1, prompt=10, max_tokens=2000, **settings):
    cache = CacheShape((CacheGroup(16, 1),), (4096,), 4096)
    limits = {"max_sequences": 64, "step_tokens": 4096, "balance_rows": 10, "vocab_size": 100}
    scheduler = Scheduler(
        SchedulerConfig(cache=cache, speculation=speculation, **limits | settings)
    )
    for stream in range(streams):
        scheduler.add(Request([stream, *[5] * prompt], GREEDY, max_tokens))
    return scheduler


def spans(scheduler, steps, sampled=lambda position: 5):
    """The first stream's. The worker always guesses 5."""
    for _ in range(steps):
        works = scheduler.schedule()
        for work in works:
            guesses = [5] * work.span.guesses
            tokens = (sampled(draw.position) for draw in work.draws)
            scheduler.commit(work, [Drawn(t, 0.0, 1, [], [], b"", guesses) for t in tokens])
        yield works[0].span


def unforeseen(position):
    """No pair of tokens comes twice, within a hundred."""
    return 10 + position // 2 if position % 2 else 6


def test_ngrams_back_off_when_they_miss_and_return_when_they_would_have_hit():
    scheduler = start(NGRAM)
    *_, missing = spans(scheduler, 100, lambda p: unforeseen(p % 180))
    *_, hitting = spans(scheduler, 12)
    assert (len(missing.tokens), len(hitting.tokens)) == (1, 5)


def test_a_doubtful_ngram_is_not_worth_a_row_in_a_busy_step():
    assert len(next(spans(start(NGRAM), 1)).tokens) > 11
    assert len(next(spans(start(NGRAM, streams=8), 1)).tokens) == 11


@pytest.mark.parametrize("streams, pays", [(1, True), (16, False)])
def test_a_model_guesses_only_beside_few_streams_and_never_before_a_first_token(streams, pays):
    prompt, *later = spans(start(MODEL, streams, draft_costs=DraftCosts(0.2, 0.2)), 20)
    assert not prompt.guesses and [bool(span.guesses) for span in later] == [pays] * 19
    assert len(later[-1].tokens) == (5 if pays else 1)


def test_a_model_that_is_never_right_is_only_tried_now_and_then():
    steps = spans(start(MODEL, draft_costs=DraftCosts(0.2)), 1500, lambda _: 6)
    assert 0 < sum(span.guesses > 0 for span in list(steps)[500:]) < 30


@pytest.mark.parametrize("max_tokens, pays", [(20, False), (2000, True)])
def test_a_model_catches_up_on_a_long_prompt_only_for_a_long_reply(max_tokens, pays):
    scheduler = start(MODEL, prompt=2000, max_tokens=max_tokens, draft_costs=DraftCosts(0.2, 0.2))
    assert any(span.guesses for span in spans(scheduler, 5)) == pays


def test_guesses_stop_at_the_drafts_own_length():
    limited = Speculation(4, draft=DraftChoice("draft_model", max_length=30))
    assert 25 < max(s.start + s.guesses for s in spans(start(limited), 20) if s.guesses) <= 30
