"""Runs a vision tower beside the first stage, and keeps each slot's rows in host memory."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stanchion.backends.protocol import Backend
from stanchion.backends.registry import make_backend
from stanchion.checkpoint.source import Floats, WeightSource
from stanchion.models.towers.tower import CHANNELS, COLUMN, ROW, Size, Tower
from stanchion.ops import Program, Trace, costs
from stanchion.types.cache import CacheShape
from stanchion.types.pictures import Picture
from stanchion.types.step import AXES, Span
from stanchion.types.worker import Device, WorkerConfig


class TowerSection:
    """The encoder or the merger, on a back end of its own. It holds one picture at a time."""

    def __init__(self, trace: Trace, rows: int, is_joined: bool, config: WorkerConfig) -> None:
        self._rows, self._is_joined = rows, is_joined
        program = Program(trace, None, 1, rows, rows if is_joined else 0)
        self.backend: Backend = make_backend(program, config)
        cache_type = self.backend.cache_type
        groups = costs.cache_groups(trace.calls, trace.calls, config.block_size, cache_type)
        self._cache = CacheShape(groups, tuple(group.pages_for(rows) for group in groups), rows)

    def load(self, source: WeightSource) -> Device:
        """Its `cache_bytes` are what it leaves to others."""
        device, cache = self.backend.load(source), self._cache
        self.backend.allocate(cache)
        own = sum(group.page_bytes * n for group, n in zip(cache.groups, cache.pages, strict=True))
        return replace(device, cache_bytes=device.cache_bytes - own)

    def run(self, given: Floats, coordinates: bytes = b"") -> Floats:
        outputs, most = [], len(given) if self._is_joined else self.backend.max_rows
        for first in range(0, len(given), most):
            rows = given[first : first + most]
            tables = [array("i", range(group.pages_for(len(rows)))) for group in self._cache.groups]
            joined = [(0, len(rows))] if self._is_joined else []
            self.backend.forward([Span(0, [0] * len(rows), tables, 0, joined, coordinates)], rows)
            outputs.append(self.backend.streams(list(range(len(rows)))))
        return np.concatenate(outputs)


class Pictures:
    """Every rank of the first stage runs the whole tower, so none waits for another."""

    def __init__(self, tower: Tower, config: WorkerConfig) -> None:
        self._tower = tower
        config = replace(config, kv_cache_dtype="auto", graph_sizes=(), adapter_slots=0)
        patches = tower.max_tokens * tower.merge**2
        self._encoder = TowerSection(tower.encoder, patches, True, config)
        self._merger = TowerSection(tower.merger, tower.max_tokens, False, config)
        self._slots: dict[int, tuple[bytes, Floats]] = {}

    @property
    def progress(self) -> int:
        return self._encoder.backend.progress + self._merger.backend.progress

    def load(self, source: WeightSource, text: Device) -> Device:
        """Adds the tower to the text model's report."""
        tower = self._tower
        self._positions = source.vector(tower.positions).reshape(tower.positions.shape)
        devices = [section.load(source) for section in (self._merger, self._encoder)]
        weights = sum(device.weight_bytes for device in devices)
        spare = min(text.cache_bytes - weights, *(device.cache_bytes for device in devices))
        return replace(text, weight_bytes=text.weight_bytes + weights, cache_bytes=max(0, spare))

    def move(self, pictures: Mapping[int, Picture | None]) -> None:
        for slot, picture in pictures.items():
            held = self._slots.pop(slot, None)
            if picture and held and held[0] == picture.digest:
                self._slots[slot] = held
            elif picture:
                self._slots[slot] = picture.digest, self._encode(picture)

    def fill(self, spans: list[Span]) -> tuple[list[Span], Floats | None]:
        """A pass's spans as the text model takes them, and its `Given` rows."""
        if not any(span.inserts for span in spans):
            return spans, None
        width = self._tower.merger.output.width
        given = np.zeros((sum(len(span.tokens) for span in spans), 1 + width), np.float32)
        filled, first_row = [], 0
        for span in spans:
            tokens, own = list(span.tokens), given[first_row:]
            for position, slot in span.inserts:
                rows = self._slots[slot][1][max(0, span.start - position) :]
                rows = rows[: max(0, span.end - max(span.start, position))]
                start = max(0, position - span.start)
                tokens[start : start + len(rows)] = [self._tower.stand_in] * len(rows)
                own[start : start + len(rows), 0] = -1
                own[start : start + len(rows), 1:] = rows
            filled.append(replace(span, tokens=tokens))
            first_row += len(tokens)
        return filled, given

    def _encode(self, picture: Picture) -> Floats:
        tower, size, merge = self._tower, self._tower.patch_size, self._tower.merge
        columns, rows = tower.grid(Size(picture.width, picture.height))
        image = np.frombuffer(picture.pixels, np.uint8).reshape(picture.height, picture.width, -1)
        image = image[: rows * merge * size, : columns * merge * size]
        patches = image.reshape(rows, merge, size, columns, merge, size, CHANNELS)
        patches = patches.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, size * size, CHANNELS)
        factors, offsets = np.array(tower.normalisation, np.float32)
        pixels = (patches * factors + offsets).reshape(len(patches), -1)

        row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        coordinates = np.zeros((len(patches), AXES), np.int32)
        coordinates[:, ROW], coordinates[:, COLUMN] = row * merge + down, column * merge + across
        positions = _embed(self._positions, coordinates[:, ROW], coordinates[:, COLUMN])
        encoded = self._encoder.run(np.hstack([pixels, positions]), coordinates.tobytes())
        return self._merger.run(encoded.reshape(picture.tokens, -1))


def _embed(table: Floats, rows: NDArray[np.int32], columns: NDArray[np.int32]) -> Floats:
    """Each patch's position, from either kind of table that `Tower.positions` describes."""
    if table.ndim == 3:
        summed: Floats = table[0, columns] + table[1, rows]
        return summed
    side = math.isqrt(len(table))
    square = _stretch(table.reshape(side, side, -1), rows.max() + 1)
    return _stretch(square.swapaxes(0, 1), columns.max() + 1)[columns, rows]


def _stretch(cells: Floats, count: int) -> Floats:
    """Linearly along the first axis, with the ends staying at the ends."""
    places = np.linspace(0, len(cells) - 1, count)
    below = places.astype(int)
    above, share = np.minimum(below + 1, len(cells) - 1), (places - below).astype(np.float32)
    stretched: Floats = cells[below] + (cells[above] - cells[below]) * share[:, None, None]
    return stretched
