"""Steps through the encoder, the wire and the decoder."""

from array import array
from dataclasses import fields, replace

from stanchion.core.work import make_step
from stanchion.types.cache import CacheGroup, CacheShape
from stanchion.types.request import Request
from stanchion.types.speculation import Speculation
from stanchion.types.step import SAMPLE, Context, Draw, Drawn, Insert, Leeway, Sampler, Span, Step
from stanchion.worker import wire
from stanchion.worker.deltas import StepDecoder, StepEncoder
from tests.core.test_scheduler import make

BIASED = Sampler(repetition_penalty=1.1, bias_ids=bytes(400), bias_values=bytes(400))


class Link:
    def __init__(self):
        self._encoder, self._decoder = StepEncoder(), StepDecoder()

    def carry(self, step):
        """The message's size, once it has proved to hold the whole step."""
        message = wire.encode(self._encoder.encode(step))
        assert wire.encode(self._decoder.decode(wire.decode_command(message))) == wire.encode(step)
        return len(message)


def test_a_streams_message_grows_with_neither_its_context_nor_its_sampler():
    def sizes(context):
        cache = CacheShape((CacheGroup(4, 1),), (2000,), 8000)
        scheduler, link = make(cache=cache, step_tokens=8000), Link()
        scheduler.add(Request([1] * context, BIASED, 9))
        while works := scheduler.schedule():
            yield link.carry(make_step(works))
            scheduler.commit(works, [Drawn(7, 0.0, 1, [], [])])

    (_, *short), (first, *long) = sizes(1200), sizes(7200)
    assert short == long and len(long) == 8 and max(long) < 100 < first // 100


def test_every_field_crosses():
    tables = [array("i", [4, 5]), array("i", [6])]
    span = Span(3, [1, 2], tables, 1, [(3, 5)], b"axes", [Insert(3, 1)], 2, 4, 9, 0.5, 7)
    span.leeway, context = Leeway(1, 2), Context(array("i", [3, 4]), 7, Speculation(3, 1, 2))
    draw = Draw(BIASED, 5, 8, 6, b"past", b"mask", True, context)
    for record in span, draw:
        assert all(getattr(record, field.name) != field.default for field in fields(record))
    Link().carry(Step([span], [draw]))


def test_steps_may_be_repeated_and_a_seat_may_change_hands():
    def step(table, sampler):
        return Step([Span(0, [1], [table], 1, seat=3)], [Draw(sampler, 1, SAMPLE, 0, b"", b"")])

    link, table = Link(), array("i", range(100))
    first, second = step(table, BIASED), step(array("i", range(5, 200)), replace(BIASED, seed=1))
    whole = link.carry(first)
    table.append(7)
    assert link.carry(first) < whole // 10 and link.carry(first) < whole // 10
    assert link.carry(second) > whole and link.carry(first) > whole
