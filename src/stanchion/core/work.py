"""Turns a sequence's share of a step into a span and draws, and reads the results back."""

from array import array

from stanchion.core.config import SchedulerConfig
from stanchion.core.relative import ending_of, resolve
from stanchion.core.sequence import Sequence, Update, Work
from stanchion.types.errors import InvalidRequestError, RequestFaultError
from stanchion.types.moves import NO_MOVES, NO_SLOT, Moves, merge_moves
from stanchion.types.request import ANY_TOKEN, Request
from stanchion.types.step import (
    AXES,
    GREEDY,
    LAST_SAMPLED,
    NO_TOKEN,
    NOT_FINITE,
    SAMPLE,
    TOKEN_BYTES,
    Context,
    Draw,
    Drawn,
    Insert,
    LateMasks,
    Leeway,
    Span,
    Step,
)

# Shared and never changed: lists that outlive a step are most of the garbage collector's work.
AHEAD, NO_DRAFTS = [LAST_SAMPLED], list[int]()
AWAITED = array("i", AHEAD).tobytes()


def make_step(works: list[Work]) -> Step:
    draws = [draw for work in works for draw in work.draws]
    moves = merge_moves([work.moves for work in works if work.moves is not NO_MOVES])
    return Step([work.span for work in works], draws, moves)


def is_long(works: list[Work], config: SchedulerConfig) -> bool:
    """Whether a step behind it would save next to nothing, and hold up a request that arrives."""
    if config.short_rows is None:
        return False
    rows = 0.0
    for work in works:
        span = work.span
        if work.moves is not NO_MOVES:
            return True
        drafts = span.leeway.drafts if span.leeway else 0
        count = len(span.tokens) + drafts + span.guesses * config.draft_costs.share
        rows += count * config.row_costs.of(span.start, span.scored > 1)
    return rows > config.short_rows


def make_work(
    sequence: Sequence,
    count: int,
    drafts: list[int],
    guesses: int,
    moves: Moves,
    config: SchedulerConfig,
) -> Work:
    """The next `count` known tokens, and after them the drafts that the constraints allow."""
    request, tokens, start = sequence.request, sequence.tokens, sequence.scheduled
    end, draws = start + count, []
    if sequence.next_row < len(tokens) - 1:
        top = request.prompt_logprobs or 0
        given = range(max(start, sequence.next_row) + 1, min(end + 1, len(tokens)))
        draws = [Draw(GREEDY, position, tokens[position], top, b"", b"") for position in given]
    if end == len(tokens):
        sampled = _sampling_draws(sequence, drafts, config)
        draws += sampled
        drafts = drafts and drafts[: len(sampled) - 1]
    rows = tokens[start:end].tolist() + drafts
    span = Span(
        start,
        rows,
        sequence.whole_tables or _tables(sequence, start, start + len(rows) + guesses),
        len(draws),
        sequence.joined_in(start, end) if request.joined else (),
        _coordinates(sequence, start, start + len(rows)) if request.coordinates else b"",
        _inserts(sequence, start, end) if sequence.picture_slots else (),
        sequence.adapter_slot.number if sequence.adapter_slot else NO_SLOT,
        guesses,
        tokens[end] if end < len(tokens) else SAMPLE,
        sequence.drafts.least_chance,
        sequence.seat,
    )
    return Work(sequence, span, draws, drafts, moves)


def _tables(sequence: Sequence, start: int, end: int) -> list["array[int]"]:
    return [table.of_span(start, end) for table in sequence.tables]


def _inserts(sequence: Sequence, start: int, end: int) -> list[Insert]:
    slots, pictures = sequence.picture_slots, sequence.pictures_in(start, end)
    return [Insert(picture.position, slots[picture.position].number) for picture in pictures]


def _coordinates(sequence: Sequence, start: int, end: int) -> bytes:
    given = memoryview(sequence.request.coordinates).cast("i")[start * AXES : end * AXES]
    generated = range(max(start, len(sequence.request.prompt)), end)
    later = [position + sequence.coordinate_shift for position in generated for _ in range(AXES)]
    return given.tobytes() + array("i", later).tobytes()


def work_ahead(
    sequence: Sequence, drafts: int, guesses: int, moves: Moves, config: SchedulerConfig
) -> Work:
    """The row of the last token that is being sampled, and `drafts` guesses that will follow it."""
    request, start, end = sequence.request, len(sequence.tokens), sequence.scheduled + 1 + drafts
    awaits_mask, mask, slot = sequence.is_masked, b"", sequence.adapter_slot
    if request.constraints and not awaits_mask:
        first = _allowed_by_count(request, start + 1)
        awaits_mask = end > start + 1 and first != _allowed_by_count(request, end)
        mask = b"" if awaits_mask else _pack(first, config.vocab_size)
    is_relative = end > start + 1 or config.is_serial
    span = Span(
        start,
        AHEAD,
        sequence.whole_tables or _tables(sequence, start, end + guesses),
        1,
        (),
        _coordinates(sequence, start, start + 1) if request.coordinates else b"",
        (),
        slot.number if slot else NO_SLOT,
        guesses,
        SAMPLE,
        sequence.drafts.least_chance,
        sequence.seat,
        Leeway(sequence.scheduled - start, drafts) if is_relative else None,
    )
    draw = Draw(
        request.sampler,
        start + 1,
        SAMPLE,
        request.top_logprobs,
        AWAITED if sequence.reads_history else b"",
        mask,
        awaits_mask,
        sequence.context or _new_context(sequence, config),
    )
    return Work(sequence, span, [draw], NO_DRAFTS, moves, awaits_mask)


