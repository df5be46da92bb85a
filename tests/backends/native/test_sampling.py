import math
from collections import Counter

import numpy as np
import pytest

from stanchion.types.step import NO_TOKEN, NOT_FINITE, SAMPLE, Draw, Drawn, Sampler


def draw_all(kernels, logits, draws):
    rows = np.tile(np.asarray(logits, np.float32), (len(draws), 1))
    return [Drawn(*row) for row in kernels.draw_tokens(kernels.Pool(2), rows, draws)]


def make_draw(target=SAMPLE, top=0, history=(), mask=b"", bias=None, position=1000, **sampler):
    bias_ids, bias_values = np.int32(list(bias or {})), np.float32(list((bias or {}).values()))
    sampler = Sampler(bias_ids=bias_ids.tobytes(), bias_values=bias_values.tobytes(), **sampler)
    return Draw(sampler, position, target, top, np.int32(history).tobytes(), mask)


def draw(kernels, logits, **fields):
    return draw_all(kernels, logits, [make_draw(**fields)])[0]


def wanted_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    p = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-p, kind="stable")
    order = order[p[order] >= min_p][: top_k or None]
    before = (np.cumsum(p[order]) - p[order]) / p[order].sum()
    kept = order[before < top_p]
    return dict(zip(kept.tolist(), p[kept] / p[kept].sum(), strict=True))


@pytest.mark.parametrize("varied", ["seed", "position", "choice"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 2.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    ],
    ids=str,
)
def test_tokens_follow_the_truncated_distribution(kernels, settings, varied):
    logits, count = np.random.default_rng(0).normal(size=37), 8000
    draws = [make_draw(**{varied: i}, **settings) for i in range(count)]
    seen = Counter(drawn.token for drawn in draw_all(kernels, logits, draws))
    wanted = wanted_distribution(logits, **settings)
    assert set(seen) == set(wanted)
    chi_square = sum((seen[t] - count * p) ** 2 / (count * p) for t, p in wanted.items())
    assert chi_square < len(wanted) + 5 * math.sqrt(2 * len(wanted))


@pytest.mark.parametrize("top_p", [1e-9, 0.21, 0.5, 0.83])
@pytest.mark.parametrize("top_k", [0, 30])
def test_a_nucleus_ends_at_the_right_token_among_nearly_equal_ones(kernels, top_p, top_k):
    logits = np.random.default_rng(1).permutation([*np.linspace(0, 0.03, 20).repeat(2), 1, -50])
    draws = [make_draw(seed=i, temperature=1.0, top_p=top_p, top_k=top_k) for i in range(2000)]
    seen = {drawn.token for drawn in draw_all(kernels, logits, draws)}
    assert seen == set(wanted_distribution(logits, top_p=top_p, top_k=top_k))


@pytest.mark.parametrize("top_p", [0.01, 0.6, 0.97])
@pytest.mark.parametrize("spread", [0.0, 0.1, 3.0])
def test_a_large_nucleus_draws_as_if_the_other_tokens_were_masked(kernels, spread, top_p):
    logits = (np.random.default_rng(4).normal(size=40_003) * spread).round(1)  # with many ties
    allowed = np.isin(np.arange(len(logits)), list(wanted_distribution(logits, top_p=top_p)))
    mask = np.packbits(allowed, bitorder="little").tobytes()

    def tokens(**settings):
        draws = [make_draw(seed=i, temperature=1.0, **settings) for i in range(150)]
        return [drawn.token for drawn in draw_all(kernels, logits, draws)]

    assert tokens(top_p=top_p) == tokens(mask=mask) != tokens()


@pytest.mark.parametrize("min_p", [0.0, 1e-4])
def test_rare_tokens_win_the_same_draws_as_when_each_is_listed_by_top_k(kernels, min_p):
    logits = np.random.default_rng(2).normal(size=5003)
    logits[[0, 2500]] = 9

    def tokens(top_k):
        draws = [make_draw(seed=i, temperature=1.0, min_p=min_p, top_k=top_k) for i in range(500)]
        return [drawn.token for drawn in draw_all(kernels, logits, draws)]

    assert tokens(0) == tokens(len(logits))
    assert len(set(tokens(0))) > 100


