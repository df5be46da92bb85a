"""The simulation's stand-in model and worker.

Each cache slot keeps a hash of the prefix, and a row reads every slot that each group reaches. So
a page that is stale, missing, overwritten or wrongly shared changes the output. So does a wrong
adapter, picture, coordinate or joined range, since each row's hash takes in all of them.
"""

import itertools
from array import array
from collections import Counter, deque
from dataclasses import replace

from stanchion.core.constraints import BadWords
from stanchion.core.recovery import CANARY_PAGES
from stanchion.types.cache import NO_PAGE
from stanchion.types.moves import NO_SLOT
from stanchion.types.step import (
    AXES,
    LAST_SAMPLED,
    NO_TOKEN,
    NOT_FINITE,
    SAMPLE,
    Drawn,
    LateMasks,
    Step,
)
from stanchion.types.transfer import Receipt
from stanchion.worker.deltas import StepDecoder, StepEncoder
from stanchion.worker.endings import Endings
from stanchion.worker.passes import cut_into_passes, with_spare_pages

ORDINARY = 8  # tokens below this are sampled; those from it on are poison
RAISES, CRASHES, OVERFLOWS, SICKENS = POISONS = (8, 9, 10, 11)
VOCABULARY = 12
STOP = 0
BAD_WORDS = (1, 2), (3, 4), (5, 6)
GARBAGE = -7
BAD = b"bad"  # the digest of an adapter or a picture that cannot be loaded


