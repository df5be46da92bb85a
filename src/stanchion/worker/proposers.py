"""Guesses the tokens that follow a pass, with a draft model or a head on a back end of its own.

Nothing here need be exact: a wrong guess costs time, and changes no token.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stanchion.backends.protocol import Backend, Rows
from stanchion.backends.registry import make_backend
from stanchion.checkpoint.sharing import shared_matrices
from stanchion.checkpoint.weights import StoredWeights
from stanchion.models.heads import DraftHead
from stanchion.ops import Call, Program, costs
from stanchion.parallel.drafts import DraftShare, can_lag
from stanchion.types.cache import CacheShape
from stanchion.types.errors import WorkerLostError
from stanchion.types.step import LAST_SAMPLED, NO_TOKEN, Draw, Drawn, Span
from stanchion.types.worker import Device, WorkerConfig
from stanchion.worker.chains import Chain, chains_of
from stanchion.worker.ledger import Ledger
from stanchion.worker.passes import cut_into_passes, scored_rows, with_spare_pages

log = logging.getLogger(__name__)


class Feed(NamedTuple):
    """Rows for the draft to compute. If the chain wants more, the last gives its next guess."""

    chain: Chain
    start: int
    tokens: list[int]


class Guessing(NamedTuple):
    """Some of a round's draws."""

    feeds: list[Feed]
    rows: list[int]  # of the draft's last pass
    drawn: Iterable[Drawn]


