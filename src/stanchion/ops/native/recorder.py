"""Records a forward pass once, as a list of kernel calls over fixed buffers.

The list is cut at each exchange, so a model that is not split is one call into C++.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion.ops.native.memory import Arena
from stanchion.ops.native.weights import Weights
from stanchion.ops.protocol import Attention, LatentAttention, Linear, Norm, Router, Transfer
from stanchion.ops.rotations import rotated_positions, rotation_table, score_scales
from stanchion.types.config import CacheShape, FloatType
from stanchion.types.step import Span

# A stretch of a pass. It takes the spans, which the head has none of, and the number of rows.
Call = Callable[[list[Span], int], None]


@dataclass(eq=False)
class Buffer:
    """Activations. Once the model drops its last reference, later ops reuse the memory."""

    array: NDArray[np.float32]

    @property
    def width(self) -> int:
        return int(self.array.shape[1])


class Recorder:
    def __init__(
        self,
        kernels: ModuleType,
        pool: Any,
        weights: Weights,
        cache: CacheShape,
        cache_type: FloatType,
        max_rows: int,
    ) -> None:
        self._new_program = functools.partial(kernels.Program, pool, max_rows)
        self._calls: list[Call] = []
        self._open_program: Any = None
        self._kernels, self._weights, self._max_rows = kernels, weights, max_rows
        self._cache, self._cache_type = cache, kernels.FloatType[cache_type]
        self.cache_memory: list[NDArray[np.uint8]] = []
        self._activations, self._pages = Arena(), Arena()
        self._spare: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._rotations = functools.cache(rotation_table)
        self._scales = functools.cache(score_scales)

    def run(self, spans: list[Span], rows: int) -> None:
        for call in self._calls:
            call(spans, rows)

    @property
    def program(self) -> Any:
        """Where the next kernel call goes."""
        if self._open_program is None:
            self._open_program = program = self._new_program()
            self._calls.append(
                lambda spans, rows: program.run(spans) if spans else program.run_rows(rows)
            )
        return self._open_program

    def _cut(self, call: Call) -> None:
        self._calls.append(call)
        self._open_program = None

    def exchange(self, transfer: Transfer, x: Buffer | None, width: int) -> Buffer:
        out = self.buffer(width)
        source, target = None if x is None else x.array, out.array
        self._cut(
            lambda _, rows: transfer(None if source is None else source[:rows], target[:rows])
        )
        return out

    def buffer(self, width: int) -> Buffer:
        spare = self._spare[width]
        buffer = Buffer(spare.pop() if spare else self._activations.floats(self._max_rows, width))
        weakref.finalize(buffer, spare.append, buffer.array)
        return buffer

    def embed(self, table: Linear) -> Buffer:
        out, (part,) = self.buffer(table.inputs), table.parts
        is_whole = len(part.rows) == part.outputs
        program = self.program if is_whole else self._new_program()
        program.embed(self._weights.linears[table], out.array)
        if not is_whole:
            self._cut(functools.partial(_embed_held_tokens, program, part.rows, out.array))
        return out

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        out = self.buffer(norm.width)
        self.program.norm(x.array, self._weights.norms[norm], out.array)
        return out

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None = None) -> Buffer:
        out = self.buffer(linear.outputs)
        added = None if residual is None else residual.array
        self.program.linear(x.array, self._weights.linears[linear], added, out.array)
        return out

    def attend(self, qkv: Buffer, attention: Attention) -> Buffer:
        size, dual_chunk, length = attention.head_size, attention.dual_chunk, self._cache.max_length
        out, norms = self.buffer(attention.heads * size), self._weights.norms
        self.program.attend(
            qkv.array,
            self._new_cache(attention.kv_heads, size, size, values_in_keys=False),
            self._kernels.Positions(
                self._rotations(attention.rope, rotated_positions(dual_chunk, length)),
                self._scales(attention.scale, dual_chunk, length),
                attention.rope.interleaved,
                attention.window or length,
                dual_chunk.length if dual_chunk else length,
            ),
            attention.heads,
            attention.query_norm and norms[attention.query_norm],
            attention.key_norm and norms[attention.key_norm],
            out.array,
        )
        return out

    def attend_latent(self, queries: Buffer, latent: Buffer, attention: LatentAttention) -> Buffer:
        heads, size, length = attention.heads, attention.latent_size, self._cache.max_length
        absorb, emit = self._weights.latents[attention]
        absorbed, mixed = self.buffer(heads * size), self.buffer(heads * size)
        out = self.buffer(heads * attention.value_size)
        self.program.head_linear(queries.array, absorb, absorbed.array)
        self.program.attend_latent(
            absorbed.array,
            queries.array,
            latent.array,
            self._new_cache(1, size + attention.rope.width, size, values_in_keys=True),
            self._kernels.Positions(
                self._rotations(attention.rope, length),
                self._scales(attention.scale, None, length),
                attention.rope.interleaved,
                length,
                length,
            ),
            heads,
            self._weights.norms[attention.latent_norm],
            mixed.array,
        )
        self.program.head_linear(mixed.array, emit, out.array)
        return out

    def route(self, logits: Buffer, router: Router) -> Buffer:
        out = self.buffer(2 * router.chosen)
        bias = self._weights.vectors[router.bias] if router.bias else None
        self.program.route(logits.array, router, bias, out.array)
        return out

    def expert_linear(self, x: Buffer, routes: Buffer, experts: tuple[Linear, ...]) -> Buffer:
        out = self.buffer(routes.width // 2 * experts[0].outputs)
        matrices = [self._weights.linears[expert] for expert in experts]
        self.program.expert_linear(x.array, routes.array, matrices, out.array)
        return out

    def mix_experts(
        self, hidden: Buffer, routes: Buffer, experts: tuple[Linear, ...], residual: Buffer
    ) -> Buffer:
        each, out = self.buffer(routes.width // 2 * residual.width), self.buffer(residual.width)
        matrices = [self._weights.linears[expert] for expert in experts]
        self.program.expert_linear(hidden.array, routes.array, matrices, each.array)
        self.program.mix(each.array, routes.array, residual.array, out.array)
        return out

    def _new_cache(self, heads: int, key_size: int, value_size: int, values_in_keys: bool) -> Any:
        pages, page_size = self._cache.pages, self._cache.page_size
        cache = self._kernels.Cache(
            self._cache_type, pages, page_size, heads, key_size, value_size, values_in_keys
        )
        self.cache_memory.append(self._pages.take(cache.bytes))
        cache.place(self.cache_memory[-1])
        return cache


def _embed_held_tokens(
    program: Any, held: range, out: NDArray[np.float32], spans: list[Span], rows: int
) -> None:
    tokens = np.concatenate([span.tokens for span in spans]) - held.start
    is_held = (tokens >= 0) & (tokens < len(held))
    program.run([Span(0, (tokens * is_held).tolist(), [], 0)])
    out[:rows][~is_held] = 0
