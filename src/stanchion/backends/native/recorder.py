"""Records a trace once, as a list of kernel calls over fixed buffers.

The list is cut at each exchange, so a model that is not split is one call into C++.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from stanchion import ops
from stanchion.backends.native.memory import Arena
from stanchion.backends.native.pages import Pages
from stanchion.backends.native.weights import Weights
from stanchion.checkpoint.source import Floats
from stanchion.ops.clamp import Clamp
from stanchion.types.step import Span

# A stretch of a pass. It takes the spans, which the head has none of, the number of rows, and
# each row's adapter slot if any row has one.
Stretch = Callable[[list[Span], int, Sequence[int]], None]


@dataclass(eq=False)
class Buffer:
    """Activations. Once the last reference is dropped, later ops reuse the memory."""

    array: Floats


class Recorder:
    def __init__(
        self, kernels: ModuleType, pool: Any, weights: Weights, pages: Pages, max_rows: int
    ) -> None:
        self._new_program = functools.partial(kernels.Program, pool, max_rows)
        self._weights, self._pages, self._max_rows = weights, pages, max_rows
        self._stretches: list[Stretch] = []
        self._open_program: Any = None
        self._activations = Arena()
        self._spare: defaultdict[int, list[Floats]] = defaultdict(list)
        self._given: Floats | None = None

    def buffer(self, width: int) -> Buffer:
        spare = self._spare[width]
        buffer = Buffer(spare.pop() if spare else self._activations.floats(self._max_rows, width))
        weakref.finalize(buffer, spare.append, buffer.array)
        return buffer

    def record(self, op: ops.Op, *inputs: Buffer | None) -> Buffer:
        """For `Trace.run`, which gives the tokens as None."""
        if isinstance(op, ops.Given):  # it is filled before the pass, so it shares no memory
            self._given = self._activations.floats(self._max_rows, op.width)
            return Buffer(self._given)
        arrays = [(given or self.buffer(0)).array for given in inputs]
        out = self.buffer(op.output_width([array.shape[1] for array in arrays]))
        if out.array.size or isinstance(op, ops.Exchange):  # a rank may own nothing of an op
            self._record(op, out.array, *arrays)
        return out

    def run(
        self, spans: list[Span], rows: int, slots: Sequence[int] = (), given: Floats | None = None
    ) -> None:
        if self._given is not None:
            self._given[:rows] = 0 if given is None else given
        for stretch in self._stretches:
            stretch(spans, rows, slots)

    @property
    def _program(self) -> Any:
        """Where the next kernel call goes."""
        if self._open_program is None:
            self._open_program = self._new_program()
            self._stretches.append(self._open_program.run)
        return self._open_program

    @functools.singledispatchmethod
    def _record(self, op: ops.Op, out: Floats, *inputs: Floats) -> None:
        raise NotImplementedError(f"the native back end has no kernel for {type(op).__name__}")

    @_record.register
    def _exchange(self, op: ops.Exchange, out: Floats, x: Floats) -> None:
        self._stretches.append(
            lambda spans, rows, slots: op.transfer(x[:rows] if x.size else None, out[:rows])
        )
        self._open_program = None

    @_record.register
    def _embed(self, op: ops.Embed, out: Floats, tokens: Floats) -> None:
        (part,), held = op.table.parts, self._weights.linears[op.table]
        axis = op.axis if op.by_position else None
        self._program.embed(held, part.rows.start, part.outputs, axis, out)

    @_record.register
    def _pool(self, op: ops.Pool, out: Floats, x: Floats) -> None:
        self._program.pool_rows(x, op.kind == "mean", out)

    @_record.register
    def _norm(self, op: ops.Norm, out: Floats, x: Floats) -> None:
        self._program.norm(x, self._weights.norms[op], out)

    @_record.register
    def _combine(self, op: ops.Combine, out: Floats, x: Floats, y: Floats) -> None:
        self._program.combine(x, y, op.operation == "multiply", out)

    @_record.register
    def _scale(self, op: ops.Scale, out: Floats, x: Floats) -> None:
        weight = self._weights.vectors[op.weight] if op.weight else np.ones(1, np.float32)
        self._program.scale(x, weight * np.float32(op.factor), op.activation, out)

    @_record.register
    def _clamp(self, op: Clamp, out: Floats, x: Floats) -> None:
        low, high = (self._weights.vectors[bound].item() for bound in (op.low, op.high))
        self._program.clamp(x, low, high, out)

    @_record.register
    def _columns(self, op: ops.Columns, out: Floats, x: Floats) -> None:
        runs = []
        for run in op.ranges:
            runs += [(x, run.start, len(run))] if run.step == 1 else [(x, i, 1) for i in run]
        self._program.join(runs, out)

    @_record.register
    def _join(self, op: ops.Join, out: Floats, *parts: Floats) -> None:
        self._program.join([(part, 0, part.shape[1]) for part in parts if part.size], out)

    @_record.register
    def _linear(
        self, op: ops.Linear, out: Floats, x: Floats, residual: Floats | None = None
    ) -> None:
        self._program.linear(x, self._weights.linears[op], op.activation, residual, out)

    @_record.register
    def _attend(self, op: ops.Attention, out: Floats, qkv: Floats) -> None:
        norms = op.query_norm, op.key_norm, op.value_norm
        self._program.attend(
            qkv,
            self._pages.of_keys(op.cache, op.kv_heads, op.head_size, op.head_size),
            self._pages.positions(op.rope, op.scale, op.window, op.dual_chunk),
            op.heads,
            [norm and self._weights.norms[norm] for norm in norms],
            self._vector(op.sinks),
            op.joins,
            out,
        )

    @_record.register
    def _attend_latent(
        self,
        op: ops.LatentAttention,
        out: Floats,
        queries: Floats,
        latent: Floats,
        selection: Floats | None = None,
    ) -> None:
        absorb, emit = map(self._matrices, op.head_linears)
        absorbed, mixed = (self.buffer(op.heads * op.latent_size) for _ in range(2))
        self._program.head_linear(queries, absorb, absorbed.array)
        self._program.attend_latent(
            absorbed.array,
            queries,
            latent,
            self._pages.of_keys(op.cache, 1, latent.shape[1], op.latent_size, values_in_keys=True),
            self._pages.positions(op.rope, op.scale),
            op.heads,
            self._weights.norms[op.latent_norm],
            selection,
            mixed.array,
        )
        self._program.head_linear(mixed.array, emit, out)

    @_record.register
    def _index(
        self, op: ops.Indexer, out: Floats, queries: Floats, key: Floats, weights: Floats
    ) -> None:
        cache = self._pages.of_keys(op.cache, 1, op.head_size, 0)
        positions = self._pages.positions(op.rope, ops.ScoreScale(1))
        norm = self._weights.norms[op.key_norm]
        self._program.index(queries, key, weights, cache, positions, norm, out)

    @_record.register
    def _convolve(self, op: ops.Convolve, out: Floats, x: Floats) -> None:
        taps = self._weights.vectors[op.taps].reshape(op.channels, op.kernel).T.copy()
        cache = self._pages.recurrent(op.cache)
        self._program.convolve(x, cache, op, taps, self._vector(op.bias), out)

    @_record.register
    def _scan(self, op: ops.Scan, out: Floats, qkv: Floats, gates: Floats) -> None:
        vectors = map(self._vector, (op.log_rate, op.step_bias, op.skip))
        self._program.scan(qkv, gates, self._pages.recurrent(op.cache), op, *vectors, out)

    @_record.register
    def _route(self, op: ops.Router, out: Floats, logits: Floats) -> None:
        self._program.route(logits, op, self._vector(op.bias), self._vector(op.expert_scales), out)

    @_record.register
    def _expert_linear(self, op: ops.ExpertLinear, out: Floats, x: Floats, routes: Floats) -> None:
        self._run_experts(op.experts, x, routes, out)

    @_record.register
    def _mix_experts(
        self,
        op: ops.MixExperts,
        out: Floats,
        x: Floats,
        routes: Floats,
        residual: Floats | None = None,
    ) -> None:
        each = self.buffer(op.chosen * out.shape[1])
        self._run_experts(op.experts, x, routes, each.array)
        self._program.mix(each.array, routes, residual, out)

    def _run_experts(
        self, experts: tuple[ops.Linear, ...], x: Floats, routes: Floats, out: Floats
    ) -> None:
        self._program.expert_linear(x, routes, self._matrices(experts), experts[0].activation, out)

    def _matrices(self, stack: tuple[ops.Linear, ...]) -> list[Any]:
        return [self._weights.linears[linear] for linear in stack]

    def _vector(self, vector: ops.Vector | None) -> Floats | None:
        return None if vector is None else self._weights.vectors[vector]