def pick(context, last_token, seed, history, allowed):
    """The stand-in model. It mostly counts upwards, so that drafts are often right."""
    noise = hash((context, seed, history))
    token = (last_token + 1 if noise % 5 else noise // 5) % ORDINARY
    return token if allowed(token) else token + 1


def oldest_read(group, position):
    """A state is rebuilt from its whole page. Attention reads exactly as far as it reaches."""
    if group.reach is None:
        return 0
    oldest = max(0, position - group.reach)
    return oldest - oldest % group.page_size if group.is_recurrent else oldest


def solo_row(request, tokens, position):
    """All that the row at `position` takes in, apart from the rows before it."""

    def embedded(at):
        for placement in request.pictures:
            if 0 <= at - placement.position < placement.picture.tokens:
                return int.from_bytes(placement.picture.digest), at - placement.position, tokens[at]
        return tokens[at]

    given = array("i", request.coordinates)
    coordinates = tuple(given[position * AXES : (position + 1) * AXES])
    later = max(given) + 1 + position - len(request.prompt) if given else position
    ahead = [embedded(p) for a, b in request.joined if a <= position < b for p in range(a, b)]
    adapter = int.from_bytes(request.adapter.digest) if request.adapter else 0
    return embedded(position), coordinates or (later,) * AXES, tuple(ahead), adapter


def solo(request, min_tokens, groups):
    """The request's prompt scores, tokens and vector, with no pages and no steps."""
    tokens, slots, scores, sampled = list(request.prompt), [], [], []
    vector = b""
    while True:
        position = len(slots)
        slots.append(hash((slots[-1] if slots else 0, solo_row(request, tokens, position))))
        context = hash(tuple(tuple(slots[oldest_read(group, position) :]) for group in groups))
        if position + 1 < len(request.prompt):
            scores.append((tokens[position + 1], context))
            continue
        if len(sampled) == request.max_tokens:
            vector = b"" if sampled else context.to_bytes(8, signed=True)
            break
        history = tuple(tokens) if request.sampler.presence_penalty else ()
        banned = {STOP} if len(sampled) < min_tokens else set()
        if sampled and any(isinstance(each, BadWords) for each in request.constraints):
            banned |= {second for first, second in BAD_WORDS if first == tokens[-1]}
        allowed = (set(range(VOCABULARY)) - banned).__contains__
        tokens.append(pick(context, tokens[-1], request.sampler.seed, history, allowed))
        sampled.append((tokens[-1], context))
        if tokens[-1] in request.stop_tokens:
            break
    return (scores if request.prompt_logprobs is not None else []), sampled, vector


class StandInWorker:
    def __init__(self, config, max_rows, overflowed):
        self.config, cache = config, config.cache
        self.adapters, self.pictures = {}, {}
        self.events = Counter()
        self.cache = replace(cache, pages=tuple(n + CANARY_PAGES for n in cache.pages))
        self.max_rows = max_rows
        self.sizes = with_spare_pages(self.cache).pages
        self.slots = {}
        self.sampled = {}  # the token that was last drawn from the row of each first-group slot
        self.endings = Endings(cache.groups)
        self.overflowed = overflowed  # the hashes of rows that are not finite
        self.is_sick = False
        self.encoder, self.decoder, self.heard = StepEncoder(), StepDecoder(), deque()

    def hear(self, commands):
        """Returns them, to be queued."""
        self.heard += (self.encoder.encode(each) for each in commands if isinstance(each, Step))
        return commands

    def take_step(self, queue):
        """The first in the queue, as it crossed the socket, resolved and with its masks."""
        sent, step = queue.popleft(), self.decoder.decode(self.heard.popleft())
        step.validate(self.cache.groups)
        step = self.endings.resolve(step)
        for asked, span in zip(sent.spans, step.spans, strict=True):
            if asked.leeway:
                self.events["later_starts"] += span.start > asked.start
                self.events["guesses_ahead" if span.guesses else "drafts_ahead"] += span.scored > 1
        if not any(draw.awaits_mask for draw in sent.draws):
            return step
        assert queue and isinstance(queue[0], LateMasks), "the worker waits for masks in vain"
        late = queue.popleft()
        self.events["late_masks"] += sum(map(bool, late.masks))
        draws = late.given_to(step.draws)
        if late.masks:
            assert len(late.masks) == sum(draw.awaits_mask for draw in step.draws)
            self.events["unmasked_drafts"] += sum(
                b.awaits_mask and not a.awaits_mask and a.context is b.context
                for a, b in itertools.pairwise(draws)
            )
        return replace(step, draws=draws)

    def place(self, span, index, position):
        """None if the page is not kept."""
        group = self.cache.groups[index]
        entry = position // group.page_size - group.first_page(span.start)
        page = span.tables[index][entry]
        assert entry >= 0 and (0 <= page < self.sizes[index] or group.is_recurrent)
        return None if page == NO_PAGE else (index, page, position % group.page_size)

    def written(self, spans):
        groups = range(len(self.cache.groups))
        rows = ((span, p) for span in spans for p in range(span.start, span.end + span.guesses))
        return [place for span, p in rows for g in groups if (place := self.place(span, g, p))]

    def scribble(self, spans):
        """What a step that fails halfway may leave behind."""
        for place in self.written(spans):
            self.slots[place] = self.sampled[place] = GARBAGE

    def spoil(self, moves):
        """What moves that fail halfway may leave behind."""
        for slots, given in (self.adapters, moves.adapters), (self.pictures, moves.pictures):
            for slot, content in given.items():
                if slots.get(slot) != content:
                    slots.pop(slot, None)

    def move(self, moves):
        assert set(moves.adapters) <= set(range(self.config.adapter_slots))
        self.events["adapter_loads"] += len(moves.adapters.items() - self.adapters.items())
        self.adapters |= moves.adapters
        self.pictures |= moves.pictures
        self.pictures = {slot: picture for slot, picture in self.pictures.items() if picture}
        self.events["encodings"] += sum(map(bool, moves.pictures.values()))
        self.events["emptied_slots"] += list(moves.pictures.values()).count(None)

    def transfer(self, transfer, store, is_lost):
        """`store` may outlive the worker, and `is_lost` says whether a page in it has gone bad."""

        def places(name, page):
            return [(name.group, page, at) for at in range(self.cache.groups[name.group].page_size)]

        for name in transfer.drops:
            self.events["dropped_pages"] += bool(store.pop(name, None))
        for name, page in transfer.saves:
            content = [self.slots.get(place, GARBAGE) for place in places(name, page)]
            assert GARBAGE not in content and store.setdefault(name, content) == content
        found = [name in store for name in transfer.lookups]
        for name, page in transfer.restores:
            if is_lost():
                self.events["damaged_pages"] += bool(store.pop(name, None))
            found.append(name in store)
            # Where another rank had its part, the page is overwritten all the same.
            content = store.get(name) or [GARBAGE] * len(places(name, page))
            self.slots.update(zip(places(name, page), content, strict=True))
        return Receipt(found)

    def rows(self, span):
        """As `solo_row`, for each of the span's rows."""

        def embedded(at):
            for position, slot in span.inserts:
                if 0 <= at - position < self.pictures[slot].tokens:
                    return (
                        int.from_bytes(self.pictures[slot].digest),
                        at - position,
                        span.tokens[at - span.start],
                    )
            return span.tokens[at - span.start]

        assert all(span.start <= a < b <= span.end for a, b in span.joined)
        adapter = (
            0 if span.adapter == NO_SLOT else int.from_bytes(self.adapters[span.adapter].digest)
        )
        given = array("i", span.coordinates)
        assert len(given) in (0, AXES * len(span.tokens))
        for row, at in enumerate(range(span.start, span.end)):
            ahead = [embedded(p) for a, b in span.joined if a <= at < b for p in range(a, b)]
            coordinates = tuple(given[row * AXES : (row + 1) * AXES]) or (at,) * AXES
            yield embedded(at), coordinates, tuple(ahead), adapter

    def execute(self, step):
        step.validate(self.cache.groups)
        self.move(step.moves)
        written = self.written(step.spans)
        assert len(set(written)) == len(written), "two rows of a step write to one slot"
        draws, results = iter(step.draws), []
        for spans in cut_into_passes(step.spans, self.cache, self.max_rows):
            self.scribble(spans)  # a pass may store all its rows before any of them reads
            for span in spans:
                results += self.forward(span, draws)
        return self.endings.note(step.spans, step.draws, results)

    def forward(self, span, draws):
        groups = self.cache.groups
        seen = [
            [GARBAGE] * oldest_read(group, span.start)
            + [
                self.slots.get(self.place(span, index, position), GARBAGE)
                for position in range(oldest_read(group, span.start), span.start)
            ]
            for index, group in enumerate(groups)
        ]
        for position, (embedded, *rest) in enumerate(self.rows(span), span.start):
            token = span.tokens[position - span.start]
            if token == LAST_SAMPLED:
                embedded = token = self.sampled.get(self.place(span, 0, position - 1), GARBAGE)
            before = seen[0][-1] if position else 0
            for index, slots in enumerate(seen):
                slots.append(hash((slots[-1] if position else 0, (embedded, *rest))))
                if place := self.place(span, index, position):
                    self.slots[place] = slots[-1]
            if token == OVERFLOWS or before in self.overflowed:
                self.overflowed.add(seen[0][-1])
            if position >= span.end - span.scored:
                drawn = self.draw(next(draws), seen, token)
                self.sampled[self.place(span, 0, position)] = drawn.token
                guesses = [(drawn.token + 1 + i) % ORDINARY for i in range(span.guesses)]
                if guesses and drawn.logprob % 7 == 0:  # the draft stops early, or fails
                    guesses[drawn.logprob % len(guesses) :] = [NO_TOKEN] * (drawn.logprob % 2)
                self.events["guesses"] += len(guesses)
                yield drawn._replace(guesses=guesses)

    def history(self, draw, last_token):
        given = [last_token if t == LAST_SAMPLED else t for t in array("i", draw.history)]
        known = draw.context.tokens if given and draw.context else ()
        return (*known[: draw.position - len(given)], *given)

    def draw(self, draw, seen, last_token):
        assert draw.position == len(seen[0])
        oldest = (oldest_read(group, draw.position - 1) for group in self.cache.groups)
        context = hash(tuple(tuple(slots[at:]) for slots, at in zip(seen, oldest, strict=True)))
        token = draw.target
        if seen[0][-1] in self.overflowed:
            token = NOT_FINITE
        elif token == SAMPLE:
            mask = int.from_bytes(draw.mask, "little") if draw.mask else -1
            history = self.history(draw, last_token)
            token = pick(context, last_token, draw.sampler.seed, history, lambda t: mask >> t & 1)
        return Drawn(token, context, 0, [], [], context.to_bytes(8, signed=True))
