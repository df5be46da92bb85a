"""Divides a step's rows between the running sequences.

Within a priority, streams go first and prompts take the rest. Splitting that rest evenly would
make every prompt finish late. So prompts go one at a time, in the order in which an even split
between flows would finish them, and none is later than it would have been.
"""

import itertools
from collections.abc import Iterable

from stanchion.core.cache import CacheManager
from stanchion.core.config import SchedulerConfig
from stanchion.core.pictures import PictureSlots
from stanchion.core.queue import by_priority, in_turns
from stanchion.core.sequence import Flow, Sequence

PROMPT_SHARE = 4  # streams leave waiting prompts one row in this many


def rows_until_due(sequence: Sequence) -> float:
    return sequence.due - sequence.flow.earned


def backlog(flow: Flow) -> float:
    return flow.asked - flow.earned


class Shares:
    def __init__(
        self, config: SchedulerConfig, cache: CacheManager, pictures: PictureSlots
    ) -> None:
        self._config, self._cache, self._pictures = config, cache, pictures
        self._steps = 0
        self._behind: dict[Flow, None] = {}  # those that an even split would still be serving

    def start(self, sequence: Sequence) -> None:
        flow = sequence.flow
        flow.asked = sequence.due = max(flow.asked, flow.earned) + sequence.gap
        self._behind[flow] = None

    def stop(self, sequence: Sequence) -> None:
        if sequence.is_prefilling:
            sequence.flow.asked -= sequence.gap

    def divide(self, running: Iterable[Sequence]) -> dict[Sequence, int]:
        """How many rows each gets, with pages for them. Each has pages up to its next cut."""
        config, ranked = self._config, sorted(running, key=by_priority)
        # Steps in flight overlap by each taking a part of the streams, unless these run ahead.
        part = -(-len(ranked) // (1 if config.runs_ahead else config.steps_in_flight))
        shares: dict[Sequence, int] = {}
        budget = config.step_tokens
        self._steps += 1
        self._pictures.begin_step()
        for _, equals in itertools.groupby(ranked, by_priority):
            prompts, streams = list[Sequence](), list[Sequence]()
            for sequence in equals:
                if sequence.scheduled < len(sequence.tokens):
                    (prompts if sequence.is_prefilling else streams).append(sequence)
                elif config.runs_ahead and sequence.can_run_ahead:
                    streams.append(sequence)
            withheld = min(sum(prompt.gap for prompt in prompts), -(-budget // PROMPT_SHARE))
            budget -= self._serve_streams(shares, streams, min(part, budget - withheld))
            if prompts:
                budget = int(self._serve_prompts(shares, prompts, budget))
            if budget <= 0:
                break
        return shares

    def _serve_streams(
        self, shares: dict[Sequence, int], streams: list[Sequence], budget: int
    ) -> int:
        before = len(shares)
        for sequence in streams if len(streams) <= budget else in_turns(streams)[:budget]:
            # Only a row that runs ahead may lack its page. Like a draft, it takes one that is free.
            end = sequence.scheduled + 1
            if end <= sequence.covered or self._cache.grow(sequence, end):
                shares[sequence] = 1
                sequence.last_step = self._steps
        return len(shares) - before

    def _serve_prompts(
        self, shares: dict[Sequence, int], prompts: list[Sequence], budget: float
    ) -> float:
        """Returns what is left. Rows count by their cost, as a new request waits for the step."""
        config, rows = self._config, 0
        for sequence in sorted(prompts, key=rows_until_due):
            count, start = sequence.gap, sequence.scheduled
            is_scored = sequence.next_row < len(sequence.tokens) - 1
            cost = config.row_costs.of(start, is_scored)
            if config.chunking:
                # Fewer rows than balance the reading of the weights would save no time.
                affordable = max(
                    budget / cost, 0 if rows else min(budget, config.balance_rows or 1)
                )
                count = min(count, config.chunk_tokens or count, int(affordable))
            if count <= 0 or budget <= 0:
                break
            end = max(sequence.cut_before(start + count), sequence.next_cut)
            # One span that cannot be cut may overrun the budget, or a long one would never start.
            if rows and end - start > budget:
                break
            if (end := self._pictures.reach(sequence, end)) == start:
                continue
            shares[sequence] = self._cache.cover(sequence, end - start)
            self._pictures.hold(sequence, start + shares[sequence])
            rows += shares[sequence]
            budget -= shares[sequence] * cost
        self._credit(prompts[0].flow.priority, rows)
        return budget

    def _credit(self, priority: int, rows: float) -> None:
        """Split `rows` evenly, on paper."""
        flows = sorted((flow for flow in self._behind if flow.priority == priority), key=backlog)
        for index, flow in enumerate(flows):
            share = rows / (len(flows) - index)
            if backlog(flow) <= share:
                share = max(0, backlog(flow))
                del self._behind[flow]
            flow.earned += share
            rows -= share