class Proposer(ABC):
    """It keeps its caches in the target's pages, so it shares their tables and their reuse."""

    def __init__(
        self, share: DraftShare, program: Program, source: StoredWeights, config: WorkerConfig
    ) -> None:
        self._source, self._calls = source, program.calls
        self._is_split = share.rank.grid.ranks > 1
        self._backend = make_backend(program, replace(config, rank=share.rank, adapter_slots=0))
        self._kinds = {(c.reach, c.is_recurrent) for c in costs.caches(share.model.trace.calls)}
        self._has_failed = False
        self._sampled: dict[int, int] = {}  # the token that follows each seat's last span

    @property
    def progress(self) -> int:
        return self._backend.progress

    def load(
        self, report: Device, target: Backend, calls: list[Call], source: StoredWeights
    ) -> Device:
        """The target's report, with the draft in it. The other arguments are the target's too."""
        pairs = shared_matrices(self._calls, self._source, calls, source)
        lent = {own: target.matrix(theirs) for own, theirs in pairs.items()}
        self._device = device = self._backend.load(self._source, lent)
        shared = sum(matrix.bytes for matrix in lent.values())
        return replace(
            report,
            weight_bytes=report.weight_bytes + device.weight_bytes,
            draft_bytes=device.weight_bytes + shared,
            shared_bytes=shared,
            cache_bytes=min(report.cache_bytes, device.cache_bytes),
        )

    def allocate(self, cache: CacheShape) -> None:
        self._groups = sorted(cache.group_index(*kind) for kind in self._kinds)
        groups = tuple(cache.groups[index] for index in self._groups)
        pages = tuple(cache.pages[index] for index in self._groups)
        self._cache = replace(cache, groups=groups, pages=pages)
        self._backend.allocate(with_spare_pages(self._cache))

    def rests_through(self, spans: list[Span]) -> bool:
        """Whether it can follow this pass without a device, and so at any later time."""
        return False

    def follow(
        self, target: Backend, spans: list[Span], draws: list[Draw], drawn: Iterable[Drawn]
    ) -> list[Drawn]:
        """The results of the target's last pass, with the guesses that its spans asked for."""
        results = list(drawn)
        chains = list(chains_of(list(map(self._filled_in, spans)), draws, results))
        self._sampled.update((chain.span.seat, chain.next_token) for chain in chains)
        try:
            self._guess(*self._open(chains, target))
        except Exception as error:
            # A rank cannot drop out of its group's collectives, nor go on with a broken device.
            if self._is_split or isinstance(error, WorkerLostError):
                raise
            if not self._has_failed:
                log.exception("The draft failed. Replies go on, with no drafts wherever it does")
            self._has_failed = True
            for chain in (chain for chain in chains if chain.is_open):
                chain.guesses.append(NO_TOKEN)
        for chain in chains:
            if chain.result is not None:
                results[chain.result] = results[chain.result]._replace(guesses=chain.guesses)
        return results

    def _filled_in(self, span: Span) -> Span:
        if span.tokens[0] != LAST_SAMPLED:
            return span
        return replace(span, tokens=[self._sampled.get(span.seat, 0)])

    @abstractmethod
    def _open(self, chains: list[Chain], target: Backend) -> tuple[list[Feed], Rows | None]:
        """The first round's feeds, and their given rows."""

    def _guess(self, feeds: list[Feed], given: Rows | None) -> None:
        """A device that runs ahead is given each round before the last one is read.

        So it does not idle between them, and a guess that is doubted costs one round more.
        """
        unread: list[Guessing] = []
        while feeds:
            earlier, unread, later = unread, [], list[Feed]()
            states = self._room_for_states(feeds)
            for guessing in self._run(feeds, given):
                unread.append(guessing)
                _read(earlier if self._device.is_asynchronous else unread)
                rows = []
                for (chain, start, tokens), row in zip(guessing.feeds, guessing.rows, strict=True):
                    if chain.wants_more:
                        later.append(Feed(chain, start + len(tokens), chain.drawn[-1:]))
                        rows.append(row)
                if rows and states is not None:
                    self._feed_back(rows, states[len(later) - len(rows) : len(later)])
            feeds, given = later, states
        _read(unread)

    def _run(self, feeds: list[Feed], given: Rows | None) -> Iterator[Guessing]:
        """Queues a round's passes, and the draws of the feeds that want a guess."""
        backend, done = self._backend, 0
        passes = cut_into_passes(list(map(self._span, feeds)), self._cache, backend.max_rows)
        waiting = [feed for feed in feeds if feed.chain.wants_more]
        draws = [feed.chain.next_draw() for feed in waiting]
        for spans in passes:
            first, done = done, done + sum(len(span.tokens) for span in spans)
            backend.forward(spans, None if given is None else given[first:done])
            scored = scored_rows(spans)
            while rows := scored[: backend.max_draws]:
                taken = slice(len(rows))
                yield Guessing(waiting[taken], rows, backend.draw(rows, draws[taken]))
                del scored[taken], waiting[taken], draws[taken]

    def _room_for_states(self, feeds: list[Feed]) -> Rows | None:
        """The next round's given rows, if it has any."""
        return None

    def _feed_back(self, rows: list[int], out: Rows) -> None:
        """Fills those rows from the states of the last pass."""
        raise NotImplementedError

    def _span(self, feed: Feed) -> Span:
        span, tables = feed.chain.span, []
        for index, group in zip(self._groups, self._cache.groups, strict=True):
            table, skipped = span.tables[index], group.first_page(span.start)
            if group.reach is not None:
                last = group.pages_for(feed.start + len(feed.tokens))
                table = table[group.first_page(feed.start) - skipped : last - skipped]
            tables.append(table)
        return Span(feed.start, feed.tokens, tables, int(feed.chain.wants_more), seat=span.seat)

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]:
        """Its part of each, by the target's numbers. It may have none."""
        if group not in self._groups:
            return [b""] * len(pages)
        return self._backend.read_pages(self._groups.index(group), pages)

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None:
        if group in self._groups:
            self._backend.write_pages(self._groups.index(group), pages, contents)


def _read(batches: list[Guessing]) -> None:
    for feeds, _, drawn in batches:
        for feed, guess in zip(feeds, drawn, strict=True):
            feed.chain.add(guess)
    batches.clear()


class SteadyProposer(Proposer):
    """A draft model that computes every row that the target does."""

    def _open(self, chains: list[Chain], target: Backend) -> tuple[list[Feed], None]:
        return [
            Feed(c, c.span.start, c.tokens + [c.next_token] * c.wants_more) for c in chains
        ], None


