import random
from itertools import pairwise

import pytest

from stanchion.core.config import DraftCosts, SchedulerConfig
from stanchion.core.draft_timer import DraftTimer
from stanchion.core.drafts import draft_can_pay
from stanchion.core.scheduler import Scheduler
from stanchion.core.work import make_step
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.request import Request
from stanchion.types.speculation import DraftChoice, Speculation
from stanchion.types.step import GREEDY, Drawn
from stanchion.worker.endings import Endings
from tests.support.simulation_crowd import Clock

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


def commit(
    scheduler, endings, works, sampled=lambda position: 5, guessed=lambda span: span.guesses
):
    """A draft model always guesses 5."""
    step = make_step(works)
    drawn = [
        Drawn(sampled(draw.position), 0.0, 1, [], [], b"", [5] * guessed(work.span))
        for work in works
        for draw in work.draws
    ]
    scheduler.commit(works, endings.note(step.spans, step.draws, drawn))


def spans(scheduler, steps, sampled=lambda position: 5):
    """The first stream's."""
    endings = Endings(scheduler.config.cache.groups)
    for _ in range(steps):
        commit(scheduler, endings, works := scheduler.schedule(), sampled)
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


@pytest.mark.parametrize(
    "share, first_chance, pays",
    [(0.3, 0.7, True), (0.5, 0.7, False), (0.5, 0.85, True), (0.65, 0.85, False)],
)
def test_whether_a_model_will_ever_guess_is_known_at_the_start(share, first_chance, pays):
    scheduler = start(MODEL, draft_costs=DraftCosts(share, first_chance=first_chance))
    assert draft_can_pay(scheduler.config) == pays
    assert any(span.guesses for span in spans(scheduler, 100)) == pays


def guessing_steps(streams, row_seconds, steps=600):
    """Every guess is right. A step takes a second, and more for each row."""
    scheduler = start(MODEL, streams, max_tokens=4000, wall_clock=(clock := Clock()))

    def sampled(_):
        clock.now += row_seconds
        return 5

    guessed = []
    for span in spans(scheduler, steps, sampled):
        guessed.append(bool(span.guesses))
        clock.now += 1 + 4 * row_seconds * span.guesses
    return guessed


def test_guesses_that_the_clock_shows_to_lose_stop_and_are_tried_again_later():
    guessed = guessing_steps(3, row_seconds=1)
    assert all(guessed[1:18]) and not any(guessed[18:537]) and all(guessed[537:554])


def test_guesses_that_the_clock_shows_to_pay_pause_only_for_the_trial():
    assert 6 < guessing_steps(3, row_seconds=0.01, steps=500)[1:].count(False) < 12


def test_one_stream_is_never_put_on_trial():
    assert all(guessing_steps(1, row_seconds=1)[1:])


class LosingLoad:
    """Steps that guess take twice as long, and gain nothing."""

    def __init__(self):
        self.clock = Clock()
        self.timer = DraftTimer(self.clock)

    def run(self, streams, steps, wanted=True):
        for _ in range(steps):
            guesses = wanted and self.timer.may_guess
            self.clock.now += 2 if guesses else 1
            for _ in range(streams):
                self.timer.note(1, guesses, guesses)
            self.timer.end_step(streams)
        return self.timer.may_guess


def test_a_verdict_holds_for_its_own_load():
    load = LosingLoad()
    assert [load.run(4, 40), load.run(2, 5), load.run(4, 1)] == [False, True, False]


def test_plain_steps_cannot_win_a_trial_for_guesses():
    load = LosingLoad()
    assert load.run(4, 1) and load.run(4, 100, wanted=False)
    assert not load.run(4, 30)


