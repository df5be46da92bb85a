"""Stands between the scheduler and the worker, and turns faults into one request's failure.

Steps are repeatable, so the cure for every fault is to run the same work again in smaller
company. The scheduler does not know.
"""

from array import array
from collections import deque
from dataclasses import dataclass, replace

from stanchion.core.scheduler import Scheduler
from stanchion.core.sequence import Sequence, Work
from stanchion.core.work import is_long, make_step
from stanchion.types.errors import RequestFaultError, WorkerLostError
from stanchion.types.step import GREEDY, SAMPLE, Draw, Drawn, LateMasks, Span, Step
from stanchion.types.transfer import Transfer

FAILURES_TO_BLAME = 3  # the first, in any company, and two more alone
FAILURES_TO_HOLD = 2  # a suspect then stays where it is, so that it takes down no third replica
RESTARTS_TO_GIVE_UP = 5  # in a row, without a canary passing

# The canary has a page of its own past each pool, so that it can run when the pools are full.
CANARY_PAGES = 1


@dataclass(slots=True)
class Suspicion:
    until: int  # it is cleared by computing this many tokens
    failures: int = 0
    cause: str = ""  # of the last


class Recovery:
    """The worker answers steps in order. Report each answer, or the worker's loss."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        config = scheduler.config
        tokens = [config.vocab_size // 3]
        # Its history has a device compile the penalties' kernels before any request waits for them.
        self._canary = Step(
            [Span(0, tokens, [[pages] for pages in config.cache.pages], 1)],
            [Draw(GREEDY, 1, SAMPLE, 0, array("i", tokens).tobytes(), b"")],
        )
        self._unsent: deque[list[Work]] = deque()
        self._sent: deque[list[Work]] = deque()  # the canary is the empty list
        # Sent too, but their answers are ignored: they built on a step that failed.
        self._stale: deque[list[Work]] = deque()
        self._awaiting: list[Work] = []  # of the last step sent, if its masks have yet to follow
        self._suspects: dict[Sequence, Suspicion] = {}
        # The failures that followed one, with no success between; None until that one. If the
        # worker proves sick, they are forgiven, since only the first can be why.
        self._knock_on_failures: list[Suspicion] | None = None
        self._failed_restarts = 0
        self._has_started = False  # this worker has passed a canary, even if it is now in doubt
        self.worker_is_proven = False  # it has passed a canary since it was last in doubt

    @property
    def has_given_up(self) -> bool:
        return self._failed_restarts >= RESTARTS_TO_GIVE_UP

    def holds(self, sequence: Sequence, others_up: int) -> bool:
        """Whether it must be tried here again. It need not wait once a restart has failed.

        A suspect that has yet to make a token is the likeliest cause, so it is kept from the last
        replica. One in mid-reply has run soundly, and has a reader waiting.
        """
        suspicion = self._suspects.get(sequence)
        if not suspicion or self._failed_restarts:
            return False
        return suspicion.failures >= FAILURES_TO_HOLD or (others_up < 2 and not sequence.generated)

    def suspicion_of(self, sequence: Sequence) -> Suspicion | None:
        suspicion = self._suspects.get(sequence)
        return suspicion and replace(suspicion)

    def adopt(self, sequence: Sequence, suspicion: Suspicion) -> None:
        """Take over its record from another replica."""
        self._suspects[sequence] = suspicion
        if suspicion.failures >= FAILURES_TO_BLAME:
            self.worker_is_proven = False  # the canary that follows settles it

    def next_commands(self) -> list[Step | LateMasks | Transfer]:
        """All that can be sent now, in order. Nothing comes between a step and its masks."""
        commands: list[Step | LateMasks | Transfer] = []
        while True:
            if self._awaiting:
                if len(self._sent) > 1:  # the tokens that they follow are not back yet
                    return commands
                awaiting, self._awaiting = self._awaiting, []
                commands.append(self._scheduler.late_masks([] if self._stale else awaiting))
            step = self.next_step()
            commands += filter(None, (self._scheduler.offload.next_transfer(), step))
            if not step:
                return commands

    def next_step(self) -> Step | None:
        """A step to send now, if there is one."""
        self._clear_suspects()
        # One step at a time while in doubt, so that a fault has only one possible cause.
        in_doubt = self._suspects or not self.worker_is_proven
        config = self._scheduler.config
        depth = 1 if in_doubt else config.steps_in_flight
        if self._stale or len(self._sent) >= depth or any(is_long(w, config) for w in self._sent):
            return None
        if not self.worker_is_proven:
            self._sent.append([])
            return self._canary
        works = self._next_works()
        if not works:
            return None
        self._sent.append(works)
        self._awaiting = [work for work in works if work.awaits_mask]
        return make_step(works)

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
            unfinished = self._scheduler.unfinished
            works = self._scheduler.schedule()
            # Scheduling can fail a sequence. If that left the step empty, others may fit now.
            if works or unfinished == self._scheduler.unfinished:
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
        if len(results) != sum([len(work.draws) for work in works]) + (not works):
            raise WorkerLostError("the worker's answer does not match its step")
        self._sent.popleft()
        if not works:
            self._check_canary(results[0])
            return
        self._knock_on_failures = None
        self._scheduler.stats.steps += 1
        self._scheduler.commit(works, results)

    def _check_canary(self, canary: Drawn) -> None:
        """The canary came back. If the worker is sound, whoever kept failing on it is at fault."""
        if canary.token < 0:
            raise WorkerLostError("the model's logits for a test prompt are not finite")
        self.worker_is_proven = self._has_started = True
        self._failed_restarts = 0
        self._knock_on_failures = None
        for sequence, suspicion in self._suspects.items():
            if suspicion.failures >= FAILURES_TO_BLAME:
                message = f"this request makes the worker fail each time ({suspicion.cause})"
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
            if self._knock_on_failures is not None:
                self._knock_on_failures.append(suspicion)
            if suspicion.failures >= FAILURES_TO_BLAME:
                self.worker_is_proven = False
        if self._knock_on_failures is None:
            self._knock_on_failures = []

    def worker_lost(self, reason: str) -> None:
        """The worker is being replaced, or its replacement did not start."""
        steps = [*self._stale, *self._sent]
        # A rank that dies early in a step can be heard before its peers answer the one before.
        # That is rare, and the wrong suspects are cleared as soon as they run.
        begun = steps[:1] if self._scheduler.config.is_serial else steps
        running = [work for works in begun for work in works]
        if not self._has_started:
            self._failed_restarts += 1
        for suspicion in self._knock_on_failures or ():
            suspicion.failures -= 1
        self._knock_on_failures = None
        for work in running:
            self._suspect(work, reason, alone=len(running) == 1)
        self._scheduler.stats.worker_restarts += 1
        self.worker_stopped()

    def worker_stopped(self) -> None:
        """Its cache and its steps are gone, through nobody's fault."""
        for works in (*self._sent, *self._unsent):
            for work in works:
                self._scheduler.discard(work)
        self._sent.clear()
        self._unsent.clear()
        self._stale.clear()
        self._awaiting = []
        self.worker_is_proven = self._has_started = False
        self._scheduler.drop_cache()

    def _suspect(self, work: Work, reason: str, alone: bool) -> Suspicion:
        """Note that `work` was running at a fault."""
        suspicion = self._suspects.setdefault(work.sequence, Suspicion(work.span.end))
        suspicion.until = max(suspicion.until, work.span.end)
        suspicion.failures += alone or not suspicion.failures  # any before were forgiven
        suspicion.cause = reason
        return suspicion
