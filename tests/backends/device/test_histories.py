"""Penalty histories that stay on the device."""

import random
from array import array

import numpy as np
import pytest
import torch

from stanchion.backends.device import penalties
from stanchion.backends.device.accelerator import Processor
from stanchion.backends.device.penalties import Histories
from stanchion.backends.device.sampling import SAMPLER
from stanchion.types.step import GREEDY, SAMPLE, Context, Draw


def draw_after(context, known, own):
    history = array("i", own).tobytes()
    return Draw(GREEDY, known + len(own), SAMPLE, 0, history, b"", context=context)


def on_device(histories, draws):
    inputs, samplers = torch.zeros(len(draws)), np.zeros(len(draws), SAMPLER)
    given, _ = histories.penalties(inputs, draws, samplers, 1000)
    return [given.sent[at : at + length].tolist() for at, length, _ in given.histories.tolist()]


def test_histories_stay_right_as_they_grow_move_and_change_hands(monkeypatch):
    monkeypatch.setattr(penalties, "SPARE_TOKENS", 1)
    rng, histories, restarts = random.Random(0), Histories(Processor(1)), 0
    seats = [Context(array("i"), seat) for seat in range(6)]
    for _ in range(500):
        draws, wanted, used = [], [], histories._used
        for seat in rng.sample(range(6), 2):
            if rng.random() < 0.1:
                seats[seat] = Context(array("i"), seat)
            tokens, own = seats[seat].tokens, rng.sample(range(1000), 3)
            tokens.extend(rng.sample(range(1000), rng.randrange(4)))
            known = max(0, len(tokens) - rng.randrange(3))  # as when a step is repeated
            for count in range(1, rng.randint(2, 4)):
                draws.append(draw_after(seats[seat], known, own[:count]))
                wanted.append([*tokens[:known], *own[:count]])
        assert on_device(histories, [*draws, draw_after(None, 0, [5])]) == [*wanted, [5]]
        restarts += histories._used < used
    assert 5 < restarts < 50


def test_a_token_that_is_refused_leaves_no_history_half_sent():
    histories, sound = Histories(Processor(1)), draw_after(Context(array("i", [1, 2]), 0), 2, [3])
    with pytest.raises(ValueError, match="a penalised token of the step lies outside"):
        on_device(histories, [sound, draw_after(None, 0, [1000])])
    assert on_device(histories, [sound]) == [[1, 2, 3]]


def test_histories_past_the_budget_take_no_more_than_one_calls_need(monkeypatch):
    monkeypatch.setattr(penalties, "SPARE_TOKENS", 0)
    monkeypatch.setattr(penalties, "KEPT_TOKENS", 300)
    histories = Histories(Processor(1))
    draws = [draw_after(Context(array("i", [n] * 79), n), 79, [n]) for n in range(8)]
    assert on_device(histories, draws) == [[n] * 80 for n in range(8)]
    assert len(histories._tokens) == 800
    histories = Histories(Processor(1))
    for n in [*range(8)] * 2:
        assert on_device(histories, [draws[n]]) == [[n] * 80]
    assert len(histories._tokens) == 300
