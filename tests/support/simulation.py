"""A deterministic simulation of the real scheduler, pages and recovery.

    python -m tests.support.simulation --seeds 100000
    python -m tests.support.simulation --first 1234 --seeds 1    # replay one

The seed draws the configuration, the requests, their arrivals and aborts, and the faults.
"""

import argparse
import itertools
import random
from array import array
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from operator import attrgetter

from stanchion.core.config import RowCosts, SchedulerConfig
from stanchion.core.constraints import BadWords, MinTokens
from stanchion.core.keys import prompt_keys
from stanchion.core.recovery import Recovery
from stanchion.core.scheduler import Scheduler
from stanchion.types.adapters import Adapter
from stanchion.types.cache import NO_PAGE, CacheGroup, CacheShape, common_stride
from stanchion.types.errors import RequestFaultError, WorkerLostError
from stanchion.types.pictures import Picture, Placement
from stanchion.types.request import Request
from stanchion.types.speculation import DraftChoice, Speculation
from stanchion.types.step import AXES, Sampler, Step
from stanchion.types.transfer import Transfer
from tests.support.simulation_crowd import CHECKS, Clock, Crowd, Dear
from tests.support.simulation_worker import (
    BAD,
    BAD_WORDS,
    CRASHES,
    ORDINARY,
    POISONS,
    RAISES,
    SICKENS,
    STOP,
    VOCABULARY,
    StandInWorker,
    solo,
)

CROWD_EVERY = 25  # seeds; a crowd takes far longer
LONGEST_JOINED = 9


@dataclass
class Choice:
    request: Request
    min_tokens: int
    arrives: int
    leaves: int | None
    owner: int  # the choices of one request have the same
    sequence: object = None
    scores: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    vector: bytes = b""
    endings: list = field(default_factory=list)


def draw_cache(rng, joined):
    """Any mix of groups, each with a pool that may be the smallest allowed."""
    block, state, length = rng.choice([1, 2, 3, 4, 8]), rng.choice([2, 4]), rng.randint(8, 48)
    full = [CacheGroup(block, 1)]
    window = [CacheGroup(block, 1, rng.randint(1, 12))]
    states = [CacheGroup(state, 1, reach, True) for reach in (rng.randint(2, 5), 1)]
    mixes = [full, full, window, full + window, full + states, full + window + states, states]
    groups = tuple(rng.choice(mixes))
    least = [group.held_pages(length, common_stride(groups)) for group in groups]
    least = [n + g.pages_for(joined) * bool(g.reach) for n, g in zip(least, groups, strict=True)]
    pages = (n * rng.choice([1, 1, 2, 6, 30]) + rng.choice([0, 0, 1]) for n in least)
    return CacheShape(groups, tuple(pages), length)


def has_bad(loads):
    return any(load and load.digest.endswith(BAD) for load in loads)


