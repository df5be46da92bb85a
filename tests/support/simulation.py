"""A deterministic simulation of the real scheduler, pages and recovery.

    python -m tests.support.simulation --seeds 100000
    python -m tests.support.simulation --first 1234 --seeds 1    # replay one

The seed draws the configuration, the requests, their arrivals and aborts, and the faults. The
stand-in worker keeps a hash of the prefix in each cache slot and reads every slot of the context,
so a stale or wrongly shared page changes the output.
"""

import argparse
import random
from array import array
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from stanchion.core.constraints import MinTokens
from stanchion.core.recovery import Recovery
from stanchion.core.scheduler import Scheduler
from stanchion.types.config import CacheShape, SchedulerConfig, Speculation
from stanchion.types.errors import RequestFaultError, WorkerLostError
from stanchion.types.request import Request
from stanchion.types.step import LAST_SAMPLED, NOT_FINITE, SAMPLE, Drawn, Sampler

ORDINARY = 8  # tokens below this are sampled; those from it on are poison
RAISES, CRASHES, OVERFLOWS, SICKENS = POISONS = (8, 9, 10, 11)
VOCABULARY = 12
STOP = 0
GARBAGE = -7


def pick(context, last_token, seed, history, allowed):
    """The stand-in model. It mostly counts upwards, so that drafts are often right."""
    noise = hash((context, seed, history))
    token = (last_token + 1 if noise % 5 else noise // 5) % ORDINARY
    return token if allowed(token) else token + 1


def solo(request, min_tokens):
    """The request's prompt scores and tokens, from the tokens alone: no pages and no steps."""
    tokens, slots, scores, sampled = list(request.prompt), [], [], []
    while True:
        position = len(slots)
        slots.append(hash((slots[-1] if slots else 0, tokens[position])))
        context = hash(tuple(slots))
        if position + 1 < len(request.prompt):
            scores.append((tokens[position + 1], context))
            continue
        if len(sampled) == request.max_tokens:
            break
        history = tuple(tokens) if request.sampler.presence_penalty else ()
        is_early = len(sampled) < min_tokens
        allowed = (lambda token: token != STOP) if is_early else (lambda token: True)
        tokens.append(pick(context, tokens[-1], request.sampler.seed, history, allowed))
        sampled.append((tokens[-1], context))
        if tokens[-1] in request.stop_tokens:
            break
    return (scores if request.prompt_logprobs is not None else []), sampled


class StandInWorker:
    def __init__(self, cache):
        self.size = cache.page_size
        self.slots = [GARBAGE] * ((cache.pages + 1) * cache.page_size)
        self.sampled = self.slots.copy()  # the token that was last drawn from each slot's row
        self.overflowed = set()
        self.is_sick = False

    def places(self, span):
        return [span.pages[p // self.size] * self.size + p % self.size for p in range(span.end)]

    def scribble(self, step):
        """What a step that fails halfway may leave behind."""
        for span in step.spans:
            for place in self.places(span)[span.start :]:
                self.slots[place] = self.sampled[place] = GARBAGE

    def execute(self, step):
        step.validate(self.size)
        draws, results = iter(step.draws), []
        for span in step.spans:
            places = self.places(span)
            context = [self.slots[place] for place in places[: span.start]]
            for position, token in enumerate(span.tokens, span.start):
                if token == LAST_SAMPLED:
                    token = self.sampled[places[position - 1]]
                before = context[-1] if context else 0
                context.append(hash((before, token)))
                self.slots[places[position]] = context[-1]
                if token == OVERFLOWS or before in self.overflowed:
                    self.overflowed.add(context[-1])
                if position >= span.end - span.scored:
                    results.append(self.draw(next(draws), context, token))
                    self.sampled[places[position]] = results[-1].token
        return results

    def draw(self, draw, slots, last_token):
        assert draw.position == len(slots)
        context, token = hash(tuple(slots)), draw.target
        if slots[-1] in self.overflowed:
            token = NOT_FINITE
        elif token == SAMPLE:
            mask = int.from_bytes(draw.mask, "little") if draw.mask else -1
            given = array("i", draw.history)[: draw.position]
            history = tuple(last_token if t == LAST_SAMPLED else t for t in given)
            token = pick(context, last_token, draw.sampler.seed, history, lambda t: mask >> t & 1)
        return Drawn(token, context, 0, [], [])


@dataclass
class Client:
    request: Request
    min_tokens: int
    arrives: int
    leaves: int | None
    sequence: object = None
    scores: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    endings: list = field(default_factory=list)


class Simulation:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        page_size, max_length = rng.choice([1, 2, 3, 4, 8]), rng.randint(8, 48)
        least_pages = -(-max_length // page_size)
        longest = rng.randint(1, 3)
        speculation = Speculation(rng.randint(1, 5), rng.randint(1, longest), longest)
        self.config = SchedulerConfig(
            cache=CacheShape(least_pages * rng.choice([1, 1, 2, 6]), page_size, max_length),
            vocab_size=VOCABULARY,
            max_sequences=rng.choice([1, 3, 16]),
            step_tokens=rng.choice([2, 5, 16, 100]),
            balance_rows=rng.choice([4, 200]),
            steps_in_flight=rng.choice([1, 1, 2, 4]),
            runs_ahead=rng.random() < 0.5,
            prefix_caching=rng.random() < 0.75,
            chunking=rng.random() < 0.75,
            speculation=speculation if rng.random() < 0.6 else None,
        )
        self.fault_rate = rng.choice([0, 0.02, 0.2])
        self.poison_rate = rng.choice([0, 0, 0.25])
        self.stems = [rng.choices(range(ORDINARY), k=max_length) for _ in range(2)]
        self.clients = [self.draw_client() for _ in range(rng.randint(1, 10))]
        self.scheduler = Scheduler(self.config)
        self.recovery = Recovery(self.scheduler)
        self.worker = StandInWorker(self.config.cache)
        self.in_flight = deque()
        self.unlucky = Counter()
        self.events = Counter()

    def draw_client(self):
        rng, limit = self.random, self.config.cache.max_length
        prompt = rng.choice(self.stems)[: rng.randint(1, limit - 1)]
        own = rng.randint(0, min(3, len(prompt)))
        prompt[len(prompt) - own :] = rng.choices(range(ORDINARY), k=own)
        if rng.random() < self.poison_rate:
            prompt[rng.randrange(len(prompt))] = rng.choice(POISONS)
        is_scored = rng.random() < 0.2
        only_scored = is_scored and OVERFLOWS not in prompt and rng.random() < 0.3
        min_tokens = rng.choice([0, 0, 6])
        request = Request(
            prompt,
            Sampler(seed=rng.randrange(3), presence_penalty=rng.choice([0, 0, 1])),
            max_tokens=0 if only_scored else rng.randint(1, limit - len(prompt)),
            stop_tokens=frozenset(rng.choice([(), (), (STOP,)])),
            constraints=(MinTokens(min_tokens, [STOP]),) if min_tokens else (),
            prompt_logprobs=0 if is_scored else None,
            salt=rng.choice([b"", b"", b"tenant"]),
            priority=rng.choice([0, 0, 0, -1, 1]),
        )
        arrives = rng.choice([0, rng.randrange(40)])
        leaves = arrives + rng.randrange(30) if rng.random() < 0.2 else None
        return Client(request, min_tokens, arrives, leaves)

    def run(self):
        for tick in range(20_000):
            self.move_clients(tick)
            while step := self.recovery.next_step():
                self.in_flight.append(step)
            self.collect()
            self.check_pages()
            if self.in_flight:
                self.answer()
                self.collect()
            elif all(client.endings for client in self.clients):
                return self.check_outcome()
            else:
                waiting = [c for c in self.clients if c.sequence and not c.endings]
                assert not waiting, "the engine is idle although requests are unfinished"
        raise AssertionError("the requests never finish")

    def move_clients(self, tick):
        for client in self.clients:
            if client.arrives == tick:
                client.sequence = self.scheduler.add(client.request)
            if client.leaves == tick and not client.endings:
                self.scheduler.end(client.sequence)
                client.endings.append("abort")

    def collect(self):
        for update in self.scheduler.take_updates():
            (client,) = (c for c in self.clients if c.sequence is update.sequence)
            assert not client.endings, "an update came after the end"
            client.scores += [(drawn.token, drawn.logprob) for drawn in update.prompt_scores]
            client.tokens += [(drawn.token, drawn.logprob) for drawn in update.tokens]
            client.endings += filter(None, (update.finish_reason, update.error))

    def draw_fault(self):
        """Chance strikes a request too seldom to be taken for its own fault."""
        if self.random.random() >= self.fault_rate or self.worker.is_sick:
            return None
        victims = {work.sequence for works in self.recovery._sent for work in works}
        if not victims or max(self.unlucky[v] for v in victims) >= (1 if self.poison_rate else 2):
            return None
        self.unlucky.update(victims)
        return self.random.choice(["raise", "raise", "crash", "crash", "sicken"])

    def answer(self):
        step, fault = self.in_flight.popleft(), self.draw_fault()
        tokens = {token for span in step.spans for token in span.tokens}
        self.events[fault] += 1
        self.worker.is_sick |= fault == "sicken" or SICKENS in tokens
        try:
            if fault == "crash" or CRASHES in tokens:
                raise WorkerLostError("crashed")
            if fault == "raise" or RAISES in tokens or self.worker.is_sick:
                self.worker.scribble(step)
                self.recovery.step_failed("raised")
            else:
                self.recovery.step_done(self.worker.execute(step))
        except WorkerLostError as error:
            for _ in range(self.random.choice([1, 1, 1, 3])):  # some replacements do not start
                self.recovery.worker_lost(str(error))
            assert not self.recovery.has_given_up
            self.worker = StandInWorker(self.config.cache)
            self.in_flight.clear()

    def check_pages(self):
        pool = self.scheduler.pool
        held = Counter(page for c in self.clients if c.sequence for page in c.sequence.pages)
        assert held == Counter(pool._holders), "holders are miscounted"
        touched = sorted([*held, *pool._blank, *pool._idle])
        assert touched == list(range(pool._untouched)), "a page is lost, or in two places"
        named = {page for step in self.in_flight for span in step.spans for page in span.pages}
        assert named - {pool.size} <= set(held), "a step in flight names a free page"
        assert len(self.scheduler.running) <= self.config.max_sequences

    def check_outcome(self):
        assert self.scheduler.pool.used == 0
        assert not (self.scheduler.running or self.scheduler.waiting or self.scheduler._promised)
        for client in self.clients:
            (ending,) = client.endings
            scores, tokens = solo(client.request, client.min_tokens)
            assert client.scores == scores[: len(client.scores)]
            assert client.tokens == tokens[: len(client.tokens)]
            if ending == "abort":
                self.events["aborted"] += 1
            elif set(client.request.prompt) & set(POISONS):
                assert isinstance(ending, RequestFaultError) and not client.tokens
                self.events["blamed"] += 1
            else:
                assert (client.scores, client.tokens) == (scores, tokens), ending
                has_stopped = tokens and tokens[-1][0] in client.request.stop_tokens
                assert ending == ("stop" if has_stopped else "length")
                self.events["finished"] += 1
        stats = self.scheduler.stats
        del self.events[None]
        return self.events + Counter(
            cache_hits=stats.prefix_hits,
            chunks=stats.prefill_chunks,
            preemptions=stats.preemptions,
            accepted_drafts=stats.accepted_tokens,
            rejected_drafts=stats.draft_tokens - stats.accepted_tokens,
            rows_run_ahead=stats.rows_run_ahead,
            restarts=stats.worker_restarts,
        )


def simulate(seeds):
    """Runs the seeds, and counts what happened in them."""
    events = Counter()
    for seed in seeds:
        try:
            events += Simulation(seed).run()
        except Exception as error:
            raise AssertionError(f"seed {seed} failed: {error!r}") from error
    return events


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Simulate the scheduler, pages and recovery.")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    arguments = parser.parse_args()
    chosen = range(arguments.first, arguments.first + arguments.seeds)
    with ProcessPoolExecutor() as processes:
        batches = (chosen[i : i + 500] for i in range(0, len(chosen), 500))
        total = sum(processes.map(simulate, batches), Counter())
    print(f"{len(chosen)} seeds passed:", dict(sorted(total.items())))
