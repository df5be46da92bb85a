"""Loads one rank's share of a model onto a back end, and executes steps on it."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

import numpy as np

from stanchion.backends import host
from stanchion.backends.protocol import Backend
from stanchion.backends.registry import make_backend
from stanchion.checkpoint.deltas import AdapterDeltas
from stanchion.checkpoint.drafts import open_draft
from stanchion.checkpoint.identity import open_model
from stanchion.checkpoint.source import Floats
from stanchion.models.config import ModelConfig
from stanchion.models.towers import build_tower
from stanchion.ops import costs
from stanchion.parallel.cores import settle_on_cores
from stanchion.parallel.drafts import DraftShare
from stanchion.parallel.peers import Alone, Peers
from stanchion.parallel.program import inbox_width, rank_program
from stanchion.types.cache import CacheShape
from stanchion.types.moves import Moves
from stanchion.types.step import NOT_FINITE, Draw, Drawn, LateMasks, Span, Step, count_rows
from stanchion.types.transfer import Receipt, Transfer
from stanchion.types.worker import Device, Rank, WorkerConfig
from stanchion.worker.backlog import Backlog
from stanchion.worker.endings import Endings
from stanchion.worker.offload import PageStores
from stanchion.worker.passes import cut_into_passes, scored_rows, with_spare_pages
from stanchion.worker.pictures import Pictures
from stanchion.worker.proposers import JointPages, Proposer, make_proposer

AwaitMasks = Callable[[], LateMasks]


def no_masks() -> LateMasks:
    return LateMasks([])


class Runner:
    """Every rank is given every step. Those of the last stage draw, and all draw alike."""

    def __init__(self, config: WorkerConfig, peers: Peers | None = None) -> None:
        self._config = config
        self._rank = rank = config.rank
        self._stores: PageStores | None = None
        threads = config.threads or max(1, host.available_cores() // rank.host_ranks)
        self._peers = peers or _peers_of(rank, threads)
        model, self._source = open_model(config.model, config.quantization)
        self._proposer: Proposer | None = None
        cache_groups = functools.partial(costs.cache_groups, model.trace.calls)
        if config.draft:
            draft, weights = open_draft(config.draft, config.model, model)
            share = DraftShare(model, draft, config.draft.choice.tensor_size, rank, self._peers)
            self._proposer = make_proposer(share, weights, replace(config, threads=threads))
            model, cache_groups = share.target, functools.partial(share.cache_groups)
        self._backlog = Backlog()
        self._emits = model.emits
        self._adapters: dict[int, bytes] = {}  # the digest of what each slot holds
        self._deltas_read = 0
        self._program = program = rank_program(model, rank, self._peers)
        self._backend: Backend = make_backend(program, replace(config, threads=threads))
        tower = build_tower(ModelConfig(config.model.config)) if rank.is_first_stage else None
        self._pictures = Pictures(tower, replace(config, threads=threads)) if tower else None
        self._groups = cache_groups(program.calls, config.block_size, self._backend.cache_type)

    @property
    def progress(self) -> int:
        parts = self._backend, self._stores, self._pictures, self._proposer
        return self._deltas_read + sum(part.progress for part in parts if part)

    def _count_delta(self) -> None:
        self._deltas_read += 1

    def load(self) -> Device:
        backend = self._backend
        widths = inbox_width(self._program, self._rank), self._program.body.output.width
        self._peers.meet(backend.device, backend.max_rows, *widths)
        device = backend.load(self._source)
        if self._pictures:
            device = self._pictures.load(self._source, device)
        if self._proposer:
            device = self._proposer.load(device, backend, self._program.calls, self._source)
        kind, spare = backend.device.partition(":")[0], device.cache_bytes
        if kind == "cpu":
            # Measured again, once the other ranks on this host have loaded too.
            self._peers.wait_for_all()
            stores, rank = self._config.stores, self._rank
            offloaded = stores.memory_of(rank.host_ranks, rank.grid.ranks) if stores else 0
            spare = min(spare, int(host.CACHE_SHARE * max(0, host.available_memory() - offloaded)))
            spare //= self._rank.host_ranks
        self._device = replace(
            device,
            kind=kind,
            cache_bytes=spare,
            rank_bytes=(device.weight_bytes,),
            cache_groups=self._groups,
            longest_joined=self._program.longest_joined,
        )
        return self._device

    def allocate(self, cache: CacheShape) -> None:
        self._cache = cache
        draft = self._config.draft
        is_apart = draft is not None and draft.choice.tensor_size < self._rank.grid.tensor_size
        self._endings = Endings(cache.groups, self._peers.of_last_shard if is_apart else None)
        self._backend.allocate(with_spare_pages(cache))
        if self._proposer:
            self._proposer.allocate(cache)
        if self._config.stores:
            pages = JointPages(self._backend, self._proposer) if self._proposer else self._backend
            self._stores = PageStores(pages, self._config, self._device)

    def transfer(self, transfer: Transfer) -> Receipt:
        assert self._stores is not None
        self._backlog.finish()  # a resting draft's part of the pages
        return self._stores.transfer(transfer)

    def execute(self, step: Step, await_masks: AwaitMasks = no_masks) -> list[Drawn]:
        """Runs a step of any size in bounded memory. Cutting it up changes no bit."""
        return list(self.queue(step, await_masks))

    def queue(self, step: Step, await_masks: AwaitMasks = no_masks) -> Iterator[Drawn]:
        """As `execute`, but a device may still be at work until the results are read.

        If a draw awaits its mask, `await_masks` is called once, with that draw's pass queued.
        """
        step.validate(self._cache.groups)
        self._move(step.moves)
        if any(map(attrgetter("leeway"), step.spans)):
            self._backlog.finish()
            step = self._endings.resolve(step)
        masked = functools.cache(lambda: await_masks().given_to(step.draws))
        while True:
            limits = self._backend.max_rows, self._backend.max_draws
            try:
                return self._queue_passes(step, masked)
            except MemoryError:
                # Ranks must all cut a step alike, so one cannot go on with smaller passes.
                has_shrunk = (self._backend.max_rows, self._backend.max_draws) != limits
                if self._rank.grid.ranks > 1 or not has_shrunk:
                    raise

    def _move(self, moves: Moves) -> None:
        for slot, adapter in moves.adapters.items():
            if self._adapters.pop(slot, None) != adapter.digest:
                deltas = AdapterDeltas(adapter, self._program.calls, self._count_delta)
                self._backend.load_adapter(slot, deltas)
            self._adapters[slot] = adapter.digest
        if self._pictures:
            self._pictures.move(moves.pictures)

    def _queue_passes(self, step: Step, masked: Callable[[], list[Draw]]) -> Iterator[Drawn]:
        taken, draws, results = slice(0, 0), step.draws, list[Iterable[Drawn]]()
        for spans in cut_into_passes(step.spans, self._cache, self._backend.max_rows):
            self._forward(spans)
            scored = scored_rows(spans) if self._rank.is_last_stage else []
            taken, most = slice(taken.stop, taken.stop + len(scored)), self._backend.max_draws
            if any(map(attrgetter("awaits_mask"), draws[taken])):
                draws = masked()
            own = draws[taken]
            batches = (slice(first, first + most) for first in range(0, len(scored), most))
            drawn: Iterable[Drawn] = itertools.chain(
                *[self._answer(scored[b], own[b]) for b in batches]
            )
            results.append(self._with_guesses(spans, own, drawn))
        whole = itertools.chain.from_iterable(results)
        if self._rank.is_last_stage and self._next_may_be_relative(draws):
            # `whole` reads the backlog's earlier jobs, which have run by the time this one does.
            return self._backlog.add(lambda: self._endings.note(step.spans, draws, whole))
        return whole

    def _next_may_be_relative(self, draws: list[Draw]) -> bool:
        return not self._device.is_asynchronous or bool(self._config.draft) or _looks_up(draws)

    def _with_guesses(
        self, spans: list[Span], draws: list[Draw], drawn: Iterable[Drawn]
    ) -> Iterable[Drawn]:
        if not self._proposer:
            return drawn
        follow = functools.partial(self._proposer.follow, self._backend, spans, draws, drawn)
        if self._proposer.rests_through(spans):
            return self._backlog.add(follow)
        self._backlog.finish()
        return follow()

    def _answer(self, rows: list[int], draws: list[Draw]) -> Iterable[Drawn]:
        if self._emits:
            return list(map(_emitted, self._backend.emit(rows)))
        return self._backend.draw(rows, draws)

    def _forward(self, spans: list[Span]) -> None:
        if not self._rank.is_first_stage:
            self._peers.receive(count_rows(spans))
        spans, given = self._pictures.fill(spans) if self._pictures else (spans, None)
        self._backend.forward(spans, given)
        if not self._rank.is_last_stage:
            self._peers.send(count_rows(spans))


def _looks_up(draws: list[Draw]) -> bool:
    return any(draw.context.lookup for draw in draws if draw.context)


def _emitted(vector: Floats) -> Drawn:
    return Drawn(0 if np.isfinite(vector).all() else NOT_FINITE, 0.0, 0, [], [], vector.tobytes())


def _peers_of(rank: Rank, threads: int) -> Peers:
    if rank.grid.ranks == 1:
        if rank.host_ranks > 1:  # other replicas
            settle_on_cores(rank, threads)
        return Alone()
    from stanchion.parallel.collectives import (
        Collectives,  # PyTorch is slow to import, and optional
    )

    return Collectives(rank, threads)
