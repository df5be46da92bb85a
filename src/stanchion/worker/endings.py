"""How each seat's last span ended, so that the next can go on without word from the engine."""

from collections.abc import Callable, Iterable, Sequence

from stanchion.core.relative import Ending, ending_of, resolve
from stanchion.types.cache import CacheGroup
from stanchion.types.step import NO_TOKEN, Draw, Drawn, Span, Step
from stanchion.worker.ngrams import SeatNGrams

NOTHING = Ending([])


class Endings:
    """`agree` gives every rank the guesses of the one that holds the draft, if only one does."""

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        agree: Callable[[list[list[int]]], list[list[int]]] | None = None,
    ) -> None:
        self._groups, self._agree = groups, agree
        self._endings: dict[int, Ending] = {}
        self._ngrams = SeatNGrams()

    def note(self, spans: list[Span], draws: list[Draw], drawn: Iterable[Drawn]) -> list[Drawn]:
        """A step's results, with the n-gram guesses that its draws ask for."""
        results, end = list(drawn), 0
        self._ngrams.start_step()
        for span in spans:
            first, end = end, end + span.scored
            if first == end:
                continue
            ending = ending_of(span, draws[first:end], results[first:end])
            if ending.sampled and (context := draws[end - 1].context) and context.lookup:
                while not draws[first].context:  # it scores a prompt's token
                    first += 1
                if guesses := self._ngrams.guess(context, draws[first].position, ending.sampled):
                    last = first + len(ending.sampled) - 1
                    results[last] = results[last]._replace(guesses=guesses)
                    ending = Ending(ending.sampled, guesses)
            self._endings[span.seat] = ending
        return results

    def resolve(self, step: Step) -> Step:
        """With no relative span. Every earlier step must have been noted, or have failed."""
        self._share_guesses(step.spans)
        spans, draws, end = [], [], 0
        for span in step.spans:
            first, end = end, end + span.scored
            own = step.draws[first:end]
            if span.leeway:
                span, own = resolve(span, own[0], self._before(span), self._groups)
            spans.append(span)
            draws += own
        return Step(spans, draws, step.moves)

    def _before(self, span: Span) -> Ending:
        return self._endings.get(span.seat, NOTHING)

    def _share_guesses(self, spans: list[Span]) -> None:
        most = max([span.leeway.drafts for span in spans if span.leeway], default=0)
        if self._agree and most:
            relative, padding = [span for span in spans if span.leeway], [NO_TOKEN] * most
            agreed = self._agree([[*self._before(s).guesses, *padding][:most] for s in relative])
            for span, guesses in zip(relative, agreed, strict=True):
                self._endings[span.seat] = Ending(self._before(span).sampled, guesses)
