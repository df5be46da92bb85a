"""Decides how many drafts each sequence verifies, and how many it asks the worker to guess.

Costs are in rows of the target. A step costs its rows, plus `balance_rows` for reading the
weights. A round of guesses costs a share of the same, and a look-up costs nothing. Once a draft
guesses, `draft_timer` checks those estimates against the clock.
"""

from typing import TYPE_CHECKING

from stanchion.core.config import SchedulerConfig
from stanchion.core.draft_timer import DraftTimer
from stanchion.core.ngrams import lookup

if TYPE_CHECKING:  # a sequence holds a DraftRecord
    from stanchion.core.cache import CacheManager
    from stanchion.core.sequence import Sequence, Update, Work

ENGINE_MEMORY = 1000  # steps; a draft that never pays is tried about ten times in as many
MARGIN = 0.1  # of a step's cost, which guessing must promise to save: the costs are estimates
PRIOR_WEIGHT = 4  # in outcomes
SEQUENCE_MEMORY = 8  # steps; a reply moves in and out of passages that are easy to guess


class Odds:
    """How often guesses were right in about the last `memory` steps.

    Steps without guesses count too, so an estimate that stopped the guessing fades.
    """

    def __init__(self, memory: int) -> None:
        self._kept = 1 - 1 / memory
        self._hits = self._trials = 0.0

    def chance(self, prior: float) -> float:
        return (self._hits + PRIOR_WEIGHT * prior) / (self._trials + PRIOR_WEIGHT)

    def add(self, outcomes: list[bool]) -> None:
        """Those of one step."""
        self._hits = self._kept * self._hits + sum(outcomes)
        self._trials = self._kept * self._trials + len(outcomes)


class DraftRecord:
    """One sequence's."""

    def __init__(self) -> None:
        # At the tokens after its last known one. The last is negative if the draft failed there:
        # that is never sent, and counts as wrong, so a broken draft is soon left alone.
        self.guesses: list[int] = []
        self.odds = Odds(SEQUENCE_MEMORY)
        self.asked = 0  # guesses, by its latest span
        self.least_chance = 0.0  # as in Span
        self.lag = 0  # rows computed since it last asked for guesses


class DraftPolicy:
    def __init__(self, config: SchedulerConfig, cache: "CacheManager") -> None:
        self._config, self._cache = config, cache
        self._odds = Odds(ENGINE_MEMORY)  # over all sequences
        self._timer = DraftTimer(config.wall_clock)

    def plan(self, sequence: "Sequence", rows: int, spans: int, room: int) -> tuple[int, int]:
        """How many drafts its next span verifies, and how many guesses it asks a draft for.

        The step has `rows` known tokens in `spans`, and `room` for more. Both take only pages that
        are free. A span that runs ahead is planned for its latest start.
        """
        speculation, record = self._config.speculation, sequence.drafts
        assert speculation is not None
        known = max(len(sequence.tokens), sequence.scheduled + 1)
        left = sequence.longest - known - 1
        spare = min(left, self._cache.room(sequence) - known)
        if speculation.draft is None and sequence.is_prefilling and spare > 0:
            record.guesses = lookup(sequence.tokens.tobytes(), speculation)  # later, the worker's
        costs = self._config.draft_costs
        chance = record.odds.chance(self._odds.chance(costs.first_chance))
        token_cost = 1 + self._config.balance_rows / rows
        if speculation.draft is not None and known > len(sequence.tokens):
            sound = record.asked
        else:
            # To run ahead with drafts, the worker must wait. So n-grams must have just matched.
            sound = sum(guess >= 0 for guess in record.guesses)
        count = max(0, min(sound, spare, room))
        if speculation.draft is None:  # a draft has already left out what it doubts
            count, _ = _cheapest(count, chance, token_cost, 1)
        guesses = 0
        # A prompt's last step asks for none, or its first token would wait for the draft's prefill.
        if speculation.draft is not None and not sequence.is_prefilling and self._timer.may_guess:
            guess_cost = _guess_cost(self._config, spans)
            most = min(speculation.tokens, spare - count - 1, self._config.step_tokens - rows)
            most = min(most, (speculation.draft.max_length or known + most) - known)
            saving = _saving(most, chance, token_cost, guess_cost)
            if saving and saving * left > costs.catching_up * record.lag:
                guesses, price = most, guess_cost / (token_cost - saving)
                record.least_chance = self._timer.price.in_tokens(price) / chance
        self._cache.grow(sequence, known + count + guesses)
        record.asked = guesses
        return count, guesses

    def end_step(self, running: int) -> None:
        self._timer.end_step(running)

    def learn(self, work: "Work", update: "Update") -> None:
        """From every guess, sent or not. It takes the next guesses out of the update."""
        record, span = work.sequence.drafts, work.span
        may_catch_up = span.guesses and not work.drafts
        if update.tokens and len(span.tokens) == 1 + len(work.drafts) and not may_catch_up:
            guessed = len(update.tokens[-1].guesses) if span.guesses else 0
            self._timer.note(len(update.tokens), guessed, len(work.drafts))
        else:
            self._timer.void_lap()
        record.lag = 0 if span.guesses else record.lag + len(span.tokens)
        if update.tokens:
            pairs = zip(record.guesses, update.tokens, strict=False)
            outcomes = [guess == drawn.token for guess, drawn in pairs]
            record.odds.add(outcomes)
            self._odds.add(outcomes)
            record.guesses = list(update.tokens[-1].guesses)
            update.tokens[:] = [d._replace(guesses=()) if d.guesses else d for d in update.tokens]


def draft_can_pay(config: SchedulerConfig) -> bool:
    """Whether it is ever asked to guess. One stream is its best case."""
    assert config.speculation is not None
    most, chance = config.speculation.tokens, config.draft_costs.first_chance
    return _saving(most, chance, 1 + config.balance_rows, _guess_cost(config, 1)) > 0


def _saving(most: int, chance: float, token_cost: float, guess_cost: float) -> float:
    """What guessing takes off a token's cost, or 0 if that is within the margin."""
    saving = token_cost - _cheapest(most, chance, token_cost, guess_cost)[1]
    return saving if saving > MARGIN * token_cost else 0.0


def _guess_cost(config: SchedulerConfig, spans: int) -> float:
    return 1 + config.draft_costs.share * (1 + config.balance_rows / spans)


def _cheapest(most: int, chance: float, token_cost: float, draft_cost: float) -> tuple[int, float]:
    """The count of drafts that makes a token cheapest, and what it then costs."""
    cheapest, expected = token_cost, 1.0
    for count in range(1, most + 1):
        expected += chance**count
        cost = (token_cost + count * draft_cost) / expected
        if cost >= cheapest:
            return count - 1, cheapest
        cheapest = cost
    return most, cheapest