def test_a_draft_that_is_catching_up_is_not_yet_on_trial():
    """It is asked, and returns no guesses for 100 slow steps. After those, guesses lose."""
    scheduler = start(MODEL, 2, wall_clock=(clock := Clock()))
    endings, asked = Endings(scheduler.config.cache.groups), []
    for index in range(140):
        works = scheduler.schedule()
        asked.append(works[0].span.guesses > 0)
        clock.now += 50 if asked[-1] else 1
        commit(
            scheduler, endings, works, guessed=lambda span, some=index >= 100: some * span.guesses
        )
    assert all(asked[1:116]) and not any(asked[120:])


def test_a_load_that_never_settles_gets_its_verdict():
    load = LosingLoad()
    for _ in range(15):
        load.run(3, 3), load.run(4, 3)
    assert not load.run(4, 10) and not load.run(3, 10)


def test_a_stall_does_not_win_a_trial_for_guesses():
    load = LosingLoad()
    while load.run(4, 1):
        pass
    load.run(4, 2)
    load.clock.now += 100
    assert not load.run(4, 20)


@pytest.mark.parametrize("pays", [False, True])
@pytest.mark.parametrize("prompt_is_first", [False, True])
def test_a_step_with_a_prompt_is_not_timed_wherever_the_prompt_lies_in_it(prompt_is_first, pays):
    """Guesses make five times the tokens, and two in three of their steps have a slow prompt."""
    scheduler = start(MODEL, 2, wall_clock=(clock := Clock()))
    endings, asked = Endings(scheduler.config.cache.groups), [False]
    for index in range(150):
        if has_prompt := asked[-1] and index % 3:
            scheduler.add(Request([9, 9, 9], GREEDY, 1))
        works = scheduler.schedule()
        works.sort(key=lambda work: work.span.start, reverse=not prompt_is_first)
        asked.append(any(work.span.guesses for work in works))
        clock.now += 50 if has_prompt else 10 if asked[-1] and not pays else 1
        commit(scheduler, endings, works)
    assert not all(asked[10:]) and asked[-50:] == [pays] * 50  # after the trial's pause


def test_a_lap_has_all_the_steps_that_a_pipeline_shares_its_streams_among():
    """They come back in bursts, so single steps would look like stalls."""
    timer = DraftTimer(clock := Clock())
    for _ in range(40):
        guesses = timer.may_guess
        for seconds in 2 if guesses else 1, 0.01, 0.01:
            clock.now += seconds
            timer.note(1, guesses, guesses)
            timer.end_step(3)
    assert not timer.may_guess


@pytest.mark.parametrize("prompt, every", [(2045, 1000), (2100, 1000), (500, 9), (500, 4)])
def test_prompts_and_catching_up_do_not_lose_a_trial_for_guesses(prompt, every):
    """Two streams stay, and a third is replaced now and then. Guesses pay fourfold."""
    scheduler = start(MODEL, 2, max_tokens=4000, step_tokens=512, wall_clock=(clock := Clock()))
    endings, drafted, third, guessed = Endings(scheduler.config.cache.groups), {}, None, []
    for index in range(200):
        if index % every == 3:
            if third:
                scheduler.end(third)
            third = scheduler.add(Request([9 + index, *[5] * prompt], GREEDY, 1500))
        works = scheduler.schedule()
        rows = sum(len(work.span.tokens) for work in works)
        for work in (work for work in works if work.span.guesses):
            rows += work.span.start - drafted.get(work.sequence, 0)
            drafted[work.sequence] = work.span.end
        clock.now += 1 + 0.01 * rows
        commit(scheduler, endings, works)
        if all(len(work.span.tokens) <= 5 for work in works):
            guessed.append(works[0].span.guesses > 0)
    assert 6 <= guessed.count(False) < 16 and all(guessed[-50:])  # the pauses are the trials'


def least_chances(prices, depths=(1, 2, 3, 4), sampled=lambda position: 5):
    """The last of each 300 steps at one price. A step without guesses would take a second."""
    scheduler = start(MODEL, max_tokens=4000, wall_clock=(clock := Clock()))
    endings, rng = Endings(scheduler.config.cache.groups), random.Random(0)
    for price in prices:
        for _ in range(300):
            (work,) = works = scheduler.schedule()
            depth = min(work.span.guesses, rng.choice(depths))
            # Most of a guess's price is its draft's pass, and the rest its row in the next step.
            clock.now += 1 + price * (0.7 * depth + 0.3 * len(work.drafts))
            commit(scheduler, endings, works, sampled, lambda _, depth=depth: depth)
        yield work.span.least_chance


