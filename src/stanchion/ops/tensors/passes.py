"""Runs a model's passes on a device: from a graph where one fits, and else launch by launch."""

import bisect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stanchion.ops.protocol import Model, hidden_states
from stanchion.ops.tensors.accelerator import Accelerator
from stanchion.ops.tensors.batch import Batch, Layout, check_range
from stanchion.ops.tensors.kernels import AttentionLayer, Kernels
from stanchion.ops.tensors.ops import TensorOps
from stanchion.ops.tensors.sampling import draw_tokens, read_results
from stanchion.ops.tensors.weights import Weights
from stanchion.types.config import CacheShape
from stanchion.types.step import Draw, Drawn, Span

GRAPH_PAGES = 1 << 22  # that a graph's batch can list; a pass with more runs without one
# The host stays only this far ahead, so that its progress is a sign of the device's.
PASSES_AHEAD = 3


@dataclass(frozen=True, slots=True)
class Graph:
    layout: Layout
    batch: Batch
    replay: Callable[[], None]


class Passes:
    def __init__(
        self,
        model: Model,
        accelerator: Accelerator,
        kernels: Kernels,
        weights: Weights,
        layers: Sequence[AttentionLayer],
        cache: CacheShape,
        on_progress: Callable[[], None],
    ) -> None:
        self._model, self._accelerator, self._kernels = model, accelerator, kernels
        self._ops = partial(TensorOps, kernels, weights, layers, on_progress=on_progress)
        tilings = list(dict.fromkeys(layer.tiling for layer in layers))
        self._layout = partial(Layout, tilings=tilings, cache=cache)
        self._zeros = partial(torch.zeros, device=accelerator.device)
        # For each slot of the cache, the token that was last drawn from its row.
        self._sampled = self._zeros(cache.pages * cache.page_size, dtype=torch.int32)
        # Every pass ends in these, so that a graph has no output of its own.
        self._tokens = self._zeros(accelerator.max_rows, dtype=torch.int32)
        self.hidden = self._zeros((accelerator.max_rows, model.hidden_size), dtype=torch.float32)
        self._graphs: list[Graph] = []  # smallest first
        self._queued: deque[Callable[[], None]] = deque()

    def capture(self, sizes: Sequence[int]) -> None:
        """A graph for each of these row counts, which ascend. It serves any mix of spans."""
        length = self._layout(sizes[-1]).pages_start + GRAPH_PAGES
        self._graph_memory = self._zeros(length, dtype=torch.int32)
        for size in reversed(sizes):  # the smaller ones then fit in the memory of the first
            layout = self._layout(size)
            padding = layout.pack([], self._model.vocab_size).integers
            self._accelerator.overwrite(self._graph_memory[: len(padding)], padding)
            batch = layout.view(self._graph_memory, {})
            replay = self._accelerator.capture(partial(self._run, batch))
            self._graphs.insert(0, Graph(layout, batch, replay))

    def forward(self, spans: list[Span]) -> None:
        self._rows = sum(len(span.tokens) for span in spans)
        fit = bisect.bisect_left(self._graphs, self._rows, key=lambda graph: graph.layout.rows)
        has_graph = fit < len(self._graphs) and sum(len(s.pages) for s in spans) <= GRAPH_PAGES
        layout = self._graphs[fit].layout if has_graph else self._layout(self._rows)
        integers, listed = layout.pack(spans, self._model.vocab_size)
        if len(self._queued) == PASSES_AHEAD:
            self._queued.popleft()()
        if has_graph:
            self._batch = self._graphs[fit].batch
            self._accelerator.overwrite(self._graph_memory[: len(integers)], integers)
            self._graphs[fit].replay()
        else:
            self._batch = layout.view(self._accelerator.upload(integers)[0], listed)
            self._run(self._batch)
        self._queued.append(self._accelerator.mark())

    def _run(self, batch: Batch) -> None:
        given, rows = batch.tokens, len(batch.tokens)
        awaited = self._sampled.index_select(0, (-1 - given).clamp(min=0))
        tokens = torch.where(given < 0, awaited, given, out=self._tokens[:rows])
        self.hidden[:rows] = hidden_states(self._model, self._ops(batch, tokens))

    def logits(self, rows: Tensor) -> Tensor:
        """Of these rows of the last pass."""
        return self._model.logits(self._ops(self._batch, self._tokens[rows]), self.hidden[rows])

    def draw(self, rows: list[int], draws: list[Draw]) -> Callable[[], Iterator[Drawn]]:
        """Queues the work, and returns a function that waits for the results."""
        check_range("row to draw from", np.array(rows), self._rows)
        (chosen,) = self._accelerator.upload(np.array(rows, np.int64))
        logits, inputs = self.logits(chosen), self._tokens[chosen]
        tokens, table = draw_tokens(self._kernels, self._accelerator, logits, inputs, draws)
        # A row with no token has ended its request, and whatever follows from it is discarded.
        self._sampled.index_copy_(0, self._batch.slots[chosen].long(), tokens.clamp(min=0))
        download = self._accelerator.download(table)
        return lambda: read_results(download(), draws)
