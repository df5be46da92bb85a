"""Turns a sequence's share of a step into a span and draws, and reads the results back."""

from array import array

from stanchion.core.config import SchedulerConfig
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
    RECALLED,
    SAMPLE,
    Draw,
    Drawn,
    Insert,
    Span,
    Step,
)

# Shared and never changed: lists that outlive a step are most of the garbage collector's work.
AHEAD, NO_DRAFTS = [LAST_SAMPLED], list[int]()


def make_step(works: list[Work]) -> Step:
    draws = [draw for work in works for draw in work.draws]
    moves = merge_moves([work.moves for work in works if work.moves is not NO_MOVES])
    return Step([work.span for work in works], draws, moves)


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
        # A draft's draws extend the history, so they need it whole.
        history = _history(sequence, drafts, config.recalls and not guesses)
        sampled = _sampling_draws(sequence, drafts, history, config.vocab_size)
        draws += sampled
        drafts = drafts and drafts[: len(sampled) - 1]
    rows = tokens[start:end].tolist() + drafts
    span = Span(
        start,
        rows,
        _tables(sequence, start + len(rows) + guesses),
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


def _tables(sequence: Sequence, end: int) -> list["array[int]"]:
    return sequence.whole_tables or [t.of_span(sequence.scheduled, end) for t in sequence.tables]


def _inserts(sequence: Sequence, start: int, end: int) -> list[Insert]:
    slots, pictures = sequence.picture_slots, sequence.pictures_in(start, end)
    return [Insert(picture.position, slots[picture.position].number) for picture in pictures]


def _coordinates(sequence: Sequence, start: int, end: int) -> bytes:
    given = memoryview(sequence.request.coordinates).cast("i")[start * AXES : end * AXES]
    generated = range(max(start, len(sequence.request.prompt)), end)
    later = [position + sequence.coordinate_shift for position in generated for _ in range(AXES)]
    return given.tobytes() + array("i", later).tobytes()


def work_ahead(sequence: Sequence, moves: Moves, config: SchedulerConfig) -> Work:
    """The row of the token that is being sampled, which the worker fills in."""
    request, awaits_mask, mask = sequence.request, sequence.is_masked, b""
    if request.constraints and not awaits_mask:
        allowed = ANY_TOKEN
        for constraint in request.constraints:
            allowed &= constraint.allowed(range(sequence.generated + 1))  # only its length is read
        mask = _pack(allowed, config.vocab_size)
    start, slot = sequence.scheduled, sequence.adapter_slot
    coordinates = _coordinates(sequence, start, start + 1) if request.coordinates else b""
    tables, adapter = _tables(sequence, start + 1), slot.number if slot else NO_SLOT
    span = Span(
        start, AHEAD, tables, 1, (), coordinates, (), adapter, 0, SAMPLE, 0.0, sequence.seat
    )
    past = _history(sequence, AHEAD, config.recalls)
    draw = Draw(request.sampler, start + 1, SAMPLE, request.top_logprobs, past, mask, awaits_mask)
    return Work(sequence, span, [draw], NO_DRAFTS, moves, awaits_mask)


def give_mask(work: Work, vocab_size: int) -> bytes:
    """The mask that it awaits, if that was made. It keeps it, in case it is repeated."""
    if work.sequence.mask is None or work.sequence.ended:
        return b""
    mask = _pack(work.sequence.mask, vocab_size)
    work.draws, work.awaits_mask = [work.draws[0].with_mask(mask)], False
    return mask


def _history(sequence: Sequence, later: list[int], may_recall: bool) -> bytes:
    """For draws that sample after its known tokens, and after each of the `later` ones."""
    if not sequence.reads_history:
        return b""
    if may_recall and sequence.is_recalled:
        return RECALLED
    sequence.is_recalled = sequence.tables[0].group.reach is None
    return sequence.tokens.tobytes() + array("i", later).tobytes()


def _sampling_draws(
    sequence: Sequence, drafts: list[int], history: bytes, vocab_size: int
) -> list[Draw]:
    request, known = sequence.request, len(sequence.tokens)
    needs_drafts = drafts and request.constraints
    tokens = sequence.tokens + array("i", drafts) if needs_drafts else sequence.tokens
    draws = []
    for position, draft in enumerate([*drafts, None], known):
        allowed = sequence.mask if request.constraints else ANY_TOKEN
        if allowed is None or position > known:
            allowed = allowed_at(request, tokens, position)
        mask = _pack(allowed, vocab_size)
        draws.append(Draw(request.sampler, position, SAMPLE, request.top_logprobs, history, mask))
        if draft is None or draft in request.stop_tokens or not allowed >> draft & 1:
            break
    return draws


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
