"""Decides which tokens each step computes, and who holds which pages.

Scheduling changes nothing that a client can see: only `commit` emits tokens and publishes pages.
A step can therefore be split, repeated or lost.
"""

import bisect
import itertools
from operator import attrgetter

from stanchion.core.pages import PagePool
from stanchion.core.sequence import Sequence, Update, Work
from stanchion.core.stats import Stats
from stanchion.core.work import apply_results, make_work
from stanchion.types.config import SchedulerConfig
from stanchion.types.errors import RequestError, RequestFaultError
from stanchion.types.request import Request
from stanchion.types.step import Drawn

by_order = attrgetter("order")


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        assert config.cache.pages * config.cache.page_size >= config.cache.max_length
        self.config = config
        self.pool = PagePool(config.cache.pages)
        self.stats = Stats()
        self.waiting: list[Sequence] = []  # by priority, then arrival
        # In order of admission. A prompt is admitted only once those before it are fully
        # scheduled, so running streams always come ahead of it.
        self.running: dict[Sequence, None] = {}
        self._page_size = config.cache.page_size
        self._arrivals = itertools.count()
        self._promised: dict[bytes, Sequence] = {}  # pages that a running sequence will publish
        self._updates: list[Update] = []

    def add(self, request: Request) -> Sequence:
        assert request.prompt
        assert len(request.prompt) + request.max_tokens <= self.config.cache.max_length
        sequence = Sequence(request, next(self._arrivals))
        bisect.insort(self.waiting, sequence, key=by_order)
        return sequence

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def schedule(self) -> list[Work]:
        """The next step's work. Each item must come back through `commit` or `discard`."""
        has_room = self._grow_running()
        # Steps in flight overlap by each taking a part of the sequences, unless these run ahead.
        parts = 1 if self.config.runs_ahead else self.config.steps_in_flight
        seats = -(-len(self.running) // parts)
        shares = self._run_ahead() if self.config.runs_ahead and has_room else {}
        budget = self.config.step_tokens - len(shares)
        for sequence in self.running:
            if budget > 0 and len(shares) < seats and sequence.gap and not self._lacks(sequence):
                shares[sequence] = min(sequence.gap, budget)
                budget -= shares[sequence]
        if has_room:
            self._admit(shares, budget)
        return self._make_step(shares)

    def _run_ahead(self) -> dict[Sequence, int]:
        """A row for each token that a step in flight is about to sample. Like a draft's, its page
        must be free. A draft itself follows from that token, so with speculation all wait.
        """
        shares: dict[Sequence, int] = {}
        for sequence in self.running if self.config.speculation is None else ():
            has_budget = len(shares) < self.config.step_tokens
            if has_budget and sequence.can_run_ahead and self._lacks(sequence, 1) <= self.pool.free:
                sequence.pages += self.pool.allocate(self._lacks(sequence, 1))
                shares[sequence] = 1
        self.stats.rows_run_ahead += len(shares)
        return shares

    def _lacks(self, sequence: Sequence, extra_tokens: int = 0) -> int:
        """How many more pages it needs for its known tokens."""
        needed = -(-(len(sequence.tokens) + extra_tokens) // self._page_size)
        return max(0, needed - len(sequence.pages))

    def _grow_running(self) -> bool:
        """Give each running sequence pages for its known tokens. False if pages ran short."""
        has_room = True
        for sequence in [sequence for sequence in self.running if self._lacks(sequence)]:
            while sequence in self.running and self._lacks(sequence) > self.pool.free:
                has_room = False
                victim = max(self.running, key=by_order)
                if victim.in_flight:
                    return False
                self.stats.preemptions += 1
                self._requeue(victim)
            if sequence in self.running:
                sequence.pages += self.pool.allocate(self._lacks(sequence))
        return has_room

    def _admit(self, shares: dict[Sequence, int], budget: int) -> None:
        admitted = False
        for sequence in self.waiting[: self.config.max_sequences - len(self.running)]:
            if budget <= 0:
                return
            cached = self._cached_prefix(sequence)
            if cached is None:
                continue
            gap = len(sequence.tokens) - len(cached) * self._page_size
            # Unchunked, one prompt may overrun the budget, or a long one would never start.
            if not self.config.chunking and admitted and gap > budget:
                return
            # A spare page for each running sequence, or the newcomer would be preempted at once.
            needed = self._lacks(sequence) - len(cached) + self.pool.count_free(cached)
            if needed + len(self.running) > self.pool.free:
                return
            self._start(sequence, cached)
            shares[sequence] = min(gap, budget) if self.config.chunking else gap
            budget -= shares[sequence]
            admitted = True

    def _cached_prefix(self, sequence: Sequence) -> list[int] | None:
        """Its pages in the prefix cache, or None if another sequence is about to add one."""
        usable = self._cacheable_pages(sequence.next_row)
        cached = self.pool.match(sequence.key(page, self._page_size) for page in range(usable))
        if len(cached) < usable and sequence.key(len(cached), self._page_size) in self._promised:
            return None
        return cached

    def _cacheable_pages(self, tokens: int) -> int:
        return tokens // self._page_size if self.config.prefix_caching else 0

    def _unpublished_keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        pages = range(sequence.published, self._cacheable_pages(tokens))
        return [sequence.key(page, self._page_size) for page in pages]

    def _start(self, sequence: Sequence, cached: list[int]) -> None:
        self._unqueue(sequence)
        self.running[sequence] = None
        self.pool.hold(cached)
        sequence.pages = cached
        sequence.published = len(cached)
        sequence.computed = sequence.scheduled = len(cached) * self._page_size
        sequence.pages += self.pool.allocate(self._lacks(sequence))
        for key in self._unpublished_keys(sequence, len(sequence.tokens)):
            self._promised.setdefault(key, sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.stats.prefix_queries += len(sequence.tokens) * self.config.prefix_caching
            self.stats.prefix_hits += sequence.computed
            self._updates.append(Update(sequence))  # marks the end of its time in the queue

    def _make_step(self, shares: dict[Sequence, int]) -> list[Work]:
        step, rows = [], sum(shares.values())
        for sequence, count in shares.items():
            drafts = self._draft(sequence, rows) if count == sequence.gap else []
            try:
                work = make_work(sequence, count, drafts, self.config.vocab_size)
            except Exception as error:  # a constraint runs code on the request's behalf
                fault = RequestFaultError(f"the request's constraints failed: {error}")
                self.fail(sequence, error if isinstance(error, RequestError) else fault)
                continue
            rows += len(work.drafts)
            sequence.scheduled = work.span.end
            sequence.in_flight += 1
            step.append(work)
        return step

    def _draft(self, sequence: Sequence, rows: int) -> list[int]:
        """Drafts take only what known tokens left over, of both the budget and the pages."""
        config = self.config
        if config.speculation is None:
            return []
        room = min(
            config.step_tokens - rows,
            sequence.request.max_tokens - sequence.generated - 1,
            (len(sequence.pages) + self.pool.free) * self._page_size - len(sequence.tokens),
        )
        drafts = sequence.drafter.propose(
            sequence.tokens, config.speculation, rows, config.balance_rows
        )[: max(0, room)]
        sequence.pages += self.pool.allocate(self._lacks(sequence, len(drafts)))
        return drafts

    def commit(self, work: Work, results: list[Drawn]) -> None:
        """Take in executed work. A sequence's work comes back in the order it was scheduled."""
        sequence = work.sequence
        if sequence.ended:
            return self.discard(work)
        assert work.span.start == sequence.computed
        sequence.in_flight -= 1
        update = apply_results(work, results)
        self._count(work, update)
        self._updates.append(update)
        if update.error:
            return self._end_in_error(sequence, update.error)
        sequence.computed = min(work.span.end, len(sequence.tokens) - 1)
        for key in self._unpublished_keys(sequence, sequence.computed):
            self.pool.publish(sequence.pages[sequence.published], key)
            self._promised.pop(key, None)
            sequence.published += 1
        if update.tokens:
            sequence.scheduled = sequence.computed + sequence.in_flight  # a row, if it ran ahead
            sequence.drafter.learn([drawn.token for drawn in update.tokens])
        if update.finish_reason:
            self.end(sequence)
        return None

    def _count(self, work: Work, update: Update) -> None:
        self.stats.computed_tokens += len(work.span.tokens)
        self.stats.prefill_chunks += not (update.tokens or update.finish_reason or update.error)
        if work.drafts:
            self.stats.drafts += 1
            self.stats.draft_tokens += len(work.drafts)
            pairs = enumerate(zip(work.drafts, update.tokens, strict=False))
            self.stats.accepted_by_position.update(i for i, (a, b) in pairs if a == b.token)

    def discard(self, work: Work) -> None:
        """Take back work without its results, because its sequence or its worker is gone."""
        work.sequence.in_flight -= 1
        if work.sequence.ended:
            self._release(work.sequence)

    def fail(self, sequence: Sequence, error: RequestError) -> None:
        if not sequence.ended:
            self._updates.append(Update(sequence, error=error))
            self._end_in_error(sequence, error)

    def _end_in_error(self, sequence: Sequence, error: RequestError) -> None:
        if isinstance(error, RequestFaultError):
            self.stats.contained_faults += 1
        # Its earlier chunks may hold what went wrong. What it took from the cache is not its own.
        self.pool.retract(sequence.pages[(sequence.cached_tokens or 0) // self._page_size :])
        self.end(sequence)

    def end(self, sequence: Sequence) -> None:
        """Stop a sequence wherever it is. It gets no further update."""
        if sequence.ended:
            return
        sequence.ended = True
        if sequence in self.running:
            self._stop(sequence)
        else:
            self._unqueue(sequence)

    def drop_cache(self) -> None:
        """The worker is gone. With all work discarded, every sequence starts over."""
        for sequence in list(self.running):
            self._requeue(sequence)
        self.pool.forget()

    def _requeue(self, sequence: Sequence) -> None:
        assert not sequence.in_flight
        self._stop(sequence)
        sequence.computed = sequence.scheduled = 0
        bisect.insort(self.waiting, sequence, key=by_order)

    def _unqueue(self, sequence: Sequence) -> None:
        del self.waiting[bisect.bisect_left(self.waiting, sequence.order, key=by_order)]

    def _stop(self, sequence: Sequence) -> None:
        del self.running[sequence]
        for key in self._unpublished_keys(sequence, len(sequence.tokens)):
            if self._promised.get(key) is sequence:
                del self._promised[key]
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """A page is free only when the last step that names it has returned."""
        if not sequence.in_flight:
            self.pool.release(sequence.pages)
            sequence.pages = []
