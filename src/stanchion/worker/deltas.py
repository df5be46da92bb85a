"""Steps cross the socket without what the worker has heard before, so they do not grow.

Both ends remember each seat's block table, sampler and context, and see the same steps in the same
order. What comes out is the whole step again, so nothing else knows: a step that fails is repeated
as any other is. A new worker needs a new encoder.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stanchion.types.step import GREEDY, Context, Draw, PageIds, Sampler, Span, Step
from stanchion.worker.wire import Execute, SentContext, SentDraw, SentSpan


@dataclass(slots=True)
class Told:
    """What the worker has for a seat."""

    table: Sequence[int] = ()
    pages: int = 0  # of that table, which may have grown since
    sampler: Sampler = GREEDY
    context: Context | None = None
    tokens: int = 0  # of that context


class StepEncoder:
    def __init__(self) -> None:
        self._seats: defaultdict[int, Told] = defaultdict(Told)

    def encode(self, step: Step) -> Execute:
        spans, draws, end = [], [], 0
        for span in step.spans:
            seat, tables = span.seat, span.tables
            told, table = self._seats[seat], tables[0]
            others = tuple(tables[1:]) if len(tables) > 1 else ()
            kept = told.pages if table is told.table else 0
            told.table, told.pages = table, len(table)
            added = array("i", table[kept:]).tobytes() if kept < told.pages else b""
            joined = tuple(span.joined) if span.joined else ()
            inserts = tuple(span.inserts) if span.inserts else ()
            spans.append(
                SentSpan(
                    span.start, span.tokens, kept, added, others, span.scored, joined,
                    span.coordinates, inserts, span.adapter, span.guesses, span.next_token,
                    span.least_chance, seat, span.leeway,
                )
            )  # fmt: skip
            first, end = end, end + span.scored
            for draw in step.draws[first:end]:
                sampler = None if draw.sampler is told.sampler else draw.sampler
                told.sampler = draw.sampler
                news: SentContext | bytes | int | None = None
                if context := draw.context:
                    known = len(context.tokens)
                    if context is not told.context:
                        told.context = context
                        news = SentContext(context.tokens.tobytes(), context.lookup)
                    elif known == told.tokens + 1:  # as in most steps, and a slice is slow to make
                        news = context.tokens[-1]
                    else:
                        news = context.tokens[told.tokens :].tobytes()
                    told.tokens = known
                draws.append(
                    SentDraw(
                        seat, sampler, draw.position, draw.target, draw.top_logprobs,
                        draw.history, draw.mask, draw.awaits_mask, news,
                    )
                )  # fmt: skip
        return Execute(spans, draws, step.moves)


class StepDecoder:
    def __init__(self) -> None:
        self._tables: dict[int, array[int]] = {}
        self._contexts: dict[int, Context] = {}
        self._samplers: defaultdict[int, Sampler] = defaultdict(lambda: GREEDY)

    def decode(self, sent: Execute) -> Step:
        spans = []
        for span in sent.spans:
            if not span.kept_pages:
                self._tables[span.seat] = array("i")
            table = self._tables[span.seat]
            if span.added_pages:
                table.frombytes(span.added_pages)
            tables: list[PageIds] = [table, *span.other_tables]
            spans.append(
                Span(
                    span.start, span.tokens, tables, span.scored, span.joined, span.coordinates,
                    span.inserts, span.adapter, span.guesses, span.next_token, span.least_chance,
                    span.seat, span.leeway,
                )
            )  # fmt: skip
        draws, samplers = [], self._samplers
        for draw in sent.draws:
            if draw.sampler is not None:
                samplers[draw.seat] = draw.sampler
            context, news = None, draw.context
            if type(news) is int:
                context = self._contexts[draw.seat]
                context.tokens.append(news)
            elif type(news) is bytes:
                context = self._contexts[draw.seat]
                context.tokens.frombytes(news)
            elif type(news) is SentContext:
                context = Context(array("i", news.tokens), draw.seat, news.lookup)
                self._contexts[draw.seat] = context
            draws.append(
                Draw(
                    samplers[draw.seat], draw.position, draw.target, draw.top_logprobs,
                    draw.history, draw.mask, draw.awaits_mask, context,
                )
            )  # fmt: skip
        return Step(spans, draws, sent.moves)
