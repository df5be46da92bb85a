"""How a draft goes on from the target's last token."""

import math

from stanchion.types.step import SAMPLE, Draw, Drawn, Sampler, Span
from stanchion.worker.chains import chains_of


def test_a_draft_stops_at_a_doubted_guess_though_its_request_wants_no_logprobs():
    span = Span(4, [7], [[0]], 1, guesses=5, least_chance=0.3)
    draw = Draw(Sampler(wants_logprobs=False), 5, SAMPLE, 0, b"", b"")
    (chain,) = chains_of([span], [draw], [Drawn(8, 0, 0, [], [])])
    while chain.wants_more:
        logprob = math.log(0.25) * chain.next_draw().sampler.wants_logprobs
        chain.add(Drawn(9, logprob, 1, [], []))
    assert chain.guesses == [9, 9]
