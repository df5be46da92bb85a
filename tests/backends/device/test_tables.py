"""Block tables that stay on the device."""

import random
from array import array

import pytest

from stanchion.backends.device import passes, tables
from stanchion.backends.device.accelerator import Processor
from stanchion.backends.device.tables import ResidentTables
from stanchion.types.request import Request
from stanchion.types.step import NO_SEAT, Sampler, Span
from tests.backends.device.support import OnTensors
from tests.support.tiny import token_ids


def span_of(table, seat):
    return Span(0, [0], [table], 0, seat=seat)


def on_device(resident, spans):
    origins = resident.place(spans).origins.tolist()
    pairs = zip(origins, spans, strict=True)
    return [resident.pages[at : at + len(span.tables[0])].tolist() for at, span in pairs]


def test_tables_stay_right_as_they_grow_move_and_change_hands(monkeypatch):
    monkeypatch.setattr(tables, "SPARE_PAGES", 1)
    rng, resident = random.Random(0), ResidentTables(Processor(1), 200, 1000)
    seats, restarts = {seat: array("i", [0]) for seat in (NO_SEAT, 0, 1, 2)}, 0
    for _ in range(300):
        for seat, table in seats.items():
            table.extend(rng.sample(range(1000), rng.randrange(3)))
            if len(table) > 25 or rng.random() < 0.03:
                seats[seat] = array("i", rng.sample(range(1000), rng.randint(1, 25)))
        spans, used = [span_of(seats[n], n) for n in rng.sample(list(seats), 3)], resident._used
        assert on_device(resident, spans) == [span.tables[0].tolist() for span in spans]
        restarts += resident._used < used
    assert restarts > 10


def test_a_page_that_is_refused_leaves_no_table_half_sent():
    resident, sound = ResidentTables(Processor(1), 500, 9), span_of(array("i", [1, 2]), 0)
    for _ in range(2):
        with pytest.raises(ValueError, match="a page of the step lies outside"):
            resident.place([sound, span_of(array("i", [9]), 1)])
    assert on_device(resident, [sound]) == [[1, 2]]


def test_a_decode_uploads_as_much_at_any_context(tiny, monkeypatch):
    uploads, upload = [], Processor.upload

    def counted(self, *arrays):
        uploads.append(sum(each.nbytes for each in arrays))
        return upload(self, *arrays)

    def decodes(context):
        engine, sampler = OnTensors(tiny, "torch"), Sampler(repetition_penalty=1.2)
        execute, sizes = engine.runner.execute, []

        def measured(step):
            uploads.clear()
            results = execute(step)
            sizes.append(sum(uploads))
            return results

        engine.runner.execute = measured
        engine.run([Request(token_ids(context), sampler, 12)])
        return sizes[2:]  # the prompt was cut into passes, so the first decode sends its table

    monkeypatch.setattr(Processor, "upload", counted)
    sizes = decodes(40)
    assert sizes == decodes(400) and len(set(sizes)) == 2  # with a new page, and without


def test_tables_that_do_not_fit_travel_with_their_pass(tiny, monkeypatch):
    request = Request(token_ids(30), Sampler(seed=1, temperature=1, presence_penalty=-2), 12)
    wanted = OnTensors(tiny, "torch").run([request])
    monkeypatch.setattr(passes, "GRAPH_PAGES", 3)
    engine = OnTensors(tiny, "torch")
    assert engine.run([request]) == wanted and not engine.backend.passes._tables.pages.any()