class Simulation:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.picture_rate, self.joins = rng.choice([0, 0, 0.1, 0.4]), rng.random() < 0.4
        self.has_axes, self.adapters = rng.random() < 0.5, rng.choice([0, 0, 2, 5])
        cache = draw_cache(rng, LONGEST_JOINED * self.joins)
        longest = rng.randint(1, 3)
        speculation = Speculation(rng.randint(1, 5), rng.randint(1, longest), longest)
        if rng.random() < 0.5:
            speculation = Speculation(speculation.tokens, draft=DraftChoice("mtp"))
        self.config = SchedulerConfig(
            cache=cache,
            vocab_size=VOCABULARY,
            max_sequences=rng.choice([1, 3, 16]),
            step_tokens=rng.choice([2, 5, 16, 100]),
            balance_rows=rng.choice([4, 200]),
            steps_in_flight=rng.choice([1, 1, 2, 4]),
            runs_ahead=(runs_ahead := rng.random() < 0.5),
            prefix_caching=(prefix_caching := rng.random() < 0.75),
            chunking=rng.random() < 0.75,
            row_costs=RowCosts(scoring=rng.choice([0, 2.5])),
            chunk_tokens=rng.choice([None, None, 3]),
            checkpoint_interval=rng.choice([5, 16, 100]),
            checkpoint_margin=rng.choice([1, 4]),
            clock=(clock := Clock()),
            wall_clock=clock,
            masks_at_once=rng.choice([1, 3]),
            prepare_masks=clock.prepare_masks,
            adapter_slots=rng.choice([1, 2]),
            picture_tokens=rng.choice([3, 8, 100]),
            offloads=prefix_caching and rng.random() < 0.5,
            transfer_bytes=rng.choice([1, 3, 100]),
            speculation=speculation if rng.random() < 0.6 else None,
            short_rows=rng.choice([None, None, 2, 1000]) if runs_ahead else None,
        )
        self.fault_rate = rng.choice([0, 0.02, 0.2])
        self.poison_rate = rng.choice([0, 0, 0.25])
        self.stems = [rng.choices(range(ORDINARY), k=cache.max_length) for _ in range(2)]
        self.layouts = [rng.random() for _ in range(2)]
        self.choices = [c for owner in range(rng.randint(1, 8)) for c in self.draw_choices(owner)]
        self.clients = rng.choice([1, 1, 3])
        self.priorities = {choice.request.priority for choice in self.choices}
        self.max_rows = max(rng.choice([3, 7, 1000]), LONGEST_JOINED * self.joins)
        self.store, self.is_on_disk, self.overflowed = {}, rng.random() < 0.7, set()
        self.scheduler = Scheduler(self.config)
        self.schedule, self.scheduler.schedule = self.scheduler.schedule, self.schedule_fairly
        self.recovery = Recovery(self.scheduler)
        self.worker = StandInWorker(self.config, self.max_rows, self.overflowed)
        self.in_flight = deque()
        self.sequences = []
        self.unlucky = Counter()
        self.events = Counter()

    def draw_choices(self, owner):
        rng, limit = self.random, self.config.cache.max_length
        prompt = rng.choice(self.stems)[: rng.randint(1, limit - 1)]
        own = rng.randint(0, min(3, len(prompt)))
        prompt[len(prompt) - own :] = rng.choices(range(ORDINARY), k=own)
        if rng.random() < self.poison_rate:
            prompt[rng.randrange(len(prompt))] = rng.choice(POISONS)
        is_scored = rng.random() < 0.2
        only_scored = rng.random() < (0.3 if is_scored else 0.1)
        min_tokens = rng.choice([0, 0, 6])
        dear = [Dear(self.config.clock, rng.choice([0.02, 0.1]))] * rng.randrange(2)
        words = [BadWords(BAD_WORDS), Dear(self.config.clock, 0.1)] if rng.random() < 0.4 else []
        request = Request(
            array("i", prompt),
            Sampler(seed=rng.randrange(3), presence_penalty=rng.choice([0, 0, 1])),
            max_tokens=0 if only_scored else rng.randint(1, limit - len(prompt)),
            stop_tokens=frozenset(rng.choice([(), (), (STOP,)])),
            constraints=(*([MinTokens(min_tokens, [STOP]), *dear] if min_tokens else []), *words),
            prompt_logprobs=0 if is_scored else None,
            salt=rng.choice([b"", b"", b"tenant"]),
            priority=rng.choice([0, 0, 0, -1, 1]),
            adapter=self.draw_adapter(),
            **self.draw_layout(len(prompt)),
        )
        if rng.random() < 0.5:
            marks = {name: getattr(request, name) for name in ("adapter", "pictures", "joined")}
            keys = prompt_keys(request.prompt, request.salt, self.config.cache.stride, **marks)
            request = replace(request, keys=keys)
        arrives = rng.choice([0, rng.randrange(40)])
        leaves = arrives + rng.randrange(30) if rng.random() < 0.2 else None
        for index in range(rng.choice([1, 1, 1, 2, 4])):
            sampler = replace(request.sampler, seed=request.sampler.seed + index)
            yield Choice(replace(request, sampler=sampler), min_tokens, arrives, leaves, owner)

    def draw_adapter(self):
        number = self.random.randint(0, self.adapters)
        is_bad = self.random.random() < self.poison_rate / 2
        return Adapter(BAD if is_bad else bytes([number])) if number else None

    def draw_layout(self, length):
        """Pictures, joined ranges and coordinates. Prompts often have the same, up to a point."""
        rng, common = self.random, random.Random(self.random.choice(self.layouts))
        pictures, joined, coordinates, at = [], [], [], 0
        while at < length:
            source = common if rng.random() < 0.97 else rng
            is_joined = self.joins and source.random() < 0.2
            end = min(length, at + (source.randint(1, LONGEST_JOINED) if is_joined else 1))
            if is_joined:
                joined.append((at, end))
            while at < end:
                size, first = source.randint(1, 5), max(coordinates, default=-1) + 1
                if source.random() < self.picture_rate and at + size <= (
                    end if is_joined else length
                ):
                    is_bad = rng.random() < self.poison_rate / 8
                    digest = bytes([size, source.randrange(3)]) + BAD * is_bad
                    pictures.append(Placement(at, Picture(digest, size, 256, 64 * size, b"")))
                    coordinates += [first + n for i in range(size) for n in (0, i // 2, i % 2)]
                    at += size
                else:
                    coordinates += [first] * AXES
                    at += 1
        axes = array("i", coordinates).tobytes() if pictures and self.has_axes else b""
        return {"pictures": pictures, "joined": joined, "coordinates": axes}

    def run(self):
        for tick in range(20_000):
            self.move_choices(tick)
            self.dispatch()
            self.collect()
            self.check_pages()
            self.check_slots()
            if self.in_flight:
                self.answer()
                self.collect()
            elif all(choice.endings for choice in self.choices):
                return self.check_outcome()
            else:
                waiting = [c for c in self.choices if c.sequence and not c.endings]
                assert not waiting, "the engine is idle although requests are unfinished"
        raise AssertionError("the requests never finish")

    def dispatch(self):
        self.in_flight += self.worker.hear(self.recovery.next_commands())

    @property
    def spans_in_flight(self):
        return [span for step in self.in_flight if isinstance(step, Step) for span in step.spans]

    def client(self, choice):
        return choice.owner % self.clients

    def schedule_fairly(self):
        """Nobody is left in the queue while a seat is held with less right."""
        scheduler = self.scheduler
        before = scheduler.stats.preemptions, scheduler.unfinished
        works = self.schedule()
        if works and before == (scheduler.stats.preemptions, scheduler.unfinished):
            running = [c for c in self.choices if c.sequence in scheduler.running]
            # One that another gave way to may keep its seat while it is short.
            holders = [c for c in running if len(c.sequence.tokens) > c.sequence.short_until]
            queued = [
                c for c in self.choices if c.sequence and c.sequence in c.sequence.flow.waiting
            ]
            # While a seat is free, the first in the queue lacks pages, and the rest wait for it.
            is_full = len(running) == scheduler.cache.seats
            for choice, holder in itertools.product(queued, holders):
                is_same = self.client(choice) == self.client(holder)
                party = attrgetter("owner") if is_same else self.client
                seats = Counter(map(party, running))
                own = choice.request.priority, seats[party(choice)] + 1
                if self.clients == 1 or (is_full and len(self.priorities) == 1):
                    assert own >= (holder.request.priority, seats[party(holder)])
                assert choice.request.priority >= holder.request.priority
        return works

    def move_choices(self, tick):
        for choice in self.choices:
            if choice.arrives == tick:
                self.add(choice)
            if choice.leaves == tick and not choice.endings:
                self.scheduler.end(choice.sequence)
                choice.endings.append("abort")
            if choice.sequence and not choice.endings and self.random.random() < 0.005:
                self.take_over(choice)
        if self.random.random() < 0.01:
            self.scheduler.reset_prefix_cache()

    def add(self, choice):
        so_far = {"generated": [token for token, _ in choice.tokens], "scored": len(choice.scores)}
        choice.sequence = self.scheduler.add(
            choice.request, choice.owner, self.client(choice), **so_far
        )
        self.sequences.append(choice.sequence)

    def take_over(self, choice):
        """As when a sequence comes from another replica."""
        self.scheduler.end(choice.sequence)
        self.add(choice)
        self.events["taken_over"] += 1

    def collect(self):
        for update in self.scheduler.take_updates():
            (choice,) = (c for c in self.choices if c.sequence is update.sequence)
            assert not choice.endings, "an update came after the end"
            choice.scores += [(drawn.token, drawn.logprob) for drawn in update.prompt_scores]
            choice.tokens += [(drawn.token, drawn.logprob) for drawn in update.tokens]
            choice.vector += update.vector
            choice.endings += filter(None, (update.finish_reason, update.error))

    def draw_fault(self):
        """Chance strikes a request too seldom to be taken for its own fault."""
        if self.random.random() >= self.fault_rate or self.worker.is_sick:
            return None
        victims = {work.sequence for works in self.recovery._sent for work in works}
        if not victims or max(self.unlucky[v] for v in victims) >= (1 if self.poison_rate else 2):
            return None
        self.unlucky.update(victims)
        return self.random.choice(["raise", "raise", "crash", "crash", "sicken"])

    def answer_transfer(self):
        def is_lost():
            return self.random.random() < self.fault_rate

        receipt = self.worker.transfer(self.in_flight.popleft(), self.store, is_lost)
        self.scheduler.offload.transferred(receipt)

    def answer(self):
        if isinstance(self.in_flight[0], Transfer):
            return self.answer_transfer()
        step, fault = self.worker.take_step(self.in_flight), self.draw_fault()
        tokens = {token for span in step.spans for token in span.tokens}
        loads = [*step.moves.adapters.values(), *step.moves.pictures.values()]
        self.events[fault] += 1
        self.worker.is_sick |= fault == "sicken" or SICKENS in tokens
        try:
            if fault == "crash" or CRASHES in tokens:
                raise WorkerLostError("crashed")
            if fault == "raise" or RAISES in tokens or self.worker.is_sick or has_bad(loads):
                if fault == "raise" and not has_bad(loads) and self.random.random() < 0.5:
                    self.worker.execute(step)  # so that the worker remembers what the engine won't
                self.worker.spoil(step.moves)
                self.worker.scribble(step.spans)
                self.recovery.step_failed("raised")
            else:
                self.recovery.step_done(self.worker.execute(step))
        except WorkerLostError as error:
            for _ in range(self.random.choice([1, 1, 1, 3])):  # some replacements do not start
                self.recovery.worker_lost(str(error))
            assert not self.recovery.has_given_up
            self.events += self.worker.events
            self.worker = StandInWorker(self.config, self.max_rows, self.overflowed)
            self.in_flight.clear()
            if not self.is_on_disk:
                self.store.clear()
        return None

    def check_pages(self):
        sequences = [sequence for sequence in self.sequences if sequence.tables]
        spans, restoring = self.spans_in_flight, self.scheduler.offload.restoring.values()
        for index, pool in enumerate(self.scheduler.cache.pools):
            tables = [sequence.tables[index] for sequence in sequences]
            # Those that resumed from one prefix hold its pages once, together.
            prefixes = {table.prefix for table in tables if table.prefix}
            own = (
                table.pages[len(table.prefix.pages) if table.prefix else 0 :] for table in tables
            )
            fetching = (each.restore.held[index] for each in restoring)
            lists = (*own, *fetching, *(prefix.pages for prefix in prefixes))
            held = Counter(page for pages in lists for page in pages if page != NO_PAGE)
            assert prefixes == set(pool._prefixes.values())
            assert dict(held) == pool._holders, "holders are miscounted"
            assert pool.reserved == sum(table.reserved for table in tables)
            touched = sorted([*held, *pool._blank, *pool._idle])
            assert touched == list(range(pool._untouched)), "a page is lost, or in two places"
            named = {page for span in spans for page in span.tables[index]}
            assert named - {pool.size, NO_PAGE} <= set(held), "a step in flight names a free page"
        assert len({sequence.seat for sequence in sequences}) == len(sequences)
        assert len(self.scheduler.running) <= self.config.max_sequences

    def check_slots(self):
        sequences = self.sequences
        self.events["waits_for_adapters"] += bool(self.scheduler.adapters._line)
        self.events["joined"] += any(span.joined for span in self.spans_in_flight)
        assert all(s.adapter_slot for s in sequences if s.tables and s.request.adapter)
        kept = sum(picture.tokens for picture in self.worker.pictures.values())
        assert kept <= max(self.config.picture_tokens, LONGEST_JOINED if self.joins else 5)

    def check_outcome(self):
        scheduler, groups = self.scheduler, self.config.cache.groups
        assert not (scheduler.unfinished or scheduler.cache.usage or scheduler.cache._promised)
        seating = scheduler._seating
        assert not (seating._followers or seating._queue._clients or scheduler._in_flight)
        assert not (scheduler.adapters.pool.held or scheduler.pictures.pool.held)
        for choice in self.choices:
            (ending,) = choice.endings
            scores, tokens, vector = solo(choice.request, choice.min_tokens, groups)
            assert choice.scores == scores[: len(choice.scores)]
            assert choice.tokens == tokens[: len(choice.tokens)]
            loads = [choice.request.adapter, *(p.picture for p in choice.request.pictures)]
            if ending == "abort":
                self.events["aborted"] += 1
            elif set(choice.request.prompt) & set(POISONS) or has_bad(loads):
                assert isinstance(ending, RequestFaultError) and not choice.tokens
                self.events["blamed"] += 1
            else:
                assert (choice.scores, choice.tokens, choice.vector) == (scores, tokens, vector), (
                    ending
                )
                has_stopped = tokens and tokens[-1][0] in choice.request.stop_tokens
                assert ending == ("stop" if has_stopped else "length")
                self.events["finished"] += 1
        stats = self.scheduler.stats
        del self.events[None]
        return (
            self.events
            + self.worker.events
            + Counter(
                cache_hits=stats.prefix_hits,
                window_hits=stats.prefix_hits * any(g.reach and not g.is_recurrent for g in groups),
                state_hits=stats.prefix_hits * groups[-1].is_recurrent,
                chunks=stats.prefill_chunks,
                preemptions=stats.preemptions,
                accepted_drafts=stats.accepted_tokens,
                rejected_drafts=stats.draft_tokens - stats.accepted_tokens,
                rows_run_ahead=stats.rows_run_ahead,
                void_rows=stats.void_rows,
                restored=(restored := scheduler.offload.stats.hits),
                restored_windows=restored * any(g.reach and not g.is_recurrent for g in groups),
                restored_states=restored * groups[-1].is_recurrent,
                restarts=stats.worker_restarts,
            )
        )


def simulate(seeds):
    """Runs the seeds, and counts what happened in them."""
    events = Counter()
    for seed in seeds:
        try:
            events += Simulation(seed).run()
            if seed % CROWD_EVERY == 0:
                check = CHECKS[seed // CROWD_EVERY % len(CHECKS)]
                check(Crowd(seed))
                events[check.__name__] += 1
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
