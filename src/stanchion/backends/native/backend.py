"""The `native` back end: each forward pass is one call into C++."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stanchion.backends import host
from stanchion.backends.native.adapters import Adapters
from stanchion.backends.native.kernels import chosen_instruction_set, load_kernels, thread_pool
from stanchion.backends.native.pages import Pages
from stanchion.backends.native.recorder import Recorder
from stanchion.backends.native.touching import Toucher
from stanchion.backends.native.weights import Weights
from stanchion.backends.protocol import NONE_LENT, Matrix
from stanchion.checkpoint.source import Delta, Floats, WeightSource
from stanchion.ops import Linear, Program, Router, costs
from stanchion.types.cache import CacheShape
from stanchion.types.moves import NO_SLOT
from stanchion.types.step import Draw, Drawn, Span, count_rows
from stanchion.types.worker import Device, WorkerConfig

# The default step is sized to take about this long on a context of this many tokens.
STEP_SECONDS = 0.25
STEP_CONTEXT = 4096
SHORTEST_STEP = 32
SHORT_SECONDS = 0.03  # beside a longer step, the engine's turn between two does not show
PASS_ROWS = 256  # past this, activations outgrow the processor's cache and nothing is gained
ROWS_PER_EXPERT = 16
FLOPS_PER_LANE = {"float32": 8e9, "int16": 16e9}  # sustained by one core
BYTES_PER_CORE = 12e9  # read from memory each second


class NativeBackend:
    device = "cpu"
    max_draws = 64

    def __init__(self, program: Program, config: WorkerConfig) -> None:
        self._program, self.cache_type = program, config.kv_cache_dtype
        self.max_rows = max(PASS_ROWS, program.longest_joined)
        self._dtype, self._products = config.dtype, config.product_dtype
        self._slots: list[int] = []  # of each row of the last pass, if any had an adapter
        self._rounding = config.dtype != "float32", config.product_dtype == "int16"
        self._threads = config.threads or host.available_cores()
        self._kernels = load_kernels()
        self._pool = thread_pool(self._kernels, self._threads)

    @property
    def progress(self) -> int:
        return int(self._pool.progress)

    def load(self, source: WeightSource, lent: Mapping[Linear, Any] = NONE_LENT) -> Device:
        calls = self._program.calls
        self._weights = Weights(self._kernels, self._pool, calls, source, *self._rounding, lent)
        self._adapters = Adapters(self._kernels, self._weights.linears, self._dtype)
        core_flops = self._kernels.LANES * FLOPS_PER_LANE[self._products]
        token_flops = costs.flops(self._program.body.calls, STEP_CONTEXT)
        rows_a_second = self._threads * core_flops / max(1, token_flops)
        step_tokens = min(2048, int(STEP_SECONDS * rows_a_second) // 16 * 16)
        can_be_short = self._weights.bytes < SHORT_SECONDS * self._threads * BYTES_PER_CORE
        return Device(
            backend="native",
            description=f"{self._threads} threads, {chosen_instruction_set()}",
            weight_bytes=self._weights.bytes,
            cache_bytes=int(host.CACHE_SHARE * host.available_memory()),
            step_tokens=max(self._shortest_step(), step_tokens),
            short_rows=int(SHORT_SECONDS * rows_a_second) if can_be_short else 0,
            balance_rows=round(core_flops / BYTES_PER_CORE),
        )

    def matrix(self, linear: Linear) -> Matrix:
        matrix: Matrix = self._weights.linears[linear]
        return matrix

    def _shortest_step(self) -> int:
        """A prompt's step reads every expert, so each must meet enough rows to repay that."""
        routers = (call.op for call in self._program.calls if isinstance(call.op, Router))
        rows = max((ROWS_PER_EXPERT * op.experts // op.chosen for op in routers), default=0)
        return max(SHORTEST_STEP, min(PASS_ROWS, rows))

    def allocate(self, cache: CacheShape) -> None:
        self._pages = pages = Pages(self._kernels, cache, self.cache_type, self._dtype)
        recorder = partial(Recorder, self._kernels, self._pool, self._weights, pages)
        body, head = recorder(self.max_rows), recorder(self.max_draws)
        self._hidden = self._program.body.run(body.record, None).array
        if self._program.head is not None:
            head_input = head.buffer(self._program.head.input.width)
            self._head_input = head_input.array
            self._head_output = self._program.head.run(head.record, head_input).array
        self._body, self._head = body, head
        self._toucher = Toucher(pages, cache)
        self.cache_memory = pages.memory

    def forward(self, spans: list[Span], given: Floats | None = None) -> None:
        self._slots = []
        if any(span.adapter != NO_SLOT for span in spans):
            self._slots = [span.adapter for span in spans for _ in span.tokens]
        with self._toucher.paused_for(spans):
            self._body.run(spans, count_rows(spans), self._slots, given)

    def draw(self, rows: list[int], draws: list[Draw]) -> list[Drawn]:
        logits, draws = self._run_head(rows), [draw.with_whole_history() for draw in draws]
        return [Drawn(*each) for each in self._kernels.draw_tokens(self._pool, logits, draws)]

    def emit(self, rows: list[int]) -> Floats:
        return self._run_head(rows).copy()

    def streams(self, rows: list[int]) -> Floats:
        return self._hidden.take(rows, axis=0)

    def blank_rows(self, count: int, width: int) -> Floats:
        return np.zeros((count, width), np.float32)

    def copy_streams(self, rows: list[int], out: Floats) -> None:
        out[:] = self.streams(rows)[:, : out.shape[1]]

    def load_adapter(self, slot: int, deltas: Mapping[Linear, Sequence[Delta]]) -> None:
        self._adapters.load(slot, deltas)

    def read_pages(self, group: int, pages: Sequence[int]) -> list[bytes]:
        return [self._pages.read(group, page) for page in pages]

    def write_pages(self, group: int, pages: Sequence[int], contents: Sequence[bytes]) -> None:
        for page, content in zip(pages, contents, strict=True):
            self._pages.write(group, page, content)

    def _run_head(self, rows: list[int]) -> Floats:
        self._hidden.take(rows, axis=0, out=self._head_input[: len(rows)])
        self._head.run([], len(rows), self._slots and [self._slots[row] for row in rows])
        return self._head_output[: len(rows)]
