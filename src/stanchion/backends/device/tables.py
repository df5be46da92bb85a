"""Block tables that stay on the device, so that a pass sends only the pages that they gained."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.batch import Resident, check_range, end_to_end
from stanchion.backends.device.tiles import places_in_runs
from stanchion.types.step import NO_SEAT, Span

SPARE_PAGES = 64  # that a table may gain, beyond half its length, before it has to move


@dataclass(slots=True)
class Place:
    table: Sequence[int]
    origin: int
    room: int
    sent: int = 0  # pages


class ResidentTables:
    """Those of the first cache group, which must keep every position.

    Places are handed out in order, and all are taken back when none is left. The device works in
    order, so the passes that are queued still read what they were given.
    """

    def __init__(self, accelerator: Accelerator, size: int, cache_pages: int) -> None:
        self._accelerator, self._cache_pages = accelerator, cache_pages
        self.pages = torch.zeros(size, dtype=torch.int32, device=accelerator.device)
        self._on_host = np.zeros(size, np.int32)
        self._places: dict[int, Place] = {}  # by seat
        self._used = 0

    def place(self, spans: list[Span]) -> Resident | None:
        """Brings the spans' tables up to date. None if they do not fit."""
        # If this raises, some of the places are wrong, so they are kept only once it has not.
        known, self._places = self._places, {}
        places = self._find(spans, known)
        if self._used > len(self._on_host):
            self._used, known = 0, {}
            places = self._find(spans, known)
        if self._used > len(self._on_host):
            return None
        if grown := [place for place in places if place.sent < len(place.table)]:
            self._send(grown)
        self._places = known
        return Resident(self._on_host, np.array([place.origin for place in places], np.int64))

    def _find(self, spans: list[Span], known: dict[int, Place]) -> list[Place]:
        places = []
        for span in spans:
            table, place = span.tables[0], known.get(span.seat)
            if place is None or place.table is not table or place.room < len(table):
                place = Place(table, self._used, len(table))
                if span.seat != NO_SEAT:
                    known[span.seat] = place
                    place.room += len(table) // 2 + SPARE_PAGES
                self._used += place.room
            places.append(place)
        return places

    def _send(self, places: list[Place]) -> None:
        pages = end_to_end(place.table[place.sent :] for place in places)
        check_range("page", pages, self._cache_pages)
        firsts, counts = np.array([(p.origin + p.sent, len(p.table) - p.sent) for p in places]).T
        entries = firsts.repeat(counts) + places_in_runs(counts)
        self._on_host[entries] = pages
        index, values = self._accelerator.upload(entries, pages)
        self.pages[index] = values
        for place in places:
            place.sent = len(place.table)