def test_logprobs_and_ranks_are_raw_and_ties_go_to_the_lower_id(kernels):
    logits = np.random.default_rng(1).normal(size=1001).astype(np.float32) * 5
    logits[[900, 17]] = 30
    wanted = logits.astype(float) - np.logaddexp.reduce(logits.astype(float))
    assert draw(kernels, logits).token == 17
    drawn = draw(kernels, logits, top=5, bias={3: 100}, temperature=0.5)
    assert (drawn.token, drawn.rank) == (3, 1 + (logits > logits[3]).sum())
    assert drawn.logprob == pytest.approx(wanted[3], abs=1e-5)
    assert drawn.top_ids == np.argsort(-logits, kind="stable")[:5].tolist()
    assert drawn.top_logprobs == pytest.approx(wanted[drawn.top_ids], abs=1e-5)
    assert draw(kernels, logits, target=3).logprob == drawn.logprob


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 40}, {"top_p": 0.9}, {"temperature": 0}], ids=str
)
def test_a_draw_that_wants_no_logprobs_has_the_same_token_and_none_are_computed(kernels, settings):
    logits, settings = np.random.default_rng(3).normal(size=1001), {"temperature": 1} | settings
    scored, bare = (
        draw_all(
            kernels,
            logits,
            [make_draw(seed=i, wants_logprobs=wants, **settings) for i in range(50)],
        )
        for wants in (True, False)
    )
    assert bare == [Drawn(drawn.token, 0, 0, [], []) for drawn in scored]
    assert all(drawn.logprob < 0 < drawn.rank for drawn in scored)


@pytest.mark.parametrize("wants_logprobs", [True, False])
@pytest.mark.parametrize(
    "logits, settings, token",
    [
        ([4, 3, 0], {"history": [0], "prompt_length": 1, "repetition_penalty": 1.3}, 0),
        ([4, 3, 0], {"history": [0], "prompt_length": 1, "repetition_penalty": 1.4}, 1),
        ([4, 3, 0], {"history": [0, 0, 0], "repetition_penalty": 1.3}, 0),
        ([-2, -3, -9], {"history": [0], "repetition_penalty": 1.6}, 1),
        ([4, 3, 0], {"history": [0], "prompt_length": 1, "presence_penalty": 2}, 0),
        ([4, 3, 0], {"history": [0, 0], "prompt_length": 1, "presence_penalty": 2}, 1),
        ([4, 3, 0], {"history": [0, 0], "presence_penalty": 0.6}, 0),
        ([4, 3, 0], {"history": [0, 0], "frequency_penalty": 0.6}, 1),
        ([4, 3, 0], {"history": [2, 0], "position": 1, "presence_penalty": 2}, 0),
        ([4, 3, 0], {"mask": b"\x06"}, 1),
        ([4, 3, 0], {"mask": b"\x00"}, NO_TOKEN),
        ([4, 3, 0], {"mask": b"\x00", "temperature": 1}, NO_TOKEN),
        ([400, 3, 0], {"mask": b"\x04", "temperature": 1e-5}, 2),
        ([3, 4, 0], {"temperature": 2, "top_p": 1e-300}, 1),
        ([3, 4, 0], {"temperature": 2, "min_p": 1}, 1),
        ([4, 3, 0], {"history": [1], "temperature": 1e-5, "repetition_penalty": 1e-300}, 1),
        ([-4, -3], {"history": [0, 1], "repetition_penalty": 1e300}, 0),
        ([1, math.nan, 0], {}, NOT_FINITE),
        ([1, math.inf, 0], {}, NOT_FINITE),
        ([1, -math.inf, 0], {"target": 0}, NOT_FINITE),
    ],
)
def test_penalties_masks_and_extremes(kernels, logits, settings, token, wants_logprobs):
    assert draw(kernels, logits, wants_logprobs=wants_logprobs, **settings).token == token


@pytest.mark.parametrize(
    "fields", [{"target": 9}, {"history": [9]}, {"bias": {-1: 1}}, {"mask": b"\x01"}]
)
def test_a_draw_that_would_reach_outside_the_logits_raises(kernels, fields):
    with pytest.raises(ValueError, match=r"vocabulary|short"):
        draw(kernels, [0] * 9, **fields)


def test_no_rows(kernels):
    assert draw_all(kernels, [0, 1], []) == []
