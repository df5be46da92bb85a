"""Draws on tensors against the C++ sampler, with which they share rules and noise but no code."""

import math
import random
from array import array
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from stanchion.backends.device.accelerator import Processor
from stanchion.backends.device.sampling import draw_tokens, read_results
from stanchion.backends.native.kernels import load_kernels
from stanchion.backends.triton import sampling
from stanchion.backends.triton.kernels import TritonKernels
from stanchion.types.step import LAST_SAMPLED, NO_TOKEN, NOT_FINITE, SAMPLE, Context, Drawn, Span
from tests.backends.device.support import OnTensors, on_both
from tests.backends.native.test_sampling import make_draw, wanted_distribution
from tests.support.tiny import token_ids

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN


def draw_rows(kernels, logits, draws):
    rows, device = torch.tensor(logits, dtype=torch.float32), Processor(torch.get_num_threads())
    _, table = draw_tokens(kernels, device, rows, torch.zeros(len(draws)).int(), draws)
    return list(read_results(table.numpy(), draws))


def random_draw(rng, size):
    return make_draw(
        target=rng.choice([SAMPLE] * 9 + [7]),
        top=rng.choice([0, 3, size]),
        history=rng.choices(range(20), k=rng.choice([0, 30])),
        mask=rng.choice([b"", b"", rng.randbytes(-(-size // 8))]),
        bias=rng.choice([{}, {3: 2.5, size - 1: 4}]),
        position=rng.randrange(20, 40),
        seed=rng.getrandbits(64),
        choice=rng.randrange(3),
        temperature=rng.choice([0, 0.5, 1, 2, 2]),
        top_k=rng.choice([0, 0, 1, 5, 40, 10**6]),
        top_p=rng.choice([1, 1, 0.33, 0.91]),
        min_p=rng.choice([0, 0, 0.1]),
        repetition_penalty=rng.choice([1, 1.5]),
        frequency_penalty=rng.choice([0, 0.3, -0.5]),
        presence_penalty=rng.choice([0, -1]),
        prompt_length=10,
    )


def test_every_setting_gives_the_native_token_rank_and_logprobs(kernels, monkeypatch):
    monkeypatch.setattr(sampling, "RUNS_AT_ONCE", 2)  # two blocks, the second of them short
    rng, size, native = random.Random(0), 203, load_kernels()
    draws = [random_draw(rng, size) for _ in range(100)]
    logits = np.random.default_rng(0).normal(size=(len(draws), size)).astype(np.float32)
    logits[::2] = logits[::2].round(1)  # ties, on both sides of every cut
    wanted = [Drawn(*row) for row in native.draw_tokens(native.Pool(1), logits, draws)]
    for got, right in zip(draw_rows(kernels, logits, draws), wanted, strict=True):
        assert (got.token, got.rank, got.top_ids) == (right.token, right.rank, right.top_ids)
        logprobs = pytest.approx([right.logprob, *right.top_logprobs], abs=1e-5)
        assert [got.logprob, *got.top_logprobs] == logprobs
    assert sum(drawn.rank > 3 for drawn in wanted) > 40


def calls_of(name, monkeypatch):
    """A list that grows with each call of one of the sampler's Triton functions."""
    calls, function = [], getattr(sampling, name)
    monkeypatch.setattr(sampling, name, lambda *x: (calls.append(name), function(*x))[1])
    return calls


@pytest.mark.parametrize(
    "cut, share",
    [({}, 0.5), ({"top_p": 0.9}, 1), ({"top_k": 20, "top_p": 0.8}, 1), ({"min_p": 0.05}, 0.5)],
)
def test_many_programs_read_a_row_and_one_goes_back_to_little_of_it(monkeypatch, cut, share):
    size, native = 50_000, load_kernels()
    logits = 3 * np.random.default_rng(0).normal(size=(6, size)).astype(np.float32)
    draws = [make_draw(seed=seed, temperature=0.8, **cut) for seed in range(len(logits))]
    blocks = calls_of("_listed_ids", monkeypatch)
    with mock.patch.object(sampling._survey, "run", wraps=sampling._survey.run) as survey:
        drawn = draw_rows(TritonKernels(torch.device("cpu"), torch.float32), logits, draws)
    assert survey.call_args.kwargs["grid"] == (6, 25)
    assert 0 < len(blocks) < share * 6 * 25
    wanted = [Drawn(*row) for row in native.draw_tokens(native.Pool(1), logits, draws)]
    assert [(d.token, d.rank) for d in drawn] == [(d.token, d.rank) for d in wanted]


def test_tied_tokens_that_rank_below_a_winner_are_not_read_again(monkeypatch):
    blocks = calls_of("_listed_ids", monkeypatch)
    draws = [make_draw(seed=seed, temperature=1, top_p=1e-9) for seed in range(3)]
    kernels = TritonKernels(torch.device("cpu"), torch.float32)
    assert [drawn.token for drawn in draw_rows(kernels, np.zeros((3, 32_768)), draws)] == [0] * 3
    assert 0 < len(blocks) < 5 * 3 * 16  # a row has 16, and each of about ten rounds reads twice


def noise_of(seed, position, size):
    def scramble(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    odd = 0x9E3779B97F4A7C15
    key = scramble(scramble(seed + odd) ^ position)
    return -np.log1p([-scramble((key + odd * (t + 1)) % 2**64) / 2**64 for t in range(size)])


@pytest.mark.parametrize(
    "cut", [{"top_p": 1e-9}, {"top_p": 0.5}, {"top_p": 0.9}, {"top_p": 0.7, "top_k": 300}], ids=str
)
def test_a_client_that_makes_the_lightest_token_win_each_race_gets_only_a_few(monkeypatch, cut):
    logits = np.float32([np.log(noise_of(7, 3, 400)) / 2])  # as its logit_bias could make them
    draws, native = [make_draw(seed=7, position=3, temperature=1, **cut)], load_kernels()
    rounds = calls_of("_measure", monkeypatch)
    [drawn] = draw_rows(TritonKernels(torch.device("cpu"), torch.float32), logits, draws)
    assert sampling.RACES.value < len(rounds) < 45  # one for each token would be 100 or more
    nucleus = wanted_distribution(np.float64(logits[0]), **cut)
    assert drawn.token == min(nucleus, key=nucleus.get)
    assert drawn.token == Drawn(*native.draw_tokens(native.Pool(1), logits, draws)[0]).token


@on_both
def test_a_kept_history_is_its_context_and_then_the_draws_own_tokens(tiny, backend):
    name, backend, ids = backend, OnTensors(tiny, backend).backend, token_ids(30)
    settings = {"repetition_penalty": 0.1, "frequency_penalty": -1, "prompt_length": 12}

    def tokens(start, end, history, context=None):
        """Of a sequence that penalises, among others that do and do not."""
        backend.forward([Span(0, [7], [[0]], 1), Span(start, ids[start:end], [[4, 2, 9, 1]], 1)])
        draws = [make_draw(history=[7], position=1, **settings), make_draw()]
        own = make_draw(history=history, position=end, **settings)
        draws.insert(1, replace(own, context=context))
        return [row.token for row in backend.draw([0, end - start, 0], draws)]

    tokens(0, 13, [])
    context = Context(array("i", ids), 0)
    tokens(13, 14, [1, 2, 3], context)  # which the next draw must not see
    later = range(14, 30 if name == "torch" else 18)  # the interpreter is slow
    recalled = [tokens(at, at + 1, [LAST_SAMPLED], context) for at in later]
    assert recalled == [tokens(at, at + 1, ids[: at + 1]) for at in later]
    assert recalled != [tokens(at, at + 1, ids[13:14]) for at in later]


EXTREMES = [
    ([4, 3, 0], {"mask": b"\x00"}, NO_TOKEN),
    ([4, 3, 0], {"mask": b"\x00", "temperature": 1}, NO_TOKEN),
    ([400, 3, 0], {"mask": b"\x04", "temperature": 1e-5}, 2),
    ([3, 4, 0], {"temperature": 2, "top_p": 1e-300}, 1),
    ([3, 4, 0], {"temperature": 2, "min_p": 1}, 1),
    ([4, 3, 0], {"history": [1], "temperature": 1e-5, "repetition_penalty": 1e-300}, 1),
    ([-4, -3, -5], {"history": [0, 1, 2], "repetition_penalty": 1e300}, 0),
    ([1, math.nan, 0], {"temperature": 1, "top_p": 0.5, "top": 2}, NOT_FINITE),
    ([1, math.inf, 0], {}, NOT_FINITE),
    ([1, -math.inf, 0], {"target": 0}, NOT_FINITE),
]


def test_extremes_in_one_batch_affect_only_their_own_rows(kernels):
    logits, settings, tokens = zip(*EXTREMES, strict=True)
    drawn = draw_rows(kernels, logits, [make_draw(**fields) for fields in settings])
    assert tuple(row.token for row in drawn) == tokens


@pytest.mark.parametrize(
    "fields", [{"target": 9}, {"history": [9]}, {"bias": {-1: 1}}, {"mask": b"\x01"}]
)
def test_a_draw_that_would_reach_outside_the_logits_raises(kernels, fields):
    with pytest.raises(ValueError, match=r"outside 0 to 8|short"):
        draw_rows(kernels, [[0] * 9], [make_draw(**fields)])
