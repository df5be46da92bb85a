"""The simulation's checks of fairness: longer runs of the scheduler alone, with no faults."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from itertools import repeat

from stanchion.core.config import SchedulerConfig
from stanchion.core.scheduler import Scheduler
from stanchion.types.cache import CacheGroup, CacheShape, common_stride
from stanchion.types.request import ANY_TOKEN, Request
from stanchion.types.step import GREEDY, Drawn

LENGTH = 400
FEW_STEPS = 4  # beyond those in flight
DEAREST_MASK = 0.1  # seconds
TOKEN = Drawn(1, 0.0, 1, [], [])


class Clock:
    """Only masks take time."""

    now = 0.0

    def __call__(self):
        return self.now

    def prepare_masks(self, asking):
        """Those made together take as long as the slowest."""
        constraints = [each for request, _ in asking for each in request.constraints]
        seconds = [each.seconds for each in constraints if isinstance(each, Dear)]
        self.now -= sum(seconds) - max(seconds)  # raises if there are none, which must do no harm


@dataclass
class Dear:
    """A constraint that allows everything, slowly."""

    clock: Clock
    seconds: float

    def allowed(self, generated):
        self.clock.now += self.seconds
        return ANY_TOKEN


class Crowd:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        full, window = CacheGroup(8, 1), CacheGroup(8, 1, 39)
        state = CacheGroup(16, 1, 1, is_recurrent=True)
        groups = rng.choice([(full,), (full, window), (window,), (full, state)])
        least = [group.held_pages(LENGTH, common_stride(groups)) for group in groups]
        contexts = [rng.choice([8, 99] if g.is_recurrent else [1, 3, 99]) for g in groups]
        self.is_roomy = min(contexts) == 99
        self.config = SchedulerConfig(
            cache=CacheShape(groups, tuple(map(int.__mul__, least, contexts)), LENGTH),
            vocab_size=1000,
            max_sequences=rng.choice([4, 24]),
            step_tokens=rng.choice([16, 64]),
            balance_rows=10,
            clock=(clock := Clock()),
            masks_at_once=rng.choice([1, 4]),
            prepare_masks=clock.prepare_masks,
            steps_in_flight=rng.choice([1, 2]),
            runs_ahead=rng.random() < 0.5,
            prefix_caching=rng.random() < 0.75,
        )
        self.scheduler = Scheduler(self.config)
        self.in_flight = deque()
        self.rows = Counter()  # by owner

    def add(self, owner, length, max_tokens, prompts=1, n=1, priority=0, client=None, mask=0):
        sequences, constraints = [], (Dear(self.config.clock, mask),) if mask else ()
        for _ in range(prompts):
            prompt = self.random.choices(range(1000), k=length)
            request = Request(
                prompt, GREEDY, max_tokens, priority=priority, constraints=constraints
            )
            sequences += [self.scheduler.add(request, owner, client) for _ in range(n)]
        return sequences

    def add_greedy(self, owner, **fields):
        length = self.random.choice([1, 100, 300, LENGTH - 1])
        prompts, n = self.random.choice([(1, 1), (1, 40), (40, 1), (8, 5)])
        return self.add(owner, length, LENGTH - length, prompts, n, **fields)

    def step(self, count=1):
        for _ in range(count):
            began = self.config.clock()
            if awaiting := [work for works in self.in_flight for work in works if work.awaits_mask]:
                self.scheduler.late_masks(awaiting)
            while len(self.in_flight) < self.config.steps_in_flight:
                if not (works := self.scheduler.schedule()):
                    break
                assert self.config.clock() - began <= self.config.mask_seconds + DEAREST_MASK
                assert sum(len(work.span.tokens) for work in works) <= self.config.step_tokens
                self.in_flight.append(works)
                began = self.config.clock()
            works = self.in_flight.popleft() if self.in_flight else []
            for work in works:
                self.rows[work.sequence.flow.owner] += len(work.span.tokens)
            self.scheduler.commit(works, repeat(TOKEN))
            self.scheduler.take_updates()

    def a_short_request_passes_a_greedy_one(self):
        clients = self.random.choice([[None], [None], ["another"], ["another", None]])
        for client in clients:
            # A client may send its choices as separate requests too.
            is_split = client and self.is_roomy and self.random.random() < 0.7
            self.add_greedy(None if is_split else f"greedy {client}", client=client)
            if not self.is_roomy:
                break
        for _ in range(4):
            self.step(self.random.randrange(40))
            (short,) = self.add("short", self.random.randint(1, 4), 1)
            self.step(FEW_STEPS + self.config.steps_in_flight)
            assert short.ended

    def a_higher_priority_runs_as_if_alone(self):
        for owner in range(self.random.choice([1, 6])):
            self.add_greedy(owner, priority=1)
        self.step(self.random.randrange(60))
        (urgent,) = self.add("urgent", 96, 10)
        # Steps that overlap each wait for the last, and a window's pool may cut a chunk to a page.
        chunk = self.config.step_tokens if self.is_roomy else 8
        self.step(FEW_STEPS + (96 // chunk + 10) * self.config.steps_in_flight)
        assert urgent.ended

    def width_buys_no_more_rows(self):
        self.add("wide", 1, LENGTH - 1, n=200)
        self.step(self.random.randrange(20))
        self.add("narrow", 1, LENGTH - 1, n=12)
        self.rows.clear()
        self.step(60)
        if self.is_roomy:
            assert abs(self.rows["wide"] - self.rows["narrow"]) <= 0.1 * self.rows.total()
        elif len(self.scheduler.running) > 1:
            assert self.rows["narrow"] >= 0.25 * self.rows.total()

    def a_long_request_finishes_under_endless_short_ones(self):
        shorts = 3 * self.config.max_sequences
        # Prompts get at least a quarter of each step, which the seated ones share.
        fair_steps = LENGTH * self.config.max_sequences * 4 // self.config.step_tokens
        long = None
        for step in range(2 * fair_steps + 1000):
            while self.scheduler.unfinished < shorts:
                self.add(None, self.random.randint(1, 12), self.random.randint(1, 12))
            if step == 10:
                (long,) = self.add("long", LENGTH - 20, 20)
            self.step()
            if long and long.ended:
                return
        raise AssertionError("the long request starves")

    def dear_masks_delay_only_their_own_client(self):
        owner = self.random.choice(["wide", None])  # one request, or one for each choice
        client = self.random.choice([None, "another"]) if owner else "another"
        seconds = self.random.choice([0.01, DEAREST_MASK])
        # Their replies outlast the check, or they could end before it sees them advance.
        dear = self.add(owner, 1, 100, n=20, client=client, mask=seconds)
        self.step(self.random.randrange(20))
        (cheap,) = self.add("cheap", 1, 8, mask=self.random.choice([0, 0.001]))
        self.step((FEW_STEPS + 2 * 8) * self.config.steps_in_flight)
        assert cheap.ended or not self.is_roomy
        before = sum(sequence.generated for sequence in dear)
        self.step(FEW_STEPS * self.config.steps_in_flight)
        assert sum(sequence.generated for sequence in dear) > before


CHECKS = (
    Crowd.a_short_request_passes_a_greedy_one,
    Crowd.a_higher_priority_runs_as_if_alone,
    Crowd.width_buys_no_more_rows,
    Crowd.a_long_request_finishes_under_endless_short_ones,
    Crowd.dear_masks_delay_only_their_own_client,
)
