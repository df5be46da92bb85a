"""Stands between the scheduler and the worker, and turns faults into one request's failure.

Steps are repeatable, so the cure for every fault is to run the same work again in smaller
company. The scheduler does not know.
"""

from collections import deque
from dataclasses import dataclass

from stanchion.core.scheduler import Scheduler
from stanchion.core.sequence import Sequence, Work
from stanchion.types.errors import RequestFaultError, WorkerLostError
from stanchion.types.step import GREEDY, SAMPLE, Draw, Drawn, Span, Step

FAILURES_TO_BLAME = 3  # the first, in any company, and two more alone
RESTARTS_TO_GIVE_UP = 5  # in a row, without a canary passing

# The canary has a page of its own, past the pool's, so that it can run when the pool is full.
CANARY_PAGES = 1


@dataclass(slots=True)
class Suspicion:
    until: int  # it is cleared by computing this many tokens
    failures: int = 0


class Recovery:
    """The worker answers steps in order. Report each answer, or the worker's loss."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        config = scheduler.config
        self._canary = Step(
            [Span(0, [config.vocab_size // 3], [config.cache.pages], 1)],
            [Draw(GREEDY, 1, SAMPLE, 0, b"", b"")],
        )
        self._unsent: deque[list[Work]] = deque()
        self._sent: deque[list[Work]] = deque()  # the canary is the empty list
        # Sent too, but their answers are ignored: they built on a step that failed.
        self._stale: deque[list[Work]] = deque()
        self._suspects: dict[Sequence, Suspicion] = {}
        # The failures that followed one, with no success between; None until that one. If the
        # worker proves sick, they are forgiven, since only the first can be why.
        self._aftermath: list[Suspicion] | None = None
        self._last_fault = ""
        self._failed_restarts = 0
        self.worker_is_proven = False  # it has passed a canary since it was last in doubt

    @property
    def has_given_up(self) -> bool:
        return self._failed_restarts >= RESTARTS_TO_GIVE_UP

    def next_step(self) -> Step | None:
        """A step to send now, if there is one."""
        self._clear_suspects()
        # One step at a time while in doubt, so that a fault has only one possible cause.
        in_doubt = self._suspects or not self.worker_is_proven
        depth = 1 if in_doubt else self._scheduler.config.steps_in_flight
        if self._stale or len(self._sent) >= depth:
            return None
        if not self.worker_is_proven:
            self._sent.append([])
            return self._canary
        works = self._next_works()
        if not works:
            return None
        self._sent.append(works)
        return Step([work.span for work in works], [d for work in works for d in work.draws])

    def _clear_suspects(self) -> None:
        for sequence, suspicion in list(self._suspects.items()):
            if sequence.ended or sequence.computed >= suspicion.until:
                del self._suspects[sequence]

    def _next_works(self) -> list[Work]:
        while self._unsent:
            works = self._unsent.popleft()
            for work in works:
                if work.sequence.ended:
                    self._scheduler.discard(work)
            if live := [work for work in works if not work.sequence.ended]:
                return self._isolate_suspects(live)
        while True:
            live_before = len(self._scheduler.running) + len(self._scheduler.waiting)
            works = self._scheduler.schedule()
            # Scheduling can fail a sequence. If that left the step empty, others may fit now.
            if works or live_before == len(self._scheduler.running) + len(self._scheduler.waiting):
                return self._isolate_suspects(works)

    def _isolate_suspects(self, works: list[Work]) -> list[Work]:
        """The work to send first. The rest is queued, each suspect's as a step of its own."""
        alone = [[work] for work in works if work.sequence in self._suspects]
        if not alone:
            return works
        trusted = [work for work in works if work.sequence not in self._suspects]
        first, *rest = [trusted, *alone] if trusted else alone
        self._unsent.extendleft(reversed(rest))
        return first

    def step_done(self, results: list[Drawn]) -> None:
        """Raises WorkerLostError if the answer shows that the worker is sick."""
        if self._stale:
            self._stale.popleft()
            return
        works = self._sent[0]
        if len(results) != sum(len(work.draws) for work in works) + (not works):
            raise WorkerLostError("the worker's answer does not match its step")
        self._sent.popleft()
        if not works:
            self._judge(results[0])
            return
        self._aftermath = None
        self._scheduler.stats.steps += 1
        first = 0
        for work in works:
            self._scheduler.commit(work, results[first : first + len(work.draws)])
            first += len(work.draws)

    def _judge(self, canary: Drawn) -> None:
        """The canary came back. If the worker is sound, whoever kept failing on it is at fault."""
        if canary.token < 0:
            raise WorkerLostError("the model's logits for a test prompt are not finite")
        self.worker_is_proven = True
        self._failed_restarts = 0
        self._aftermath = None
        for sequence, suspicion in self._suspects.items():
            if suspicion.failures >= FAILURES_TO_BLAME:
                message = f"this request makes the worker fail each time ({self._last_fault})"
                self._scheduler.fail(sequence, RequestFaultError(message))

    def step_failed(self, reason: str) -> None:
        """The step raised and the worker lives. Raises WorkerLostError if it is sick."""
        if self._stale:
            self._stale.popleft()
            return
        works = self._sent.popleft()
        if not works:
            raise WorkerLostError(f"a test prompt failed: {reason}")
        self._stale = self._sent.copy()
        half = len(works) // 2
        again = [works[:half], works[half:]] if half else [works]
        self._unsent.extendleft(reversed([*again, *self._sent]))
        self._sent.clear()
        if not half:
            suspicion = self._suspect(works[0], reason, alone=True)
            if self._aftermath is not None:
                self._aftermath.append(suspicion)
            if suspicion.failures >= FAILURES_TO_BLAME:
                self.worker_is_proven = False
        if self._aftermath is None:
            self._aftermath = []

    def worker_lost(self, reason: str) -> None:
        """The worker is being replaced, or its replacement did not start."""
        running = [work for works in (*self._stale, *self._sent) for work in works]
        if not self.worker_is_proven:
            self._failed_restarts += 1
        for suspicion in self._aftermath or ():
            suspicion.failures -= 1
        self._aftermath = None
        for work in running:
            self._suspect(work, reason, alone=len(running) == 1)
        for works in (*self._sent, *self._unsent):
            for work in works:
                self._scheduler.discard(work)
        self._sent.clear()
        self._unsent.clear()
        self._stale.clear()
        self.worker_is_proven = False
        self._scheduler.drop_cache()
        self._scheduler.stats.worker_restarts += 1

    def _suspect(self, work: Work, reason: str, alone: bool) -> Suspicion:
        """Note that `work` was running at a fault."""
        self._last_fault = reason
        is_first = work.sequence not in self._suspects
        suspicion = self._suspects.setdefault(work.sequence, Suspicion(work.span.end))
        suspicion.until = max(suspicion.until, work.span.end)
        suspicion.failures += alone or is_first
        return suspicion
