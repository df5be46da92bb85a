"""Runs a model's passes on a device: from a graph where one fits, and else launch by launch."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion.backends.device.accelerator import Accelerator
from stanchion.backends.device.adapters import Adapters
from stanchion.backends.device.batch import Batch, BatchPacker, Bounds, Resident, check_range
from stanchion.backends.device.binding import Binder
from stanchion.backends.device.kernels import Kernels
from stanchion.backends.device.layers import Layers
from stanchion.backends.device.penalties import Histories
from stanchion.backends.device.sampling import draw_tokens, read_results
from stanchion.backends.device.tables import ResidentTables
from stanchion.backends.device.weights import Weights
from stanchion.checkpoint.source import Floats
from stanchion.ops import Given, Program
from stanchion.types.cache import CacheShape
from stanchion.types.step import Draw, Drawn, Span, count_rows

# That a graph's batch can list, and as many that stay on the device. A pass with more has no graph.
GRAPH_PAGES = 1 << 22
# Where graphs hold decodes up to some length: the least such length, and the most rows * length.
# Past that, attention takes longer than the launches do.
GRAPH_LENGTH, GRAPH_KEYS = 512, 1 << 18
# The host stays only this far ahead, so that its progress is a sign of the device's.
PASSES_AHEAD = 3


@dataclass(frozen=True, slots=True)
class Graph:
    packer: BatchPacker
    length: int  # of the longest sequence that it holds
    batch: Batch
    replay: Callable[[], None]


def pass_rows(program: Program, accelerator: Accelerator) -> int:
    return max(accelerator.max_rows, program.longest_joined)


class Passes:
    def __init__(
        self,
        program: Program,
        accelerator: Accelerator,
        kernels: Kernels,
        weights: Weights,
        adapters: Adapters,
        cache: CacheShape,
        cache_type: torch.dtype,
        on_progress: Callable[[], None],
    ) -> None:
        self.program, self.cache, self.adapters = program, cache, adapters
        self._accelerator, self._kernels = accelerator, kernels
        self.layers = Layers(cache, cache_type, weights, kernels.tile_limits)
        binder = Binder(kernels, weights, self.layers, adapters, on_progress)
        self._body = binder.bind(program.body)
        self._head = binder.bind(program.head) if program.head else None
        self._packer = partial(BatchPacker, tilings=list(self.layers.tilings), cache=cache)
        self._bounds = Bounds(program.vocab_size, adapters.slots, self.layers.coordinate_bound)
        self._zeros = partial(torch.zeros, device=accelerator.device)
        # For each slot of the first group, and then NO_SLOT: the token last drawn from its row.
        slots = cache.pages[0] * cache.groups[0].page_size if cache.groups else 0
        self._sampled = self._zeros(slots + 1, dtype=torch.int32)
        self._histories = Histories(accelerator)
        self._tables = None
        if slots and cache.groups[0].reach is None:
            self._tables = ResidentTables(accelerator, GRAPH_PAGES, cache.pages[0])
        # Every pass ends in these, so that a graph has no output of its own.
        rows = pass_rows(program, accelerator)
        self._tokens = self._zeros(rows, dtype=torch.int32)
        self._row_numbers = torch.arange(rows, device=accelerator.device)
        floats = partial(torch.empty, dtype=torch.float32, device=accelerator.device)
        self.hidden = floats((rows, program.body.output.width))
        width = next((call.op.width for call in program.calls if isinstance(call.op, Given)), None)
        self.given = None if width is None else floats((rows, width))
        self._graphs: list[Graph] = []  # smallest first
        self._queued: deque[Callable[[], None]] = deque()

    def capture(self, sizes: Sequence[int]) -> None:
        """Graphs for each of these row counts, which ascend."""
        room = self._packer(sizes[-1]).pages_start + GRAPH_PAGES
        self._graph_memory = self._zeros(room, dtype=torch.int32)
        for rows in reversed(sizes):  # the smaller ones then fit in the memory of the first
            packer = self._packer(rows)
            for length, spans in reversed(list(self._largest_passes(rows))):
                resident = self._tables.place(spans) if self._tables else None
                packed = packer.pack(spans, self._bounds, resident)
                self._load_graph(packed.integers)
                batch = packer.view(self._graph_memory, packed, self._pages(resident))
                replay = self._accelerator.capture(partial(self._run, batch))
                self._graphs.insert(0, Graph(packer, length, batch, replay))

    def _largest_passes(self, rows: int) -> Iterator[tuple[int, list[Span]]]:
        """For each graph of this size: its length, and the spans to capture it with."""
        longest = self.cache.max_length
        if not self._kernels.reads_tiles_on_host:
            yield longest, []
            return
        for length in sorted(
            {min(longest, GRAPH_LENGTH << n) for n in range(longest.bit_length())}
        ):
            if rows * length <= GRAPH_KEYS:
                # Nobody holds the first page yet.
                tables = [[0] * group.pages_for(length) for group in self.cache.groups]
                yield length, [Span(length - 1, [0], tables, 0)] * rows

    def forward(self, spans: list[Span], given: Floats | Tensor | None = None) -> None:
        self._rows = count_rows(spans)
        graph, padded = self._fit(spans)
        resident = self._tables.place(padded) if self._tables else None
        if self._tables and not resident:
            graph, padded = None, spans
        packer = graph.packer if graph else self._packer(self._rows)
        packed = packer.pack(padded, self._bounds, resident)
        if len(self._queued) == PASSES_AHEAD:
            self._queued.popleft()()
        if self.given is not None:
            self._give(self.given, given, packer.rows)
        if graph:
            self._batch = graph.batch
            self._load_graph(packed.integers)
            graph.replay()
        else:
            (memory,) = self._accelerator.upload(packed.integers)
            self._batch = packer.view(memory, packed, self._pages(resident))
            self._run(self._batch)
        self._queued.append(self._accelerator.mark())

    def _pages(self, resident: Resident | None) -> Tensor | None:
        return self._tables.pages if self._tables and resident else None

    def _fit(self, spans: list[Span]) -> tuple[Graph | None, list[Span]]:
        """The smallest graph that holds the spans, and they as it wants them."""
        length = max([span.start + len(span.tokens) for span in spans], default=0)
        fitting = (g for g in self._graphs if g.packer.rows >= self._rows and g.length >= length)
        graph, padded = next(fitting, None), spans
        if graph and self._kernels.reads_tiles_on_host:
            if not 0 < len(spans) == self._rows:
                return None, spans
            padded = spans + spans[-1:] * (graph.packer.rows - len(spans))
        listed = range(bool(self._tables), len(self.cache.groups))
        pages = sum([len(span.tables[index]) for index in listed for span in padded])
        return (graph, padded) if pages <= GRAPH_PAGES else (None, spans)

    def _give(self, memory: Tensor, given: Floats | Tensor | None, padded_rows: int) -> None:
        if given is None or not self._rows:
            memory[:padded_rows] = 0
            return
        if isinstance(given, Tensor):
            memory[: self._rows] = given
        else:
            self._accelerator.overwrite(memory[: self._rows], given)
        # Padding may be copies of the last row, which write to its slot.
        memory[self._rows : padded_rows] = memory[self._rows - 1]

    def _load_graph(self, integers: NDArray[np.int32]) -> None:
        self._accelerator.overwrite(self._graph_memory[: len(integers)], integers)

    def _run(self, batch: Batch) -> None:
        sent, rows = batch.tokens, len(batch.tokens)
        awaited = self._sampled.index_select(0, (-1 - sent).clamp(min=0))
        tokens = torch.where(sent < 0, awaited, sent, out=self._tokens[:rows])
        given = None if self.given is None else self.given[:rows]
        batch = replace(batch, tokens=tokens, given=given)
        self.hidden[:rows] = self._body(self._routed(batch), None)

    def _routed(self, batch: Batch) -> Batch:
        if not self.adapters.slots:
            return batch
        return replace(batch, adapter_routes=batch.adapters[:, None].repeat(1, 2).float())

    def choose(self, rows: list[int]) -> Tensor:
        """These rows of the last pass, as an index on the device."""
        if rows == list(range(self._rows)):  # as in every pass of decodes
            return self._row_numbers[: self._rows]
        chosen = np.array(rows, np.int64)
        check_range("chosen row", chosen, self._rows)
        return self._accelerator.upload(chosen)[0]

    def head(self, rows: Tensor) -> Tensor:
        """Logits or vectors."""
        return self._head_and_inputs(rows)[0]

    def _head_and_inputs(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        assert self._head is not None
        batch = replace(self._batch, tokens=self._tokens, given=self.given).take(rows)
        return self._head(self._routed(batch), self.hidden[rows]), batch.tokens

    def draw(self, rows: list[int], draws: list[Draw]) -> Callable[[], list[Drawn]]:
        """Queues the work, and returns a function that waits for the results."""
        chosen = self.choose(rows)
        logits, inputs = self._head_and_inputs(chosen)
        tokens, table = draw_tokens(
            self._kernels, self._accelerator, logits, inputs, draws, self._histories
        )
        # A row with no token has ended its request, and whatever follows from it is discarded.
        self._sampled[self._batch.tables[0].slots[chosen]] = tokens.clamp(min=0)
        download = self._accelerator.download(table)
        return lambda: read_results(download(), draws)