def test_a_draft_must_be_surer_where_the_clock_shows_a_guess_to_cost_more():
    prices = 0.05, 0.6, 0.2
    # A guess's time over a token's. With 2.5 guesses, a step makes 3.5 tokens.
    wanted = [price / ((1 + 2.5 * price) / 3.5) for price in prices]
    assert list(least_chances(prices)) == pytest.approx(wanted, abs=0.06)


def test_a_draft_must_be_surer_where_its_guesses_are_often_wrong():
    """Every fourth token is a surprise. Steps have three or four guesses, and make four tokens."""
    (least,) = least_chances([0.2], [3, 4], lambda position: 5 + (position % 4 == 0))
    price, chance = 0.2 / ((1 + 3.5 * 0.2) / 4), 3 / 3.5
    assert least == pytest.approx(price / chance, abs=0.04)


def test_steps_that_are_all_alike_leave_the_estimated_price():
    (cheap,), (dear,) = (least_chances([price], depths=[2]) for price in (0.01, 1))
    assert 0 < cheap == pytest.approx(dear, abs=0.01)


class PricedLoad:
    """A step makes three tokens a stream. By default it takes a second, and 0.2 for a guess."""

    def __init__(self):
        self.clock, self.rng, self.guessed = Clock(), random.Random(0), 1
        self.timer = DraftTimer(self.clock)

    def run(self, steps, streams=1, spans=1, base=1.0, price=0.2, depths=(1, 2, 3)):
        for _ in range(steps):
            verified, self.guessed = self.guessed, self.rng.choice(depths)
            self.clock.now += spans * (base + price * (verified + self.guessed) / 2)
            for _ in range(spans):
                self.timer.note(3, self.guessed, verified)
            self.timer.end_step(streams)
        return self.timer.price.in_tokens(estimate=0.4)


USUAL_PRICE = pytest.approx(0.2 / (1.4 / 3), abs=0.04)


@pytest.mark.parametrize("before", [0, 1, 2, 3, 100])
def test_a_stall_does_not_move_the_price(before):
    load = PricedLoad()
    load.run(before)
    load.clock.now += 500
    assert load.run(10) == USUAL_PRICE


def test_a_slow_request_that_is_easy_to_guess_does_not_make_guesses_look_dear():
    load = PricedLoad()
    for _ in range(10):
        load.run(20, depths=[1, 2])
        load.timer.void_lap()  # the next one's prompt
        price = load.run(20, base=2.5, depths=[4, 5])
        load.timer.void_lap()
    assert 0.2 / (3.4 / 3) < price < 0.2 / (1.3 / 3)


def test_steps_without_guesses_or_with_spare_spans_do_not_move_the_price():
    load = PricedLoad()
    for _ in range(20):
        load.run(1, base=0.4, depths=[0])
        load.run(5), load.run(1, spans=2)
    assert load.run(5) == USUAL_PRICE


def test_each_load_has_its_own_price():
    load = PricedLoad()
    load.run(100)
    assert load.run(100, streams=2, spans=2, price=0) < 0.02
    assert load.run(2) == USUAL_PRICE


def test_a_price_is_never_negative():
    assert PricedLoad().run(100, price=-0.1) == 0


def test_every_guess_of_a_model_is_verified_though_most_have_been_wrong():
    """The draft made them because it was sure, and their passes are already paid for."""
    rng = random.Random(0)
    steps = list(spans(start(MODEL), 200, lambda _: rng.choice([5, 6])))
    assert all(len(span.tokens) == 1 + last.guesses for last, span in pairwise(steps[1:]))
    assert sum(span.guesses > 0 for span in steps) > 100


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