def resolve_work(ahead: Work, before: Work, results: list[Drawn], config: SchedulerConfig) -> None:
    """Make relative work what the worker makes of it, given the results of the work before."""
    ending = ending_of(before.span, before.draws, results)
    ahead.span, ahead.draws = resolve(ahead.span, ahead.draws[0], ending, config.cache.groups)
    ahead.drafts = ahead.span.tokens[1:]


def give_masks(work: Work, drafts: list[int], vocab_size: int) -> list[bytes | None]:
    """For each draw that awaits one, as far as `drafts` go. It keeps them for a repeat."""
    sequence, awaiting = work.sequence, sum([draw.awaits_mask for draw in work.draws])
    masks: list[bytes | None] = []
    if not (sequence.ended or sequence.needs_mask):
        masks += _masks(sequence, drafts, vocab_size)[len(work.draws) - awaiting :]
    masks += [None] * (awaiting - len(masks))
    work.draws, work.awaits_mask = LateMasks(masks).given_to(work.draws), None in masks
    return masks


def _new_context(sequence: Sequence, config: SchedulerConfig) -> Context | None:
    speculation = config.speculation
    lookup = speculation if speculation and speculation.draft is None else None
    if sequence.reads_history or (lookup and sequence.request.max_tokens > 1):
        sequence.tokens = sequence.tokens[:]  # a prompt may be shared, and so cannot grow
        sequence.context = Context(sequence.tokens, sequence.seat, lookup)
    return sequence.context


def _sampling_draws(sequence: Sequence, drafts: list[int], config: SchedulerConfig) -> list[Draw]:
    context = sequence.context or _new_context(sequence, config)
    request, known, draws = sequence.request, len(sequence.tokens), []
    rows = array("i", [sequence.tokens[-1], *drafts]).tobytes() if sequence.reads_history else b""
    for count, mask in enumerate(_masks(sequence, drafts, config.vocab_size)):
        top, position = request.top_logprobs, known + count
        history = rows[: (count + 1) * TOKEN_BYTES]
        draws.append(Draw(request.sampler, position, SAMPLE, top, history, mask, False, context))
    return draws


def _masks(sequence: Sequence, drafts: list[int], vocab_size: int) -> list[bytes]:
    """After its known tokens, and after each draft that it could go on from."""
    request, tokens, known = sequence.request, sequence.tokens, len(sequence.tokens)
    if not request.constraints and request.stop_tokens.isdisjoint(drafts):
        return [b""] * (1 + len(drafts))
    allowed = sequence.mask
    if allowed is None:
        allowed = allowed_at(request, tokens, known)
    masks = [_pack(allowed, vocab_size)]
    try:
        for draft in drafts:
            if draft in request.stop_tokens or not allowed >> draft & 1:
                break
            tokens.append(draft)  # only for now, since a copy would grow with the context
            allowed = allowed_at(request, tokens, len(tokens))
            masks.append(_pack(allowed, vocab_size))
    finally:
        del tokens[known:]
    return masks


def _allowed_by_count(request: Request, position: int) -> int:
    allowed = ANY_TOKEN
    for constraint in request.constraints:
        allowed &= constraint.allowed(range(len(request.prompt), position))  # it reads the length
    return allowed


def allowed_at(request: Request, tokens: "array[int]", position: int) -> int:
    allowed = ANY_TOKEN
    for constraint in request.constraints:
        with memoryview(tokens)[len(request.prompt) : position] as generated:
            allowed &= constraint.allowed(generated)
    return allowed


def _pack(allowed: int, vocab_size: int) -> bytes:
    if allowed == ANY_TOKEN:
        return b""
    return (allowed & ((1 << vocab_size) - 1)).to_bytes((vocab_size + 7) // 8, "little")


def apply_results(work: Work, results: list[Drawn]) -> Update:
    """Append the tokens that a run without drafts would have sampled, and no others."""
    sequence, request = work.sequence, work.sequence.request
    update, index = Update(sequence, [], []), 0
    drafts = iter(work.drafts) if work.drafts else None
    for draw in work.draws:
        if draw.awaits_mask:  # there was no time for it, or its draft is forbidden
            break
        drawn, index = results[index], index + 1
        if (token := drawn.token) == NOT_FINITE:
            update.error = RequestFaultError("the model's logits for this request are not finite")
            break
        if draw.target == SAMPLE and request.max_tokens == 0:
            update.vector, update.finish_reason = drawn.vector, "length"
            break
        if token == NO_TOKEN:
            update.error = InvalidRequestError(
                "the request's constraints (such as allowed_token_ids, bad_words and min_tokens) "
                f"leave no token to sample after {sequence.generated} tokens"
            )
            break
        sequence.next_row = draw.position
        if draw.target != SAMPLE:
            update.prompt_scores.append(drawn)
            continue
        sequence.append(token)
        update.tokens.append(drawn)
        if token in request.stop_tokens:
            update.finish_reason = "stop"
        elif len(sequence.tokens) == sequence.longest:
            update.finish_reason = "length"
        if drafts and (update.finish_reason or token != next(drafts, None)):
            break
    return update
