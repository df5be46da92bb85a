import random
from array import array
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from stanchion.types.speculation import Speculation
from stanchion.types.step import GREEDY, SAMPLE, Context, Draw, Drawn, Span
from stanchion.worker import endings, ngrams
from stanchion.worker.ngrams import NGrams


def slow_lookup(tokens, count, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for start in range(len(tokens) - length):
            if tokens[start : start + length] == tokens[-length:]:
                return (tokens[start + length :] * count)[:count]
    return []


def after(prompt, *settings):
    return NGrams(Context(array("i", prompt), 0), Speculation(*settings))


# 256 and 65536 hold the bytes of 1 at other offsets, so an unaligned match would show.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=2), *[st.integers(1, 6)] * 5)
def test_the_draft_follows_the_earliest_match_of_the_longest_suffix(tokens, count, a, b, least, at):
    settings, first = (count, min(a, b), max(a, b)), max(1, len(tokens) * at // 7)
    own = after(tokens[:first], *settings)
    with mock.patch.multiple(ngrams, LEAST_INDEXED=least, MOST_INDEXED=least + 3):
        for position, token in enumerate(tokens[first:], first):
            own.guess(position, [7, 1])  # in a step that then failed
            assert own.guess(position, [token]) == slow_lookup(tokens[: position + 1], *settings)
            own.context.tokens.append(token)


def test_a_long_context_is_indexed_in_parts_and_then_only_its_end_is_searched(monkeypatch):
    prompt = random.Random(0).choices(range(10, 50_000), k=20_000)
    own, searched = after(prompt, 3, 2, 4), []

    def search(text, suffix, first):
        searched.append(len(prompt) - first)

    monkeypatch.setattr("stanchion.core.ngrams.search", search)
    for _ in range(6):
        assert own.guess(len(prompt), [1]) == []
    assert searched == [15_905, 11_809, 7_713, 3_617, 1, 1]
    assert own.guess(len(prompt), prompt[5000:5004]) == prompt[5004:5007]


def test_a_clash_of_hashes_gives_the_guess_of_a_plain_search(monkeypatch):
    monkeypatch.setattr(ngrams, "ODD", 1)  # every n-gram then has one hash
    prompt = [10, 21, 4, 5, 6, 20, 21, 7, 8, 9, *range(100, 700)]
    for may_index in False, True:
        own = after(prompt, 3, 1, 2)
        assert own.guess(len(prompt), [20, 21], may_index) == [7, 8, 9]
        assert bool(own.index_bytes) == may_index


def indexed_after_each(steps):
    worker, prompt = endings.Endings([]), array("i", range(1000))
    contexts = [Context(prompt, seat, Speculation(2, 1, 1)) for seat in range(6)]
    for seats in steps:
        spans = [Span(999, [999], [], 1, seat=seat) for seat in seats]
        draws = [Draw(GREEDY, 1000, SAMPLE, 0, b"", b"", context=contexts[n]) for n in seats]
        results = worker.note(spans, draws, [Drawn(7, 0.0, 1, [], [])] * len(seats))
        assert [drawn.guesses for drawn in results] == [[8, 9]] * len(seats)
        yield [seat for seat, own in worker._ngrams.by_seat.items() if own.index_bytes]


def test_the_indexes_share_a_budget_which_a_seat_leaves_only_when_long_away(monkeypatch):
    monkeypatch.setattr(ngrams, "INDEX_BYTES", 8000)
    monkeypatch.setattr(ngrams, "STALE_STEPS", 2)
    steps = [0], [1], [0], [1], [1], [1], [1]
    assert list(indexed_after_each(steps)) == [[0]] * 5 + [[], [1]]


def test_new_prompts_take_turns_to_be_indexed():
    assert list(indexed_after_each([range(6)] * 2)) == [[0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]


def test_a_wide_range_of_lengths_takes_bounded_memory_and_still_prefers_a_long_match():
    passage = list(range(100, 400))
    prompt = [*passage[-10:], 1, *passage, 2, *range(1000, 2000)]
    own = after(prompt, 1, 1, 256)
    assert own.guess(len(prompt), passage) == [2] and len(own._index) <= 8 * len(prompt)