class LaggingProposer(Proposer):
    """A draft model that rests until guesses are wanted, and then computes what it missed."""

    def allocate(self, cache: CacheShape) -> None:
        super().allocate(cache)
        self._ledger = Ledger(cache.pages[0], cache.groups[0].page_size)
        # By seat: a table, and a position before which none of it is missing.
        self._checked: dict[int, tuple[Sequence[int], int]] = {}

    def rests_through(self, spans: list[Span]) -> bool:
        return not any(span.guesses for span in spans)

    def _open(self, chains: list[Chain], target: Backend) -> tuple[list[Feed], None]:
        ledger, feeds, budget = self._ledger, [], self._device.step_tokens
        for chain in chains:
            tokens = chain.tokens + [chain.next_token] * chain.wants_more
            ledger.write(chain.span.tables[0], chain.span.start, tokens)
            table, checked = self._checked.get(chain.span.seat, ((), 0))
            if table is not chain.span.tables[0]:
                table, checked = chain.span.tables[0], 0
            self._checked[chain.span.seat] = table, min(checked, chain.span.start)
        for chain in (chain for chain in chains if chain.wants_more):
            table, last = chain.span.tables[0], chain.span.start + len(chain.rows)
            start = ledger.first_missing(table, self._checked[chain.span.seat][1], last)
            self._checked[chain.span.seat] = table, start
            # Full pages may be shared, so they go in a pass of their own. A long lag takes steps.
            own = chain.span.start - chain.span.start % ledger.page_size
            if (count := min(own - start, budget)) > 0:
                silent = replace(chain, draw=None)
                self._guess([Feed(silent, start, ledger.tokens(table, start, start + count))], None)
                start, budget = start + count, budget - count
            if start >= own:
                feeds.append(Feed(chain, start, ledger.tokens(table, start, last + 1)))
        return feeds, None

    def _guess(self, feeds: list[Feed], given: Rows | None) -> None:
        super()._guess(feeds, given)
        for chain, start, tokens in feeds:
            table, end = chain.span.tables[0], start + len(tokens)
            fed_back = [max(0, token) for token in chain.drawn[:-1]]
            self._ledger.write(table, end, fed_back)
            self._ledger.mark_drafted(table, start, end + len(fed_back))

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]:
        contents = super().read_pages(group, pages)
        if group:
            return contents
        return [self._ledger.read_page(p) + own for p, own in zip(pages, contents, strict=True)]

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None:
        if not group:
            size = len(self._ledger.read_page(0))
            super().write_pages(group, pages, [content[size:] for content in contents])
            for page, content in zip(pages, contents, strict=True):
                self._ledger.write_page(page, content[:size])


class HeadProposer(Proposer):
    """A head reads the target's states, which last only for the pass. So it follows every row."""

    def __init__(
        self, share: DraftShare, program: Program, source: StoredWeights, config: WorkerConfig
    ) -> None:
        super().__init__(share, program, source, config)
        assert isinstance(share.model, DraftHead)
        self._head = share.model

    def _open(self, chains: list[Chain], target: Backend) -> tuple[list[Feed], Rows]:
        head, rows = self._head, [row for chain in chains for row in chain.rows]
        given = self._backend.blank_rows(len(rows), head.given_width)
        target.copy_streams(rows, given[:, : head.tap_width])
        return [Feed(c, c.span.start, [*c.tokens[1:], c.next_token]) for c in chains], given

    def _room_for_states(self, feeds: list[Feed]) -> Rows | None:
        count = sum(chain.queued + 1 < chain.span.guesses for chain, _, _ in feeds)
        return self._backend.blank_rows(count, self._head.given_width) if count else None

    def _feed_back(self, rows: list[int], out: Rows) -> None:
        self._backend.copy_streams(rows, out[:, -self._head.state_width :])


def make_proposer(
    share: DraftShare, source: StoredWeights, config: WorkerConfig
) -> Proposer | None:
    """None on a rank that has no part in the draft."""
    if share.program is None:
        return None
    if isinstance(share.model, DraftHead):
        return HeadProposer(share, share.program, source, config)
    kind = LaggingProposer if can_lag(share.model, share.rank.grid.ranks) else SteadyProposer
    return kind(share, share.program, source, config)


class JointPages:
    """The target's and the draft's parts of each page, as one."""

    def __init__(self, target: Backend, proposer: Proposer) -> None:
        self._target, self._proposer = target, proposer
        self._sizes: dict[int, int] = {}  # of the target's part, by group

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]:
        parts = self._target.read_pages(group, pages), self._proposer.read_pages(group, pages)
        return [theirs + own for theirs, own in zip(*parts, strict=True)]

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None:
        if group not in self._sizes:
            self._sizes[group] = len(self._target.read_pages(group, [0])[0])
        size = self._sizes[group]
        self._target.write_pages(group, pages, [content[:size] for content in contents])
        self._proposer.write_pages(group, pages, [content[size:] for content in contents])
