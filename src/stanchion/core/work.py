"""Turns a sequence's share of a step into a span and draws, and reads the results back."""

from array import array

from stanchion.core.sequence import Sequence, Update, Work
from stanchion.types.errors import InvalidRequestError, RequestFaultError
from stanchion.types.request import ANY_TOKEN
from stanchion.types.step import (
    GREEDY,
    LAST_SAMPLED,
    NO_TOKEN,
    NOT_FINITE,
    SAMPLE,
    Draw,
    Drawn,
    Span,
)


def make_work(sequence: Sequence, count: int, drafts: list[int], vocab_size: int) -> Work:
    """The next `count` known tokens, and after them the drafts that the constraints allow."""
    tokens, start = sequence.tokens, sequence.scheduled
    if start == len(tokens):
        return _work_ahead(sequence)
    end = start + count
    top = sequence.request.prompt_logprobs or 0
    given = range(max(start, sequence.next_row) + 1, min(end + 1, len(tokens)))
    draws = [Draw(GREEDY, position, tokens[position], top, b"", b"") for position in given]
    if end == len(tokens):
        sampled = _sampling_draws(sequence, drafts, vocab_size)
        draws += sampled
        drafts = drafts[: len(sampled) - 1]
    span = Span(start, tokens[start:end].tolist() + drafts, sequence.pages.copy(), len(draws))
    return Work(sequence, span, draws, drafts)


def _work_ahead(sequence: Sequence) -> Work:
    """The row of the token that is being sampled, which the worker fills in."""
    request, start = sequence.request, len(sequence.tokens)
    history = b""
    if request.sampler.reads_history:
        history = (sequence.tokens + array("i", [LAST_SAMPLED])).tobytes()
    draw = Draw(request.sampler, start + 1, SAMPLE, request.top_logprobs, history, b"")
    return Work(sequence, Span(start, [LAST_SAMPLED], sequence.pages.copy(), 1), [draw], [])


def _sampling_draws(sequence: Sequence, drafts: list[int], vocab_size: int) -> list[Draw]:
    request, known = sequence.request, len(sequence.tokens)
    needs_tokens = request.sampler.reads_history or request.constraints
    tokens = sequence.tokens + array("i", drafts) if needs_tokens else sequence.tokens
    history = tokens.tobytes() if request.sampler.reads_history else b""
    draws = []
    for position, draft in enumerate([*drafts, None], known):
        allowed = ANY_TOKEN
        for constraint in request.constraints:
            allowed &= constraint.allowed(tokens[len(request.prompt) : position])
        mask = b"" if allowed == ANY_TOKEN else _pack(allowed, vocab_size)
        draws.append(Draw(request.sampler, position, SAMPLE, request.top_logprobs, history, mask))
        if draft is None or draft in request.stop_tokens or not allowed >> draft & 1:
            break
    return draws


def _pack(allowed: int, vocab_size: int) -> bytes:
    return (allowed & ((1 << vocab_size) - 1)).to_bytes((vocab_size + 7) // 8, "little")


def apply_results(work: Work, results: list[Drawn]) -> Update:
    """Append the tokens that a run without drafts would have sampled, and no others."""
    sequence, request = work.sequence, work.sequence.request
    update = Update(sequence)
    drafts = iter(work.drafts)
    for draw, drawn in zip(work.draws, results, strict=True):
        if draw.target == SAMPLE and request.max_tokens == 0:
            update.finish_reason = "length"
            break
        if drawn.token == NOT_FINITE:
            update.error = RequestFaultError("the model's logits for this request are not finite")
            break
        if drawn.token == NO_TOKEN:
            update.error = InvalidRequestError(
                "the request's constraints (such as allowed_token_ids, bad_words and min_tokens) "
                f"leave no token to sample after {sequence.generated} tokens"
            )
            break
        sequence.next_row = draw.position
        if draw.target != SAMPLE:
            update.prompt_scores.append(drawn)
            continue
        sequence.tokens.append(drawn.token)
        update.tokens.append(drawn)
        if drawn.token in request.stop_tokens:
            update.finish_reason = "stop"
        elif sequence.generated == request.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason or drawn.token != next(drafts, None):
            break
    return update
