from array import array

from hypothesis import given
from hypothesis import strategies as st

from stanchion.core.drafts import Drafter, lookup
from stanchion.types.config import Speculation


def slow_lookup(tokens, count, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for start in range(len(tokens) - length):
            if tokens[start : start + length] == tokens[-length:]:
                return (tokens[start + length :] * count)[:count]
    return []


# 256 and 65536 hold the bytes of 1 at other offsets, so an unaligned match would show.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1), *[st.integers(1, 4)] * 3)
def test_the_draft_follows_the_earliest_match_of_the_longest_suffix(tokens, count, a, b):
    settings = count, min(a, b), max(a, b)
    assert lookup(array("i", tokens), Speculation(*settings)) == slow_lookup(tokens, *settings)


def drafts_after(drafter, outcomes, rows=1):
    tokens, speculation = array("i", [5] * 10), Speculation(4, 1, 2)
    for token in outcomes:
        drafter.propose(tokens, speculation, rows, balance_rows=10)
        drafter.learn([token])
    return len(drafter.propose(tokens, speculation, rows, balance_rows=10))


def test_it_backs_off_when_guesses_miss_and_returns_when_they_would_have_hit():
    drafter = Drafter()
    assert drafts_after(drafter, []) > 0
    assert drafts_after(drafter, [6] * 20) == 0
    assert drafts_after(drafter, [5] * 10) == 4


def test_a_doubtful_draft_is_not_worth_a_row_in_a_busy_step():
    assert drafts_after(Drafter(), [], rows=64) == 0
