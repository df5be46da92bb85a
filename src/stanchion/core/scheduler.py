"""Decides which tokens each step computes, of the sequences that `seating` lets run.

Scheduling changes nothing that a client can see: only `commit` emits tokens and publishes pages.
A step can therefore be split, repeated or lost.
"""

from collections.abc import Container, Iterable

from stanchion.core.adapters import AdapterSlots
from stanchion.core.cache import CacheManager
from stanchion.core.config import SchedulerConfig
from stanchion.core.drafts import DraftPolicy
from stanchion.core.masks import MaskTurns
from stanchion.core.pictures import PictureSlots
from stanchion.core.seating import InFlightError, Seating
from stanchion.core.sequence import Sequence, Update, Work
from stanchion.core.shares import Shares
from stanchion.core.stats import Stats
from stanchion.core.work import (
    NO_DRAFTS,
    allowed_at,
    apply_results,
    give_masks,
    make_work,
    resolve_work,
    work_ahead,
)
from stanchion.types.errors import InvalidRequestError, RequestError, RequestFaultError
from stanchion.types.moves import NO_MOVES, Moves
from stanchion.types.request import Request
from stanchion.types.step import SAMPLE, Drawn, LateMasks


class Scheduler:
    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cache = CacheManager(config)
        self.stats = Stats()
        self.adapters = AdapterSlots(config.adapter_slots, self.cache.seats)
        self.pictures = PictureSlots(config.picture_tokens)
        self._drafts = DraftPolicy(config, self.cache)
        self._shares = Shares(config, self.cache, self.pictures)
        self._updates: list[Update] = []
        self._seating = seating = Seating(
            config, self.cache, self.adapters, self.pictures, self._shares, self.stats, self._began
        )
        self.running, self.waiting, self.offload = seating.running, seating.waiting, seating.offload
        self._masks = MaskTurns(config)
        self._shares_mask_time = False  # the next step has what a step's late masks left of it
        self._in_flight = 0  # items of work

    @property
    def unfinished(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(
        self,
        request: Request,
        owner: object = None,
        client: object = None,
        *,
        generated: Iterable[int] = (),
        scored: int = 0,
    ) -> Sequence:
        """`owner` names the request that it is a choice of, and `client` who sent that.

        One that began elsewhere brings its tokens so far, and the count of its prompt's scores.
        """
        assert request.prompt
        assert len(request.keys) in (0, len(request.prompt) // self.cache.stride)
        assert len(request.prompt) + request.max_tokens <= self.config.cache.max_length
        sequence = self._seating.add(request, owner, client)
        sequence.go_on_from(generated, scored)
        return sequence

    def _began(self, sequence: Sequence) -> None:
        self._updates.append(Update(sequence))  # marks the end of its time in the queue

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def schedule(self) -> list[Work]:
        """The next step's work. Each item must come back through `commit` or `discard`.

        There is none while a preemption waits for the steps in flight.
        """
        try:
            self._seating.admit()
            self._grow_running()
        except InFlightError:
            return []
        if not (self._shares_mask_time and self._in_flight):
            self._masks.begin_step()
        self._shares_mask_time = False
        self._make_masks()
        ready = [s for s in self._ready() if not (s.is_masked and s.needs_mask)]
        return self._make_step(self._shares.divide(ready))

    def late_masks(self, works: list[Work]) -> LateMasks:
        """For work that awaits its mask, once all earlier work has been committed."""
        self._masks.begin_step()
        self._shares_mask_time = True
        self._make_masks({work.sequence for work in works})
        return LateMasks([mask for work in works for mask in self._give_masks(work)])

    def _give_masks(self, work: Work) -> list[bytes | None]:
        drafts = work.drafts if work.drafts and self._may_draft(work.sequence) else NO_DRAFTS
        try:
            return give_masks(work, drafts, self.config.vocab_size)
        except Exception as error:  # from a draft's mask
            self.fail(work.sequence, _constraint_fault(error))
            return give_masks(work, NO_DRAFTS, self.config.vocab_size)

    def _may_draft(self, sequence: Sequence) -> bool:
        """Each draft needs a mask of its own."""
        return not sequence.is_masked or self._masks.has_time

    def _ready(self) -> list[Sequence]:
        if restoring := self.offload.restoring:
            return [sequence for sequence in self.running if sequence not in restoring]
        return list(self.running)

    def _grow_running(self) -> None:
        """Give each sequence pages for its shortest next span, before any chunk takes more."""
        for sequence in [s for s in self._ready() if s.covered < len(s.tokens)]:
            while sequence.tables and sequence.gap:
                if self.cache.grow(sequence, sequence.next_cut):
                    break
                if self._in_flight:  # it may bring pages back
                    raise InFlightError
                if len(self.running) > 1:
                    self._seating.make_room()
                else:
                    self.fail(sequence, _too_many_joined(sequence))

    def _make_masks(self, awaiting: Container[Sequence] = ()) -> None:
        masked = [sequence for sequence in self._ready() if sequence.is_masked]
        wanting = (s for s in masked if s.needs_mask and (s.gap or s in awaiting))
        for sequence in self._masks.take(wanting):
            try:
                sequence.mask = allowed_at(sequence.request, sequence.tokens, len(sequence.tokens))
            except Exception as error:  # a constraint runs code on the request's behalf
                self.fail(sequence, _constraint_fault(error))

    def _make_step(self, shares: dict[Sequence, int]) -> list[Work]:
        step, rows, config = [], sum(shares.values()), self.config
        room = config.step_tokens - rows
        for sequence, count in shares.items():
            has_slots = sequence.adapter_slot or sequence.picture_slots
            moves = self._moves(sequence, count) if has_slots else NO_MOVES
            if count > 1:
                self.cache.keep_checkpoints(sequence, count)
            drafts = guesses = 0
            if config.speculation and count >= sequence.gap:
                spare = room if self._may_draft(sequence) else 0
                drafts, guesses = self._drafts.plan(sequence, rows, len(shares), spare)
            if sequence.scheduled >= len(sequence.tokens):
                work = sequence.ahead = work_ahead(sequence, drafts, guesses, moves, config)
                self.stats.rows_run_ahead += 1
            else:
                chosen = sequence.drafts.guesses[:drafts] if drafts else NO_DRAFTS
                try:
                    work = make_work(sequence, count, chosen, guesses, moves, config)
                except Exception as error:  # from a mask that was not made ahead
                    self.fail(sequence, _constraint_fault(error))
                    continue
                drafts = len(work.drafts)
            room -= drafts
            sequence.scheduled += count + drafts
            sequence.in_flight += 1
            step.append(work)
        self._in_flight += len(step)
        return step

    def _moves(self, sequence: Sequence, count: int) -> Moves:
        adapters = self.adapters.moves(sequence)
        pictures = self.pictures.moves(sequence, sequence.scheduled + count)
        return Moves(adapters=adapters, pictures=pictures) if adapters or pictures else NO_MOVES

    def commit(self, works: list[Work], results: Iterable[Drawn]) -> None:
        """Take in an executed step, with a result for each of its draws.

        A sequence's work comes back in the order it was scheduled.
        """
        results = iter(results)
        for work in works:
            self._commit(work, [next(results) for _ in work.draws])
        if self.config.speculation:
            self._drafts.end_step(len(self.running))

    def _commit(self, work: Work, results: list[Drawn]) -> None:
        sequence, span = work.sequence, work.span
        ahead = sequence.ahead if span.next_token == SAMPLE else None
        if ahead:
            sequence.ahead = None
            if ahead.span.leeway:  # even if it has ended, to know how many results will come
                resolve_work(ahead, work, results, self.config)
                self.stats.rows_run_ahead += len(ahead.drafts)
        if sequence.ended:
            return self.discard(work)
        assert span.start == sequence.computed
        if work.awaits_mask and work.draws[0].awaits_mask:  # its turn did not come
            sequence.scheduled = span.start
            self.stats.void_rows += len(span.tokens)
            return self.discard(work)
        sequence.in_flight -= 1
        self._in_flight -= 1
        update = apply_results(work, results)
        rows, known = len(span.tokens), len(sequence.tokens)
        self.stats.computed_tokens += rows
        if self.config.speculation:
            self.stats.count_drafts(work.drafts, [drawn.token for drawn in update.tokens])
            self._drafts.learn(work, update)
        self._updates.append(update)
        if update.error:
            return self._end_in_error(sequence, update.error)
        if work.moves.adapters:
            self.adapters.commit(work)
        if span.inserts:
            self.pictures.commit(work)
        if update.tokens:
            # A relative span names the pages that its earliest start would have needed.
            self.cache.advance(sequence, known - 1, known - (len(update.tokens) if ahead else 1))
            sequence.scheduled = known + len(ahead.drafts) if ahead else known - 1
        else:
            computed = min(span.end, known - 1)
            self.cache.advance(sequence, computed, computed)
            self.stats.prefill_chunks += not update.finish_reason
        self._seating.advanced(sequence, rows)
        if update.finish_reason:
            self.end(sequence)
        return None

    def discard(self, work: Work) -> None:
        """Take back work without its results: they are void, or its sequence or worker is gone."""
        if work.sequence.ahead is work:
            work.sequence.ahead = None
        work.sequence.in_flight -= 1
        self._in_flight -= 1
        if work.sequence.ended:
            self._seating.release(work.sequence)

    def fail(self, sequence: Sequence, error: RequestError) -> None:
        if not sequence.ended:
            self._updates.append(Update(sequence, error=error))
            self._end_in_error(sequence, error)

    def _end_in_error(self, sequence: Sequence, error: RequestError) -> None:
        self.end(sequence)
        if isinstance(error, RequestFaultError):
            self.stats.contained_faults += 1
            self.cache.retract(sequence)  # its earlier chunks may hold what went wrong

    def end(self, sequence: Sequence) -> None:
        """Stop a sequence wherever it is. It gets no further update."""
        if not sequence.ended:
            sequence.ended = True
            self._seating.remove(sequence)

    def drop_cache(self) -> None:
        """The worker is gone. With all work discarded, every sequence starts over."""
        self._seating.start_over()

    def reset_prefix_cache(self) -> None:
        """Forget what has been computed. Running sequences keep their pages, and go on."""
        self.cache.forget()


def _constraint_fault(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestFaultError(f"the request's constraints failed: {error}")


def _too_many_joined(sequence: Sequence) -> InvalidRequestError:
    return InvalidRequestError(
        f"the cache is too small for the {sequence.next_cut - sequence.scheduled} tokens from "
        f"position {sequence.scheduled} on, which must be computed together"
    )
