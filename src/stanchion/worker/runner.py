"""Loads one rank's share of a model onto a back end, and executes steps on it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from stanchion.ops import host
from stanchion.ops.backend import Backend
from stanchion.ops.registry import make_backend
from stanchion.types.config import CacheShape, Device, WorkerConfig
from stanchion.types.step import Drawn, Span, Step
from stanchion.worker.loading import open_model
from stanchion.worker.peers import Peers, peers_of
from stanchion.worker.sharding import shard_of
from stanchion.worker.stages import Stage


class Runner:
    """Every rank is given every step. Those of the last stage draw, and all draw alike."""

    def __init__(self, config: WorkerConfig, peers: Peers | None = None) -> None:
        self._rank = rank = config.rank
        threads = config.threads or max(1, host.available_cores() // rank.host_ranks)
        self._peers = peers or peers_of(rank, threads)
        model, self._source = open_model(Path(config.folder), config.quantization)
        self._stage = Stage(model, rank, self._peers)
        self._backend: Backend = make_backend(
            shard_of(self._stage, rank, self._peers), replace(config, threads=threads)
        )

    @property
    def progress(self) -> int:
        return self._backend.progress

    def load(self) -> Device:
        backend = self._backend
        device = backend.load(self._source)
        self._peers.meet(backend.device, backend.max_rows, self._stage.hidden_size)
        kind, spare = backend.device.partition(":")[0], device.cache_bytes
        if kind == "cpu":
            # Measured again, because the other ranks on this host have loaded too by now.
            spare = min(spare, int(host.CACHE_SHARE * host.available_memory()))
            spare //= self._rank.host_ranks
        return replace(device, kind=kind, cache_bytes=spare, rank_bytes=(device.weight_bytes,))

    def allocate(self, cache: CacheShape) -> None:
        self._page_size = cache.page_size
        self._backend.allocate(cache)

    def execute(self, step: Step) -> list[Drawn]:
        """Runs a step of any size in bounded memory. Cutting it up changes no bit."""
        return list(self.queue(step))

    def queue(self, step: Step) -> Iterator[Drawn]:
        """As `execute`, but a device may still be at work until the results are read."""
        step.validate(self._page_size)
        while True:
            limits = self._backend.max_rows, self._backend.max_draws
            try:
                return self._queue_passes(step)
            except MemoryError:
                # Ranks must all cut a step alike, so one cannot go on with smaller passes.
                has_shrunk = (self._backend.max_rows, self._backend.max_draws) != limits
                if self._rank.grid.ranks > 1 or not has_shrunk:
                    raise

    def _queue_passes(self, step: Step) -> Iterator[Drawn]:
        draws, results = iter(step.draws), list[Iterable[Drawn]]()
        for spans in cut_into_passes(step.spans, self._backend.max_rows):
            with self._stage.passing(sum(len(span.tokens) for span in spans)):
                self._backend.forward(spans)
            scored = _scored_rows(spans) if self._stage.is_last else []
            for first in range(0, len(scored), self._backend.max_draws):
                rows = scored[first : first + self._backend.max_draws]
                results.append(self._backend.draw(rows, list(itertools.islice(draws, len(rows)))))
        return itertools.chain.from_iterable(results)


def cut_into_passes(spans: list[Span], max_rows: int) -> Iterator[list[Span]]:
    batch: list[Span] = []
    room = max_rows
    for span in spans:
        taken = 0
        while taken < len(span.tokens):
            count = min(room, len(span.tokens) - taken)
            batch.append(span if count == len(span.tokens) else _piece(span, taken, count))
            taken += count
            room -= count
            if room == 0:
                yield batch
                batch, room = [], max_rows
    if batch:
        yield batch


def _piece(span: Span, first: int, count: int) -> Span:
    after = len(span.tokens) - first - count
    scored = min(count, max(0, span.scored - after))
    return Span(span.start + first, span.tokens[first : first + count], span.pages, scored)


def _scored_rows(spans: list[Span]) -> list[int]:
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        rows += range(end - span.scored, end)
    return rows
